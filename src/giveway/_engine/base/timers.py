"""This module keeps the moments at which something must be looked at again. It has no clock."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")


class Timers(Generic[K]):
    """Timers hold at most one moment for each key, and give them back in order."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[float, int, K]] = {}
        self._heap: list[tuple[float, int, K]] = []
        """An entry that is no longer in `_entries` is skipped when it comes to the top."""
        self._serial = itertools.count()

    def set(self, key: K, moment: float | None) -> None:
        """Set or move the key's timer. None clears it."""
        if moment is None:
            self._entries.pop(key, None)
        elif key not in self._entries or self._entries[key][0] != moment:
            self._entries[key] = (moment, next(self._serial), key)
            heapq.heappush(self._heap, self._entries[key])
            # Drop the stale entries once they outnumber the live ones.
            if len(self._heap) > 2 * len(self._entries) + 64:
                self._heap = sorted(self._entries.values())

    def earliest(self) -> float | None:
        while self._heap:
            moment, _, key = self._heap[0]
            if self._entries.get(key) is self._heap[0]:
                return moment
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: float) -> Iterator[K]:
        """Yield the keys that are due. Those of one moment come in the order they were set."""
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)
            _, _, key = entry
            if self._entries.get(key) is entry:
                del self._entries[key]
                yield key


def earliest(*moments: float | None) -> float | None:
    first = None
    for moment in moments:
        if moment is not None and (first is None or moment < first):
            first = moment
    return first
