"""This module estimates when jobs will start, without holding up the scheduler."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import Engine, JobOutline
from giveway._model.events import Event, Submitted
from giveway._model.resources import DeviceState, Node
from giveway._policy.schema import Policy
from giveway._protocol.status import StartEstimateStatus
from giveway._service.reports import reason_report
from giveway._service.start_estimates.forecast import Forecast, StartEstimate, make_forecast
from giveway._service.start_estimates.rough import rough_waits

JOBS_FORECAST = 100
"""The most waiting jobs that the second engine is told of."""
LARGEST_FLEET_FORECAST = 3000
"""With more nodes and running jobs than this, even setting up the second engine takes too long."""
_JOBS_READ_AT_ONCE = 500


class StartEstimates(NamedTuple):
    """StartEstimates holds the present order of the queue, and estimates for some of its jobs."""

    at: float
    places: dict[str, int]
    """Each waiting job's place in the queue, from 1."""
    estimate_of: Callable[[str], StartEstimate]
    next_tasks: dict[str, str]
    """The task that stands for each sweep, if the sweep has one in the queue."""


async def estimate_starts(
    engine: Engine, now: float, job_ids: Collection[str], news: Sequence[Event] = ()
) -> StartEstimates:
    """Estimate these jobs' starts, as if `news` had submitted one more. Scheduling goes on."""
    # A new sweep starts when its first task would, which is like any new job.
    news = [replace(each, sweep=None) if isinstance(each, Submitted) else each for each in news]
    newcomer = next((event for event in news if isinstance(event, Submitted)), None)
    gate = newcomer.gate if newcomer and newcomer.gate and not newcomer.gate.is_open(now) else None
    new_job = newcomer.job if newcomer and not gate else None
    if next_tasks := engine.next_tasks():
        job_ids = dict.fromkeys(next_tasks.get(job_id, job_id) for job_id in job_ids)

    # 1. Read the jobs a few at a time, and work out a rough order and rough starts.
    jobs: list[JobOutline] = []
    unread = engine.outlines(now, new_job)
    while some := list(islice(unread, _JOBS_READ_AT_ONCE)):
        jobs += some
        await asyncio.sleep(0)
    nodes = engine.nodes()
    rough = await asyncio.to_thread(_Rough, jobs, engine.policy, nodes, job_ids)

    # 2. Forecast the first jobs in line. A new job is always tried, since it may start at once.
    is_too_large = len(nodes) + len(rough.running) > LARGEST_FLEET_FORECAST
    first = set(islice(rough.places, 0 if is_too_large else JOBS_FORECAST))
    is_whole_queue = len(first) == len(rough.places)
    new_ids = {newcomer.job.id} if newcomer else set()
    awaited = gate.awaited if gate else ()
    first.update(engine.gated_jobs([*job_ids, *awaited], 0 if is_too_large else JOBS_FORECAST))
    asked = new_ids.union(job_id for job_id in first if job_id in job_ids)
    forecast = Forecast({}, {}, None)
    if asked:
        snapshot = engine.snapshot(now, [*rough.running, *(first - new_ids)])
        in_reach = first | new_ids if gate else first
        forecast = await asyncio.to_thread(make_forecast, snapshot, asked, news, in_reach)

    # 3. Take the forecast as far as it holds, and the rough starts from there on.
    def best_estimate(job_id: str) -> StartEstimate:
        job_id = next_tasks.get(job_id, job_id)
        estimate = forecast.estimates.get(job_id) or StartEstimate()
        if estimate.start:
            # A job that the forecast was not told of could take the GPUs first.
            estimate.is_rough = not (is_whole_queue or estimate.has_place_at_once)
            return estimate
        start_at = now + rough.waits.get(job_id, math.inf)
        if job_id in asked and job_id not in forecast.places:
            start_at = math.inf  # The policy does not let it start.
        elif job_id in first:
            start_at = max(start_at, forecast.cut_short_at or math.inf)
        if start_at < math.inf:
            estimate.start_at = start_at
            estimate.is_rough = True
        return estimate

    places = forecast.places if asked and is_whole_queue else rough.places
    return StartEstimates(now, places, best_estimate, next_tasks)


class _Rough:
    """A _Rough holds every waiting job's rough place, and the rough waits of those asked about."""

    def __init__(
        self, jobs: list[JobOutline], policy: Policy, nodes: list[Node], job_ids: Collection[str]
    ) -> None:
        capacity: Counter[str] = Counter()
        for node in nodes:
            for device in node.devices:
                if device.state is DeviceState.OPEN:
                    capacity[device.model] += device.slice.size
        every_model = frozenset(capacity)
        in_order = rough_waits(jobs, policy, capacity, every_model)
        self.places = {job_id: place for place, job_id in enumerate(in_order, start=1)}
        self.running = [job.spec.id for job in jobs if job.is_running]
        self.waits: dict[str, float] = {}
        by_models = {every_model: in_order}
        for job in jobs:
            # CPUs and memory are not modelled, so nothing can be said of a job with no GPUs.
            if job.spec.id in job_ids and job.gpus and not job.is_running:
                if job.models not in by_models:
                    by_models[job.models] = rough_waits(jobs, policy, capacity, job.models)
                self.waits[job.spec.id] = by_models[job.models][job.spec.id]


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
    return report
