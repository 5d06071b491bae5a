"""Working out what one pod is and what it needs."""

import contextlib
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo, lineage_of
from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.stored.binding_record import RECORD, BindingRecord, Signer
from giveway._kube.translate.attributes import attributes_of, default_attributes
from giveway._kube.translate.constraints import constraints_of
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.disruption_budgets import disruption_of
from giveway._kube.translate.gpu_request import device_request_of
from giveway._kube.translate.keys import SCHEDULER_NAME, Keys, parse_time, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.referenced_labels import LabelRef, ReferencedLabels, label_refs_of
from giveway._kube.translate.resources import gpus_in, requests_of, task_of
from giveway._kube.translate.volume_supply import VolumeSupply
from giveway._kube.translate.volumes import volume_needs
from giveway._kube.translate.workloads.find import workload_of
from giveway._model.constraints import NODE_NAME, Constraints, Op, Requirement
from giveway._model.resources import Task
from giveway._policy.schema import Policy

log = logging.getLogger(__name__)

_MOST_PARTS_SHARED = 20_000
_REFUSED_NODE_WEIGHT = 1000


class PodParser:
    def __init__(self, mirror: InformerCache, policy: Policy, sealer: Signer | None) -> None:
        """With no sealer, it is shadow mode, in which every scheduler's GPU pods are ours."""
        self._mirror, self._sealer = mirror, sealer
        self.policy = policy
        self.supply = VolumeSupply(mirror)
        self.vocabulary = ReferencedLabels()
        self._parts: dict[Task, Task] = {}

    def describe(self, member: PodInfo) -> None:
        lookup, words = Lister(self._mirror), set[LabelRef]()
        member.hold, member.warnings, member.charge = None, (), None
        member.ours = self._is_ours(member.pod, lookup)
        try:
            if member.ours and member.is_live:
                self._read_workload(member, lookup)
                member.charge = disruption_of(member.pod, lookup)
            if not member.pod.has_ended and (member.ours or member.node):
                self._read_needs(member, lookup, words)
        except Exception as error:
            # Whatever one pod says, the others must still be scheduled.
            log.exception("cannot read pod %s", member.pod.id)
            member.hold = NotSchedulable(
                PendingReason.UNSUPPORTED, f"Giveway cannot read this pod: {error}"
            )
        if member.ours and member.node and member.record is None:
            member.record = self._record_found_on(member)
        self.vocabulary.update(member.words, frozenset(words))
        member.read, member.words = frozenset(lookup.keys_read), frozenset(words)

    def _is_ours(self, pod: Pod, lookup: Lister) -> bool:
        if self._sealer:
            return pod.spec.scheduler_name == SCHEDULER_NAME
        with contextlib.suppress(NotSchedulable):
            return wants_gpus(pod) or workload_of(pod, lookup).gang is not None
        return False

    def _read_workload(self, member: PodInfo, lookup: Lister) -> None:
        warnings: list[str] = []
        member.workload = member.traits = None
        try:
            member.workload = workload_of(member.pod, lookup)
            keys = member.workload.keys | member.pod.metadata.keys
            member.snoozed_until = read_key(keys, "snooze-until", parse_time, 0.0)
            member.traits = attributes_of(member.pod, member.workload, self.policy, warnings)
        except NotSchedulable as hold:
            member.hold = hold.with_traceback(None)
        member.warnings = tuple(warnings)

    def _read_needs(self, member: PodInfo, lookup: Lister, words: set[LabelRef]) -> None:
        pod, gang = member.pod, member.gang
        volumes = volume_needs(pod, lookup, self.supply)
        member.hold = member.hold or volumes.not_schedulable
        keys = (member.workload.keys if member.workload else {}) | pod.metadata.keys
        terms = constraints_of(pod, lookup, volumes.selectors, volumes.exclusive_claims)
        if not member.ours:
            terms = Constraints(terms.labels, anti_affinity=terms.anti_affinity)
        elif member.setback:
            elsewhere = ((Requirement(NODE_NAME, Op.NOT_IN, (member.setback.node,)),),)
            terms = replace(
                terms, preferred_nodes=(*terms.preferred_nodes, (_REFUSED_NODE_WEIGHT, elsewhere))
            )
        member.part = self._part(member, pod, keys, terms, volumes.extended, words)
        member.late_parts = None
        for name, role in gang.roles.items() if gang else ():
            if role.deferred_template:
                meta = ObjectMeta(
                    namespace=pod.metadata.namespace, labels=role.deferred_template.metadata.labels
                )
                template = Pod(meta, role.deferred_template.spec)
                its_keys, its_terms = (
                    keys | role.deferred_template.metadata.keys,
                    constraints_of(template, lookup, (), ()),
                )
                part = self._part(member, template, its_keys, its_terms, {}, words)
                member.late_parts = (member.late_parts or {}) | {name: part}

    def _part(
        self,
        member: PodInfo,
        pod: Pod,
        keys: Keys,
        terms: Constraints,
        more: Mapping[str, int],
        words: set[LabelRef],
    ) -> Task:
        words.update(label_refs_of(terms))
        if labels := self.vocabulary.filter(pod.metadata.labels):
            terms = replace(terms, labels=terms.labels + labels)
        requests, wish = requests_of(pod), None
        if member.ours and member.traits:
            tier = self.policy.tier(member.traits.tier)
            try:
                wish = device_request_of(
                    gpus_in(requests), keys, terms.nodes, tier.share if tier else None
                )
            except NotSchedulable as hold:
                member.hold = member.hold or hold.with_traceback(None)
        part = task_of(requests, terms, more, wish)
        # Pods that are alike share one part, which saves memory and makes comparing them quick.
        if len(self._parts) >= _MOST_PARTS_SHARED:
            self._parts.clear()
        return self._parts.setdefault(part, part)

    def _record_found_on(self, member: PodInfo) -> BindingRecord:
        pod, sealer = member.pod, self._sealer
        sealed = pod.metadata.annotations.get(RECORD, "")
        if sealer and (record := sealer.verify(pod.metadata.uid, sealed)):
            return record
        record = BindingRecord(
            traits=default_attributes(pod, self.policy),
            submitted_at=member.born_at,
            started_at=pod.bound_at or member.born_at,
        )
        # Breaking its seal, or naming its own node, must never raise a pod.
        if not member.traits or (sealer and member.born_at >= sealer.made_at):
            return record
        record = replace(record, traits=member.traits)
        if gang := member.gang:
            needs = {name: role.count for name, role in gang.roles.items()}
            return replace(
                record,
                lineage=lineage_of(gang),
                gang=gang.id,
                role=gang.role,
                core=True,
                needs=needs,
            )
        return replace(record, lineage=member.workload.owner_key if member.workload else None)


def wants_gpus(pod: Pod) -> bool:
    return any(
        is_gpu(name)
        for container in (*pod.spec.containers, *pod.spec.init_containers)
        if container.resources
        for name in container.resources.limits
    )
