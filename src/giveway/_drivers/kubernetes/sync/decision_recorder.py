"""This module writes the engine's decisions into the pods' records, which are kept in memory."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.deadline_notes import note_after, note_of
from giveway._drivers.kubernetes.sync.desired_jobs import JobBuilder, PodJob
from giveway._drivers.kubernetes.sync.device_upkeep import DeviceUpkeep
from giveway._drivers.kubernetes.sync.devices.claim_cache import ClaimCache, ids_for_record
from giveway._drivers.kubernetes.sync.devices.starts import ClaimPlanner
from giveway._drivers.kubernetes.sync.jobs_from_pods import jobs_from_pods
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, ReservedSlot
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._engine import Engine
from giveway._kube.client.informer import InformerCache
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._model.decisions import (
    CancelEviction,
    Decision,
    Enqueue,
    FlagDeadline,
    GiveNotice,
    Promote,
    Protect,
    Start,
    Stop,
)
from giveway._model.events import Stopping
from giveway._model.job import QuotaClass
from giveway._model.reasons import Preempted
from giveway._model.resources import UNPARTITIONED, Binding, Task
from giveway._service.clock import Clock
from giveway._service.job_sync import JobSync

log = logging.getLogger(__name__)


@dataclass
class DecisionRecorder:
    """A recorder changes pods' records. The driver's listeners then act on the cluster."""

    engine: Engine
    clock: Clock
    informers: InformerCache
    pods: PodCache
    jobs: JobSync[PodJob]
    claims: ClaimCache
    devices: DeviceUpkeep
    restarts: RestartHistory
    job_builder: Callable[[PodGroup, float], JobBuilder]

    def record(self, decision: Decision, desired: PodJob, now: float) -> bool:
        """Record a decision about a job, and say whether the listeners are to hear of it."""
        match decision:
            case Start():
                return self._start(decision, desired, now)
            case Enqueue():
                self._enqueue(desired, now)
            case Protect():
                self.update_records(desired.pods, protected=True)
            case Promote():
                self._promote(decision, desired)
            case FlagDeadline():
                return self._note_deadline(decision, desired)
            case GiveNotice() if desired.pods:
                self._give_notice(decision, desired.pods)
            case Stop() if desired.pods and not desired.pods[0].bound_record.stopping:
                # A cancelled job that has no use for notice gets none.
                notice = GiveNotice(decision.job_id, decision.reason, now)
                self._give_notice(notice, desired.pods)
            case CancelEviction():
                self.cancel_eviction(desired.pods)
        return True

    def update_records(self, pods: Sequence[PodInfo], **fields: object) -> None:
        """Change fields of the pods' records. The next step tells the engine and the cluster."""
        for info in pods:
            if info.record:
                info.record = replace(info.record, **fields)
                self.pods.mark_dirty(info.group)

    def cancel_eviction(self, pods: Sequence[PodInfo]) -> None:
        for info in pods:
            if info.record and info.record.stopping:
                self.restarts.note_stop_cancelled(info)
        self.update_records(
            pods, stopping=None, exit_within=None, protected=False, saved_on_notice=False
        )

    def _enqueue(self, desired: PodJob, now: float) -> None:
        for info in desired.pods:
            info.queued_at = now
        self.jobs.assume_known(desired.as_queued(now))
        self.pods.mark_dirty(desired.group)

    def _start(self, start: Start, desired: PodJob, now: float) -> bool:
        """Give each pod its record, node and devices. It counts as running before it is bound.

        Return False if its claims cannot have those devices after all.
        """
        # Pods that ask for the same can take each other's places.
        places: dict[Task, list[Binding]] = {}
        for binding in reversed(start.placement):
            places.setdefault(binding.task.as_requested(), []).append(binding)
        bindings = {info: places[info.task].pop() for info in desired.pods}
        if not self._plan_claims(desired, bindings, now):
            return False
        shared = self._new_record(start, desired, now)
        for info in desired.pods:
            info.record = replace(
                shared,
                owner_key=info.owner_key(in_core=shared.in_core),
                requeue_request=info.steering.requeue_request,
                changes=info.changes,
            )
            if info.gang:
                info.record = replace(info.record, gang=info.gang.id, role=info.gang.role)
            if info.claim_plans:
                devices = ids_for_record(self.claims.planned_for(info))
                info.record = replace(info.record, devices=devices)
            task = bindings[info].task
            if task.slice != UNPARTITIONED and not (task.claims and task.claims.gpu_count):
                info.record = replace(info.record, shared_gpus=task.gpus)
            info.assumed_node = bindings[info].node
            self.pods.pending.pop(info, None)
        group = desired.group
        for role, task in desired.absent_pods:
            place = places[task].pop()
            binding = Binding(place.node, (), task, place.claimed)
            group.reserved_slots.append(ReservedSlot(role, binding))
        plans = [plan for info in desired.pods for plan in info.claim_plans]
        if plans:
            self.devices.review_claims(self.engine.policy, now)
        # A pod that joins a claim may now be charged for devices that the engine did not give it.
        if not group.is_gang and (not plans or _holds_only(desired.pods[0], start.placement[0])):
            # The usual case is spared a second step: the engine knows that it started this job.
            [running] = jobs_from_pods(self.job_builder(group, now)).jobs
            if running.job == desired.job:
                self.jobs.assume_known(running)
                return True
        # Should it be waiting again by the next step, it would look as if nothing had happened.
        self.jobs.resend([start.job_id])
        self.pods.mark_dirty(group)
        return True

    def _plan_claims(self, desired: PodJob, bindings: dict[PodInfo, Binding], now: float) -> bool:
        if not (self.claims.has_classes or any(info.claims for info in bindings)):
            return True
        try:
            ClaimPlanner(self.claims, self.informers, self.engine).assume(bindings)
        except NotSchedulable as why:
            log.info("%s cannot start after all: %s", desired.job.id, why)
            for info, binding in bindings.items():
                info.back_off(why, binding.node, now)
            self.jobs.resend([desired.job.id])
            self.pods.mark_stale(bindings)
            return False
        return True

    def _new_record(self, start: Start, desired: PodJob, now: float) -> BindingRecord:
        """Return the part of a record that all of a starting job's pods share."""
        view = self.engine.job(start.job_id)
        # The stored record has no times of past waits, and a new leader must decide as this one.
        progress = replace(
            desired.progress, attempts=start.attempt, waiting_since=None, nomination_failed_at=0
        )
        return BindingRecord(
            attributes=replace(desired.attributes, tier=view.tier) if view else desired.attributes,
            submitted_at=desired.job.submitted_at,
            started_at=now,
            progress=progress,
            protected=start.reason.quota_class is QuotaClass.PROTECTED,
            starving=start.reason.starving,
            in_core=desired.core_size is not None,
            core_size=desired.core_size or {},
        )

    def _promote(self, promote: Promote, desired: PodJob) -> None:
        tier = promote.reason.tier
        self._note_deadline(promote, desired)
        for info in desired.pods:
            if info.record:
                self.update_records([info], attributes=info.record.attributes.promoted_to(tier))
        # The engine has done this itself. Sent again, a waiting job would lose its nomination.
        promoted = desired.with_job(desired.job.promoted_to(tier))
        self.jobs.assume_known(replace(promoted, attributes=desired.attributes.promoted_to(tier)))

    def _note_deadline(self, decision: Promote | FlagDeadline, desired: PodJob) -> bool:
        """Add a decision to the notes of a job's pods, and say whether it is news to them."""
        assert desired.job.deadline is not None
        before = note_of(desired.pods, desired.job.deadline)
        after = note_after(decision, before, desired.job.tier)
        if after == before:
            return False
        for info in desired.pods:
            info.deadline_note = after
            self.restarts.note_deadline(info)
        self.pods.mark_dirty(desired.group)
        return True

    def _give_notice(self, notice: GiveNotice, pods: Sequence[PodInfo]) -> None:
        record = pods[0].bound_record
        self.update_records(
            pods,
            stopping=Stopping(notice.reason, notice.deadline),
            exit_within=self._exit_within(notice, record),
        )
        if not record.stopping:  # A later notice only changes the reason or the deadline.
            # A gang leaves one record, which the pod that has run longest writes last.
            for info in sorted(pods, key=lambda info: -info.bound_record.started_at):
                info.noticed_at = self.clock.now()
                self.restarts.note_stop(info, info.noticed_at)

    def _exit_within(self, notice: GiveNotice, record: BindingRecord) -> float:
        """Return the longest that an evicted pod may take to exit: what its preemptor allows."""
        policy = self.engine.policy
        exit_within = record.exit_within
        if isinstance(notice.reason, Preempted):
            preemptor = self.engine.job(notice.reason.preemptor)
            if preemptor and (tier := policy.tier(preemptor.tier)):
                exit_within = policy.grace_cap(tier)
        return policy.preemption.longest_grace if exit_within is None else exit_within


def _holds_only(info: PodInfo, binding: Binding) -> bool:
    return set(info.claimed) == set(binding.claimed)
