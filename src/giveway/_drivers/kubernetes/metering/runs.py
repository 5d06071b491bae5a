"""This module records each pod as a run in the ledger, including other schedulers' GPU pods."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.metering.holdings import gpus_of
from giveway._drivers.kubernetes.metering.lone_claims import RECHARGED, LoneClaims
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, sweep_handle_of
from giveway._kube.objects.batch import JOBS, BatchJob
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.translate.attributes import JobAttributes, default_attributes
from giveway._kube.translate.dra import extended
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.decisions import Decision, Promote, Stop
from giveway._model.job import Checkpointing
from giveway._model.reasons import DeadlineMissed, Deleted, Exited, Reason
from giveway._model.resources import Node
from giveway._service.metering.meter import ending_of
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._store.ledger.rows import LATER_PART, DeadlineRow, Run


class _PartlyDone(NamedTuple):
    """This is a Job of which some pods have succeeded in time, and which needs more to do so."""

    pod: Pod
    row: DeadlineRow
    """What to record if it turns out that the last of these pods completed it."""
    succeeded: set[str]


class RunRecorder:
    """This listener tells the ledger of each decision, and of each pod's start and end."""

    def __init__(self, driver: KubernetesDriver, monitoring: Monitoring) -> None:
        self._driver = driver
        self._monitoring = monitoring
        self._meter = monitoring.ledger_writer.meter
        self._partly_done: dict[str, _PartlyDone] = {}
        self._lone_claims = LoneClaims(driver, self._meter)
        self._charges: dict[str, int] = {}
        """What each open run has through claims, by its key, if it has anything."""

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        if not info.deleted and not info.pod.has_ended:
            return
        if before and not before.has_ended:
            self._begin_run(info)  # It may have been bound, and have ended, between two steps.
        now = self._driver.clock.now()
        reason = _why_it_ended(info)
        if record := info.record:
            checkpoints = record.progress.checkpoints.with_outcome(outcome_of_notice(info, before))
            checkpointing = record.attributes.checkpointing
            ending = ending_of(reason, record.started_at, now, checkpointing, checkpoints)
        else:
            ending = ending_of(reason, now, now, Checkpointing(), NO_CHECKPOINTS)
        self._meter.ended(info.run_key, now, ending)
        self._charges.pop(info.run_key, None)
        if before and not before.has_ended:
            self._note_end(info, seen_at=now)

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        if isinstance(decision, Stop) and any(info.being_evicted for info in desired.pods):
            return  # The engine repeats this whenever a stopping job is sent to it again.
        pod_id = desired.pods[0].pod.id if desired.pods else ""
        self._monitoring.record_decision(decision, desired.job, self._driver.clock.now(), pod_id)
        if isinstance(decision, Promote):
            for info in desired.pods:
                self._note_change(info)
        elif isinstance(decision.reason, DeadlineMissed):
            self._note_miss(desired)

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for update in self._driver.updates_in_step:
            for info in update.job.pods if update.attributes else ():
                self._note_change(info)
        for group in groups:
            if group.claim:
                self._lone_claims.update(group.claim)
            for info in group.pods:
                if not info.pod.has_ended:
                    self._begin_run(info)
                else:
                    self._note_end(info, seen_at=None)  # It may have ended while nobody led.
            # The last leader may have flagged a miss, and died before the ledger had it.
            for desired in filter(None, map(self._driver.jobs.known.get, group.job_ids)):
                deadline = desired.job.deadline
                if deadline is not None and deadline < time.time():
                    self._note_miss(desired)
        self._note_completed_jobs()

    def _note_change(self, info: PodInfo) -> None:
        if info.record:
            attributes = info.record.attributes
            now = self._driver.clock.now()
            deadline = self._deadline_of(attributes)
            self._meter.changed(info.run_key, now, attributes.tier, attributes.time_limit, deadline)

    def _note_miss(self, desired: PodJob) -> None:
        job = desired.job
        due_at = self._deadline_of(desired.attributes)
        if due_at is not None and desired.pods and not job.replica_of:
            owner = _owner_of(desired.pods[0].pod, job.owner_key)
            row = _deadline_row(owner, desired.attributes, job.id, job.submitted_at, due_at)
            self._meter.deadline_settled(replace(row, missed=1))

    def _note_end(self, info: PodInfo, seen_at: float | None) -> None:
        """Count a pod that has ended by itself. A gang's extra workers do not count."""
        record = info.record
        if record is None or record.stopping or (record.gang and not record.in_core):
            return
        due_at = self._deadline_of(record.attributes)
        if due_at is None or info.is_terminating or not info.pod.has_ended:
            return
        finished_at = _finished_at(info.pod)
        ended_at = self._driver.clock.from_wall(finished_at) if finished_at else seen_at
        if ended_at is None:
            return
        owner = _owner_of(info.pod, record.owner_key)
        job_id = _job_of(info, record)
        at = min(ended_at, due_at)
        row = _deadline_row(owner, record.attributes, job_id, record.submitted_at, at)
        is_late = ended_at > due_at
        is_met = not is_late and info.pod.status.phase == "Succeeded"
        row = replace(row, met=int(is_met), missed=int(is_late))
        job = self._job_that_owns(info.pod)
        if is_met and job and (job.spec.completions or 1) > 1:
            known = self._partly_done.get(job.metadata.uid) or _PartlyDone(info.pod, row, set())
            known.succeeded.add(info.pod.metadata.uid)
            latest = row if row.replaces(known.row) else known.row
            self._partly_done[job.metadata.uid] = known._replace(row=latest)
        else:
            self._meter.deadline_settled(row)

    def _note_completed_jobs(self) -> None:
        """A Job's own count lags behind its pods, but includes those that we never saw."""
        for uid, partly_done in list(self._partly_done.items()):
            if job := self._job_that_owns(partly_done.pod):
                succeeded = max(job.status.succeeded, len(partly_done.succeeded))
                if succeeded < (job.spec.completions or 1):
                    continue
                self._meter.deadline_settled(partly_done.row)
            del self._partly_done[uid]

    def _job_that_owns(self, pod: Pod) -> BatchJob | None:
        owner = pod.metadata.controller
        if owner is None:
            return None
        job = self._driver.informers.get(JOBS, pod.metadata.namespace, owner.name)
        return job if job and job.metadata.uid == owner.uid else None

    def _deadline_of(self, attributes: JobAttributes) -> float | None:
        date = attributes.deadline
        return None if date is None else round(self._driver.clock.from_wall(date), 3)

    def _begin_run(self, info: PodInfo) -> None:
        """Start metering a bound pod, unless that has begun already.

        If a shared claim comes or goes, so that it is charged otherwise, it begins another run.
        """
        pod = info.pod
        node = self._driver.nodes.by_name.get(pod.spec.node_name)
        if node is None:
            return
        charge = sum(device.share for device in info.claimed if device.gpu)
        is_open = info.run_key in self._meter
        if is_open and (charge == self._charges.get(info.run_key, 0) or not _is_shared(info)):
            return
        record = info.record or self._stand_in(info)
        if record is None:
            return
        if is_open:
            now = self._driver.clock.now()
            self._meter.ended(info.run_key, record.charged_since or now, RECHARGED)
            self._charges.pop(info.run_key, None)
        run = run_of(info, record, node, record.attributes.tier if info.record else EXTERNAL)
        if not (info.record or run.gpus):
            return
        run.deadline = self._deadline_of(record.attributes)
        if record.charged_since and _is_shared(info):
            key = f"{run.key}{LATER_PART}{record.charged_since:.3f}"
            run = replace(run, key=key, started_at=record.charged_since, waited=None)
        info.run_key = run.key
        if charge:
            self._charges[run.key] = charge
        self._meter.began(run)

    def _stand_in(self, info: PodInfo) -> BindingRecord | None:
        """Return a record for another scheduler's pod, once all of its GPUs are known."""
        if not (info.uses_gpus or info.claimed or info.run_key):
            return None
        unseen = [name for claim, name in info.claims.items() if not claim.terms.is_allocated]
        may_have_more = extended.NAME in unseen or (unseen and not info.task.devices)
        if may_have_more and not _is_shared(info):
            return None  # The watch of claims is behind that of pods.
        # A replay joins a pod's runs by this time, so every leader has to give the same.
        created = info.pod.metadata.creation_timestamp
        return BindingRecord(
            attributes=default_attributes(info.pod, self._driver.engine.policy),
            submitted_at=created.timestamp() if created else info.created_at,
            started_at=info.pod.bound_at or info.created_at,
            # Nothing says since when it has been the one that is charged.
            charged_since=self._driver.clock.now(),
        )


def _is_shared(info: PodInfo) -> bool:
    """Say whether a pod names a claim, which other pods could name too."""
    return any(entry.resource_claim_name for entry in info.pod.spec.resource_claims)


def run_of(info: PodInfo, record: BindingRecord, node: Node, tier: str) -> Run:
    pod = info.pod
    note = info.deadline_note
    promoted_from = note.promoted_from if note and note.promoted_to == tier else None
    return Run(
        key=pod.metadata.uid,
        job=_job_of(info, record),
        kin=record.owner_key or pod.id,
        team=record.attributes.team,
        user=record.attributes.user,
        tier=tier,
        gpus=gpus_of(info, node),
        node=node.name,
        attempt=record.progress.attempts,
        checkpoint=str(record.attributes.checkpointing),
        submitted_at=record.submitted_at,
        waited=max(0.0, record.started_at - (info.queued_at or info.created_at)),
        started_at=record.started_at,
        time_limit=record.attributes.time_limit,
        escalate_to=tier if promoted_from else record.attributes.escalate_to,
        earlier_tier=promoted_from,
        tier_changed_at=record.started_at if promoted_from else None,
        serving=record.attributes.serving and not record.attributes.interactive,
        gpu_memory=info.task.gpu_memory,
        sweep_label=sweep_handle_of([info]),
    )


def _job_of(info: PodInfo, record: BindingRecord) -> str:
    return record.gang if record.in_core and record.gang else info.pod.id


def _owner_of(pod: Pod, owner_key: str | None) -> str:
    """Return whose deadline a pod has. All the indexes of a Job have one together."""
    owner = pod.metadata.controller
    if owner and owner.kind == "Job" and (owner_key or "").startswith(f"{owner.uid}/"):
        return f"{owner.uid}/"
    return owner_key or pod.metadata.uid


def _deadline_row(
    owner: str, attributes: JobAttributes, job_id: str, submitted_at: float, at: float
) -> DeadlineRow:
    """A workload's pods, and those that replace them, share one row."""
    return DeadlineRow(
        key=f"{owner} {attributes.deadline}",
        at=at,
        job=job_id,
        team=attributes.team,
        user=attributes.user,
        tier=attributes.tier,
        submitted_at=submitted_at,
    )


def _finished_at(pod: Pod) -> float | None:
    endings = (status.state.terminated for status in pod.status.container_statuses if status.state)
    times = (ending.finished_at for ending in endings if ending)
    return max((each.timestamp() for each in times if each), default=None)


def _exit_code_of(pod: Pod) -> int | None:
    """Return None for a pod that has failed with no container to blame, as when it was rejected."""
    if pod.status.phase == "Succeeded":
        return 0
    endings = (status.state.terminated for status in pod.status.container_statuses if status.state)
    return next((ending.exit_code for ending in endings if ending and ending.exit_code), None)


def exit_of(info: PodInfo) -> Exited | None:
    """Return how a pod ended, if it did so by itself."""
    if info.pod.has_ended and not info.is_terminating:
        return Exited(_exit_code_of(info.pod))
    return None


def _why_it_ended(info: PodInfo) -> Reason:
    if exited := exit_of(info):
        return exited
    if info.record and info.record.stopping:
        return info.record.stopping.reason
    return Deleted()
