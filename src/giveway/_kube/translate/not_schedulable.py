"""Why a pod cannot be offered to the engine at all."""

from enum import StrEnum


class PendingReason(StrEnum):
    """Each is the reason of a pod's PodScheduled condition."""

    INVALID = "InvalidRequest"
    UNSUPPORTED = "Unsupported"
    WAITING_FOR_OWNER = "WaitingForOwner"
    WAITING_FOR_GANG = "WaitingForGang"
    WAITING_FOR_VOLUME = "WaitingForVolume"
    BIND_REFUSED = "BindRefused"
    RECLAIMED = "Reclaimed"


class NotSchedulable(Exception):
    def __init__(self, cause: PendingReason, message: str) -> None:
        super().__init__(message)
        self.reason = cause
