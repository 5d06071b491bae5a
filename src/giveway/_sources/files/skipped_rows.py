"""Rows that are not used, counted by cause."""

from msgspec import Struct


class Omission(Struct):
    reason: str
    count: int
    first: str


class SkippedRows:
    def __init__(self) -> None:
        self._by_reason: dict[str, Omission] = {}

    def add(self, reason: str, place: int | str, count: int = 1) -> None:
        """`place` is a line's number, or a name."""
        if reason not in self._by_reason:
            first = f"line {place}" if isinstance(place, int) else place
            self._by_reason[reason] = Omission(reason, 0, first)
        self._by_reason[reason].count += count

    def all(self) -> list[Omission]:
        return sorted(self._by_reason.values(), key=lambda each: -each.count)

    def __str__(self) -> str:
        return "; ".join(
            f"{each.reason} ({each.count:,}, first at {each.first})" for each in self.all()
        )
