"""This module counts the rows that a reader skips, so that none is dropped in silence."""

from msgspec import Struct

# Reasons to skip a line of a table, which reports print after "because".
TOTALS = "it is a row of totals"
REMARK = "it is a remark"
ABOVE_HEADER = "it is above the header"


class SkippedGroup(Struct):
    """A group is the rows that were skipped for one reason. Reports list it under `left_out`."""

    reason: str
    count: int
    first: str
    """Where the first of them is, as in "line 7"."""


class SkippedRows:
    """This counts the rows that were not used, by reason."""

    def __init__(self) -> None:
        self._by_reason: dict[str, SkippedGroup] = {}

    def add(self, reason: str, place: int | str, count: int = 1) -> None:
        """Count rows as skipped. `place` is a line number, or the name of a job."""
        if reason not in self._by_reason:
            first = f"line {place}" if isinstance(place, int) else place
            self._by_reason[reason] = SkippedGroup(reason, 0, first)
        self._by_reason[reason].count += count

    def all(self) -> list[SkippedGroup]:
        """Return the groups, largest first."""
        return sorted(self._by_reason.values(), key=lambda group: -group.count)

    def __str__(self) -> str:
        return "; ".join(
            f"{group.reason} ({group.count:,}, first at {group.first})" for group in self.all()
        )
