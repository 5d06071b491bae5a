"""This module records how a job has been seen to save, which counts for more than its word."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct


class NoticeOutcome(StrEnum):
    """This is what a job did with its notice. The members run from the best to the worst."""

    SAVED = "saved"
    UNREPORTED = "unreported"
    """It reports nothing, and nothing shows that it did not save."""
    UNHANDLED = "unhandled"
    """It died of the signal."""
    UNSAVED = "unsaved"


def worst(outcomes: Iterable[NoticeOutcome | None]) -> NoticeOutcome | None:
    return max(filter(None, outcomes), key=list(NoticeOutcome).index, default=None)


class CheckpointStats(Struct, frozen=True, omit_defaults=True):
    """These describe a job's last checkpoint and its last notice, in any of its runs."""

    at: float | None = None
    """When its last checkpoint was finished."""
    took: float | None = None
    """How many seconds a checkpoint last took."""
    at_notice: NoticeOutcome | None = None

    @property
    def failed_at_notice(self) -> bool:
        return self.at_notice in (NoticeOutcome.UNHANDLED, NoticeOutcome.UNSAVED)

    def with_save(self, at: float, took: float | None) -> "CheckpointStats":
        return CheckpointStats(at, self.took if took is None else took, self.at_notice)

    def with_outcome(self, at_notice: NoticeOutcome | None) -> "CheckpointStats":
        return CheckpointStats(self.at, self.took, at_notice)


NO_CHECKPOINTS = CheckpointStats()
