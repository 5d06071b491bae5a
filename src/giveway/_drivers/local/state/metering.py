"""This module reports the machine's runs to the ledger, and measures how busy their GPUs are."""

from collections import Counter
from typing import cast

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.state.deadline_counts import DeadlineCounter
from giveway._drivers.local.state.journal import Journal, ending_of_run
from giveway._model.decisions import ACTIONS, Decision, Finish, Promote
from giveway._model.events import Measured
from giveway._model.job import QuotaClass
from giveway._model.reasons import Admitted, DeadlineMissed
from giveway._service.monitoring import Monitoring
from giveway._sources.nvml.reader import GpuReading
from giveway._store.ledger.rows import DecisionRow, Run
from giveway._store.records import JobRecord, KeyValue, RunRecord

_WRITTEN_AT_KEY = "ledger-written-at"
_CATCH_UP_MARGIN = 120.0
_MAX_SAMPLE_SECONDS = 5.0


class Metering:
    """This translates the job store's records, and NVML's readings, for the ledger's meter."""

    def __init__(self, journal: Journal, machine: Machine, monitoring: Monitoring) -> None:
        self._journal = journal
        self._store = journal.store
        self._machine = machine
        self._monitoring = monitoring
        self._meter = monitoring.ledger_writer.meter
        self._deadlines = DeadlineCounter(journal, self._meter, monitoring.clock)
        self._measured_at = monitoring.clock.now()

    def catch_up(self) -> None:
        """Report what the last server may not have written. To write it twice does no harm."""
        since = (self._store.value_of(_WRITTEN_AT_KEY) or 0) - _CATCH_UP_MARGIN
        runs = self._store.runs_ended_since(since)
        decisions = self._store.decisions_since(since)
        job_ids = {run.job_id for run in runs} | {decision.job_id for decision in decisions}
        jobs = {job_id: cast(JobRecord, self._store.job(job_id)) for job_id in job_ids}
        for run in runs:
            self.run_adopted(jobs[run.job_id], run)
            self.run_ended(jobs[run.job_id], run)
        for decision in decisions:
            team = jobs[decision.job_id].spec.team
            kind = decision.reason.kind
            text = decision.reason.describe(decision.at)
            row = DecisionRow(decision.at, decision.job_id, team, decision.action, kind, text)
            self._meter.decided(row)
        settled = {
            decision.job_id: jobs[decision.job_id]
            for decision in decisions
            if decision.action == ACTIONS[Finish] or isinstance(decision.reason, DeadlineMissed)
        }
        for record in sorted(settled.values(), key=lambda record: record.sweep is not None):
            self._deadlines.note(record)

    def note_decision(self, decision: Decision, record: JobRecord) -> None:
        """Follow what a decision means for a deadline. The journal has applied it already."""
        if isinstance(decision, Promote):
            self.job_changed(record)
        elif isinstance(decision, Finish) or isinstance(decision.reason, DeadlineMissed):
            self._deadlines.note(record)

    def save_position(self) -> None:
        """Record how far the ledger has been written, so that `catch_up` can start from there."""
        if written_at := self._monitoring.ledger_writer.written_at:
            self._journal.mark_changed(KeyValue(_WRITTEN_AT_KEY, written_at))

    def run_started(self, record: JobRecord, run: RunRecord) -> None:
        self._meter.began(self._ledger_run(record, run))

    def run_adopted(self, record: JobRecord, run: RunRecord) -> None:
        """Meter a run that an earlier server started."""
        reason = self._store.reason_for_start(run)
        borrows = isinstance(reason, Admitted) and reason.quota_class is QuotaClass.BORROWING
        self._meter.began(self._ledger_run(record, run), borrows=borrows)

    def _ledger_run(self, record: JobRecord, run: RunRecord) -> Run:
        job = record.spec
        models = {slot.device: slot.model for slot in self._machine.slots}
        gpus = Counter[str]()
        for device in run.devices:
            gpus[models.get(device, "")] += run.task.share
        numbers = {slot.device: number for number, slot in enumerate(self._machine.slots)}
        return Run(
            key=_ledger_key(run),
            job=job.id,
            kin=job.user if gpus else job.id,
            team=job.team,
            user=job.user,
            tier=job.tier,
            gpus=dict(gpus),
            node=self._monitoring.driver_info.title,
            attempt=run.attempt,
            checkpoint=str(job.checkpointing),
            submitted_at=job.submitted_at,
            waited=run.started_at - self._queued_at(record, run),
            started_at=run.started_at,
            sweep=job.sweep_id,
            name=record.name,
            time_limit=job.time_limit,
            deadline=self._deadline_of(record),
            escalate_to=job.tier if record.promoted_from else job.escalate_to,
            earlier_tier=record.promoted_from,
            tier_changed_at=run.started_at if record.promoted_from else None,
            serving=job.serving and not job.interactive,
            gpu_memory=job.request.tasks[0].gpu_memory,
            cards=[numbers[device] for device in run.devices if device in numbers],
        )

    def _deadline_of(self, record: JobRecord) -> float | None:
        date = record.spec.deadline
        return None if date is None else round(self._monitoring.clock.from_wall(date), 3)

    def _queued_at(self, record: JobRecord, run: RunRecord) -> float:
        """Return when the job began to wait for this run."""
        job = record.spec
        # Time behind a gate is no wait for GPUs. The job's gate may have opened again since.
        joined_at = job.ages_from if job.ages_from <= run.started_at else job.submitted_at
        earlier = self._store.runs_of(record.id)[: run.attempt - 1] if run.attempt > 1 else []
        return max([joined_at, *(each.ended_at or 0 for each in earlier)])

    def run_ended(self, record: JobRecord, run: RunRecord) -> None:
        ended_at = run.ended_at or run.started_at
        self._meter.ended(_ledger_key(run), ended_at, ending_of_run(record, run))

    def job_changed(self, record: JobRecord) -> None:
        """Take up a job's new tier, time limit or deadline."""
        if run := self._journal.runs.get(record.id):
            job = record.spec
            now = self._monitoring.clock.now()
            deadline = self._deadline_of(record)
            self._meter.changed(_ledger_key(run), now, job.tier, job.time_limit, deadline)

    def measure(self, now: float) -> list[Measured]:
        """Attribute the latest reading to the runs. A job on a shared GPU is as busy as the GPU."""
        since = max(self._measured_at, now - _MAX_SAMPLE_SECONDS)
        self._measured_at = now
        idle_below = self._monitoring.engine.policy.idle.below
        measured: dict[str, GpuReading] = {
            slot.device: slot.reading
            for slot in self._machine.slots
            if slot.reading and slot.reading.busiest_unit is not None
        }
        events = []
        utilisation = {}
        for job_id, run in self._journal.runs.items():
            readings = [measured[device] for device in run.devices if device in measured]
            if not readings:
                continue
            is_complete = len(readings) == len(run.devices)
            if is_complete:
                mean = sum(reading.utilisation or 0 for reading in readings) / len(readings)
                utilisation[job_id] = mean
                self._meter.measured(_ledger_key(run), since, now, mean)
            # One busy GPU shows that a job is busy, but it takes all of them to show it idle.
            peak = max(reading.busiest_unit or 0 for reading in readings)
            self._meter.peaked(_ledger_key(run), since, now, peak, is_complete=is_complete)
            if is_complete or peak >= idle_below:
                events.append(Measured(job_id, since, now, peak))
        self._monitoring.set_utilisation(utilisation)
        return events


def _ledger_key(run: RunRecord) -> str:
    # The time is in it because other machines, and new state folders, give out the same ids.
    return f"{run.job_id} {run.attempt} {run.started_at:.6f}"
