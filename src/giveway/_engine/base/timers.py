"""This module keeps the moments at which something must be looked at again. It has no clock."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")


class Timers(Generic[K]):
    """Timers hold at most one moment for each key, and give them back in order."""

    def __init__(self) -> None:
        self._moments: dict[K, float] = {}
        self._heap: list[tuple[float, int, K]] = []
        """An entry that `_moments` no longer agrees with is skipped when it comes to the top."""
        self._serial = itertools.count()

    def set(self, key: K, moment: float | None) -> None:
        """Set or move the key's timer. None clears it."""
        if moment is None:
            self._moments.pop(key, None)
        elif self._moments.get(key) != moment:
            self._moments[key] = moment
            heapq.heappush(self._heap, (moment, next(self._serial), key))
        # Drop the stale entries once they outnumber the live ones.
        if len(self._heap) > 2 * len(self._moments) + 64:
            self._heap = [(at, next(self._serial), key) for key, at in self._moments.items()]
            heapq.heapify(self._heap)

    def earliest(self) -> float | None:
        while self._heap:
            moment, _, key = self._heap[0]
            if self._moments.get(key) == moment:
                return moment
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: float) -> Iterator[K]:
        while (moment := self.earliest()) is not None and moment <= now:
            _, _, key = heapq.heappop(self._heap)
            del self._moments[key]
            yield key


def earliest(*moments: float | None) -> float | None:
    known = [moment for moment in moments if moment is not None]
    return min(known) if known else None
