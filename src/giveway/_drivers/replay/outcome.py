"""This module sums up what happened to a history's jobs, in a replay or in reality."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from giveway._drivers.replay.calendar_metrics import CalendarMetrics
from giveway._drivers.replay.idle_metrics import IdleMetrics, idle_in_reality, idle_of_replay
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.sim_job import PREEMPTED, RUNNING, SimJob
from giveway._drivers.replay.step_function import Numbers, Span, StepFunction
from giveway._model.resources import WHOLE
from giveway._sources.records import FleetSpec, History, HistoryRecord

_NEGLIGIBLE_LEAD = 0.05
"""The incomplete start of an export is kept if it is at most this fraction of the period."""

_Run = tuple[float, float]
"""When a run starts and ends."""


class ScheduleOutcome(NamedTuple):
    """This is what happened to the jobs under one scheduler. None means that it is not known."""

    delays: Numbers
    """Each job's delay in seconds, in the scenario's order. It is NaN if it did not end."""
    never_started: int
    held: StepFunction
    """The GPUs that running jobs held."""
    waiting: StepFunction
    """The GPUs that waiting jobs asked for."""
    held_at_end: float
    fragmented: StepFunction | None
    """The free GPUs on nodes that were partly in use."""
    preemptions: list[int] | None
    """How often each job was preempted."""
    redone: float | None
    """The GPU-seconds of work that had to be done again."""
    calendar: CalendarMetrics | None = None
    """None if there are no deadlines or reservations, and no job passes its time limit."""
    idle: IdleMetrics | None = None
    """None if the history has no measured use."""


def outcome_of_replay(jobs: Sequence[SimJob], fleet: FleetSpec) -> ScheduleOutcome:
    with_gpus = [(sim, sim.job.request.gpus / WHOLE) for sim in jobs]
    delays = (sim.delay for sim in jobs)
    held = array("d")
    waiting = array("d")
    preemptions = []
    for sim, gpus in with_gpus:
        waiting_since = sim.job.submitted_at
        preempted = 0
        for run in sim.runs:
            waiting.extend((waiting_since, run.start, gpus))
            held.extend((run.start, run.end, gpus))
            waiting_since = run.back_at or run.end
            preempted += run.outcome is PREEMPTED
        if sim.last_outcome is not RUNNING and not sim.has_ended:  # It still waited at the end.
            waiting.extend((waiting_since, math.inf, gpus))
        preemptions.append(preempted)
    return ScheduleOutcome(
        delays=np.array([math.nan if delay is None else delay for delay in delays]),
        never_started=sum(not sim.runs for sim in jobs),
        held=StepFunction.of_flat_spans(held),
        waiting=StepFunction.of_flat_spans(waiting),
        held_at_end=sum(gpus for sim, gpus in with_gpus if sim.last_outcome is RUNNING),
        fragmented=_free_on_nodes_in_use(jobs, fleet),
        preemptions=preemptions,
        redone=sum(gpus * sim.redone for sim, gpus in with_gpus),
        idle=idle_of_replay(jobs),
    )


def actual_outcome(scenario: Scenario, history: History, until: float) -> ScheduleOutcome:
    """Return what really happened up to `until`, as the history records it."""
    records = [traced.record for traced in scenario.jobs]
    with_gpus = [(traced.record, traced.job.request.gpus / WHOLE) for traced in scenario.jobs]
    held = StepFunction.of_spans(
        (start, end, gpus) for record, gpus in with_gpus for start, end in actual_runs(record)
    )
    waiting = StepFunction.of_spans(
        span
        for record, gpus in with_gpus
        for span in _waits(record.submit, actual_runs(record), gpus)
    )
    # A record does not say when its job was preempted, so that may have been after `until`.
    is_settled = not any(
        record.preemptions and math.isnan(_actual_delay(record, until)) for record in records
    )
    preemptions = None
    if history.knows_preemptions and is_settled:
        preemptions = [record.preemptions for record in records]
    redone = None
    if history.knows_redone and is_settled:
        redone = sum(gpus * record.redone for record, gpus in with_gpus)
    delays = np.array([_actual_delay(record, until) for record in records])
    return ScheduleOutcome(
        delays=delays,
        never_started=sum((record.start or 0) > until for record in records),
        held=held,
        waiting=waiting,
        held_at_end=float(held.at(np.array([until]))[0]),
        fragmented=None,
        preemptions=preemptions,
        redone=redone,
        idle=idle_in_reality(scenario, ~np.isnan(delays)),
    )


def actual_runs(record: HistoryRecord) -> list[_Run]:
    """Return when a job really ran. If its start is unknown, it is taken not to have waited."""
    start = record.submit if record.start is None else record.start
    offsets = record.spans or [(0, record.duration)]
    return [(start + begin, start + end) for begin, end in offsets]


def measured_period(
    records: Sequence[HistoryRecord], until: float = math.inf, *, is_excerpt: bool
) -> tuple[float, float]:
    """Return the period over which these jobs' use of GPUs is averaged.

    It ends at the last arrival, since any cluster empties after that. In case the jobs all arrive
    at once, it lasts at least until half of them could have ended.
    """
    half_could_end = float(np.median([record.submit + record.duration for record in records]))
    start = records[0].submit
    end = min(until, max(records[-1].submit, half_could_end))
    if is_excerpt:
        # Before its first job ends, an export has only the few long jobs that reach into it.
        first_end = min(actual_runs(record)[-1][1] for record in records)
        median_arrival = records[(len(records) - 1) // 2].submit
        complete_from = min(first_end, median_arrival)
        length = end - start
        if length * _NEGLIGIBLE_LEAD < complete_from - start < length:
            start = complete_from
    return start, max(start + 1, end)


def _waits(submit: float, runs: Iterable[_Run], gpus: float) -> Iterator[Span]:
    """Yield the wait before each of a job's runs."""
    waiting_since = submit
    for start, end in runs:
        yield waiting_since, start, gpus
        waiting_since = end


def _actual_delay(record: HistoryRecord, until: float) -> float:
    runs = actual_runs(record)
    _, finished_at = runs[-1]
    if finished_at > until:
        return math.nan
    waited = sum(max(0, end - start) for start, end, _ in _waits(record.submit, runs, 0))
    return waited + record.redone


def _free_on_nodes_in_use(jobs: Sequence[SimJob], fleet: FleetSpec) -> StepFunction:
    spans_by_node = {node.name: array("d") for node in fleet.nodes}
    for sim in jobs:
        for run in sim.runs:
            for binding in run.placement:
                spans_by_node[binding.node].extend((run.start, run.end, binding.task.gpus / WHOLE))
    free_spans = [np.empty((0, 3))]
    for node in fleet.nodes:
        if spans := spans_by_node[node.name]:
            times, held = StepFunction.of_flat_spans(spans)
            free = np.where(held > 0, len(node.devices) - held, 0)[:-1]
            free_spans.append(np.column_stack([times[:-1], times[1:], free])[free > 0])
    return StepFunction.of_flat_spans(np.concatenate(free_spans))
