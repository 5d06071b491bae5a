"""This module says why a pod cannot be given to the engine at all."""

from enum import StrEnum


class PendingReason(StrEnum):
    """Each of these is a reason that users see in a pod's PodScheduled condition."""

    INVALID = "InvalidRequest"
    UNSUPPORTED = "Unsupported"
    WAITING_FOR_OWNER = "WaitingForOwner"
    WAITING_FOR_GANG = "WaitingForGang"
    WAITING_FOR_VOLUME = "WaitingForVolume"
    WAITING_FOR_CLAIM = "WaitingForClaim"
    WAITING_FOR_DEVICE = "WaitingForDevice"
    BIND_REFUSED = "BindRefused"
    RECLAIMED = "Reclaimed"
    ON_HOLD = "OnHold"
    WAITING_FOR_JOBS = "WaitingForJobs"
    WAITING_TO_BEGIN = "WaitingToBegin"
    WAITING_FOR_TURN = "WaitingForTurn"
    DEPENDENCY_MISSING = "DependencyMissing"
    CANCELLED = "Cancelled"
    DEPENDENCY_FAILED = "DependencyFailed"
    TIMED_OUT = "TimedOut"
    PREEMPTED = "Preempted"


AT_A_GATE = (
    PendingReason.ON_HOLD,
    PendingReason.WAITING_FOR_JOBS,
    PendingReason.WAITING_TO_BEGIN,
    PendingReason.WAITING_FOR_TURN,
)
"""A pod that has waited for one of these joins the queue as a newcomer."""


class NotSchedulable(Exception):
    """A pod has to stay out of the queue until it, or an object that it depends on, changes."""

    def __init__(self, reason: PendingReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
