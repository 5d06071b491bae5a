"""This module works out who gains and who loses, between two schedulers' delays for the same jobs.

The fields of its structs are keys in the output of `giveway simulate --json`.
"""

import numpy as np
from msgspec import Struct

from giveway._drivers.replay.metrics import Groups, JobGroups
from giveway._drivers.replay.scenario import TraceJob
from giveway._drivers.replay.step_function import Numbers
from giveway._model.resources import WHOLE

NOTICEABLE_SECONDS = 60
"""A job counts as finishing sooner or later only if its delay changes by more than this."""
_MAX_JOBS_LISTED = 5


class GroupChange(Struct):
    """This is how the delays of a group of jobs change."""

    jobs: int
    sooner: int
    later: int
    stranded: int
    """How many jobs finished before, and do not finish after."""
    mean_before_s: float | None
    """Both means are of the jobs that finish before and after. They are None if there is none."""
    mean_after_s: float | None


class JobChange(Struct):
    """This is one job, with its delay before and after."""

    job: str
    team: str
    tier: str
    gpus: float
    before_s: float
    after_s: float


class Changes(Struct):
    """This is how the delays change, for all of the jobs and for each group."""

    all: GroupChange
    by_tier: dict[str, GroupChange]
    by_size: dict[str, GroupChange]
    by_team: dict[str, GroupChange]
    worst: list[JobChange]
    """The jobs whose delay grows most."""


def compare_delays(
    before: Numbers, after: Numbers, groups: JobGroups, jobs: list[TraceJob]
) -> Changes:
    return Changes(
        all=_group_change(before, after),
        by_tier=_change_by_group(before, after, groups.by_tier),
        by_size=_change_by_group(before, after, groups.by_size),
        by_team=_change_by_group(before, after, groups.by_team),
        worst=_worst_jobs(before, after, jobs),
    )


def _change_by_group(before: Numbers, after: Numbers, groups: Groups) -> dict[str, GroupChange]:
    return {
        name: _group_change(before[positions], after[positions])
        for name, positions in groups.items()
    }


def _group_change(before: Numbers, after: Numbers) -> GroupChange:
    mean_before, mean_after = mean_delays(before, after)
    return GroupChange(
        jobs=len(before),
        sooner=int(np.count_nonzero(before - after > NOTICEABLE_SECONDS)),
        later=int(np.count_nonzero(after - before > NOTICEABLE_SECONDS)),
        stranded=int(np.count_nonzero(np.isnan(after) & ~np.isnan(before))),
        mean_before_s=mean_before,
        mean_after_s=mean_after,
    )


def mean_delays(before: Numbers, after: Numbers) -> tuple[float | None, float | None]:
    """Return the mean delays under two schedulers, of the jobs that finish under both."""
    finishes = ~np.isnan(before + after)
    if not finishes.any():
        return None, None
    return round(float(before[finishes].mean()), 1), round(float(after[finishes].mean()), 1)


def _worst_jobs(before: Numbers, after: Numbers, jobs: list[TraceJob]) -> list[JobChange]:
    growth = np.nan_to_num(after - before)
    largest_first = np.argsort(-growth, kind="stable")
    return [
        JobChange(
            job=jobs[position].job.id,
            team=jobs[position].job.team,
            tier=jobs[position].tier,
            gpus=jobs[position].job.request.gpus / WHOLE,
            before_s=round(float(before[position]), 1),
            after_s=round(float(after[position]), 1),
        )
        for position in largest_first[:_MAX_JOBS_LISTED]
        if growth[position] > NOTICEABLE_SECONDS
    ]
