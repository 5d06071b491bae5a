"""This module says how much longer a job is likely to wait, from how long like jobs have waited.

It needs no time limits. Only jobs that waited at least as long as this one has are compared with
it. One that still waits counts for as long as it has so far, by the method of Kaplan and Meier:
to leave it out would make waits look short just when the queue is at its worst.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from giveway._model.resources import WHOLE
from giveway._protocol.status import LikeJobsStatus
from giveway._protocol.units import show_duration
from giveway._store.ledger.rows import SHORTEST_WAIT, Wait

FEWEST_LIKE_JOBS = 20
"""With fewer that have started, the circle of like jobs is widened, or nothing is said."""
_STARTED_IN_TEN = 8
_UNITS = (86400, 3600, 60)


def _size_class(wait: Wait) -> int:
    """The classes are no GPU, up to 1, 2, up to 4, up to 8, and so on."""
    return (math.ceil(wait.gpus / WHOLE) - 1).bit_length() if wait.gpus else -1


_LIKENESSES: dict[str, Callable[[Wait], object]] = {
    "team, tier and size": lambda wait: (wait.team, wait.tier, _size_class(wait)),
    "tier and size": lambda wait: (wait.tier, _size_class(wait)),
    "tier": lambda wait: (wait.tier, bool(wait.gpus)),
}
"""What like jobs have in common, from the narrowest circle to the widest."""


class _Curve(NamedTuple):
    """A _Curve says what part of a group of jobs was still waiting after each of their waits."""

    waits: list[float]
    """The waits that have ended, the shortest first."""
    left: list[float]


class LikeJobs:
    """LikeJobs holds the waits that have lately ended in a start, and those that go on."""

    def __init__(self, ended: Sequence[Wait], going_on: Sequence[Wait]) -> None:
        self._ended = ended
        self._going_on = going_on
        self._curves: dict[tuple[str, object], _Curve] = {}

    def range_for(self, wait: Wait) -> LikeJobsStatus | None:
        """Return the further time in which most like jobs started, if enough of them have."""
        for likeness in _LIKENESSES:
            waits, left = self._curve(likeness, wait)
            first = bisect_right(waits, wait.seconds)
            count = len(waits) - first
            if count < FEWEST_LIKE_JOBS:
                continue
            wanted = (left[first - 1] if first else 1) * (1 - _STARTED_IN_TEN / 10)
            last = bisect_left(left, -wanted, key=lambda part: -part)
            if last == len(waits):
                return None  # Too many of them still wait, and a wider circle would hide that.
            return _report(_rounded_up(waits[last] - wait.seconds), count, likeness, wait)
        return None

    def _curve(self, likeness: str, wait: Wait) -> _Curve:
        group_of = _LIKENESSES[likeness]
        group = group_of(wait)
        if (likeness, group) not in self._curves:
            ended, going_on = (
                sorted(each.seconds for each in waits if group_of(each) == group)
                for waits in (self._ended, self._going_on)
            )
            self._curves[likeness, group] = _curve_of(ended, going_on)
        return self._curves[likeness, group]


def _curve_of(ended: list[float], going_on: list[float]) -> _Curve:
    left = []
    part = 1.0
    for index, seconds in enumerate(ended):
        waiting = len(ended) - index + len(going_on) - bisect_left(going_on, seconds)
        # The job that is asked about is one more, which keeps a small group from promising much.
        part *= 1 - 1 / (waiting + 1)
        left.append(part)
    return _Curve(ended, left)


def _rounded_up(seconds: float) -> int:
    """Round up to whole days, hours or minutes, since no more than that is known."""
    unit = next((unit for unit in _UNITS if seconds >= unit), _UNITS[-1])
    return math.ceil(seconds / unit) * unit


def _report(within: int, count: int, likeness: str, wait: Wait) -> LikeJobsStatus:
    is_new = wait.seconds < SHORTEST_WAIT
    text = (
        f"Of {count:,} recent jobs of its {likeness} that had to wait{'' if is_new else ' as long'}"
        f", {_STARTED_IN_TEN} in 10 started within {'' if is_new else 'another '}"
        f"{show_duration(within)}."
    )
    return {"within": within, "jobs": count, "text": text}
