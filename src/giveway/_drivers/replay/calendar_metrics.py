"""This module computes the figures about deadlines, time limits and reservations.

The fields of its structs are keys in the output of `giveway simulate --json`.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from giveway._drivers.replay.calendar_watch import CalendarWatch, PeriodOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.sim_job import CLEARED, FINISHED, TIMED_OUT, SimJob

_HOUR = 3600


class PeriodMetrics(Struct):
    """This is one period of a reservation. Its times are on the history's clock."""

    name: str
    team: str | None
    start_s: float
    end_s: float | None
    gpus: float
    missing_gpus: float
    clear_on_time: bool
    in_the_way: list[str]
    unused_gpu_hours: float


class ReservationMetrics(Struct):
    """This is what keeping the reservations and the maintenance took."""

    periods: list[PeriodMetrics]
    stops: int
    unused_gpu_hours: float
    maintenance_gpu_hours: float
    idle_gpu_hours: float | None
    """None if some job never ends, since free GPUs are not wasted on it."""


class CalendarMetrics(Struct):
    """This is how one scheduler did by the calendar. None means that the history does not tell."""

    deadlines: int
    deadlines_met: int
    deadlines_missed: int
    promotions: int | None = None
    timed_out: int | None = None
    reservations: ReservationMetrics | None = None
    """None too if the scheduler ignores the policy's reservations, or it has none."""


def has_calendar(scenario: Scenario) -> bool:
    """Say whether there is anything to report. Time limits that no job passes are not enough."""
    limited = (traced.record for traced in scenario.jobs if traced.record.time_limit)
    has_dated_jobs = any(each.deadline is not None or each.work_past_limit for each in limited)
    return has_dated_jobs or bool(scenario.policy.reservations)


def calendar_of_replay(
    scenario: Scenario, jobs: Sequence[SimJob], watch: CalendarWatch | None, until: float
) -> CalendarMetrics:
    ends = (sim.runs[-1].end if sim.last_outcome is FINISHED else math.inf for sim in jobs)
    metrics = score_deadlines(scenario, ends, until)
    metrics.promotions = sum(sim.was_promoted for sim in jobs)
    metrics.timed_out = sum(sim.last_outcome is TIMED_OUT for sim in jobs)
    if watch:
        strands_jobs = until == math.inf and any(sim.delay is None for sim in jobs)
        metrics.reservations = ReservationMetrics(
            periods=list(map(_period_metrics, watch.periods)),
            stops=sum(run.outcome is CLEARED for sim in jobs for run in sim.runs),
            unused_gpu_hours=_hours(sum(each.unused for each in watch.periods)),
            maintenance_gpu_hours=_hours(sum(each.closed for each in watch.periods)),
            idle_gpu_hours=None if strands_jobs else _hours(watch.idle),
        )
    return metrics


def score_deadlines(scenario: Scenario, ends: Iterable[float], until: float) -> CalendarMetrics:
    """A deadline that lies past `until` is neither met nor missed, unless its job has finished."""
    metrics = CalendarMetrics(deadlines=0, deadlines_met=0, deadlines_missed=0)
    for traced, end in zip(scenario.jobs, ends, strict=True):
        if (deadline := traced.record.deadline) is not None:
            metrics.deadlines += 1
            if end <= min(deadline, until):
                metrics.deadlines_met += 1
            elif deadline <= until:
                metrics.deadlines_missed += 1
    return metrics


def _period_metrics(outcome: PeriodOutcome) -> PeriodMetrics:
    period = outcome.period
    return PeriodMetrics(
        name=period.name,
        team=period.team,
        start_s=period.starts_at,
        end_s=period.ends_at,
        gpus=outcome.gpus,
        missing_gpus=outcome.missing,
        clear_on_time=not outcome.in_the_way,
        in_the_way=outcome.in_the_way,
        unused_gpu_hours=_hours(outcome.unused),
    )


def _hours(gpu_seconds: float) -> float:
    return round(gpu_seconds / _HOUR, 4)
