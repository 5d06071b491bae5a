"""This module describes how what a run would lose grows with time."""

import math
from collections.abc import Callable

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo
from giveway._policy.schema import Policy


class Loss(Struct, frozen=True, gc=False):
    """A Loss gives the GPU-seconds that preempting a run would lose, at any later moment."""

    fixed: float
    rate: float = 0.0
    """What each second of work that is not saved adds."""
    since: float = 0.0
    """When its work began, or was last saved."""
    interval: float = math.inf
    """How often its work is saved."""

    def at(self, now: float) -> float:
        return self.fixed + self.rate * (max(now - self.since, 0.0) % self.interval)

    def next_save(self, now: float) -> float:
        if self.interval == math.inf:
            return math.inf
        intervals = max(now - self.since, 0) // self.interval + 1
        return max(math.ceil(self.since + intervals * self.interval), math.floor(now) + 1)


CostCurve = Callable[[JobInfo, float, Policy], Loss]
"""This gives a job's cost over time, for a preemptor that allows it so much grace."""
