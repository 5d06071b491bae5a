"""This module computes the figures by which schedulers are compared.

The fields of its structs are keys in the output of `giveway simulate --json`.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from numpy.typing import NDArray

from giveway._drivers.replay.calendar_metrics import CalendarMetrics
from giveway._drivers.replay.idle_metrics import IdleMetrics
from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._model.resources import WHOLE
from giveway._policy.prices import Prices
from giveway._sources.records import FleetSpec

_HOUR = 3600
_POINTS_PER_SERIES = 120
_SIZE_NAMES = ["no GPU", "up to 1 GPU", "2 to 7 GPUs", "8 to 31 GPUs", "32 GPUs or more"]
_SIZE_LIMITS = [0, 1 * WHOLE, 7 * WHOLE, 31 * WHOLE]
"""The most that a job of each size asks for. The last size has no limit."""

Groups = dict[str, NDArray[np.intp]]
"""The positions of each group's jobs in the scenario, by the group's name."""


class JobGroups(NamedTuple):
    """These are the three ways in which a report groups the jobs."""

    by_tier: Groups
    by_size: Groups
    by_team: Groups


class DelayStats(Struct):
    """This sums up the delays of some finished jobs, in seconds."""

    jobs: int
    mean: float
    median: float
    p99: float
    max: float


class Cost(Struct):
    """This is what GPU time cost over the period, at the fleet's mean price, if that is known."""

    fleet: float | None = None
    held: float | None = None
    idle_while_waiting: float | None = None
    redone: float | None = None


class SchedulerMetrics(Struct):
    """This is how one scheduler did. None means that the history does not tell."""

    scheduler: str
    gpus: int
    jobs: int
    finished: int
    never_started: int
    delay_s: DelayStats | None
    delay_s_by_tier: dict[str, DelayStats]
    delay_s_by_team: dict[str, DelayStats]
    delay_s_by_size: dict[str, DelayStats]
    preemptions: int | None
    most_preemptions_of_one_job: int | None
    redone_work_pct: float | None
    allocated_pct: float | None
    allocated_at_end_pct: float | None
    idle_while_waiting_pct: float | None
    fragmented_pct: float | None
    cost: Cost
    gpus_held: list[float]
    """The mean in each of several equal parts of the period."""
    gpus_waited_for: list[float]
    """Likewise, the GPUs that waiting jobs asked for."""
    calendar: CalendarMetrics | UnsetType = UNSET
    idle: IdleMetrics | UnsetType = UNSET

    @property
    def unfinished(self) -> int:
        """How many jobs neither finished nor were ended by a reclaim."""
        return self.jobs - self.finished - (self.idle.jobs_ended if self.idle else 0)


def delay_stats(delays: Numbers) -> DelayStats | None:
    """Sum up the delays of the jobs that finished, or return None if none did."""
    finished = np.sort(delays[~np.isnan(delays)])
    if not len(finished):
        return None

    def quantile(fraction: float) -> float:
        return round(float(finished[int(fraction * (len(finished) - 1))]), 3)

    return DelayStats(
        jobs=len(finished),
        mean=round(float(finished.mean()), 1),
        median=quantile(0.5),
        p99=quantile(0.99),
        max=quantile(1),
    )


def hourly_cost(fleet: FleetSpec, prices: Prices) -> float:
    return sum(prices.of(device.model).amount for node in fleet.nodes for device in node.devices)


def mean_price(fleet: FleetSpec, prices: Prices) -> float:
    """Return the price of a GPU-hour, averaged over the fleet's GPUs."""
    return hourly_cost(fleet, prices) / (fleet.gpus or 1)


class Evaluator:
    """An Evaluator measures every scheduler over the same period and the same groups of jobs."""

    gpu_seconds: float
    """The work of all the jobs."""

    def __init__(
        self,
        scenario: Scenario,
        prices: Prices,
        period: tuple[float, float],
        stops_at: float = math.inf,
    ) -> None:
        self.prices = prices
        self.period = period
        self.gpu_seconds = sum(
            traced.job.request.gpus / WHOLE * traced.record.duration for traced in scenario.jobs
        )
        # A replay that --until stops has not seen the later jobs.
        self._gpu_seconds_arrived = sum(
            traced.job.request.gpus / WHOLE * traced.record.duration
            for traced in scenario.jobs
            if traced.record.submit <= stops_at
        )
        self.groups = _group_jobs(scenario)

    def metrics(self, name: str, outcome: ScheduleOutcome, fleet: FleetSpec) -> SchedulerMetrics:
        since, until = self.period
        seconds = until - since
        price = mean_price(fleet, self.prices)

        def per_cent_of_fleet(gpus: float) -> float:
            return round(100 * gpus / (fleet.gpus or 1), 3)

        def cost_of(gpu_seconds: float) -> float:
            return round(gpu_seconds / _HOUR * price, 2)

        held = outcome.held.mean(since, until)
        idle = _idle_while_waiting(outcome, fleet).mean(since, until)
        fragmented_pct = None
        if outcome.fragmented is not None:
            fragmented_pct = per_cent_of_fleet(outcome.fragmented.mean(since, until))
        redone_pct = None
        redone_cost = None
        if outcome.redone is not None:
            redone_pct = round(100 * outcome.redone / (self._gpu_seconds_arrived or 1), 3)
            redone_cost = cost_of(outcome.redone)
        preemptions = outcome.preemptions
        ended = int(np.count_nonzero(~np.isnan(outcome.delays)))
        edges = np.linspace(since, until, _POINTS_PER_SERIES + 1)

        return SchedulerMetrics(
            scheduler=name,
            gpus=fleet.gpus,
            jobs=len(outcome.delays),
            finished=ended - (outcome.idle.jobs_ended if outcome.idle else 0),
            never_started=outcome.never_started,
            delay_s=delay_stats(outcome.delays),
            delay_s_by_tier=_stats_by_group(outcome.delays, self.groups.by_tier),
            delay_s_by_team=_stats_by_group(outcome.delays, self.groups.by_team),
            delay_s_by_size=_stats_by_group(outcome.delays, self.groups.by_size),
            preemptions=None if preemptions is None else sum(preemptions),
            most_preemptions_of_one_job=None if preemptions is None else max(preemptions),
            redone_work_pct=redone_pct,
            allocated_pct=per_cent_of_fleet(held),
            allocated_at_end_pct=per_cent_of_fleet(outcome.held_at_end),
            idle_while_waiting_pct=per_cent_of_fleet(idle),
            fragmented_pct=fragmented_pct,
            cost=Cost(
                fleet=cost_of(fleet.gpus * seconds),
                held=cost_of(held * seconds),
                idle_while_waiting=cost_of(idle * seconds),
                redone=redone_cost,
            ),
            gpus_held=outcome.held.means(edges).round(2).tolist(),
            gpus_waited_for=outcome.waiting.means(edges).round(2).tolist(),
            calendar=outcome.calendar or UNSET,
            idle=outcome.idle.priced(price) if outcome.idle else UNSET,
        )


def _idle_while_waiting(outcome: ScheduleOutcome, fleet: FleetSpec) -> StepFunction:
    """Return the free GPUs over time, up to the number that waiting jobs asked for."""
    times = np.union1d(outcome.held.times, outcome.waiting.times)
    free = np.maximum(0, fleet.gpus - outcome.held.at(times))
    return StepFunction(times, np.minimum(free, outcome.waiting.at(times)))


def _stats_by_group(delays: Numbers, groups: Groups) -> dict[str, DelayStats]:
    """Return the delays of each group in which any job finished."""
    by_group = {}
    for name, positions in groups.items():
        if stats := delay_stats(delays[positions]):
            by_group[name] = stats
    return by_group


def _group_jobs(scenario: Scenario) -> JobGroups:
    jobs = scenario.jobs
    tiers = (traced.tier for traced in jobs)
    sizes = (
        _SIZE_NAMES[bisect.bisect_left(_SIZE_LIMITS, traced.job.request.gpus)] for traced in jobs
    )
    teams = [traced.job.team for traced in jobs]
    return JobGroups(
        by_tier=_group(tiers, order=[tier.name for tier in scenario.policy.tiers]),
        by_size=_group(sizes, order=_SIZE_NAMES),
        by_team=_group(teams, order=sorted(set(teams))),
    )


def _group(name_of_each_job: Iterable[str], order: list[str]) -> Groups:
    positions = defaultdict(list)
    for position, name in enumerate(name_of_each_job):
        positions[name].append(position)
    return {name: np.array(positions[name]) for name in order if name in positions}
