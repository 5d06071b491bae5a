"""This module says why a pod cannot be given to the engine at all."""

from enum import StrEnum


class PendingReason(StrEnum):
    """Each of these is a reason that users see in a pod's PodScheduled condition."""

    INVALID = "InvalidRequest"
    UNSUPPORTED = "Unsupported"
    WAITING_FOR_OWNER = "WaitingForOwner"
    WAITING_FOR_GANG = "WaitingForGang"
    WAITING_FOR_VOLUME = "WaitingForVolume"
    BIND_REFUSED = "BindRefused"
    RECLAIMED = "Reclaimed"


class NotSchedulable(Exception):
    """A pod has to stay out of the queue until it, or an object that it depends on, changes."""

    def __init__(self, reason: PendingReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
