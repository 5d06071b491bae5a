"""A pod, and a group of pods, with all that the driver knows of them."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from giveway._kube.client.informer import ObjectKey
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.referenced_labels import LabelRef
from giveway._kube.translate.workloads.workload import Gang, Workload
from giveway._model.resources import Binding, Task


@dataclass(slots=True)
class BindFailure:
    """A bind that failed."""

    why: NotSchedulable
    node: str
    count: int
    at: float
    retry_at: float


@dataclass(slots=True, eq=False)
class PodInfo:
    pod: Pod
    born_at: float

    # Worked out from the pod, and again whenever it or something that was `read` changes.
    ours: bool = False
    part: Task = field(default_factory=lambda: Task(0))
    workload: Workload | None = None
    traits: JobAttributes | None = None
    hold: NotSchedulable | None = None
    warnings: tuple[str, ...] = ()
    snoozed_until: float = 0.0
    charge: tuple[str, int] | None = None
    late_parts: dict[str, Task] | None = None
    read: frozenset[ObjectKey] = frozenset()
    words: frozenset[LabelRef] = frozenset()

    # Worked out with its group.
    group: "PodGroup | None" = None
    job_id: str | None = None
    gang_hold: NotSchedulable | None = None

    # What has been decided, and how far it has been carried out.
    record: BindingRecord | None = None
    assumed_on: str | None = None
    """The node that it is being bound to."""
    record_sent: str | None = None
    setback: BindFailure | None = None
    binding: asyncio.Task[None] | None = None
    noticing: asyncio.Task[None] | None = None
    being_evicted: bool = False
    spared_until: float = 0.0
    """An eviction was refused: by a budget, or if it `refuses_eviction`, by something else."""
    refuses_eviction: bool = False
    noticed_at: float = 0.0
    reported_at: float = 0.0
    gone: bool = False
    seen_as_pending: bool = False
    """In shadow mode: judged as if waiting, though another scheduler has just bound it."""

    @property
    def node(self) -> str | None:
        return (not self.seen_as_pending and self.pod.spec.node_name) or self.assumed_on

    @property
    def is_leaving(self) -> bool:
        return self.pod.metadata.deletion_timestamp is not None

    @property
    def is_live(self) -> bool:
        return not (self.gone or self.is_leaving or self.pod.has_ended)

    @property
    def is_pending(self) -> bool:
        return self.ours and self.is_live and not self.node and not self.pod.spec.scheduling_gates

    @property
    def gang(self) -> Gang | None:
        return self.workload.gang if self.workload else None

    @property
    def role(self) -> str:
        return self.record.role if self.record else self.gang.role if self.gang else ""

    @property
    def sealed(self) -> BindingRecord:
        assert self.record, f"{self.pod.id} has no record"
        return self.record

    def lineage(self, *, core: bool) -> str | None:
        """What it has in common with its replacement: its gang, if it is of that one's core."""
        if self.gang and core:
            return lineage_of(self.gang)
        return self.workload.owner_key if self.workload else None

    def own_hold(self, now: float) -> NotSchedulable | None:
        backing_off = self.setback and now < self.setback.retry_at
        return self.hold or (self.setback.why if self.setback and backing_off else None)


@dataclass(slots=True, eq=False)
class PodGroup:
    """One gang's pods, or one pod that is in none."""

    id: str
    is_gang: bool
    members: dict[PodInfo, None] = field(default_factory=dict)
    job_ids: tuple[str, ...] = ()
    vacancies: list[tuple[str, Binding]] = field(default_factory=list)
    """Places that are held for missing pods, by role."""
    parts_lost: dict[str, Task] = field(default_factory=dict)
    """By role, the size of the last bound pod to have left."""
    broken_since: float | None = None
    break_announced: bool = False
    extra_time: float = 0.0
    """Allowed for a controller that waits before it replaces a pod."""


def charges_of(members: Iterable[PodInfo]) -> Counter[str]:
    """What evicting them all would take from each disruption budget."""
    charges: Counter[str] = Counter()
    for name, count in filter(None, (member.charge for member in members)):
        charges[name] += count
    return charges


def lineage_of(gang: Gang) -> str:
    return f"{gang.id}@{gang.owner_uid}"
