"""How a job has been seen to save, which counts for more than what it declares."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct


class AtNotice(StrEnum):
    """What a job did with its notice, from the best to the worst."""

    SAVED = "saved"
    UNREPORTED = "unreported"
    """It reports nothing, and nothing shows that it did not save."""
    UNHANDLED = "unhandled"
    """It died of the signal."""
    UNSAVED = "unsaved"


def worst(outcomes: Iterable[AtNotice | None]) -> AtNotice | None:
    return max(filter(None, outcomes), key=list(AtNotice).index, default=None)


class Saving(Struct, frozen=True, omit_defaults=True):
    """Of its last checkpoint and its last notice, in any of its runs. It is stored."""

    at: float | None = None
    took: float | None = None
    at_notice: AtNotice | None = None

    @property
    def failed_at_notice(self) -> bool:
        return self.at_notice in (AtNotice.UNHANDLED, AtNotice.UNSAVED)

    def with_save(self, at: float, took: float | None) -> "Saving":
        return Saving(at, self.took if took is None else took, self.at_notice)

    def with_outcome(self, at_notice: AtNotice | None) -> "Saving":
        return Saving(self.at, self.took, at_notice)


NOTHING_SEEN = Saving()
