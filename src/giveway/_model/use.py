"""This module keeps a run's measured use of its GPUs as a few stretches, and not as samples."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

SHORTEST_LULL = 300.0
"""A shorter dip between busier stretches is recorded as part of those."""
PARTLY_MEASURED = 101.0
"""This stands for the peak of a time in which some GPUs were at work, and others unmeasured."""
_LEVELS = (1, 2, 5, 10, 20, 50, PARTLY_MEASURED)
"""Measurements are joined unless one of these percentages lies between them."""


class Stretch(NamedTuple):
    """In this stretch of time, the busiest of a run's GPUs reached `peak` per cent."""

    since: float
    until: float
    peak: float


class RunUse(NamedTuple):
    """This is when one pod or process ran, and what was measured. The stretches may overlap."""

    start: float
    end: float
    stretches: Iterable[Stretch]


class UseRecorder:
    """A UseRecorder joins one run's measurements into stretches. Joining never lowers a peak."""

    __slots__ = ("_has_news", "_stretches")

    def __init__(self) -> None:
        self._stretches: list[Stretch] = []
        self._has_news = False

    def add(self, since: float, until: float, peak: float, *, is_complete: bool = True) -> None:
        """Add the next measurement. One that lacks some GPUs can show work, but never idleness."""
        kept = self._stretches
        if kept:
            since = max(since, kept[-1].until)
        if until <= since or not (is_complete or _level(peak)):
            return
        if not is_complete:
            peak = PARTLY_MEASURED
        self._has_news = True
        level = _level(peak)
        while (
            self._is_dip(len(kept) - 1)
            and kept[-1].until == since
            and _level(kept[-1].peak) < level
        ):
            # A dip joins the quieter of its two neighbours.
            dip = kept.pop()
            if _level(kept[-1].peak) <= level:
                kept[-1] = kept[-1]._replace(until=dip.until)
            else:
                since = dip.since
        if kept and kept[-1].until == since and _level(kept[-1].peak) == level:
            kept[-1] = Stretch(kept[-1].since, until, max(kept[-1].peak, peak))
        else:
            kept.append(Stretch(since, until, peak))

    def stretches(self) -> list[Stretch]:
        """Return all that is left to take, for a run that is over."""
        return list(self._stretches)

    def take_settled(self) -> list[Stretch]:
        """Return the new stretches that cannot turn out to be dips.

        The last of them may grow, and is then returned again with the same `since`.
        """
        if not self._has_news:
            return []
        self._has_news = False
        count = len(self._stretches)
        while self._is_dip(count - 1):
            count -= 1
        settled = self._stretches[:count]
        del self._stretches[: count - 1]
        return settled

    def _is_dip(self, index: int) -> bool:
        if index < 1:
            return False
        before, stretch = self._stretches[index - 1], self._stretches[index]
        is_short = stretch.until - stretch.since < SHORTEST_LULL
        follows = before.until == stretch.since
        return is_short and follows and _level(stretch.peak) < _level(before.peak)


def _level(peak: float) -> int:
    return bisect.bisect_right(_LEVELS, peak)


def excerpt(
    stretches: Iterable[Stretch], since: float, until: float, *, to: float
) -> list[Stretch]:
    """Return what lies between two moments, moved so that `since` becomes `to`."""
    return [
        Stretch(max(each.since, since) - since + to, min(each.until, until) - since + to, each.peak)
        for each in stretches
        if min(each.until, until) > max(each.since, since)
    ]


def use_together(runs: Iterable[RunUse]) -> list[Stretch]:
    """Return a gang's use. It is as busy as its busiest pod, and idle only if all are measured."""
    started: Counter[float] = Counter()
    edges: dict[float, list[tuple[int, float, int]]] = defaultdict(list)
    for number, (start, end, stretches) in enumerate(runs):
        started[start] += 1
        started[end] -= 1
        for since, until, peak in excerpt(stretches, start, end, to=start):
            edges[since].append((number, peak, 1))
            edges[until].append((number, peak, -1))

    recorder = UseRecorder()
    running = 0
    measured: Counter[int] = Counter()
    peaks: Counter[float] = Counter()
    for since, until in itertools.pairwise(sorted({*started, *edges})):
        running += started[since]
        for number, peak, step in edges.get(since, ()):
            measured[number] += step
            peaks[peak] += step
            if not measured[number]:
                del measured[number]
            if not peaks[peak]:
                del peaks[peak]
        if peaks:
            recorder.add(since, until, max(peaks), is_complete=len(measured) == running)
    return recorder.stretches()
