"""This module holds all that the driver knows of a pod, a group of pods, and a claim."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._kube.client.informer import ObjectKey
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import ResourceClaim
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.stored.deadline_note import DeadlineNote
from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.dra import extended
from giveway._kube.translate.dra.claim_plans import ClaimPlan
from giveway._kube.translate.dra.extended import Choices
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.referenced_labels import LabelRef
from giveway._kube.translate.steering import NO_STEERING, Steering, SweepTask
from giveway._kube.translate.suspension import Owner
from giveway._kube.translate.workloads.workload import Gang, Workload
from giveway._model.claims import ClaimedDevice
from giveway._model.constraints import Selector
from giveway._model.resources import Binding, Task

_LONGEST_BACKOFF = 300
_MAX_DOUBLINGS = 16


@dataclass(slots=True)
class BindFailure:
    """This describes the last time that a pod could not be bound."""

    why: NotSchedulable
    node: str
    count: int
    """How many of the pod's binds have failed."""
    at: float
    retry_at: float


@dataclass(slots=True, eq=False)
class PodInfo:
    """This is a pod with its scheduling state. It lasts as long as the pod's uid does."""

    pod: Pod
    created_at: float

    # PodParser works these out, and again whenever the pod or one of `keys_read` changes.
    managed: bool = False
    """Whether Giveway schedules it."""
    task: Task = field(default_factory=lambda: Task(0))
    gpu_choices: Choices = ()
    """If its containers' GPUs are parts of cards that a claim has to get, what that asks for."""
    workload: Workload | None = None
    owner: Owner | None = None
    """What would be suspended to stop it. A pod that is going keeps the last that it had."""
    attributes: JobAttributes | None = None
    not_schedulable: NotSchedulable | None = None
    """Why it cannot be queued, as far as the pod itself shows."""
    warnings: tuple[str, ...] = ()
    way_to_more_gpus: str = ""
    """What to tell it while it fits no node, if it could have other GPUs by asking otherwise."""
    snoozed_until: float = 0.0
    steering: Steering = NO_STEERING
    """If one of these keys cannot be read, they stay as they were, but for a cancellation."""
    bad_steering: str | None = None
    changes: dict[str, str] = field(default_factory=dict)
    """Its `new-` keys, which `attributes` takes into account."""
    disruption: tuple[str, int] | None = None
    """The disruption budget that its eviction would draw on, and by how much."""
    deferred_tasks: dict[str, Task] | None = None
    """By role, the size of those of its gang's pods that are made only once the others run."""
    keys_read: frozenset[ObjectKey] = frozenset()
    label_refs: frozenset[LabelRef] = frozenset()
    """The labels of other pods that its affinity and spread rules ask about."""
    claims: "dict[ClaimInfo, str]" = field(default_factory=dict)
    """Its ResourceClaims, each with the name by which it knows it."""
    claimed: tuple[ClaimedDevice, ...] = ()
    """The devices that it is charged for. Those of a shared claim are on only one of its pods."""

    # These are worked out with its group.
    group: "PodGroup | None" = None
    missed_gang: "PodGroup | None" = None
    """The gang that it would be in, had it not been bound before that was declared or known."""
    job_id: str | None = None
    group_not_schedulable: NotSchedulable | None = None
    """Why it cannot be queued, for a reason that lies in its gang or in the pod it replaces."""

    # These say what has been decided, and how far that has been carried out.
    changes_answered: dict[str, str] | None = None
    """The `new-` keys as they were when it was last told what has come of them."""
    was_gated: bool = False
    """Whether it has waited at a gate, and so does not age from when it was made."""
    queued_at: float | None = None
    """When it passed its gate."""
    record: BindingRecord | None = None
    assumed_node: str | None = None
    """The node that it is being bound to."""
    claim_plans: tuple[ClaimPlan, ...] = ()
    """What has to be written to its claims before it is bound."""
    run_key: str = ""
    """The key of its present run in the ledger."""
    record_sent: str | None = None
    """The signed record that is on its way to the API server."""
    deadline_note: DeadlineNote | None = None
    bind_failure: BindFailure | None = None
    bind_in_flight: asyncio.Task[None] | None = None
    notice_in_flight: asyncio.Task[None] | None = None
    being_evicted: bool = False
    no_eviction_until: float = 0.0
    """An eviction was refused, and is not tried again before this."""
    refuses_eviction: bool = False
    """Whether that refusal had a cause that the engine cannot see, as it can a budget's count."""
    noticed_at: float = 0.0
    reported_at: float = 0.0
    """When its last report of a checkpoint was accepted."""
    deleted: bool = False
    treat_as_pending: bool = False
    """In shadow mode, it is judged as if waiting, though another scheduler has just bound it."""

    @property
    def node(self) -> str | None:
        """The node that it is bound to, or is being bound to."""
        if self.treat_as_pending:
            return self.assumed_node
        return self.pod.spec.node_name or self.assumed_node

    @property
    def occupied_node(self) -> str | None:
        """The node whose room it takes. Another scheduler's pod does so once it is nominated."""
        return self.node or (None if self.managed else self.pod.nominated_node or None)

    @property
    def is_terminating(self) -> bool:
        return self.pod.metadata.deletion_timestamp is not None

    @property
    def is_live(self) -> bool:
        return not (self.deleted or self.is_terminating or self.pod.has_ended)

    @property
    def is_pending(self) -> bool:
        """Whether it waits for Giveway to bind it."""
        return (
            self.managed and self.is_live and not self.node and not self.pod.spec.scheduling_gates
        )

    @property
    def devices_used(self) -> list[ClaimedDevice]:
        """The devices of its claims, whichever pod they are charged to."""
        return [device for claim in self.claims for device in claim.devices]

    @property
    def uses_gpus(self) -> bool:
        devices = (*self.claimed, *self.devices_used)
        return bool(self.task.devices) or any(device.gpu for device in devices)

    @property
    def has_gpus_of_a_plugin(self) -> bool:
        """Whether its containers' GPUs are a device plugin's, so that no claim stands for them."""
        task = self.task
        if not task.devices or (task.claims and task.claims.gpu_count):
            return False
        if not any(device.gpu for device in self.claimed):
            return True
        made_for_it = (claim for claim, name in self.claims.items() if name == extended.NAME)
        return bool(self.pod.spec.resource_claims) and not any(c.has_gpus for c in made_for_it)

    @property
    def running_job_id(self) -> str:
        """The id of the job that it is in while it has a node."""
        record = self.record
        in_core = record and record.in_core and not self.is_terminating
        return record.gang if record and record.gang and in_core else self.pod.id

    @property
    def gang(self) -> Gang | None:
        return self.workload.gang if self.workload else None

    @property
    def role(self) -> str:
        if self.record:
            return self.record.role
        return self.gang.role if self.gang else ""

    @property
    def bound_record(self) -> BindingRecord:
        """The record of a managed pod that has a node. Every such pod has one."""
        assert self.record, f"{self.pod.id} has no record"
        return self.record

    @property
    def new_requeue_request(self) -> str | None:
        """The request to requeue that has been made since it started, if one has."""
        request = self.steering.requeue_request
        return request if self.record and request != self.record.requeue_request else None

    def back_off(self, why: NotSchedulable, node: str, now: float) -> None:
        """Keep it out of the queue for a second, and twice as long after each new failure."""
        earlier = self.bind_failure.count if self.bind_failure else 0
        delay = min(2.0 ** min(earlier, _MAX_DOUBLINGS), _LONGEST_BACKOFF)
        self.bind_failure = BindFailure(why, node, earlier + 1, at=now, retry_at=now + delay)

    def owner_key(self, *, in_core: bool) -> str | None:
        """Return what it has in common with its replacement. A gang's core is replaced as one."""
        if self.gang and in_core:
            return owner_key_of(self.gang)
        return self.workload.owner_key if self.workload else None

    def why_not_schedulable(self, now: float) -> NotSchedulable | None:
        """Return why this pod cannot be queued now, whatever the state of its group."""
        if self.not_schedulable:
            return self.not_schedulable
        if self.bind_failure and now < self.bind_failure.retry_at:
            return self.bind_failure.why
        return None


class ReservedSlot(NamedTuple):
    """This is a place on a node that is kept for a pod of a gang that does not exist yet."""

    role: str
    binding: Binding


@dataclass(slots=True, eq=False)
class PodGroup:
    """A group is the pods that are turned into jobs together: one gang, or one pod in none."""

    id: str
    is_gang: bool
    claim: "ClaimInfo | None" = None
    """A group with no pods stands for this claim, while it has devices and no pod is charged."""
    pods: dict[PodInfo, None] = field(default_factory=dict)
    bound_singly: set[PodInfo] = field(default_factory=set)
    """The running pods whose `missed_gang` this is. The gang does not wait for those."""
    job_ids: tuple[str, ...] = ()
    """The jobs that the engine knows for it."""
    reserved_slots: list[ReservedSlot] = field(default_factory=list)
    lost_tasks: dict[str, Task] = field(default_factory=dict)
    """By role, the size of the last pod to have left the gang's core."""
    broken_since: float | None = None
    """Since when the gang has been running with too few pods."""
    break_announced: bool = False
    extra_time: float = 0.0
    """What is added to the gang timeout for a controller that waits before it replaces a pod."""


class Assumption(NamedTuple):
    """This is what a starting pod has been given of a claim, before the cluster shows it."""

    pod: PodInfo
    node: str
    devices: tuple[ClaimedDevice, ...]


class ClaimTerms(NamedTuple):
    """These are the terms on which a waiting pod, which is parsed again if they change, has it."""

    is_allocated: bool = False
    nodes: Selector | None = None
    """Where its devices can be used, if not everywhere."""
    team: str = ""
    """The team that its GPUs count against, if it has any."""
    is_being_freed: bool = False
    is_full: bool = False
    abandoned_by: frozenset[PodInfo] = frozenset()
    """The waiting pods for which it is still reserved, from a bind that was called off."""
    carried: frozenset[PodInfo] = frozenset()
    """The waiting pods for which another pod of their gang asks for its devices."""


@dataclass(slots=True, eq=False)
class ClaimInfo:
    """This is a claim with its scheduling state. It lasts while it is allocated, or is named."""

    namespace: str
    name: str
    claim: ResourceClaim | None = None
    users: dict[PodInfo, str] = field(default_factory=dict)
    """The pods that name it and have not ended, each with the name by which it knows the claim."""
    assumptions: dict[ClaimPlan, Assumption] = field(default_factory=dict)

    # ClaimCache works these out.
    terms: ClaimTerms = field(default_factory=ClaimTerms)
    devices: tuple[ClaimedDevice, ...] = ()
    node: str = ""
    is_outdated: bool = True
    """Whether `devices` and `node` have to be read from the allocation again."""
    holder: PodInfo | None = None
    """The one pod that is charged for it."""
    holder_job_id: str | None = None
    group: PodGroup | None = None
    """With no holder, its devices are a job of their own, in this group."""
    alone_since: float = 0.0
    """When it got that group."""
    attributes: JobAttributes | None = None
    """Those of its last holder."""
    charged_as: JobAttributes | None = None
    """Whose it counts as, while it is allocated."""
    was_protected: bool | None = None
    """Whether its GPUs were under their team's cap. None if they have only just been taken."""
    unused_since: float | None = None
    """Since when no pod has needed it, so that it is about to be cleared."""

    @property
    def id(self) -> str:
        return f"{self.namespace}/claim/{self.name}"

    @property
    def has_gpus(self) -> bool:
        return any(device.gpu for device in self.devices)

    @property
    def is_left_alone(self) -> bool:
        """Whether it holds GPUs for no pod, and not merely just before a bind or after an end."""
        consumers = self.claim.status.reserved_for if self.claim else ()
        is_passing = self.assumptions or any(each.resource == "pods" for each in consumers)
        return self.group is not None and self.has_gpus and not is_passing

    def is_named_by(self, info: PodInfo) -> bool:
        """Say whether a pod's spec names it, so that it was not made for that pod alone."""
        entries = info.pod.spec.resource_claims
        return any(entry.resource_claim_name == self.name for entry in entries)


def disruptions_of(pods: Iterable[PodInfo]) -> Counter[str]:
    """Return what evicting all of these pods would take from each disruption budget."""
    disruptions: Counter[str] = Counter()
    for info in pods:
        if info.disruption:
            budget, count = info.disruption
            disruptions[budget] += count
    return disruptions


def owner_key_of(gang: Gang) -> str:
    return gang.lineage or f"{gang.id}@{gang.owner_uid}"


def sweep_id_of(namespace: str, task: SweepTask) -> str:
    """Return the engine's id for a sweep, which is like a gang's, and so no pod's."""
    return f"{namespace}/sweep/{task.sweep}"


def sweep_handle_of(pods: Sequence[PodInfo]) -> str | None:
    """Return what commands call the sweep of which these pods are a task, if they are one."""
    task = next(filter(None, (info.steering.task for info in pods)), None)
    return f"{pods[0].pod.metadata.namespace}/{task.sweep}" if task else None
