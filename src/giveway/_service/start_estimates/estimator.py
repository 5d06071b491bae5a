"""This module estimates when jobs will start, without holding up the scheduler."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from giveway._engine import Engine, JobOutline, JobView, Phase
from giveway._model.events import Event, Submitted
from giveway._model.reasons import Booked, OverBudget
from giveway._protocol.status import DeadlineVerdict, StartEstimateStatus
from giveway._service.fleet_forecast import ExpectedRun, FleetForecast
from giveway._service.reports import reason_report
from giveway._service.start_estimates.deadlines import judge
from giveway._service.start_estimates.forecast import (
    Forecast,
    Prospect,
    StartEstimate,
    forecast_runs,
    make_forecast,
    runs_under_way,
)
from giveway._service.start_estimates.like_jobs import LikeJobs
from giveway._service.start_estimates.rough_queue import RoughQueue
from giveway._store.ledger.rows import Wait

JOBS_FORECAST = 100
"""The most waiting jobs whose starts the second engine is asked for."""
LARGEST_FLEET_FORECAST = 3000
"""With more nodes and running jobs than this, even setting up the second engine takes too long."""
MOST_ESTIMATES = 8000
"""Of the jobs that are asked about at once, those behind so many get only their places."""
_MOST_JOBS_THAT_MAY_PASS = 50
_JOBS_READ_AT_ONCE = 500

T = TypeVar("T")

PastWaits = Callable[[], Awaitable[Sequence[Wait]]]


class StartEstimates(NamedTuple):
    """StartEstimates holds the present order of the queue, and estimates for some of its jobs."""

    at: float
    places: dict[str, int]
    """Each waiting job's place in the queue, from 1."""
    estimates: dict[str, StartEstimate]
    next_tasks: dict[str, str]
    """The task that stands for each sweep, if the sweep has one in the queue."""
    prospects: dict[str, Prospect]
    """These are of the jobs that were asked about, and have deadlines."""
    estimate_another: Callable[[str], StartEstimate]
    """This gives a rough estimate for a job in `places` that `estimates` lacks."""

    def estimate_of(self, job_id: str) -> StartEstimate:
        return self.estimates.get(self.next_tasks.get(job_id, job_id)) or StartEstimate()

    def verdict_on(self, job_id: str) -> DeadlineVerdict | None:
        """Say whether a job's deadline looks safe, if it has one."""
        prospect = self.prospects.get(job_id)
        if prospect is None or prospect.view is None:
            return None
        return judge(prospect.view, prospect, self.estimate_of(job_id), self.at)


async def estimate_starts(
    engine: Engine,
    now: float,
    job_ids: Collection[str],
    news: Sequence[Event] = (),
    past_waits: PastWaits | None = None,
) -> StartEstimates:
    """Estimate these jobs' starts, as if `news` had submitted one more. Scheduling goes on."""
    # A new sweep starts when its first task would, which is like any new job.
    news = [replace(each, sweep=None) if isinstance(each, Submitted) else each for each in news]
    newcomer = next((event for event in news if isinstance(event, Submitted)), None)
    gate = newcomer.gate if newcomer and newcomer.gate and not newcomer.gate.is_open(now) else None
    new_job = newcomer.job if newcomer and not gate else None
    new_ids = {newcomer.job.id} if newcomer else set()
    next_tasks = engine.next_tasks()
    wanted = {next_tasks.get(job_id, job_id) for job_id in job_ids} | new_ids

    # 1. Read the jobs a few at a time, and work out a rough order and rough starts.
    outlines = await _read(engine.outlines(now, new_job))
    jobs, may_have_deadlines = await asyncio.to_thread(_index, outlines, job_ids)
    views = [view for view in await _views(engine, may_have_deadlines) if view.deadline]
    prospects = {view.job.id: Prospect(view) for view in views}
    nodes = engine.nodes()
    bookings = engine.bookings()
    fleet = engine.snapshot(now, ()) if bookings else None
    rough = await asyncio.to_thread(RoughQueue, now, jobs, engine.policy, nodes, bookings, fleet)

    # 2. Forecast the first jobs in line. A new job is always tried, since it may start at once.
    is_too_large = len(nodes) + len(rough.running) > LARGEST_FLEET_FORECAST
    most = 0 if is_too_large else JOBS_FORECAST
    first = set(islice(rough.places, most))
    is_whole_queue = len(first) == len(rough.places)
    first.update(engine.gated_jobs([*wanted, *prospects, *(gate.awaited if gate else ())], most))
    asked = new_ids | (first & wanted)
    followed = prospects.keys() & (() if is_too_large else first | rough.running.keys())
    if newcomer and newcomer.job.deadline is not None:
        followed |= new_ids
    forecast = Forecast({}, {}, None, {})
    if asked or followed:
        from_behind = (job_id for job_id in rough.may_pass if job_id not in first)
        known = first.union(islice(from_behind, min(most, _MOST_JOBS_THAT_MAY_PASS)))
        snapshot = engine.snapshot(now, [*rough.running, *(known - new_ids)])
        in_reach = first | new_ids if gate else first
        forecast = await asyncio.to_thread(
            make_forecast, snapshot, asked, news, in_reach, with_deadlines=followed
        )
    for job_id, prospect in forecast.prospects.items():
        prospects[job_id] = prospect
        is_gated = prospect.view and prospect.view.phase is Phase.GATED
        if is_gated and prospect.is_in_time and not is_whole_queue:
            prospect.is_in_time = None  # It queues behind jobs that the forecast was not told of.

    # 3. Take the forecast as far as it holds, and the rough starts from there on.
    def best_estimate(job_id: str) -> StartEstimate:
        estimate = forecast.estimates.get(job_id) or StartEstimate()
        if estimate.start and not estimate.is_past_the_calendar:
            # A job that the forecast was not told of could take the GPUs first.
            estimate.is_rough = not (is_whole_queue or estimate.has_place_at_once)
            return estimate
        if estimate.start_at is not None:
            start_at = estimate.start_at
        elif job_id in asked and not (job_id in forecast.places or _is_booked(estimate)):
            start_at = math.inf  # The policy does not let it start.
        elif job_id in first:
            start_at = max(rough.start_of(job_id), forecast.cut_short_at or math.inf)
        else:
            start_at = rough.start_of(job_id)
        start_at = rough.open_at(job_id, start_at)
        estimate.start = None
        estimate.is_rough = start_at < math.inf
        estimate.start_at = start_at if estimate.is_rough else None
        estimate.is_open_ended |= not estimate.is_rough
        return estimate

    def best_estimates() -> dict[str, StartEstimate]:
        in_line = islice(filter(wanted.__contains__, rough.places), MOST_ESTIMATES)
        return {job_id: best_estimate(job_id) for job_id in asked.union(in_line)}

    estimates = await asyncio.to_thread(best_estimates)
    places = rough.places
    if asked and is_whole_queue:
        # The engine has no place for a job that the calendar keeps out, so those come last.
        booked = (
            each for each in places if each in rough.kept_out or _is_booked(estimates.get(each))
        )
        in_order = dict.fromkeys([*forecast.places, *booked])
        places = {job_id: place for place, job_id in enumerate(in_order, start=1)}

    # 4. Where the time limits do not tell, go by like jobs.
    open_ended = {
        job_id: estimate
        for job_id, estimate in estimates.items()
        if estimate.is_open_ended and job_id in places and job_id in rough.places
    }
    if past_waits and open_ended and (ended := await past_waits()):
        for view in await _views(engine, open_ended):
            open_ended[view.job.id].reason = view.reason
        await asyncio.to_thread(_add_like_jobs, open_ended, ended, rough, now)
    return StartEstimates(now, places, estimates, next_tasks, prospects, best_estimate)


async def forecast_fleet(engine: Engine, now: float, until: float) -> FleetForecast:
    """Say who will hold the GPUs up to a moment, within the same bounds as `estimate_starts`."""
    jobs = {job.spec.id: job for job in await _read(engine.outlines(now))}
    nodes = engine.nodes()
    bookings = engine.bookings()
    fleet = engine.snapshot(now, ())
    all_waiting = sum(count for _, count in engine.waiting())
    rough = await asyncio.to_thread(
        RoughQueue, now, jobs, engine.policy, nodes, bookings, fleet if bookings else None
    )
    is_too_large = len(nodes) + len(rough.running) > LARGEST_FLEET_FORECAST
    most = 0 if is_too_large else JOBS_FORECAST
    first = frozenset(islice(rough.places, most))
    snapshot = engine.snapshot(now, [*rough.running, *first, *engine.gated_jobs((), most)])

    def rough_runs() -> Iterable[ExpectedRun]:
        for job_id in islice(rough.places, MOST_ESTIMATES):
            job = jobs[job_id]
            start_at = rough.open_at(job_id, rough.start_of(job_id))
            if start_at < until:
                ends_at = start_at + job.time_left
                yield ExpectedRun(job_id, job.spec.team, job.spec.tier, job.gpus, start_at, ends_at)

    def forecast() -> FleetForecast:
        running = runs_under_way(snapshot)
        placed, placed_until = (running, now) if is_too_large else forecast_runs(snapshot, until)
        return FleetForecast(
            at=now,
            running=running,
            estimated=list(rough_runs()),
            waiting=len(rough.places),
            held_back=max(0, all_waiting - len(rough.places)),
            placed=placed,
            placed_until=placed_until,
            followed=first,
            bookings=bookings,
        )

    return await asyncio.to_thread(forecast)


def _index(
    outlines: list[JobOutline], job_ids: Collection[str]
) -> tuple[dict[str, JobOutline], list[str]]:
    """Return the outlines by id, and those of the ids that may have a deadline."""
    jobs = {job.spec.id: job for job in outlines}
    return jobs, [each for each in job_ids if each not in jobs or jobs[each].spec.deadline]


def _is_booked(estimate: StartEstimate | None) -> bool:
    return estimate is not None and isinstance(estimate.reason, Booked)


async def _read(unread: Iterable[T]) -> list[T]:
    """Read from the engine a little at a time, so that it is not held up."""
    found: list[T] = []
    unread = iter(unread)
    while some := list(islice(unread, _JOBS_READ_AT_ONCE)):
        found += some
        await asyncio.sleep(0)
    return found


async def _views(engine: Engine, job_ids: Iterable[str]) -> list[JobView]:
    return list(filter(None, await _read(map(engine.job, job_ids))))


def _add_like_jobs(
    estimates: dict[str, StartEstimate], ended: Sequence[Wait], rough: RoughQueue, now: float
) -> None:
    """Give a range only where it adds to the estimate, and nothing is known to stand against it."""
    going_on = rough.waits_so_far()
    like_jobs = LikeJobs(ended, list(going_on.values()))
    for job_id, estimate in estimates.items():
        if isinstance(estimate.reason, Booked | OverBudget) or job_id in rough.kept_out:
            continue
        if found := like_jobs.range_for(going_on[job_id]):
            by = now + found["within"]
            if by < (estimate.start_at or math.inf) and rough.open_at(job_id, by) == by:
                estimate.like_jobs = found


def start_estimate_report(made: StartEstimates, job_id: str) -> StartEstimateStatus:
    estimate = made.estimate_of(job_id)
    victims = estimate.victims if estimate.start else {}
    report: StartEstimateStatus = {
        "place": made.places.get(made.next_tasks.get(job_id, job_id)),
        "waiting": len(made.places),
        "start_at": estimate.start_at,
        "giving_way": [
            {"id": victim, "reason": reason_report(reason, made.at)}
            for victim, reason in victims.items()
        ],
    }
    if estimate.is_rough:
        report["rough"] = True
    if estimate.like_jobs:
        report["like_jobs"] = estimate.like_jobs
    if verdict := made.verdict_on(job_id):
        report["deadline"] = verdict
    return report
