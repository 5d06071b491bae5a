"""Giveway's own ledger as a history. A job's runs are joined, less the work that was redone."""

from dataclasses import dataclass, field
from typing import Any

from giveway._model.job import Checkpointing
from giveway._model.resources import WHOLE
from giveway._protocol.units import count_of
from giveway._service.monitoring import EXTERNAL
from giveway._sources.history.pods import as_share_or_whole
from giveway._sources.records import NO_GPU, History, HistoryRecord, JobMetadata, RecordedRequest
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import runs_since


@dataclass(slots=True)
class _Attempt:
    """The runs of a gang's pods, or one run."""

    job: str
    kin: tuple[str, str, float]
    number: int
    marks: JobMetadata
    arrival: float
    start: float
    end: float = 0
    held: float = 0
    redone: float = 0
    was_preempted: bool = False
    is_running: bool = False
    pods: list[RecordedRequest] = field(default_factory=list)

    @property
    def gpus(self) -> float:
        return sum(pod.gpus for pod in self.pods)

    def take(self, run: Any) -> None:
        gpus = sum(run.gpus.values()) / WHOLE
        end = max(run.started_at, run.ended_at or run.counted_until)
        self.pods.append(
            RecordedRequest(as_share_or_whole(gpus), models=tuple(filter(None, run.gpus)))
        )
        self.end, self.held = max(self.end, end), self.held + gpus * (end - run.started_at)
        self.redone += gpus * min(run.redone, end - run.started_at)
        self.was_preempted |= run.ending == "preempted"
        self.is_running |= run.ended_at is None


def read_ledger(ledger: Ledger, since: float) -> History:
    history = History(ledger.name, "Giveway's ledger")
    history.knows_preemptions = history.knows_redone = True
    attempts: dict[tuple[object, ...], _Attempt] = {}
    shared: dict[JobMetadata, JobMetadata] = {}
    for run in runs_since(ledger, since):
        if not sum(run.gpus.values()):
            history.skipped.add(NO_GPU, run.job)
            continue
        key = (run.source, run.job, run.submitted_at, run.attempt)
        if key not in attempts:
            is_outside, habit = run.tier == EXTERNAL, Checkpointing.parse(run.checkpoint)
            tier = "" if is_outside else run.tier
            marks = JobMetadata(
                run.team, run.user, tier, checkpointing=habit, preemptible=not is_outside
            )
            kin, arrival = (
                (run.source, run.kin, run.submitted_at),
                run.started_at - (run.waited or 0),
            )
            marks = shared.setdefault(marks, marks)
            attempts[key] = _Attempt(run.job, kin, run.attempt, marks, arrival, run.started_at)
        attempts[key].take(run)
    jobs = _joined(list(attempts.values()))
    for own in jobs:
        history.add(_record(own))
    if running := sum(own[-1].is_running for own in jobs):
        history.assumptions.append(
            f"{count_of(running, 'job')} still ran, and counted as ending now."
        )
    history.assumptions.append(
        "The ledger has only jobs that started, and not their CPUs or memory. A job keeps the size "
        "of its first run, and its real saves and restarts count as work. No other scheduler's "
        "pod is preempted."
    )
    return history.finish(is_dated=True, advice_if_empty="Run some under 'giveway serve' first.")


def _joined(attempts: list[_Attempt]) -> list[list[_Attempt]]:
    """A pod comes back under another name, but with its kin and its first submission."""
    jobs: list[list[_Attempt]] = []
    may_go_on: dict[tuple[object, ...], list[list[_Attempt]]] = {}
    for attempt in attempts:
        before = may_go_on.get((attempt.kin, attempt.number), [])
        before = [own for own in before if own[-1].end <= attempt.start + 1]
        own = min(before, key=lambda own: not own[-1].was_preempted, default=[])
        if own:
            may_go_on[attempt.kin, attempt.number].remove(own)
        else:
            jobs.append(own)
        own.append(attempt)
        may_go_on.setdefault((attempt.kin, attempt.number + 1), []).append(own)
    return jobs


def _record(attempts: list[_Attempt]) -> HistoryRecord:
    first = attempts[0]
    need = first.pods[0]
    if len(first.pods) > 1:
        models = tuple(sorted({model for pod in first.pods for model in pod.models}))
        need = RecordedRequest(
            first.gpus,
            models=models,
            pods=tuple(sorted(RecordedRequest(p.gpus) for p in first.pods)),
        )
    # What the last run lost was never done again.
    redone = sum(each.redone for each in attempts[:-1]) / first.gpus
    duration = sum(each.held for each in attempts) / first.gpus - redone
    record = HistoryRecord(
        first.job, 0, attempts[-1].marks, need, first.arrival, duration, first.start
    )
    record.preemptions, record.redone = sum(each.was_preempted for each in attempts), redone
    if len(attempts) > 1:
        record.spans = tuple(
            (each.start - first.start, each.end - first.start) for each in attempts
        )
    return record
