"""What became of a history's jobs, in a replay or in fact."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.simulation import RunOutcome, SimJob
from giveway._drivers.replay.step_function import Numbers, StepFunction
from giveway._model.resources import WHOLE
from giveway._sources.records import FleetSpec, History, HistoryRecord

_SLIGHT_LEAD = 0.05

_Span = tuple[float, float, float]


class ScheduleOutcome(NamedTuple):
    """Levels are in GPUs, and `redone` in GPU-seconds. What is None is not known.

    A job that did not finish has a delay of NaN. `scattered` are free GPUs on nodes in use.
    """

    delays: Numbers
    never_started: int
    held: StepFunction
    waiting: StepFunction
    held_at_end: float
    scattered: StepFunction | None
    preemptions: list[int] | None
    redone: float | None


def _waits(submit: float, runs: Iterable[tuple[float, float]], gpus: float) -> Iterator[_Span]:
    for start, end in runs:
        yield submit, start, gpus
        submit = end


def outcome_of_replay(jobs: Sequence[SimJob], fleet: FleetSpec) -> ScheduleOutcome:
    sized = [(played, played.job.request.gpus / WHOLE) for played in jobs]

    def runs(played: SimJob) -> list[tuple[float, float]]:
        still_waits = not played.runs or played.runs[-1].outcome is RunOutcome.PREEMPTED
        return [(run.start, run.end) for run in played.runs] + [(math.inf,) * 2] * still_waits

    return ScheduleOutcome(
        delays=np.array([math.nan if (delay := p.delay) is None else delay for p in jobs]),
        never_started=sum(not played.runs for played in jobs),
        held=StepFunction.of_spans(
            (run.start, run.end, gpus) for p, gpus in sized for run in p.runs
        ),
        waiting=StepFunction.of_spans(
            span for p, gpus in sized for span in _waits(p.job.submitted_at, runs(p), gpus)
        ),
        held_at_end=sum(
            gpus for p, gpus in sized if p.runs and p.runs[-1].outcome is RunOutcome.RUNNING
        ),
        scattered=StepFunction.of_spans(_scattered(jobs, fleet)),
        preemptions=[sum(run.outcome is RunOutcome.PREEMPTED for run in p.runs) for p in jobs],
        redone=sum(gpus * played.redone for played, gpus in sized),
    )


def _scattered(jobs: Sequence[SimJob], fleet: FleetSpec) -> Iterator[_Span]:
    by_node: dict[str, list[_Span]] = defaultdict(list)
    for run in (run for played in jobs for run in played.runs):
        for spot in run.placement:
            by_node[spot.node].append((run.start, run.end, spot.task.gpus / WHOLE))
    for node in (node for node in fleet.nodes if node.name in by_node):
        times, held = StepFunction.of_spans(by_node[node.name])
        free = np.where(held > 0, len(node.devices) - held, 0)[:-1]
        yield from zip(*(each[free > 0] for each in (times[:-1], times[1:], free)), strict=True)


def actual_runs(record: HistoryRecord) -> list[tuple[float, float]]:
    """As it ran, or else as it would have with no wait."""
    start = record.submit if record.start is None else record.start
    return [(start + a, start + b) for a, b in record.spans or [(0, record.duration)]]


def actual_outcome(scenario: Scenario, history: History, until: float) -> ScheduleOutcome:
    sized = [(record, job.request.gpus / WHOLE) for job, record, _ in scenario.jobs]

    def delay(record: HistoryRecord) -> float:
        runs = actual_runs(record)
        waited = sum(max(0, end - start) for start, end, _ in _waits(record.submit, runs, 0))
        return waited + record.redone if runs[-1][1] <= until else math.nan

    held = StepFunction.of_spans(
        (*run, gpus) for record, gpus in sized for run in actual_runs(record)
    )
    return ScheduleOutcome(
        delays=np.array([delay(record) for record, _ in sized]),
        never_started=sum((record.start or 0) > until for record, _ in sized),
        held=held,
        waiting=StepFunction.of_spans(
            span
            for record, gpus in sized
            for span in _waits(record.submit, actual_runs(record), gpus)
        ),
        held_at_end=float(held.at(np.array([until]))[0]),
        scattered=None,
        preemptions=[r.preemptions for r, _ in sized] if history.knows_preemptions else None,
        redone=sum(gpus * r.redone for r, gpus in sized) if history.knows_redone else None,
    )


def measured_period(history: History, until: float = math.inf) -> tuple[float, float]:
    """While jobs arrive, since afterwards any cluster drains; or until half could have ended."""
    records = history.records
    half_done = float(np.median([record.submit + record.duration for record in records]))
    since, end = records[0].submit, min(until, max(records[-1].submit, half_done))
    if history.is_excerpt:
        # Of the time before its first end, an excerpt has only a few long jobs.
        first_end = min(actual_runs(record)[-1][1] for record in records)
        whole_from = min(first_end, records[(len(records) - 1) // 2].submit)
        since = (
            whole_from if (end - since) * _SLIGHT_LEAD < whole_from - since < end - since else since
        )
    return since, max(since + 1, end)
