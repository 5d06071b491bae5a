"""This machine's runs and measurements, as the ledger and the engine are told of them."""

from collections import Counter
from typing import cast

from giveway._drivers.local.journal import Journal
from giveway._drivers.local.machine import Machine
from giveway._model.events import Measured
from giveway._model.job import QuotaClass
from giveway._model.reasons import Admitted, Exited, Reason, RunLost
from giveway._service.meter import ending_of
from giveway._service.monitoring import Monitoring
from giveway._store.ledger.rows import DecisionRow, Run
from giveway._store.records import JobRecord, KeyValue, RunRecord

_WRITTEN_AT = "ledger-written-at"
_MARGIN = 120.0
_LONGEST_SAMPLE = 5.0


def _key(run: RunRecord) -> str:
    """With its time, since other machines and new state folders give the same ids."""
    return f"{run.job_id} {run.attempt} {run.started_at:.6f}"


class Accounts:
    def __init__(self, journal: Journal, machine: Machine, overseer: Monitoring) -> None:
        self._journal, self._machine, self._overseer = journal, machine, overseer
        self._meter = overseer.ledger_writer.meter
        self._measured_at = overseer.clock.now()

    def catch_up(self) -> None:
        """On what the last server may not have written. To write it again does no harm."""
        store, written_at = self._journal.store, self._journal.store.fact(_WRITTEN_AT)
        runs, decisions = store.since((written_at or 0) - _MARGIN)
        ids = {each.job_id for each in runs} | {each.job_id for each in decisions}
        jobs = {job_id: cast(JobRecord, store.job(job_id)) for job_id in ids}
        for run in runs:
            self.found(jobs[run.job_id], run)
            self.ended(jobs[run.job_id], run)
        for made in decisions:
            team, kind, said = (
                jobs[made.job_id].spec.team,
                made.reason.kind,
                made.reason.describe(made.at),
            )
            self._meter.decided(DecisionRow(made.at, made.job_id, team, made.action, kind, said))

    def note_progress(self) -> None:
        if written_at := self._overseer.ledger_writer.written_at:
            self._journal.changed(KeyValue(_WRITTEN_AT, written_at))

    def found(self, record: JobRecord, run: RunRecord) -> None:
        """A run that an earlier server began."""
        reason = self._journal.store.reason_for_start(run)
        self.began(
            record, run, isinstance(reason, Admitted) and reason.quota_class is QuotaClass.BORROWING
        )

    def began(self, record: JobRecord, run: RunRecord, borrows: bool = False) -> None:
        job, gpus = record.spec, Counter[str]()
        models = {slot.device: slot.model for slot in self._machine.slots}
        for device in run.devices:
            gpus[models.get(device, "")] += run.placement[0].task.share
        self._meter.began(
            Run(
                key=_key(run),
                job=job.id,
                kin=job.user if gpus else job.id,
                team=job.team,
                user=job.user,
                tier=job.tier,
                gpus=dict(gpus),
                node=self._overseer.driver_info.title,
                attempt=run.attempt,
                checkpoint=str(job.checkpointing),
                submitted_at=job.submitted_at,
                waited=run.started_at - self._queued_at(record, run),
                started_at=run.started_at,
            ),
            borrows=borrows,
        )

    def _queued_at(self, record: JobRecord, run: RunRecord) -> float:
        earlier = (
            self._journal.store.runs_of(record.id)[: run.attempt - 1] if run.attempt > 1 else []
        )
        return (earlier and earlier[-1].ended_at) or record.spec.submitted_at

    def ended(self, record: JobRecord, run: RunRecord) -> None:
        reason: Reason = Exited()
        if run.interrupted:
            reason = run.stopping.reason if run.stopping else RunLost()
        at, declared = run.ended_at or run.started_at, record.spec.checkpointing
        self._meter.ended(
            _key(run), at, ending_of(reason, run.started_at, at, declared, record.saving)
        )

    def retiered(self, record: JobRecord) -> None:
        if run := self._journal.runs.get(record.id):
            self._meter.set_tier(_key(run), record.spec.tier)

    def measure(self, now: float) -> list[Measured]:
        """After each reading of the cards. A job on a shared card is as busy as the card."""
        since, self._measured_at = max(self._measured_at, now - _LONGEST_SAMPLE), now
        readings = {slot.device: slot.reading for slot in self._machine.slots}
        found, uses = [], {}
        for job_id, run in self._journal.runs.items():
            own = [readings.get(device) for device in run.devices]
            known = [
                (r.busiest_unit, r.utilisation or 0)
                for r in own
                if r and r.busiest_unit is not None
            ]
            if not known:
                continue
            peak = max(busiest for busiest, _ in known)
            if len(known) == len(own):
                uses[job_id] = sum(cores for _, cores in known) / len(known)
                self._meter.measured(_key(run), since, now, uses[job_id])
            if len(known) == len(own) or peak >= self._overseer.engine.policy.idle.below:
                found.append(Measured(job_id, since, now, peak))
        self._overseer.set_utilisation(uses)
        return found
