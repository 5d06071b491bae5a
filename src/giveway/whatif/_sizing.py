"""The smallest fleet on which a scheduler still matches today's delays."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from giveway._drivers.replay.metrics import delay_stats
from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._model.resources import WHOLE, Node
from giveway._sources.records import FleetSpec
from giveway.whatif._shrinking import order_of_removal, without

_FINEST_STEP = 0.005

Replay = Callable[[Scenario, float], ScheduleOutcome]
"""It gives up once the jobs have waited for so many seconds in all."""


class Try(Struct):
    """The delays are None where the replay was given up, as hopeless."""

    gpus: int
    matches: bool
    mean_delay_s: float | None = None
    p99_delay_s: float | None = None
    stranded: int = 0


class Sized(NamedTuple):
    tried: list[Try]
    spare: list[Node]
    fleet: FleetSpec
    course: ScheduleOutcome


def mean_demand(scenario: Scenario, period: tuple[float, float]) -> float:
    """On fewer GPUs a queue grows without end. Jobs that come all at once set no such bound."""
    spans = ((r.submit, r.submit + r.duration, j.request.gpus / WHOLE) for j, r, _ in scenario.jobs)
    keeps_coming = scenario.jobs[-1].record.submit >= period[1]
    return StepFunction.of_spans(spans).mean(*period) if keeps_coming else 0


def smallest_fleet(
    scenario: Scenario, on_all: ScheduleOutcome, today: Numbers, least_gpus: float, replay: Replay
) -> Sized:
    """By halving, which takes it that fewer GPUs never help."""
    best = Sized([_judged(scenario.fleet, on_all, today)], [], scenario.fleet, on_all)
    order = order_of_removal(scenario) if best.tried[0].matches else []
    gone = itertools.accumulate(len(node.devices) for node in order)
    enough, too_many = 0, 1 + sum(scenario.fleet.gpus - gpus >= least_gpus for gpus in gone)
    all_finish = not np.isnan(today + on_all.delays).any()
    allowed = float(today.sum()) + len(today) if all_finish else math.inf
    while too_many - enough > max(1, _FINEST_STEP * len(order)):
        smaller = without(scenario, order[: (middle := (enough + too_many) // 2)])
        course = replay(smaller, allowed)
        gave_up = all_finish and np.isnan(course.delays).any()
        verdict = (
            Try(smaller.fleet.gpus, False) if gave_up else _judged(smaller.fleet, course, today)
        )
        best.tried.append(verdict)
        if verdict.matches:
            enough, best = middle, Sized(best.tried, order[:middle], smaller.fleet, course)
        else:
            too_many = middle
    return best


def _judged(fleet: FleetSpec, course: ScheduleOutcome, today: Numbers) -> Try:
    """By the jobs that finish today."""
    delays = course.delays[~np.isnan(today)]
    before, after, stranded = delay_stats(today), delay_stats(delays), int(np.isnan(delays).sum())
    if not (before and after):
        return Try(fleet.gpus, False, stranded=stranded)
    no_worse = after.mean < before.mean + 0.5 and after.p99 < before.p99 + 0.5
    return Try(fleet.gpus, no_worse and not stranded, after.mean, after.p99, stranded)
