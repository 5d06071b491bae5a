"""This module applies decisions to jobs' records, and writes those to the job store."""

from collections import Counter
from collections.abc import Callable
from typing import assert_never, cast

from msgspec.structs import replace

from giveway._model import decisions
from giveway._model.checkpoints import CheckpointStats
from giveway._model.events import Stopping
from giveway._model.job import Outcome, QuotaClass
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason, Exited
from giveway._model.resources import Placement
from giveway._store.job_store import JobStore
from giveway._store.records import DecisionRecord, JobRecord, JobState, KeyValue, Record, RunRecord


class Journal:
    """The journal holds live jobs' records in memory. `flush` writes changes in one transaction."""

    def __init__(self, store: JobStore, devices_of: Callable[[Placement], list[str]]) -> None:
        self.store = store
        self._devices_of = devices_of
        self.jobs = {job.id: job for job in store.live_jobs()}
        """The live jobs. One that ends stays here until that has been written."""
        self.runs = {
            job.id: store.runs_of(job.id)[-1]
            for job in self.jobs.values()
            if job.state is not JobState.WAITING
        }
        """The current run of each job that has one."""
        self.job_count_by_user = Counter(job.spec.user for job in self.jobs.values())
        self._ended_runs: dict[str, RunRecord] = {}
        """Runs that have ended, until the engine requeues or finishes their jobs."""
        self._endings: dict[str, Exited] = {}
        """How the commands of those runs ended."""
        self._unwritten: dict[int | str, Record] = {}

    def find(self, job_id: str) -> JobRecord | None:
        """Return a job, whether it is live or has ended."""
        return self.jobs.get(job_id) or self.store.job(job_id)

    def add_job(self, job: JobRecord) -> None:
        """Write a new job at once and alone, so that if the write fails, nothing knows of it."""
        self.store.write([job])
        self.jobs[job.id] = job
        self.job_count_by_user[job.spec.user] += 1

    def mark_changed(self, *records: Record) -> None:
        """Have the next flush write these records, as they are by then."""
        for record in records:
            key = record.name if isinstance(record, KeyValue) else id(record)
            self._unwritten[key] = record

    def flush(self) -> None:
        """Write all of the changes. If StoreError is raised, they are kept for the next flush."""
        if not self._unwritten:
            return
        self.store.write(self._unwritten.values())
        for record in self._unwritten.values():
            if isinstance(record, JobRecord) and record.ended_at is not None:
                del self.jobs[record.id]
                self.job_count_by_user[record.spec.user] -= 1
        self._unwritten.clear()

    def end_run(self, job_id: str, at: float, ending: Exited, interrupted: bool) -> RunRecord:
        """Record the end of a job's current run, and return the run."""
        run = self.runs.pop(job_id)
        run.ended_at = max(at, run.started_at)
        run.exit_code = ending.exit_code
        run.interrupted = interrupted
        self._ended_runs[job_id] = run
        self._endings[job_id] = ending
        job = self.jobs[job_id]
        job.exit_code = None if interrupted else ending.exit_code
        self.mark_changed(job, run)
        return run

    def set_checkpoint_stats(self, job: JobRecord, stats: CheckpointStats) -> None:
        if stats != job.progress.checkpoints:
            job.progress = job.progress.with_checkpoints(stats)
            self.mark_changed(job)

    def with_ending(self, decision: decisions.Decision) -> decisions.Decision:
        """Add how a job's command ended to the decision that follows. The engine cannot know."""
        if not isinstance(decision, decisions.Finish | decisions.Requeue):
            return decision
        ending = self._endings.pop(decision.job_id, None)
        if ending and isinstance(decision.reason, Exited):
            return replace(decision, reason=ending)
        return decision

    def record_decision(self, decision: decisions.Decision, now: float) -> None:
        job = self.jobs[decision.job_id]
        job.reason = cast(AnyReason, decision.reason)
        action = decisions.ACTIONS[type(decision)]
        entry = DecisionRecord(at=now, job_id=job.id, action=action, reason=job.reason)
        self.mark_changed(job, entry)
        match decision:
            case decisions.Start():
                job.state = JobState.RUNNING
                job.progress = job.progress.after_start()
                self.runs[job.id] = self._new_run(decision, now)
            case decisions.Protect():
                self.runs[job.id].protected = True
            case decisions.GiveNotice(reason=reason, deadline=deadline):
                job.state = JobState.STOPPING
                self.runs[job.id].stopping = Stopping(reason, deadline)
            case decisions.CancelEviction():
                job.state = JobState.RUNNING
                self.runs[job.id].stopping = None
                self.runs[job.id].protected = False
            case decisions.Stop(reason=reason):
                job.state = JobState.STOPPING
                self.runs[job.id].stopping = Stopping(reason, now)
            case decisions.Requeue():
                job.state = JobState.WAITING
                job.progress = self._progress_after_run(job, now)
            case decisions.Finish(outcome=outcome):
                self._finish(job, outcome, now)
            case decisions.Wait() | decisions.MarkIdle() | decisions.Gated() | decisions.Enqueue():
                pass
            case _:
                assert_never(decision)
        if job.id in self.runs:
            self.mark_changed(self.runs[job.id])

    def _new_run(self, start: decisions.Start, now: float) -> RunRecord:
        return RunRecord(
            job_id=start.job_id,
            attempt=start.attempt,
            placement=start.placement,
            devices=self._devices_of(start.placement),
            protected=start.reason.quota_class is QuotaClass.PROTECTED,
            starving=start.reason.starving,
            started_at=now,
        )

    def _progress_after_run(self, job: JobRecord, now: float) -> JobProgress:
        run = self._ended_runs.pop(job.id, None)
        if run is None:  # The job was finished while it waited.
            return job.progress
        return job.progress.after_stop(job.reason, now, run.duration)

    def _finish(self, job: JobRecord, outcome: Outcome, now: float) -> None:
        if outcome is Outcome.FINISHED:
            job.state = JobState.DONE if job.exit_code == 0 else JobState.FAILED
        else:
            job.state = JobState(outcome.value)
        job.ended_at = now
        job.environment = None
        # A preemption that ends the job is counted too, but the job does not join the queue again.
        progress = self._progress_after_run(job, now)
        job.progress = replace(progress, waiting_since=job.progress.waiting_since)
