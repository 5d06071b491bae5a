"""This module measures how long jobs waited for GPUs that their teams were guaranteed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from giveway._drivers.replay.sim_job import SimJob
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._model.resources import quota_total
from giveway._policy.schema import Policy


def guarantee_waits(jobs: Sequence[SimJob], policy: Policy) -> Numbers:
    """Return each job's longest unbroken wait while it fitted in an unused guarantee.

    That is its team's guarantee or an ancestor's, over all GPU models together. Jobs that have no
    guarantee are left out.
    """
    members: dict[str, list[SimJob]] = defaultdict(list)
    for sim in jobs:
        for team in policy.ancestors(sim.job.team):
            members[team].append(sim)

    longest: dict[SimJob, float] = {}
    for team, own in members.items():
        guarantee = quota_total(policy.guarantee(team))
        if not guarantee:
            continue
        held = StepFunction.of_spans(
            (run.start, run.end, sim.job.request.gpus) for sim in own for run in sim.runs
        )
        for sim in own:
            room = guarantee - sim.job.request.gpus
            stretches = (_longest_within(held, room, *wait) for wait in _waits(sim))
            longest[sim] = max([longest.get(sim, 0.0), *stretches])
    return np.fromiter(longest.values(), np.float64)


def _waits(sim: SimJob) -> Iterator[tuple[float, float]]:
    since = sim.job.submitted_at
    for run in sim.runs:
        if since < run.start < math.inf:
            yield since, run.start
        since = run.back_at or run.end


def _longest_within(held: StepFunction, room: float, since: float, until: float) -> float:
    """Return the longest stretch of a period in which no more than `room` was held."""
    first = np.searchsorted(held.times, since, side="right")
    last = np.searchsorted(held.times, until, side="left")
    edges = np.concatenate([[since], held.times[first:last], [until]])
    values = np.append(held.values[first - 1] if first else 0.0, held.values[first:last])
    too_full = np.flatnonzero(values > room)
    starts = np.append(since, edges[too_full + 1])
    ends = np.append(edges[too_full], until)
    return float((ends - starts).max())
