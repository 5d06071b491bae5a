"""This module applies decisions to jobs' records, and writes those to the job store."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import assert_never, cast

from msgspec.structs import replace

from giveway._drivers.local.state.sweeps import SweepTasks
from giveway._model import decisions, events
from giveway._model.checkpoints import CheckpointStats
from giveway._model.events import Stopping
from giveway._model.gates import Gate
from giveway._model.job import Outcome, QuotaClass
from giveway._model.reasons import AnyReason, AwaitingJobs, DependencyFailed, Exited, Reason
from giveway._model.resources import Placement
from giveway._protocol.home import Home
from giveway._protocol.task_numbers import split_task_id
from giveway._service.metering.meter import ending_of
from giveway._store.job_store import JobStore
from giveway._store.ledger.rows import Ending
from giveway._store.records import DecisionRecord, JobRecord, JobState, KeyValue, Record, RunRecord

VIRTUAL_KEY = "virtual-gpus"
"""The KeyValue that says whether the last server's GPUs were virtual."""


class Journal:
    """The journal holds live jobs' records in memory. `flush` writes changes in one transaction."""

    def __init__(
        self, home: Home, store: JobStore, devices_of: Callable[[Placement], list[str]]
    ) -> None:
        self.store = store
        self._devices_of = devices_of
        # Folders can outlast their database, and a new job must never inherit one.
        self.last_serial = max(store.last_serial(), _last_job_folder(home))
        self.jobs: dict[str, JobRecord] = {}
        """The live jobs, sweeps and tasks. One that ends stays here until that has been written."""
        self.sweeps: dict[str, SweepTasks] = {}
        """The tasks of the sweeps among those."""
        self.job_count_by_user = Counter[str]()
        for job in store.live_jobs():
            self._take_in(job)
        self.runs = {
            job.id: store.runs_of(job.id)[-1]
            for job in self.jobs.values()
            if job.state is not JobState.WAITING
        }
        """The current run of each job that has one."""
        self.expiring: set[str] = set()
        """The ended jobs and sweeps that are being removed, and so cannot be repeated."""
        self._ended_runs: dict[str, RunRecord] = {}
        """Runs that have ended, until the engine requeues or finishes their jobs."""
        self._endings: dict[str, Exited] = {}
        """How the commands of those runs ended."""
        self._unwritten: dict[int | str, Record] = {}

    def find(self, job_id: str) -> JobRecord | None:
        """Return a job, whether it is live or has ended."""
        return self.jobs.get(job_id) or self.store.job(job_id)

    def held_devices(self) -> set[str]:
        return {device for run in self.runs.values() for device in run.devices}

    def look_up(self, job_id: str) -> JobRecord | None:
        """Return what `find` does, or else a description of a task that has no record."""
        if record := self.find(job_id):
            return record
        sweep_id, number = split_task_id(job_id)
        sweep = self.find(sweep_id) if number else None
        return self.tasks_of(sweep).new_record(int(number)) if sweep and sweep.sweep else None

    def add_job(self, job: JobRecord) -> None:
        """Write a new job at once and alone, so that if the write fails, nothing knows of it."""
        self.store.write([job])
        self.last_serial = job.serial
        self._take_in(job)

    def make_live(self, job: JobRecord) -> None:
        """Take in a sweep's new task, or a job that has ended and is to run again."""
        self._take_in(job)
        self.mark_changed(job)

    def _take_in(self, job: JobRecord) -> None:
        self.jobs[job.id] = job
        self.job_count_by_user[job.spec.user] += 1
        if job.sweep:
            self.sweeps[job.id] = self.tasks_of(job)
        elif job.spec.sweep_id:
            tasks = self.sweeps[job.spec.sweep_id]
            tasks.note_state(job)
            job.environment = tasks.record.environment

    def tasks_of(self, sweep: JobRecord) -> SweepTasks:
        """Return the tasks of a sweep, whether it is live or has ended."""
        return self.sweeps.get(sweep.id) or SweepTasks(sweep, self.store.task_states(sweep))

    def submitted(self, job: JobRecord) -> events.Submitted:
        """Return the event that tells the engine of a job that does not run."""
        sweep = self.sweeps[job.id].for_engine() if job.sweep else None
        return events.Submitted(job.spec, job.progress, job.gate, sweep)

    def ended_dependencies(self, jobs: Iterable[JobRecord]) -> Iterator[events.DependencyEnded]:
        """Yield an event for each job that these wait for, and that has ended already."""
        for job_id in dict.fromkeys(each for job in jobs if job.gate for each in job.gate.awaited):
            awaited = self.look_up(job_id)
            if awaited is None or awaited.ended_at is not None:
                yield events.DependencyEnded(
                    job_id, bool(awaited and awaited.state is JobState.DONE)
                )

    def subject_of(self, decision: decisions.Decision) -> JobRecord:
        """Return the job that a decision is about. A sweep's new task gets its record here."""
        if decision.job_id not in self.jobs:
            sweep_id, number = split_task_id(decision.job_id)
            self.make_live(self.sweeps[sweep_id].new_record(int(number)))
        return self.jobs[decision.job_id]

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
                self.sweeps.pop(record.id, None)
                self.job_count_by_user[record.spec.user] -= 1
        self._unwritten.clear()

    def end_run(
        self, job_id: str, at: float, ending: Exited, interrupted: bool, peak_memory: int | None
    ) -> RunRecord:
        """Record the end of a job's current run, and return the run."""
        job = self.jobs[job_id]
        run = self.runs.pop(job_id)
        run.ended_at = max(at, run.started_at)
        run.exit_code = ending.exit_code
        run.interrupted = interrupted
        run.peak_memory = peak_memory
        run.lost = ending_of_run(job, run).redone
        self._ended_runs[job_id] = run
        self._endings[job_id] = ending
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

    def absorbs(self, decision: decisions.Decision) -> bool:
        """Store a decision with no line of its own, if it only changes a list of dependencies."""
        job = self.jobs.get(decision.job_id)
        if not (job and isinstance(decision, decisions.Gated)):
            return False
        if not (isinstance(job.reason, AwaitingJobs) and isinstance(decision.reason, AwaitingJobs)):
            return False
        job.gate = decision.gate
        job.reason = decision.reason
        self.mark_changed(job)
        return True

    def record_decision(self, decision: decisions.Decision, now: float) -> None:
        job = self.subject_of(decision)
        if isinstance(decision, decisions.Promote | decisions.FlagDeadline):
            self._record_news_of_deadline(job, decision, now)
            return
        self.record_reason(job, decisions.ACTIONS[type(decision)], decision.reason, now)
        match decision:
            case decisions.Start():
                job.state = JobState.RUNNING
                job.progress = job.progress.after_start()
                self.runs[job.id] = self._new_run(decision, now)
                self._note_start_of_sweep(job, now)
            case decisions.Protect():
                self.runs[job.id].protected = True
            case decisions.GiveNotice() | decisions.Stop():
                job.state = JobState.STOPPING
                stop_at = decision.deadline if isinstance(decision, decisions.GiveNotice) else now
                self.runs[job.id].stopping = Stopping(decision.reason, stop_at)
            case decisions.CancelEviction():
                job.state = JobState.RUNNING
                self.runs[job.id].stopping = None
                self.runs[job.id].protected = False
            case decisions.Requeue():
                job.state = JobState.WAITING
                job.exit_code = None
                run = self._ended_runs.pop(job.id)
                progress = job.progress.after_requeue(job.reason, now, run.duration)
                job.progress = progress.after_saving(
                    job.spec.checkpointing, job.reason, run.started_at, run.ended_at or now
                )
            case decisions.Gated(gate=gate):
                job.gate = gate
            case decisions.Enqueue():
                job.gate = None
                if not job.sweep:
                    job.spec = replace(job.spec, queued_at=now)
                    job.progress = replace(job.progress, waiting_since=now)
            case decisions.Finish(outcome=outcome):
                self._finish(job, outcome, now)
            case decisions.Wait() | decisions.MarkIdle():
                pass
            case _:
                assert_never(decision)
        if job.id in self.runs:
            self.mark_changed(self.runs[job.id])
        if job.spec.sweep_id:
            self.sweeps[job.spec.sweep_id].note_state(job)

    def _record_news_of_deadline(
        self, job: JobRecord, decision: decisions.Promote | decisions.FlagDeadline, now: float
    ) -> None:
        """The job's own reason stays, since that says why it waits, runs or stops."""
        if isinstance(decision, decisions.Promote):
            job.launch.setdefault("promoted_from", job.spec.tier)
            job.spec = job.spec.promoted_to(decision.reason.tier)
        action = decisions.ACTIONS[type(decision)]
        entry = DecisionRecord(at=now, job_id=job.id, action=action, reason=decision.reason)
        self.mark_changed(job, entry)

    def record_reason(self, job: JobRecord, action: str, reason: Reason, now: float) -> None:
        """Add a line to the decisions that `giveway why` lists."""
        job.reason = cast(AnyReason, reason)
        entry = DecisionRecord(at=now, job_id=job.id, action=action, reason=job.reason)
        self.mark_changed(job, entry)

    def _note_start_of_sweep(self, task: JobRecord, now: float) -> None:
        record = self.jobs.get(task.spec.sweep_id or "")
        if record and record.sweep and record.sweep.started_at is None:
            record.sweep.started_at = now
            self.mark_changed(record)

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

    def _finish(self, job: JobRecord, outcome: Outcome, now: float) -> None:
        job.ended_at = now
        # A job that its dependency brings back is then still on hold.
        held_by = job.gate.held_by if job.gate else None
        job.gate = Gate(held_by=held_by) if isinstance(job.reason, DependencyFailed) else None
        if tasks := self.sweeps.get(job.id):
            tasks.cancel_early(tasks.numbers, cast(AnyReason, job.reason), now)
            job.state = tasks.state_of(tasks.numbers)
        elif outcome is Outcome.FINISHED:
            job.state = JobState.DONE if job.exit_code == 0 else JobState.FAILED
        else:
            job.state = JobState(outcome.value)
        if run := self._ended_runs.pop(job.id, None):
            job.ended_at = run.ended_at  # That is earlier if no server was running.
            # A preemption that ends the job is counted too, but the job does not wait again.
            progress = job.progress.after_stop(job.reason, now, run.duration)
            job.progress = replace(progress, waiting_since=job.progress.waiting_since)


def _last_job_folder(home: Home) -> int:
    """Return the highest id that has a folder, or 0."""
    names = os.listdir(home.jobs) if home.jobs.is_dir() else []
    serials = (split_task_id(name)[0] for name in names)
    return max((int(serial) for serial in serials if serial.isdecimal()), default=0)


def ending_of_run(job: JobRecord, run: RunRecord) -> Ending:
    """Return the ledger's account of a run that has ended."""
    reason = run.end_reason or Exited()
    ended_at = run.ended_at or run.started_at
    stats = job.progress.checkpoints
    return ending_of(reason, run.started_at, ended_at, job.spec.checkpointing, stats)
