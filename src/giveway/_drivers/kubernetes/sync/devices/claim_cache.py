"""The claim cache knows who is charged for each allocated claim, whoever allocated it.

A claim is on the account of exactly one job: that of a pod which uses it, or else one of its own.
So a claim that outlives its pod keeps its devices, and whoever preempted the pod waits for it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.devices.fleet_means import FleetMeans
from giveway._drivers.kubernetes.sync.devices.holders import holder_of
from giveway._drivers.kubernetes.sync.pod_info import (
    Assumption,
    ClaimInfo,
    ClaimTerms,
    PodGroup,
    PodInfo,
)
from giveway._kube.client.informer import InformerCache, Lister, ObjectKey
from giveway._kube.objects import dra
from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.kinds import NODES, PODS
from giveway._kube.objects.meta import Object
from giveway._kube.objects.quantity import units
from giveway._kube.translate.attributes import JobAttributes, default_attributes
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.dra import extended
from giveway._kube.translate.dra.claim_plans import ClaimPlan
from giveway._kube.translate.dra.inventory import nodes_allowed
from giveway._kube.translate.dra.offers import Offers
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._model.claims import ClaimedDevice
from giveway._model.constraints import NODE_NAME, Op, Requirement
from giveway._model.reasons import Preempted
from giveway._policy.schema import Policy

_KINDS = frozenset(dra.KINDS)
NEEDED = (dra.SLICES, dra.CLAIMS, dra.DEVICE_CLASSES)
"""No device is allocated unless all of these can be read."""


@dataclass
class Review:
    """This is what a look at some claims has put out of date."""

    stale: list[PodInfo] = field(default_factory=list)
    dirty: list[PodGroup | None] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    """Those on which claims hold other devices than before."""


class ClaimCache:
    """This holds a ClaimInfo for each claim that is allocated, or that a pod names."""

    def __init__(self, informers: InformerCache, *, is_shadow: bool) -> None:
        self._informers = informers
        self._is_shadow = is_shadow
        self.offers = Offers()
        self.means = FleetMeans(self.offers.inventory)
        self.by_name: dict[tuple[str, str], ClaimInfo] = {}
        self.changed_in_step: list[tuple[str, str]] = []
        """The namespace and name of each claim that the watch has seen change."""
        self.obstacle: str | None = None
        """Why no device can be allocated, if the objects for that cannot be read."""
        self.is_in_use = False
        """Whether an object of DRA has been seen or named yet. Until then, steps skip all this."""
        self.has_classes = False
        """Without any, only a pod that has resourceClaims can need a claim."""
        self._has_plugin: dict[str, bool] = {}
        """Whether any node offers it by a device plugin, for each resource that a class serves."""
        self._by_node: dict[str, set[ClaimInfo]] = {}
        """The allocated claims."""
        self._to_review: dict[ClaimInfo, None] = {}
        self._stale: list[PodInfo] = []

    @property
    def has_work(self) -> bool:
        return bool(self._to_review)

    @property
    def is_ready(self) -> bool:
        """Whether it is known which devices are taken. If not, one could be given twice."""
        informers = self._informers
        failing = (kind for kind in informers.errors if kind in NEEDED)
        if not informers.errors or all(map(informers.is_unavailable, failing)):
            return True
        return not (informers.by_name(dra.SLICES) or any(informers.all(dra.CLAIMS)))

    def get(self, namespace: str, name: str) -> ClaimInfo:
        claim = self.by_name.get((namespace, name))
        if claim is None:
            self.is_in_use = True
            claim = self.by_name[namespace, name] = ClaimInfo(namespace, name)
            claim.claim = self._informers.get(dra.CLAIMS, namespace, name)
            self._to_review[claim] = None
        return claim

    def gpus_held_on(self, node: str) -> list[ClaimedDevice]:
        claims = self._by_node.get(node, ())
        return [device for claim in claims for device in claim.devices if device.gpu]

    def is_only_by_claim(self, resource: str, lister: Lister) -> bool:
        """Say whether an extended resource has to be claimed. GPUs are placed as plugins' are."""
        if "/" not in resource or is_gpu(resource) or not extended.class_of(resource, lister):
            return False
        if resource not in self._has_plugin:
            self._has_plugin[resource] = self._is_allocatable(resource)
        return not self._has_plugin[resource]

    def _is_allocatable(self, resource: str) -> bool:
        return any(_offers(node, resource) for node in self._informers.all(NODES))

    # What can change.

    def apply_changes(self, changes: Mapping[ObjectKey, Object | None]) -> bool:
        """Take in the informers' changes, and say whether any pod might now be read otherwise."""
        obstacle_before = self.obstacle
        self.obstacle = self._find_obstacle()
        self.is_in_use = self.is_in_use or any(key[0] in _KINDS for key in changes)
        if not self.is_in_use:
            return self.obstacle != obstacle_before
        self.offers.apply(self._informers, changes)
        self.changed_in_step = [(ns, name) for kind, ns, name in changes if kind is dra.CLAIMS]
        for namespace, name in self.changed_in_step:
            claim = self.get(namespace, name)
            old = changes[dra.CLAIMS, namespace, name]
            new = claim.claim = self._informers.get(dra.CLAIMS, namespace, name)
            if _identity_of(old) != _identity_of(new):
                self._stale += claim.users
            claim.is_outdated = True
            self._to_review[claim] = None
        before = (obstacle_before, self.has_classes, dict(self._has_plugin))
        self.has_classes = bool(self._informers.by_name(dra.DEVICE_CLASSES)) and not self.obstacle
        for resource in self._has_plugin:
            if any(
                _offers(old, resource) != _offers(self._informers.get(*key), resource)
                for key, old in changes.items()
                if key[0] is NODES
            ):
                self._has_plugin[resource] = self._is_allocatable(resource)
        return (self.obstacle, self.has_classes, self._has_plugin) != before

    def _find_obstacle(self) -> str | None:
        kind = next(filter(self._informers.is_unavailable, NEEDED), None)
        if kind is None:
            return None
        if error := self._informers.errors.get(kind):
            return f"Giveway {error.rstrip('.')}. Upgrade its chart, which gives it that right."
        return "this cluster does not serve resource.k8s.io/v1, which came with Kubernetes 1.34."

    def note_new_policy(self) -> None:
        self._to_review.update(dict.fromkeys(self.by_name.values()))

    def note_nodes(self, nodes: Collection[str]) -> list[str]:
        """Read again the claims on nodes that have changed, and return the ids of their jobs."""
        if not nodes:
            return []
        # A claim that is on no known node may turn out to be on one of these.
        claims = [claim for node in (*nodes, "") for claim in self._by_node.get(node, ())]
        for claim in claims:
            claim.is_outdated = True
            self._to_review[claim] = None
        return [claim.id for claim in claims if claim.group]

    def note_groups(self, groups: Iterable[PodGroup]) -> None:
        """Look again at the claims of pods that may have started, stopped or changed tier."""
        for group in groups:
            for info in group.pods:
                self._to_review.update(dict.fromkeys(info.claims))

    def set_claims(self, info: PodInfo, claims: dict[ClaimInfo, str]) -> None:
        """Say which claims a pod names, and by which names."""
        for claim in info.claims.keys() - claims.keys():
            del claim.users[info]
            self._to_review[claim] = None
        for claim, name in claims.items():
            claim.is_outdated |= info not in claim.users  # Its devices go by its first pod's name.
            claim.users[info] = name
        info.claims = claims
        if not claims and not info.deleted and not info.pod.has_ended:
            info.claimed = ()

    def assume(self, plan: ClaimPlan, assumption: Assumption) -> None:
        """Count a plan's devices as taken, even if its pod goes, until `forget` is called."""
        claim = self.get(plan.namespace, plan.name)
        claim.assumptions[plan] = assumption
        claim.is_outdated = True
        self._to_review[claim] = None

    def planned_for(self, info: PodInfo) -> list[ClaimedDevice]:
        """Return the devices of a pod that has just been given its plans."""
        return [
            device
            for plan in info.claim_plans
            for device in self.by_name[plan.namespace, plan.name].assumptions[plan].devices
        ]

    def forget(self, plan: ClaimPlan) -> None:
        """Go by the watch again, which has to show by now whatever was written for the plan."""
        claim = self.by_name.get((plan.namespace, plan.name))
        if claim and claim.assumptions.pop(plan, None):
            claim.is_outdated = True
            self._to_review[claim] = None
            self._informers.changed.set()

    # What follows from that.

    def review(self, policy: Policy, now: float) -> Review:
        """Bring up to date each claim that may have changed, and the pods that it is charged to."""
        review = Review(stale=self._stale)
        claims = list(self._to_review)
        self._to_review = {}
        self._stale = []
        for claim in claims:
            self._review(claim, policy, now, review)
        for info in dict.fromkeys(info for claim in claims for info in claim.users):
            claimed = self._charged_to(info)
            if claimed != info.claimed:
                info.claimed = claimed
                review.dirty.append(info.group)
            if _note_charge(info, now):
                review.dirty.append(info.group)
        return review

    def _review(self, claim: ClaimInfo, policy: Policy, now: float, review: Review) -> None:
        if self._is_shadow:
            self._drop_shadow_assumptions(claim)
        if claim.is_outdated:
            node_before, devices_before = claim.node, claim.devices
            self._read_devices(claim)
            if (claim.node, claim.devices) != (node_before, devices_before):
                review.nodes |= {node_before, claim.node}
        is_allocated = bool(claim.devices) or self._allocation_of(claim) is not None
        holder = holder_of(claim, policy, now) if is_allocated else None
        holder_job_id = holder.running_job_id if holder else None
        if holder_job_id != claim.holder_job_id:
            claim.holder_job_id = holder_job_id
            review.dirty += [info.group for info in claim.users]
        if holder is not claim.holder:
            if holder and holder.record and claim.has_gpus and claim.was_protected is False:
                # It was admitted without these GPUs, so its team's cap has yet to be asked.
                holder.record = replace(holder.record, protected=False)
            claim.holder = holder
        if holder:
            record = holder.record
            claim.attributes = record.attributes if record else None
            claim.was_protected = record is not None and record.protected

        claim.charged_as = self._attributes_of(claim, policy) if is_allocated else None
        terms = self._terms_of(claim) if is_allocated else _terms_while_free(claim)
        if terms != claim.terms:
            claim.terms = terms
            review.stale += [
                info for info in claim.users if not info.node or claim.is_named_by(info)
            ]
        if not is_allocated:
            claim.attributes = claim.was_protected = None
        elif not holder and not terms.is_being_freed:
            claim.was_protected = False
        claim.unused_since = (claim.unused_since or now) if terms.is_being_freed else None

        stands_alone = holder is None and any(map(_takes_anything, claim.devices))
        if stands_alone and claim.group is None:
            claim.group = PodGroup(claim.id, is_gang=False, claim=claim)
            claim.alone_since = now
        review.dirty.append(claim.group)
        if not stands_alone:
            claim.group = None
        if not (is_allocated or claim.users):
            del self.by_name[claim.namespace, claim.name]

    def _drop_shadow_assumptions(self, claim: ClaimInfo) -> None:
        """In shadow mode, a start is assumed until its pod is really bound or has gone."""
        for plan, assumption in list(claim.assumptions.items()):
            if not (assumption.pod.assumed_node and assumption.pod.is_live):
                del claim.assumptions[plan]
        claim.is_outdated = True

    def _allocation_of(self, claim: ClaimInfo) -> dra.ResourceClaim | None:
        """Return the claim's object, if that has an allocation which counts."""
        found = claim.claim
        if found is None or found.status.allocation is None:
            return None
        if self._is_shadow and found.status.reserved_for:
            # Its real scheduler is about to bind a pod that we have yet to judge as waiting.
            judged = {info.pod.metadata.uid for info in claim.users if info.is_pending}
            if all(consumer.uid in judged for consumer in found.status.reserved_for):
                return None
        return found

    def _read_devices(self, claim: ClaimInfo) -> None:
        inventory = self.offers.inventory
        if claim in self._by_node.get(claim.node, ()):
            self._by_node[claim.node].remove(claim)
            if not self._by_node[claim.node]:
                del self._by_node[claim.node]
        found = self._allocation_of(claim)
        assumption = next(iter(claim.assumptions.values()), None)
        if found and not (assumption and self._is_shadow):
            # Even while we write, since another scheduler may have been quicker.
            own_name = next(iter(claim.users.values()), "")
            claim.devices = inventory.claimed(found, own_name, claim.devices)
            claim.node = inventory.node_of(found) or claim.node
        elif assumption:
            claim.devices, claim.node = assumption.devices, assumption.node
        else:
            claim.devices, claim.node = (), ""
        if claim.devices:
            self._by_node.setdefault(claim.node, set()).add(claim)
        claim.is_outdated = False

    def _terms_of(self, claim: ClaimInfo) -> ClaimTerms:
        found = self._allocation_of(claim)
        consumers = found.status.reserved_for if found else ()
        by_uid = {info.pod.metadata.uid: info for info in claim.users}
        assumed = {each.pod.pod.metadata.uid: each.pod for each in claim.assumptions.values()}
        ours = [by_uid[each.uid] for each in consumers if each.uid in by_uid]
        ours += assumed.values()
        strangers = [each for each in consumers if each.uid not in by_uid]
        is_needed = any(_keeps(info, claim) for info in ours) or any(
            self._may_be_running(claim, each) for each in strangers
        )
        is_deleted = found is not None and found.metadata.deletion_timestamp is not None
        is_leaving = bool(consumers or assumed or is_deleted)
        nodes = nodes_allowed(found) if found else None
        if claim.node:
            nodes = ((Requirement(NODE_NAME, Op.IN, (claim.node,)),),)
        return ClaimTerms(
            is_allocated=True,
            nodes=nodes,
            team=claim.charged_as.team if claim.charged_as and claim.has_gpus else "",
            is_being_freed=is_leaving and not is_needed,
            is_full=len({each.uid for each in consumers} | assumed.keys())
            >= dra.MOST_PODS_PER_CLAIM,
            abandoned_by=frozenset(
                info for info in ours if info.is_pending and not self._is_shadow
            ),
        )

    def _may_be_running(self, claim: ClaimInfo, consumer: dra.ClaimConsumer) -> bool:
        if consumer.resource != "pods" or consumer.api_group:
            return True
        pod = self._pod_of(claim, consumer)
        if pod is None or pod.has_ended or pod.metadata.deletion_timestamp:
            return False
        return bool(pod.spec.node_name) or pod.spec.scheduler_name != SCHEDULER_NAME

    def _pod_of(self, claim: ClaimInfo, consumer: dra.ClaimConsumer) -> Pod | None:
        pod = self._informers.get(PODS, claim.namespace, consumer.name)
        return pod if pod and pod.metadata.uid == consumer.uid else None

    def _attributes_of(self, claim: ClaimInfo, policy: Policy) -> JobAttributes:
        """Return whom a claim counts against: its last holder, its first pod, or its namespace."""
        if last := claim.attributes:
            return JobAttributes(team=last.team, tier=policy.tiers[-1].name, user=last.user)
        found = claim.claim
        consumers = found.status.reserved_for if found else ()
        pods = (self._pod_of(claim, consumer) for consumer in consumers)
        pod = claim.holder.pod if claim.holder else next(filter(None, pods), None)
        if pod is None:
            pod = Pod(found.metadata if found else dra.ClaimMeta(namespace=claim.namespace))
        return default_attributes(pod, policy)

    def _charged_to(self, info: PodInfo) -> tuple[ClaimedDevice, ...]:
        if not info.node:
            return ()
        charged = [
            device for claim in info.claims if claim.holder is info for device in claim.devices
        ]
        if record := info.record:
            used = info.devices_used
            lost = sorted(set(record.devices) - {device.device for device in used})
            is_bound = bool(info.pod.spec.node_name) and not self._is_shadow
            if (lost and is_bound) or not all(claim.devices for claim in info.claims):
                # Someone has removed a claim by force, and may have made another of its name.
                # Its pod is still on the devices that it was given.
                charged += map(self.offers.inventory.all_of, lost)
            elif (ids := ids_for_record(used)) != record.devices:
                info.record = replace(record, devices=ids)
        # The same devices in another order would have the engine adopt the job again.
        is_same = len(charged) == len(info.claimed) and set(charged) == set(info.claimed)
        return info.claimed if is_same else tuple(charged)


def _note_charge(info: PodInfo, now: float) -> bool:
    """Keep in a pod's record what the ledger counts for it, and say whether that has changed."""
    record = info.record
    gpus = sum(device.share for device in info.claimed if device.gpu)
    if record is None or gpus == record.claimed_gpus or not info.node:
        return False
    since = None if now == record.started_at else now
    info.record = replace(record, claimed_gpus=gpus, charged_since=since)
    return True


def ids_for_record(devices: Iterable[ClaimedDevice]) -> tuple[str, ...]:
    return tuple(sorted({device.device for device in devices if _takes_anything(device)}))


def _takes_anything(device: ClaimedDevice) -> bool:
    """Admin access does not."""
    return bool(device.gpu or device.consumes)


def _offers(node: Object | None, resource: str) -> bool:
    return isinstance(node, KubeNode) and bool(units(node.status.allocatable.get(resource, 0)))


def _identity_of(claim: Object | None) -> object:
    """Return all that a pod's parsing reads of a claim, whose spec cannot change."""
    meta = claim.metadata if claim else None
    return meta and (meta.uid, meta.deletion_timestamp, meta.owner_references)


def _keeps(info: PodInfo, claim: ClaimInfo) -> bool:
    """Say whether a pod for which a claim is reserved is not about to give it up."""
    if not info.is_live or info.is_pending:
        return False
    stopping = info.record.stopping if info.record else None
    if stopping is None:
        return True
    # Were its preemptor to leave the queue over this, the notice would come and go for ever.
    reason = stopping.reason
    return isinstance(reason, Preempted) and any(
        reason.preemptor in (user.job_id, user.group and user.group.id)
        for user in claim.users
        if user.is_pending
    )


def _terms_while_free(claim: ClaimInfo) -> ClaimTerms:
    """A gang asks for a claim's devices once, through the oldest of its pods that share it."""
    carriers: set[PodGroup | None] = set()
    carried = set()
    members = [info for info in claim.users if info.is_pending and info.gang]
    for info in sorted(members, key=lambda info: (not _role_is_in_core(info), info.created_at)):
        if info.group in carriers:
            carried.add(info)
        carriers.add(info.group)
    return ClaimTerms(carried=frozenset(carried))


def _role_is_in_core(info: PodInfo) -> bool:
    role = info.gang.roles.get(info.role) if info.gang else None
    return role is not None and role.count > 0
