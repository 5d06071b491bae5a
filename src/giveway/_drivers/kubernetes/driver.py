"""The driver brings the cluster's changes to the live loop, and its decisions to the pods."""

import logging
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from giveway._drivers.kubernetes.mig_records import MigRecords
from giveway._drivers.kubernetes.sync.attempt_counts import AttemptCounts
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.decision_recorder import DecisionRecorder
from giveway._drivers.kubernetes.sync.desired_jobs import JobBuilder, PodJob
from giveway._drivers.kubernetes.sync.device_upkeep import DeviceUpkeep
from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies
from giveway._drivers.kubernetes.sync.gating.gates import Gates
from giveway._drivers.kubernetes.sync.jobs_from_pods import jobs_from_pods
from giveway._drivers.kubernetes.sync.node_cache import NodeCache, was_rejected
from giveway._drivers.kubernetes.sync.owner_review import EndingChange, OwnerReview
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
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
from giveway._kube.stored.binding_record import Signer
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.workloads import find
from giveway._model.decisions import (
    Decision,
)
from giveway._model.events import Event, JobUpdated, PersistentState, StopRequested
from giveway._model.reasons import BrokenGang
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
        self.recorder = DecisionRecorder(
            self.engine,
            self.clock,
            informers,
            self.pods,
            self.jobs,
            self.claims,
            self._devices,
            restarts,
            self._job_builder,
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
            if desired is None or not self.recorder.record(decision, desired, now):
                continue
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
                self.recorder.update_records(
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
