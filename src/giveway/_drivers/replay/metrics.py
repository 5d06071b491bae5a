"""The figures by which a course of events is judged."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from giveway._drivers.replay.outcome import ScheduleOutcome
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._model.resources import WHOLE
from giveway._policy.prices import Prices
from giveway._sources.records import FleetSpec

_HOUR = 3600
_POINTS_IN_TIME = 120
_SIZES = {0: "no GPU", 1: "up to 1 GPU", 7: "2 to 7 GPUs", 31: "8 to 31 GPUs"}
_LARGEST_SIZE = "32 GPUs or more"

Groups = dict[str, NDArray[np.intp]]


class DelayStats(Struct):
    jobs: int
    mean: float
    median: float
    p99: float
    max: float


class Cost(Struct):
    """Money, over the period."""

    fleet: float
    held: float
    idle_while_waiting: float
    redone: float | None


class SchedulerMetrics(Struct):
    """Delays are of the jobs that finished. The last two are means of equal parts of the period."""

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
    allocated_pct: float
    allocated_at_end_pct: float
    idle_while_waiting_pct: float
    fragmented_pct: float | None
    cost: Cost
    gpus_held: list[float]
    gpus_waited_for: list[float]


def delay_stats(delays: Numbers) -> DelayStats | None:
    done = np.sort(delays[~np.isnan(delays)])
    if not len(done):
        return None
    median, p99, most = (round(float(done[int(p * (len(done) - 1))]), 3) for p in (0.5, 0.99, 1))
    return DelayStats(len(done), round(float(done.mean()), 1), median, p99, most)


def hourly_cost(fleet: FleetSpec, prices: Prices) -> float:
    return sum(prices.of(card.model).amount for node in fleet.nodes for card in node.devices)


class Evaluator:
    """One period and one grouping of the jobs for every scheduler, so that the figures compare."""

    def __init__(self, scenario: Scenario, prices: Prices, period: tuple[float, float]) -> None:
        jobs, self.prices = scenario.jobs, prices
        self.period = period
        self.work = sum(job.request.gpus / WHOLE * record.duration for job, record, _ in jobs)
        sizes, bounds = [*_SIZES.values(), _LARGEST_SIZE], [gpus * WHOLE for gpus in _SIZES]
        self.groups = {
            "tier": _groups((t.tier for t in jobs), [tier.name for tier in scenario.policy.tiers]),
            "size": _groups(
                (sizes[bisect.bisect_left(bounds, t.job.request.gpus)] for t in jobs), sizes
            ),
            "team": _groups((t.job.team for t in jobs), sorted({t.job.team for t in jobs})),
        }

    def figures(self, name: str, course: ScheduleOutcome, fleet: FleetSpec) -> SchedulerMetrics:
        def by(kind: str) -> dict[str, DelayStats]:
            found = {key: delay_stats(course.delays[own]) for key, own in self.groups[kind].items()}
            return {key: spread for key, spread in found.items() if spread}

        def per_cent(gpus: float) -> float:
            return round(100 * gpus / (fleet.gpus or 1), 3)

        def money(gpu_seconds: float) -> float:
            mean_price = hourly_cost(fleet, self.prices) / (fleet.gpus or 1)
            return round(gpu_seconds / _HOUR * mean_price, 2)

        (since, until), hits, redone = self.period, course.preemptions, course.redone
        times = np.union1d(course.held.times, course.waiting.times)
        free = np.maximum(0, fleet.gpus - course.held.at(times))
        idle = StepFunction(times, np.minimum(free, course.waiting.at(times))).mean(since, until)
        held, edges = course.held.mean(since, until), np.linspace(since, until, _POINTS_IN_TIME + 1)
        return SchedulerMetrics(
            scheduler=name,
            gpus=fleet.gpus,
            jobs=len(course.delays),
            finished=int(np.count_nonzero(~np.isnan(course.delays))),
            never_started=course.never_started,
            delay_s=delay_stats(course.delays),
            delay_s_by_tier=by("tier"),
            delay_s_by_team=by("team"),
            delay_s_by_size=by("size"),
            preemptions=None if hits is None else sum(hits),
            most_preemptions_of_one_job=None if hits is None else max(hits),
            redone_work_pct=None if redone is None else round(100 * redone / (self.work or 1), 3),
            allocated_pct=per_cent(held),
            allocated_at_end_pct=per_cent(course.held_at_end),
            idle_while_waiting_pct=per_cent(idle),
            fragmented_pct=per_cent(course.scattered.mean(since, until))
            if course.scattered
            else None,
            cost=Cost(
                fleet=money(fleet.gpus * (until - since)),
                held=money(held * (until - since)),
                idle_while_waiting=money(idle * (until - since)),
                redone=None if redone is None else money(redone),
            ),
            gpus_held=course.held.means(edges).round(2).tolist(),
            gpus_waited_for=course.waiting.means(edges).round(2).tolist(),
        )


def _groups(names: Iterable[str], order: list[str]) -> Groups:
    places = defaultdict(list)
    for at, name in enumerate(names):
        places[name].append(at)
    return {name: np.array(places[name]) for name in order if name in places}
