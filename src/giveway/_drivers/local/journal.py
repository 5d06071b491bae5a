"""Turning decisions into records, and keeping the records of live jobs at hand."""

from collections import Counter
from collections.abc import Callable
from typing import assert_never, cast

from giveway._model import decisions
from giveway._model.checkpoints import CheckpointStats
from giveway._model.events import CheckpointStatsChanged, Stopping
from giveway._model.job import Outcome, QuotaClass
from giveway._model.reasons import AnyReason, Preempted
from giveway._model.resources import Placement
from giveway._store.job_store import JobStore
from giveway._store.records import DecisionRecord, JobRecord, JobState, KeyValue, Record, RunRecord


class Journal:
    """Changes gather in memory until `flush` writes them in one transaction."""

    def __init__(self, store: JobStore, devices_of: Callable[[Placement], list[str]]) -> None:
        self.store = store
        self._devices_of = devices_of
        self.jobs = {record.id: record for record in store.live_jobs()}
        self.runs = {
            record.id: store.runs_of(record.id)[-1]
            for record in self.jobs.values()
            if record.state is not JobState.WAITING
        }
        self.live_jobs_of = Counter(record.spec.user for record in self.jobs.values())
        self._unwritten: dict[int | str, Record] = {}

    def find(self, job_id: str) -> JobRecord | None:
        return self.jobs.get(job_id) or self.store.job(job_id)

    def accept(self, record: JobRecord) -> None:
        """Written at once and alone: if that fails, the job is refused and nothing knows of it."""
        self.store.write([record])
        self.jobs[record.id] = record
        self.live_jobs_of[record.spec.user] += 1

    def changed(self, *records: Record) -> None:
        for record in records:
            self._unwritten[record.name if isinstance(record, KeyValue) else id(record)] = record

    def flush(self) -> None:
        if not self._unwritten:
            return
        self.store.write(self._unwritten.values())
        for record in self._unwritten.values():
            if isinstance(record, JobRecord) and record.ended_at is not None:
                del self.jobs[record.id]
                self.live_jobs_of[record.spec.user] -= 1
        self._unwritten.clear()

    def run_ended(self, job_id: str, at: float, exit_code: int | None, interrupted: bool) -> None:
        job, run = self.jobs[job_id], self.runs.pop(job_id)
        run.ended_at, run.interrupted = max(at, run.started_at), interrupted
        run.exit_code = exit_code
        job.exit_code = None if interrupted else exit_code
        self.changed(job, run)

    def saw(self, job_id: str, saving: CheckpointStats) -> list[CheckpointStatsChanged]:
        """The event for the engine, if this is news."""
        job = self.jobs[job_id]
        if job.saving == saving:
            return []
        job.saving = saving
        self.changed(job)
        return [CheckpointStatsChanged(job_id, saving)]

    def note(self, decision: decisions.Decision, now: float) -> None:
        job = self.jobs[decision.job_id]
        job.reason = cast(AnyReason, decision.reason)
        action = decisions.ACTIONS[type(decision)]
        self.changed(job, DecisionRecord(at=now, job_id=job.id, action=action, reason=job.reason))
        match decision:
            case decisions.Start(_, reason, attempt, placement):
                job.state, job.attempts = JobState.RUNNING, attempt
                self.runs[job.id] = RunRecord(
                    job_id=job.id,
                    attempt=attempt,
                    placement=placement,
                    devices=self._devices_of(placement),
                    protected=reason.quota_class is QuotaClass.PROTECTED,
                    overdue=reason.starving,
                    started_at=now,
                )
            case decisions.Protect():
                self.runs[job.id].protected = True
            case decisions.GiveNotice(_, reason, deadline):
                job.state, self.runs[job.id].stopping = (
                    JobState.STOPPING,
                    Stopping(reason, deadline),
                )
            case decisions.CancelEviction():
                job.state, self.runs[job.id].stopping = JobState.RUNNING, None
                self.runs[job.id].protected = False
            case decisions.Stop(_, reason):
                job.state, self.runs[job.id].stopping = JobState.STOPPING, Stopping(reason, now)
            case decisions.Requeue(_, reason):
                job.state, job.waiting_since = JobState.WAITING, now
                job.preemptions += isinstance(reason, Preempted)
            case decisions.Finish(_, reason, outcome):
                job.preemptions += isinstance(reason, Preempted)
                job.state, job.ended_at = _final_state(outcome, job.exit_code), now
                job.environment = None
            case decisions.Wait() | decisions.MarkIdle():
                pass
            case _:
                assert_never(decision)
        if job.id in self.runs:
            self.changed(self.runs[job.id])


def _final_state(outcome: Outcome, exit_code: int | None) -> JobState:
    if outcome is Outcome.FINISHED:
        return JobState.DONE if exit_code == 0 else JobState.FAILED
    return JobState(outcome.value)
