"""This module reads Giveway's own ledger as a history.

The ledger has a row for each run of a job or pod. Rows are grouped into attempts, and attempts into
jobs. A job's duration is the length of all its attempts, less the work that was redone. Its
measured use is that of its attempts laid end to end, without that work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from giveway._model.job import Checkpointing
from giveway._model.resources import WHOLE
from giveway._model.use import SHORTEST_LULL, RunUse, Stretch, excerpt, use_together
from giveway._protocol.units import show_duration
from giveway._service.monitoring import EXTERNAL
from giveway._sources.history.pods import as_share_or_whole
from giveway._sources.records import (
    NO_GPU,
    History,
    HistoryRecord,
    JobMetadata,
    MeasuredUse,
    RecordedRequest,
)
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import runs_since, stretches_since
from giveway._store.ledger.rows import LATER_PART

_LIMITS_OF_THE_LEDGER = (
    "The ledger has only the jobs that started, and does not have their CPUs or memory. A job "
    "keeps the size of its first run, and its real saves and restarts count as work. No "
    "PodDisruptionBudget applies. Work that Giveway neither started nor shadowed is never "
    "preempted or reclaimed."
)
_LIMITS_OF_SHADOWING = (
    "The pods that shadow mode watched are replayed as Giveway's, in the tiers that it gave them. "
    "Each is a job of its own, even if it was in a gang. Services among them are never preempted."
)
_LIMITS_OF_ITS_USE = (
    f"In the ledger, a lull of under {show_duration(SHORTEST_LULL)} between busy times counts as "
    "busy. A job on a shared card was as busy as the card."
)
_INTERRUPTIONS = ("preempted", "calendar")


class _Owner(NamedTuple):
    """This identifies a job across its attempts, though its pods come back under other names."""

    source: str
    key: str
    submitted_at: float


@dataclass(slots=True)
class _Attempt:
    """An attempt is one run of a job, or the runs of a gang's pods that started together."""

    job: str
    owner: _Owner
    number: int
    metadata: JobMetadata
    arrival: float
    start: float
    end: float = 0
    held: float = 0
    """The GPU-seconds that it held."""
    lost: float = 0
    """The GPU-seconds of its work that were not saved."""
    was_preempted: bool = False
    was_interrupted: bool = False
    """Whether it was preempted, or had to give way to the calendar."""
    time_limit: float | None = None
    deadline: float | None = None
    promotion: tuple[str, str] | None = None
    """The tier that it came in, and the one to which its deadline could take it."""
    is_running: bool = False
    was_reclaimed: bool = False
    was_shadowed: bool = False
    gpu_memory: int = 0
    use: list[RunUse] = field(default_factory=list)
    requests: dict[str, RecordedRequest] = field(default_factory=dict)
    """One for each pod, though a pod that shares a claim may have several runs."""

    @property
    def pods(self) -> list[RecordedRequest]:
        return list(self.requests.values())

    @property
    def gpus(self) -> float:
        return sum(pod.gpus for pod in self.pods)

    def add_run(self, run: Any, stretches: Sequence[Stretch]) -> None:
        gpus = sum(run.gpus.values()) / WHOLE
        models = tuple(filter(None, run.gpus))
        pod = run.key.partition(LATER_PART)[0]
        self.requests[pod] = RecordedRequest(as_share_or_whole(gpus), models=models)
        end = max(run.started_at, run.ended_at or run.counted_until)
        seconds = end - run.started_at
        self.end = max(self.end, end)
        self.held += gpus * seconds
        self.lost += gpus * min(run.redone, seconds)
        if run.ending == "preempted":
            self.was_preempted = True
        if run.ending in _INTERRUPTIONS:
            self.was_interrupted = True
        if run.ending == "reclaimed":
            self.was_reclaimed = True
        self.gpu_memory = max(self.gpu_memory, run.gpu_memory or 0)
        self.use.append(RunUse(run.started_at, end, stretches))
        self.time_limit = run.time_limit
        self.deadline = run.deadline
        if run.escalate_to:
            was_promoted = run.tier == run.escalate_to and run.earlier_tier
            self.promotion = (run.earlier_tier if was_promoted else run.tier, run.escalate_to)
        if run.ended_at is None:
            self.is_running = True


def read_ledger(ledger: Ledger, since: float) -> History:
    """Return the jobs that ran at or after the Unix time `since`."""
    history = History(ledger.name, "Giveway's ledger")
    history.knows_preemptions = True
    history.knows_redone = True
    jobs = _group_into_jobs(_read_attempts(ledger, since, history))
    for attempts in jobs:
        history.add(_record_of(attempts))
    if running := sum(attempts[-1].is_running for attempts in jobs):
        history.assumptions.append(
            f"Jobs that are still running ({running:,}) are taken to end now."
        )
    history.extend_limits_to_durations()
    history.assumptions.append(_LIMITS_OF_THE_LEDGER)
    if any(attempts[-1].was_shadowed for attempts in jobs):
        history.assumptions.append(_LIMITS_OF_SHADOWING)
    if any(record.use for record in history.records):
        history.assumptions.append(_LIMITS_OF_ITS_USE)
    return history.finish(is_dated=True, advice_if_empty="Run some under 'giveway serve' first.")


def _read_attempts(ledger: Ledger, since: float, history: History) -> list[_Attempt]:
    """Return the attempts in order of their start. Runs with no GPU are counted as skipped."""
    attempts: dict[tuple[object, ...], _Attempt] = {}
    # Equal metadata is kept once, which saves memory over a long ledger.
    interned: dict[JobMetadata, JobMetadata] = {}
    stretches = stretches_since(ledger, since)
    for run in runs_since(ledger, since):
        if not sum(run.gpus.values()):
            history.skipped.add(NO_GPU, run.job)
            continue
        key = (run.source, run.job, run.submitted_at, run.attempt)
        if key not in attempts:
            metadata = _metadata_of(run)
            attempts[key] = _Attempt(
                job=run.job,
                owner=_Owner(run.source, run.kin, run.submitted_at),
                number=run.attempt,
                metadata=interned.setdefault(metadata, metadata),
                arrival=run.started_at - (run.waited or 0),
                start=run.started_at,
                was_shadowed=bool(run.shadow_tier),
            )
        attempts[key].add_run(run, stretches.get(run.key, ()) if _tier_of(run) else ())
    return list(attempts.values())


def _tier_of(run: Any) -> str:
    """Return "" for work that is not Giveway's to schedule, even in a replay."""
    return str((run.shadow_tier or "") if run.tier == EXTERNAL else run.tier)


def _metadata_of(run: Any) -> JobMetadata:
    tier = _tier_of(run)
    return JobMetadata(
        team=run.team,
        user=run.user,
        tier=tier,
        checkpointing=Checkpointing.parse(run.checkpoint),
        preemptible=bool(tier) and not (run.shadow_tier and run.serving),
        serving=bool(run.serving),
    )


def _group_into_jobs(attempts: list[_Attempt]) -> list[list[_Attempt]]:
    """Return each job as its attempts.

    An attempt continues a job of the same owner whose previous attempt has ended. If there are
    several such jobs, one with its id is preferred, and then one that was interrupted.
    """
    jobs: list[list[_Attempt]] = []
    # The jobs so far, by their owner and the number that their next attempt would have.
    continuable: dict[tuple[_Owner, int], list[list[_Attempt]]] = {}
    for attempt in attempts:
        candidates = continuable.get((attempt.owner, attempt.number), [])
        ended = [job for job in candidates if job[-1].end <= attempt.start + 1]
        if ended:
            job = max(ended, key=lambda job: (job[-1].job == attempt.job, job[-1].was_interrupted))
            candidates.remove(job)
            job.append(attempt)
        else:
            job = [attempt]
            jobs.append(job)
        continuable.setdefault((attempt.owner, attempt.number + 1), []).append(job)
    return jobs


def _record_of(attempts: list[_Attempt]) -> HistoryRecord:
    first = attempts[0]
    # What the last attempt lost was never done again.
    redone = sum(attempt.lost for attempt in attempts[:-1]) / first.gpus
    record = HistoryRecord(
        id=first.job,
        line=0,
        metadata=attempts[-1].metadata,
        request=_request_of(first),
        submit=first.arrival,
        duration=sum(attempt.held for attempt in attempts) / first.gpus - redone,
        start=first.start,
        preemptions=sum(attempt.was_preempted for attempt in attempts),
        redone=redone,
        use=_use_of(attempts),
        gpu_memory=first.gpu_memory,
    )
    _add_limit_and_deadline(record, attempts)
    if len(attempts) > 1:
        record.spans = tuple(
            (attempt.start - first.start, attempt.end - first.start) for attempt in attempts
        )
    return record


def _use_of(attempts: list[_Attempt]) -> MeasuredUse | None:
    stretches: list[Stretch] = []
    position = 0.0
    for attempt in attempts:
        lost = 0 if attempt is attempts[-1] else attempt.lost
        length = (attempt.held - lost) / attempts[0].gpus
        if any(run.stretches for run in attempt.use):
            together = use_together(attempt.use)
            stretches += excerpt(together, attempt.start, attempt.start + length, to=position)
        position += length
    reclaims = sum(attempt.was_reclaimed for attempt in attempts)
    return MeasuredUse.of(stretches, reclaims=reclaims, ends_in_reclaim=attempts[-1].was_reclaimed)


def _add_limit_and_deadline(record: HistoryRecord, attempts: list[_Attempt]) -> None:
    last = attempts[-1]
    if last.time_limit is None:
        return
    record.time_limit = last.time_limit
    record.deadline = last.deadline
    promotion = next((attempt.promotion for attempt in attempts if attempt.promotion), None)
    if promotion and last.deadline is not None:
        tier, record.escalate_to = promotion
        record.metadata = record.metadata._replace(tier=tier)


def _request_of(attempt: _Attempt) -> RecordedRequest:
    if len(attempt.pods) == 1:
        return attempt.pods[0]
    return RecordedRequest(
        attempt.gpus,
        models=tuple(sorted({model for pod in attempt.pods for model in pod.models})),
        pods=tuple(sorted(RecordedRequest(pod.gpus) for pod in attempt.pods)),
    )
