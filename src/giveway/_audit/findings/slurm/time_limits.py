"""This module finds time limits that are far above the times for which their jobs run.

Runs of one user with one limit are taken to come from one script.
"""

import math
from typing import NamedTuple

from giveway._audit.fleet import PastRun

_MIN_COMPLETED_RUNS = 5
_MIN_LIMIT = 3600
_FAR_ABOVE = 4
_HEADROOM = 1.5


class LongLimit(NamedTuple):
    """This is a limit that a user keeps giving, and that none of those runs came near."""

    user: str
    limit: float
    runs: list[PastRun]
    longest: float

    @property
    def enough(self) -> int:
        """Return a limit that would have done, in whole minutes as Slurm keeps them."""
        return 60 * max(1, math.ceil(self.longest * _HEADROOM / 60))

    @property
    def option(self) -> str:
        days, minutes = divmod(self.enough // 60, 24 * 60)
        return f"--time={f'{days}-' if days else ''}{minutes // 60:02}:{minutes % 60:02}:00"


def long_limits(runs: list[PastRun]) -> dict[tuple[str, float | None], LongLimit]:
    """Return them by user and limit."""
    groups: dict[tuple[str, float], list[PastRun]] = {}
    for past in runs:
        if past.run.time_limit and past.run.time_limit >= _MIN_LIMIT:
            groups.setdefault((past.run.user, past.run.time_limit), []).append(past)
    found: dict[tuple[str, float | None], LongLimit] = {}
    for (user, limit), group in groups.items():
        # A run that failed early shows nothing, but a long one counts however it ended.
        completed = sum(past.run.state == "COMPLETED" for past in group)
        longest = max(past.run.elapsed for past in group)
        if completed >= _MIN_COMPLETED_RUNS and longest * _FAR_ABOVE <= limit:
            found[user, limit] = LongLimit(user, limit, group, longest)
    return found
