"""This module works out what one pod is, and what it needs."""

import contextlib
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.devices import pod_claims, pod_shares
from giveway._drivers.kubernetes.sync.devices.claim_cache import ClaimCache
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.stored.binding_record import QUEUED, RECORD, BindingRecord, Signer
from giveway._kube.stored.deadline_note import DEADLINE_NOTE, decode_note
from giveway._kube.stored.ending import ENDED, ending_of
from giveway._kube.translate.attributes import JobAttributes, attributes_of, default_attributes
from giveway._kube.translate.constraints import constraints_of, spread_from_its_replicas
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.disruption_budgets import disruption_of
from giveway._kube.translate.gpu_request import device_request_of
from giveway._kube.translate.keys import SCHEDULER_NAME, Keys, parse_time, read_key
from giveway._kube.translate.not_schedulable import AT_A_GATE, NotSchedulable, PendingReason
from giveway._kube.translate.referenced_labels import LabelRef, ReferencedLabels, label_refs_of
from giveway._kube.translate.resources import gpus_in, requests_of, task_of
from giveway._kube.translate.steering import (
    CANCEL,
    blamed_on_changes,
    cancelled_by,
    changes_in,
    steering_of,
)
from giveway._kube.translate.suspension import owner_of, with_owner
from giveway._kube.translate.volume_supply import VolumeSupply
from giveway._kube.translate.volumes import volume_needs
from giveway._kube.translate.workloads.find import workload_of
from giveway._kube.translate.workloads.workload import Gang, Workload
from giveway._model.constraints import NODE_NAME, Constraints, Op, Requirement
from giveway._model.reasons import (
    Cancelled,
    Cleared,
    DependencyFailed,
    Preempted,
    Reclaimed,
    TimeLimitReached,
)
from giveway._model.resources import SharingMode, Task
from giveway._policy.admission import unstated_request
from giveway._policy.schema import Policy

log = logging.getLogger(__name__)

_MAX_INTERNED_TASKS = 20_000
_AVOID_NODE_WEIGHT = 1000
_REASONS_OF_ENDINGS = {
    Cancelled: PendingReason.CANCELLED,
    DependencyFailed: PendingReason.DEPENDENCY_FAILED,
    TimeLimitReached: PendingReason.TIMED_OUT,
    Preempted: PendingReason.PREEMPTED,
    Cleared: PendingReason.PREEMPTED,
    Reclaimed: PendingReason.RECLAIMED,
}
_SEVERAL_REPLICAS = (
    "several time-sliced replicas may all be of one card, and some device plugins reject a pod "
    "that asks for more than one. Ask for one, or for whole GPUs."
)


class PodParser:
    """A parser fills in a PodInfo from its pod, the pod's owners, volumes and claims.

    With no `signer` it is in shadow mode, where every scheduler's GPU pods count as managed.
    """

    def __init__(self, informers: InformerCache, policy: Policy, signer: Signer | None) -> None:
        self._informers = informers
        self._signer = signer
        self.policy = policy
        self.volume_supply = VolumeSupply(informers)
        self.claims = ClaimCache(informers, is_shadow=signer is None)
        self.referenced_labels = ReferencedLabels()
        self._interned_tasks: dict[Task, Task] = {}

    def parse(self, info: PodInfo) -> None:
        lister = Lister(self._informers)
        label_refs: set[LabelRef] = set()
        info.not_schedulable = None
        info.warnings = ()
        info.way_to_more_gpus = ""
        info.disruption = None
        info.managed = self._is_managed(info.pod, lister)
        if info.group is None:
            self._recover_gate(info)
        if info.is_live or (info.is_terminating and info.owner is None):
            info.owner = owner_of(info.pod, lister)
        if info.claims or _has_claims(info.pod):
            self.claims.set_claims(info, pod_claims.claims_named_by(info, self.claims))
        try:
            if info.managed and info.is_live:
                self._parse_workload(info, lister)
                info.disruption = disruption_of(info.pod, lister)
            if not info.pod.has_ended and (info.managed or info.node or info.pod.nominated_node):
                self._parse_tasks(info, lister, label_refs)
        except Exception as error:
            # Whatever one pod says, the others must still be scheduled.
            log.exception("cannot read pod %s", info.pod.id)
            info.not_schedulable = NotSchedulable(
                PendingReason.UNSUPPORTED, f"Giveway cannot read this pod: {error}"
            )
        if info.managed and info.node and info.record is None:
            info.record = self._recover_record(info)
        if info.deadline_note is None and DEADLINE_NOTE in info.pod.metadata.annotations:
            info.deadline_note = decode_note(info.pod.metadata.annotations[DEADLINE_NOTE])
        self.referenced_labels.update(info.label_refs, frozenset(label_refs))
        info.label_refs = frozenset(label_refs)
        info.keys_read = frozenset(lister.keys_read)

    def _is_managed(self, pod: Pod, lister: Lister) -> bool:
        if self._signer:
            return pod.spec.scheduler_name == SCHEDULER_NAME
        with contextlib.suppress(NotSchedulable):
            return wants_gpus(pod) or workload_of(pod, lister).gang is not None
        return False

    def _parse_workload(self, info: PodInfo, lister: Lister) -> None:
        warnings: list[str] = []
        info.workload = None
        info.attributes = None
        try:
            info.workload = with_owner(workload_of(info.pod, lister), info.pod, info.owner, lister)
            warnings += info.workload.warnings
            _parse_steering(info, info.workload, lister)
            info.snoozed_until = read_key(_keys_of(info), "snooze-until", parse_time, 0.0)
            info.attributes = attributes_of(
                info.pod, info.workload, self.policy, warnings, info.changes
            )
        except NotSchedulable as error:
            info.not_schedulable = blamed_on_changes(error.with_traceback(None), info.changes)
        if not info.node:
            info.not_schedulable = _why_ended(info, lister) or info.not_schedulable
        info.warnings = tuple(warnings)

    def _parse_tasks(self, info: PodInfo, lister: Lister, label_refs: set[LabelRef]) -> None:
        pod = info.pod
        volumes = volume_needs(pod, lister, self.volume_supply)
        info.not_schedulable = info.not_schedulable or volumes.not_schedulable
        constraints = constraints_of(pod, lister, volumes.selectors, volumes.exclusive_claims)
        if info.managed and self.policy.kubernetes.spread_replicas and not info.gang:
            constraints = spread_from_its_replicas(pod, constraints)
        if not info.managed:
            # Its other rules no longer matter, but it still repels pods.
            constraints = Constraints(constraints.labels, anti_affinity=constraints.anti_affinity)
        elif info.bind_failure:
            constraints = _avoiding(info.bind_failure.node, constraints)
        info.task = self._task(info, pod, _keys_of(info), constraints, volumes.extended, label_refs)
        as_written = info.task
        if not info.node:
            info.gpu_choices = ()
        if info.managed and (pod.spec.resource_claims or self.claims.has_classes):
            self._add_claims(info, lister)
        request = info.task.device_request
        if request and info.task.devices > 1 and SharingMode.REPLICA in request.modes:
            info.warnings += (_SEVERAL_REPLICAS,)
        if info.managed and info.attributes and not (info.node or info.not_schedulable):
            self._review_share(info, as_written, lister)
        if info.managed and info.attributes and not info.node:
            info.not_schedulable = info.not_schedulable or self._unstated(info, info.attributes)
        info.deferred_tasks = None
        if info.gang:
            info.deferred_tasks = self._deferred_tasks(info, info.gang, lister, label_refs) or None

    def _add_claims(self, info: PodInfo, lister: Lister) -> None:
        info.gpu_choices = pod_shares.gpu_choices_of(info, self.claims.means, lister)
        add = pod_claims.with_own_claims if info.node else pod_claims.with_claims
        try:
            info.task = self._intern(add(info.task, info, self.claims, lister))
        except NotSchedulable as error:
            info.not_schedulable = info.not_schedulable or error.with_traceback(None)

    def _review_share(self, info: PodInfo, task: Task, lister: Lister) -> None:
        keys, means = _keys_of(info), self.claims.means
        try:
            info.warnings += tuple(pod_shares.review(info, task, keys, means, lister))
            if self.claims.has_classes:
                info.way_to_more_gpus = pod_shares.way_to_more_gpus(info, task, keys, means, lister)
        except NotSchedulable as error:
            info.not_schedulable = error.with_traceback(None)

    def _unstated(self, info: PodInfo, attributes: JobAttributes) -> NotSchedulable | None:
        reason = unstated_request(self.policy, attributes.team, attributes.user, [info.task])
        if reason is None or not self.policy.kubernetes.require_requests:
            return None
        why = f"the pod {reason.describe(0)}. Set its resources.requests."
        return NotSchedulable(PendingReason.INVALID, why)

    def _deferred_tasks(
        self, info: PodInfo, gang: Gang, lister: Lister, label_refs: set[LabelRef]
    ) -> dict[str, Task]:
        """Size the pods that the gang's controller has yet to make, from their templates."""
        namespace = info.pod.metadata.namespace
        tasks = {}
        for name, role in gang.roles.items():
            if template := role.deferred_template:
                metadata = ObjectMeta(namespace=namespace, labels=template.metadata.labels)
                pod = Pod(metadata, template.spec)
                keys = _keys_of(info) | template.metadata.keys
                constraints = constraints_of(pod, lister, (), ())
                tasks[name] = task = self._task(info, pod, keys, constraints, {}, label_refs)
                try:
                    choices = pod_shares.choices_of_task(task, pod, info, self.claims.means, lister)
                    task = pod_claims.with_templates(task, pod, choices, self.claims, lister)
                    tasks[name] = self._intern(task)
                except NotSchedulable as error:
                    why = NotSchedulable(error.reason, f"for its gang's role {name}: {error}")
                    info.not_schedulable = info.not_schedulable or why
        return tasks

    def _task(
        self,
        info: PodInfo,
        pod: Pod,
        keys: Keys,
        constraints: Constraints,
        extended: Mapping[str, int],
        label_refs: set[LabelRef],
    ) -> Task:
        """Return the task for `pod`, which is `info`'s own or a template of its gang."""
        label_refs.update(label_refs_of(constraints))
        if labels := self.referenced_labels.filter(pod.metadata.labels):
            constraints = replace(constraints, labels=constraints.labels + labels)
        requests = requests_of(pod)
        device_request = None
        if info.managed and info.attributes:
            tier = self.policy.tier(info.attributes.tier)
            sharing = tier.share if tier else None
            try:
                device_request = device_request_of(
                    gpus_in(requests), keys, constraints.nodes, sharing
                )
            except NotSchedulable as error:
                info.not_schedulable = info.not_schedulable or error.with_traceback(None)
        return self._intern(task_of(requests, constraints, extended, device_request))

    def _intern(self, task: Task) -> Task:
        """Let pods that are alike share one task, which saves memory and is quick to compare."""
        if len(self._interned_tasks) >= _MAX_INTERNED_TASKS:
            self._interned_tasks.clear()
        return self._interned_tasks.setdefault(task, task)

    def _recover_gate(self, info: PodInfo) -> None:
        """Learn from a pod that is new to us what the last leader knew of its gate."""
        metadata = info.pod.metadata
        signed = metadata.annotations.get(QUEUED)
        if signed and self._signer and (text := self._signer.verify_text(metadata.uid, signed)):
            with contextlib.suppress(ValueError):  # The pod's record has the same signer.
                info.queued_at = float(text)
        condition = info.pod.condition("PodScheduled")
        info.was_gated = condition is not None and condition.reason in AT_A_GATE

    def _recover_record(self, info: PodInfo) -> BindingRecord:
        """Return the record of a pod that was found bound: its own if genuine, else a new one."""
        pod = info.pod
        signer = self._signer
        signed = pod.metadata.annotations.get(RECORD, "")
        if signer and (record := signer.verify(pod.metadata.uid, signed)):
            return record
        record = BindingRecord(
            attributes=default_attributes(pod, self.policy),
            submitted_at=info.created_at,
            started_at=pod.bound_at or info.created_at,
            requeue_request=info.steering.requeue_request,
        )
        # A pod must never gain by spoiling its record, or by naming its own node.
        if not info.attributes or (signer and info.created_at >= signer.made_at):
            return record
        record = replace(record, attributes=info.attributes, owner_key=info.owner_key(in_core=True))
        record = replace(record, changes=info.changes)
        if gang := info.gang:
            core_size = {name: role.count for name, role in gang.roles.items()}
            return replace(record, gang=gang.id, role=gang.role, in_core=True, core_size=core_size)
        return record


def _has_claims(pod: Pod) -> bool:
    return bool(pod.spec.resource_claims or pod.status.extended_resource_claim_status)


def wants_gpus(pod: Pod) -> bool:
    """Say whether a pod asks for GPUs, or for devices that may turn out to be GPUs."""
    return bool(pod.spec.resource_claims) or any(
        is_gpu(name)
        for container in (*pod.spec.containers, *pod.spec.init_containers)
        if container.resources
        for name in container.resources.limits
    )


def _parse_steering(info: PodInfo, workload: Workload, lister: Lister) -> None:
    """Only the outermost owner's keys can be changed for good, so those win."""
    top = lister.get(*info.owner.key) if info.owner else None
    keys = info.pod.metadata.keys | workload.keys | (top.metadata.keys if top else {})
    info.changes = changes_in(keys)
    info.bad_steering = None
    try:
        info.steering = steering_of(keys)
    except NotSchedulable as error:
        info.steering = replace(info.steering, cancelled_by=cancelled_by(keys))
        info.bad_steering = str(error)
        raise


def _why_ended(info: PodInfo, lister: Lister) -> NotSchedulable | None:
    """Keep out of the queue a pod whose owner is yet to be suspended, or cannot be."""
    if user := info.steering.cancelled_by:
        why = f"it was {Cancelled(user).describe(0)}. To resume it, remove {CANCEL}."
        return NotSchedulable(PendingReason.CANCELLED, why)
    top = lister.get(*info.owner.key) if info.owner else None
    ending = ending_of(top.metadata.annotations) if top else None
    if ending is None:
        return None
    why = f"its owner has ended: {ending.reason.describe(0)}. To resume it, remove {ENDED}."
    return NotSchedulable(_REASONS_OF_ENDINGS[type(ending.reason)], why)


def _keys_of(info: PodInfo) -> dict[str, str]:
    """Return the labels and annotations of a pod's owners, overridden by its own."""
    inherited = info.workload.keys if info.workload else {}
    return inherited | info.pod.metadata.keys


def _avoiding(node: str, constraints: Constraints) -> Constraints:
    """Add a strong preference for any other node."""
    elsewhere = ((Requirement(NODE_NAME, Op.NOT_IN, (node,)),),)
    preferred = (*constraints.preferred_nodes, (_AVOID_NODE_WEIGHT, elsewhere))
    return replace(constraints, preferred_nodes=preferred)
