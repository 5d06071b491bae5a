"""The driver brings the cluster's changes to the live loop, and its decisions to the pods."""

import logging
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from giveway._drivers.kubernetes.mig_records import MigRecords
from giveway._drivers.kubernetes.sync.attempt_counts import AttemptCounts
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.deadline_notes import note_after, note_of
from giveway._drivers.kubernetes.sync.desired_jobs import JobBuilder, PodJob
from giveway._drivers.kubernetes.sync.device_upkeep import DeviceUpkeep
from giveway._drivers.kubernetes.sync.devices.claim_cache import ids_for_record
from giveway._drivers.kubernetes.sync.devices.starts import ClaimPlanner
from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies
from giveway._drivers.kubernetes.sync.gating.gates import Gates
from giveway._drivers.kubernetes.sync.jobs_from_pods import jobs_from_pods
from giveway._drivers.kubernetes.sync.node_cache import NodeCache, was_rejected
from giveway._drivers.kubernetes.sync.owner_review import EndingChange, OwnerReview
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, ReservedSlot
from giveway._drivers.kubernetes.sync.pod_parser import PodParser
from giveway._drivers.kubernetes.sync.requests import UPDATABLE, Update, stop_requests, update_of
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._drivers.kubernetes.sync.suspended_owners import SuspendedOwners
from giveway._drivers.kubernetes.sync.sweeps import Sweeps, in_order_of_tasks
from giveway._engine import Timers, earliest
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects import dra, kinds, storage
from giveway._kube.objects.core import Pod
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.objects.ray_jobs import RAYJOBS
from giveway._kube.stored.binding_record import BindingRecord, Signer
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.workloads import find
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
from giveway._model.events import Event, JobUpdated, PersistentState, Stopping, StopRequested
from giveway._model.job import QuotaClass
from giveway._model.reasons import BrokenGang, Preempted
from giveway._model.resources import UNPARTITIONED, Binding, Task
from giveway._policy.schema import Policy
from giveway._protocol.units import count_of
from giveway._service.clock import Clock
from giveway._service.job_sync import JobSync
from giveway._service.loop import LiveLoop, PolicyAdditions
from giveway._service.policy_file import PolicyFile

log = logging.getLogger(__name__)

WATCHED = (
    kinds.PODS,
    kinds.NODES,
    kinds.NAMESPACES,
    DISRUPTION_BUDGETS,
    *storage.KINDS,
    *find.KINDS,
    RAYJOBS,
    *dra.KINDS,
)


class Listener(Protocol):
    """A listener carries out or reports what the driver does. The pods' records are up to date."""

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        """Hear that a pod has appeared, changed or gone."""

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        """Hear of a decision about a job."""

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        """Hear that a step is over, and which groups it looked at."""


class KubernetesDriver:
    """This is the live loop's driver for a cluster. It only keeps state: its listeners write.

    With no `signer` it is in shadow mode.
    """

    def __init__(
        self,
        informers: InformerCache,
        policy_file: PolicyFile,
        signer: Signer | None,
        restarts: RestartHistory,
        additions: PolicyAdditions | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self.clock = Clock()
        self.loop = LiveLoop(self, policy_file, self.clock, informers.changed, additions)
        self.engine = self.loop.engine
        self.informers = informers
        self._parser = PodParser(informers, self.engine.policy, signer)
        self.pods = PodCache(informers, self._parser)
        self.nodes = NodeCache(informers, self._parser)
        self.mig = MigRecords(informers)
        self.suspended_owners = SuspendedOwners(informers, signer)
        self.jobs: JobSync[PodJob] = JobSync()
        self.claims = self._parser.claims
        self._devices = DeviceUpkeep(self.claims, self.pods, self.nodes, self.jobs)
        self.restarts = restarts
        self._attempts = AttemptCounts()
        self.dependencies = dependencies or Dependencies()
        self._gates = Gates(informers, self.pods, self.dependencies)
        self._sweeps = Sweeps()
        self._owners = OwnerReview(
            informers, self.pods, restarts, self.dependencies, self._sweeps, signer
        )
        self.endings_in_step: list[EndingChange] = []
        self.updates_in_step: list[Update] = []
        """Listeners find these two here when a step has finished."""
        self._new_limits: list[Event] = []
        self.listeners: list[Listener] = []
        self.policy_to_save = policy_file.text
        self.state_to_save: PersistentState | None = None
        """A step cannot wait for the API server, so StateSaver writes these two later."""
        self._is_shadow = signer is None
        self._rechecks: Timers[PodGroup] = Timers()
        self._groups_in_step: list[PodGroup] = []

    # The live loop calls these.

    def is_ready(self) -> bool:
        """Say whether every watch that matters is current."""
        return self.informers.has_synced and self.claims.is_ready

    def take_events(self, now: float) -> list[Event]:
        # 1. Take in what the watches have seen.
        changes = self.informers.take_changes()
        self.pods.apply_changes(changes, now, self._on_pod_changed)
        self.suspended_owners.apply_changes(changes)
        self._owners.note_changes(changes)
        self._devices.apply_changes(changes)
        node_changes = self.nodes.apply_changes(changes, now, now + self.loop.date_ahead)
        if self.mig.refresh(changes, self.nodes.by_name) or node_changes.maintenance_changed:
            self.loop.set_drains(self.nodes.maintenance.entries | self.mig.drains)
        for name in self.mig.unsettled_nodes(now + self.loop.date_ahead):
            self.nodes.failed_devices.pop(name, None)

        # 2. Find the other pods and groups that nodes, claims or timers have put out of date.
        if node_changes.all_pods_stale:
            self.pods.mark_all_stale()
        for group in self._rechecks.pop_due(now):
            self.pods.mark_dirty(group)
        self._devices.parse_pods(node_changes, self.engine.policy, now)

        # 3. Turn those groups into jobs, and send the engine what differs.
        self._owners.before_jobs()
        self._gates.begin_step()
        self._groups_in_step = self.pods.take_dirty()
        self._attempts.note_ended_pods(self._groups_in_step)
        job_events = self._reconcile(self._groups_in_step, now)
        self.endings_in_step = self._owners.after_jobs(self._groups_in_step, now)
        sweeps_first, sweeps_last = self._sweeps.take_events()
        job_events = [*sweeps_first, *job_events, *sweeps_last]
        return [*node_changes.before_jobs, *job_events, *node_changes.after_jobs]

    def apply_decisions(self, decisions: Sequence[Decision], now: float) -> None:
        for decision in decisions:
            desired = self.jobs.known.get(decision.job_id)
            if desired is None:
                continue
            match decision:
                case Start():
                    if not self._start(decision, desired, now):
                        continue
                case Enqueue():
                    self._enqueue(desired, now)
                case Protect():
                    self.update_records(desired.pods, protected=True)
                case Promote():
                    self._promote(decision, desired)
                case FlagDeadline():
                    if not self._note_deadline(decision, desired):
                        continue
                case GiveNotice() if desired.pods:
                    self._give_notice(decision, desired.pods)
                case Stop() if desired.pods and not desired.pods[0].bound_record.stopping:
                    # A cancelled job that has no use for notice gets none.
                    notice = GiveNotice(decision.job_id, decision.reason, now)
                    self._give_notice(notice, desired.pods)
                case CancelEviction():
                    self.cancel_eviction(desired.pods)
            for listener in self.listeners:
                listener.on_decision(decision, desired)

    def finish_step(self) -> None:
        if self.loop.steps == 1:
            nodes = count_of(len(self.nodes.by_name), "node")
            pods = count_of(len(self.pods.by_id), "pod")
            log.info("scheduling, with %s and %s in view", nodes, pods)
            self.loop.log_policy_warnings()
        self._update_running_jobs()
        for listener in self.listeners:
            listener.on_step_finished(self._groups_in_step)

    def next_wake(self) -> float | None:
        if self.pods.has_work or self.claims.has_work:
            return self.clock.now()
        restrictions_end = (*self.nodes.set_aside.values(), *self.nodes.one_replica_each.values())
        return earliest(
            self._rechecks.earliest(), self._devices.next_wake(self.clock.now()), *restrictions_end
        )

    def tiers_in_use(self) -> dict[str, str]:
        return {
            pod_id: info.record.attributes.tier
            for pod_id, info in self.pods.by_id.items()
            if info.record and info.is_live
        }

    def set_policy(self, policy: Policy) -> None:
        self._parser.policy = policy
        self.claims.note_new_policy()
        self.pods.mark_all_stale()

    def save_policy(self, policy_file: PolicyFile) -> None:
        self.policy_to_save = policy_file.text

    def save_state(self, state: PersistentState) -> None:
        # The pods' own notes have this, and so the ConfigMap does not grow with their number.
        self.state_to_save = replace(state, deadlines_flagged={})

    # The driver's other parts call these.

    def update_records(self, pods: Sequence[PodInfo], **fields: object) -> None:
        """Change fields of the pods' records. The next step tells the engine and the cluster."""
        for info in pods:
            if info.record:
                info.record = replace(info.record, **fields)
                self.pods.mark_dirty(info.group)

    def preparation_of(self, job_id: str) -> NotSchedulable | None:
        """Return what a job waits for, if it has its nodes and not yet its volumes or devices."""
        desired = self.jobs.known.get(job_id) if self.pods.being_prepared else None
        if not desired or not desired.pods or any(info.pod.spec.node_name for info in desired.pods):
            return None
        return self.pods.being_prepared.get(desired.pods[0])

    def watch_problems(self) -> list[str]:
        """Return why kinds cannot be read. Those of DRA matter only where a pod has claims."""
        is_used = bool(self.claims.by_name) or any(
            info.pod.spec.resource_claims for info in self.pods.pending
        )
        errors = self.informers.errors
        return [error for kind, error in errors.items() if is_used or kind not in dra.KINDS]

    def cancel_eviction(self, pods: Sequence[PodInfo]) -> None:
        for info in pods:
            if info.record and info.record.stopping:
                self.restarts.note_stop_cancelled(info)
        self.update_records(
            pods, stopping=None, exit_within=None, protected=False, saved_on_notice=False
        )

    # From the cluster to the engine.

    def _on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        pod = info.pod
        self._owners.note_pod(info)
        if outcome := outcome_of_notice(info, before):
            self.restarts.note_outcome(info, outcome)
            # Its replacement may be waiting already.
            if replacement := self.restarts.replacement_of(info):
                self.pods.mark_stale([replacement])
            if gang := self.jobs.known.get(info.bound_record.gang or ""):
                self.pods.mark_dirty(gang.group)
        if before and self._is_being_drained(info, before):
            self.restarts.note_stop(info, self.clock.now())
        if info.deleted:
            self.restarts.note_deleted(info)
        elif before and info.managed:
            if pod.spec.node_name and not before.spec.node_name:
                self.restarts.note_bound(info)
            if info.record and was_rejected(pod) and not before.has_ended:
                now = self.clock.now()
                self.nodes.note_rejection(info, now)
                self.restarts.note_stop(info, now, rejected=True)
        for listener in self.listeners:
            listener.on_pod_changed(info, before)

    def _is_being_drained(self, info: PodInfo, before: Pod) -> bool:
        """Say whether someone else has just taken a pod off a cordoned node.

        Its replacement keeps its place. On other nodes, a user could escape a time limit that way.
        """
        if not (info.deleted or info.is_terminating) or before.metadata.deletion_timestamp:
            return False
        if before.has_ended or not info.record or info.record.stopping or info.record.gang:
            return False
        node = self.informers.get(kinds.NODES, "", before.spec.node_name)
        return node is not None and node.spec.unschedulable

    def _reconcile(self, groups: Sequence[PodGroup], now: float) -> list[Event]:
        old_ids: list[str] = []
        desired: dict[str, PodJob] = {}
        broken_ids: list[str] = []
        for group in groups:
            result = jobs_from_pods(self._job_builder(group, now))
            old_ids += group.job_ids
            group.job_ids = tuple(new.job.id for new in result.jobs)
            desired.update(zip(group.job_ids, result.jobs, strict=True))
            broken_ids += result.broken_job_ids
            self._rechecks.set(group, min(result.recheck_at, default=None))
        self._sweeps.note_jobs(old_ids, desired)
        events = self.jobs.reconcile(old_ids, in_order_of_tasks(desired))
        events += self._new_limits
        self._new_limits = []
        if not self._is_shadow:
            events += stop_requests(desired.values(), now)
            events += [StopRequested(job_id, BrokenGang()) for job_id in broken_ids]
        return events

    def _update_running_jobs(self) -> None:
        """Act on users' changes. The calendar has a say, so the engine must know the jobs first."""
        now = self.clock.now()
        jobs = (self.jobs.known[each] for group in self._groups_in_step for each in group.job_ids)
        updates = (update_of(desired, self.engine, now) for desired in jobs)
        self.updates_in_step = list(filter(None, updates))
        for desired, new, _ in self.updates_in_step:
            if new is None:
                continue
            tier = self.engine.policy.tier(new.tier)
            for info in desired.pods:
                record = info.bound_record
                attributes = replace(record.attributes, **{k: getattr(new, k) for k in UPDATABLE})
                # Protection that is given up has to be won again, under the team's cap.
                protected = record.protected and tier is not None and tier.protected
                self.update_records(
                    [info], attributes=attributes, changes=info.changes, protected=protected
                )
            if new.time_limit != desired.attributes.time_limit:
                # This withdraws a notice that was given for the old limit.
                self._new_limits.append(JobUpdated(desired.job.id, new.tier, new.time_limit))

    def _job_builder(self, group: PodGroup, now: float) -> JobBuilder:
        return JobBuilder(
            group,
            self.engine.policy,
            self.nodes.by_name,
            self.restarts,
            self._attempts,
            self._gates,
            now,
        )

    # From the engine to the pods' records.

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
            self._devices.review_claims(self.engine.policy, now)
        # A pod that joins a claim may now be charged for devices that the engine did not give it.
        if not group.is_gang and (not plans or _holds_only(desired.pods[0], start.placement[0])):
            # The usual case is spared a second step: the engine knows that it started this job.
            [running] = jobs_from_pods(self._job_builder(group, now)).jobs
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
