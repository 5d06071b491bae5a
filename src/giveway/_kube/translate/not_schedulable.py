"""Why a pod cannot be offered to the engine at all."""

from enum import StrEnum


class Cause(StrEnum):
    """Each is the reason of a pod's PodScheduled condition."""

    INVALID = "InvalidRequest"
    UNSUPPORTED = "Unsupported"
    OWNER = "WaitingForOwner"
    GANG = "WaitingForGang"
    VOLUME = "WaitingForVolume"
    REFUSED = "BindRefused"
    RECLAIMED = "Reclaimed"


class NotSchedulable(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
