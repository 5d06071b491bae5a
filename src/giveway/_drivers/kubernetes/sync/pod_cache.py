"""The pod cache holds every pod in its group, and knows which of them a change affects."""

from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.pod_parser import PodParser, wants_gpus
from giveway._kube.client.informer import WILDCARD, InformerCache, ObjectKey
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import PODS
from giveway._kube.objects.meta import Object
from giveway._kube.objects.policy import DISRUPTION_BUDGETS, PodDisruptionBudget
from giveway._kube.stored.binding_record import WRITTEN_AT_BINDING
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.referenced_labels import matches_any

OnPodChange = Callable[[PodInfo, Pod | None], None]
"""This is called with each pod that changed or went, and with the pod as it was before."""

_JUST_CREATED = 1.0
_REST_OF_THE_SECOND = 0.999


class PodCache:
    """This holds a PodInfo for each of the cluster's pods.

    Work is put off until the next step. A *stale* pod has to be parsed again, which makes its
    group *dirty*. A dirty group has to be turned into jobs again.
    """

    def __init__(self, informers: InformerCache, parser: PodParser) -> None:
        self._informers = informers
        self._parser = parser
        self.by_id: dict[str, PodInfo] = {}
        self.pending: dict[PodInfo, None] = {}
        self.foreign_pending: set[PodInfo] = set()
        """Other schedulers' pods that wait for GPUs."""
        self.by_owner: dict[str, dict[PodInfo, None]] = {}
        """The pods of each owner that can be suspended, by its uid."""
        self.being_prepared: dict[PodInfo, NotSchedulable] = {}
        """The pods that have nodes, and the volumes or devices for which their binds wait."""
        self._groups: dict[str, PodGroup] = {}
        self._readers: dict[ObjectKey, set[PodInfo]] = {}
        """For each object, the pods whose parsing read it."""
        self._stale: dict[PodInfo, None] = {}
        self._dirty: dict[PodGroup, None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._stale or self._dirty)

    @property
    def has_stale(self) -> bool:
        return bool(self._stale)

    @property
    def dirty(self) -> Iterable[PodGroup]:
        return self._dirty

    def group_with_id(self, group_id: str) -> PodGroup | None:
        return self._groups.get(group_id)

    def mark_stale(self, pods: Iterable[PodInfo]) -> None:
        self._stale.update(dict.fromkeys(pods))
        self._informers.changed.set()

    def mark_all_stale(self) -> None:
        self.mark_stale(self.by_id.values())

    def mark_dirty(self, group: PodGroup | None) -> None:
        if group:
            self._dirty[group] = None
            self._informers.changed.set()

    def invalidate_nodes(self, nodes: Collection[str]) -> list[PodInfo]:
        """Make the pods on these nodes stale and return them. Drop the slots reserved there."""
        if not nodes:
            return []
        affected = [info for info in self.by_id.values() if info.occupied_node in nodes]
        self.mark_stale(affected)
        for group in self._groups.values():
            if any(slot.binding.node in nodes for slot in group.reserved_slots):
                group.reserved_slots.clear()
                self.mark_dirty(group)
        return affected

    def apply_changes(
        self, changes: Mapping[ObjectKey, Object | None], now: float, on_change: OnPodChange
    ) -> None:
        """Take in the informers' changes, which give each changed object as it was before."""
        for (kind, namespace, name), old in changes.items():
            new = self._informers.get(kind, namespace, name)
            if kind is PODS:
                self._update_pod(f"{namespace}/{name}", new, now, on_change)
            elif not (kind is DISRUPTION_BUDGETS and _has_same_spec(old, new)):
                wider = ((kind, namespace, WILDCARD), (kind, WILDCARD, WILDCARD))
                self.mark_readers_stale(((kind, namespace, name), *wider))

    def parse_stale(self) -> None:
        """Parse every stale pod, the oldest first."""
        while self._stale:
            stale = [info for info in self._stale if not info.deleted]
            self._stale = {}
            for info in sorted(stale, key=lambda info: info.created_at):
                self._parse(info)
            # A rule that asks about a new label makes every pod that has the label stale in turn.
            if new_refs := self._parser.referenced_labels.take_new():
                self._stale = {
                    info: None
                    for info in self.by_id.values()
                    if info.deferred_tasks or matches_any(info.pod.metadata.labels, new_refs)
                }

    def is_read(self, key: ObjectKey) -> bool:
        return key in self._readers

    def mark_readers_stale(self, keys: Iterable[ObjectKey]) -> None:
        for key in keys:
            self._stale.update(dict.fromkeys(self._readers.get(key, ())))

    def take_dirty(self) -> list[PodGroup]:
        """Return the dirty groups. One that is empty is returned for the last time."""
        dirty = list(self._dirty)
        self._dirty = {}
        for group in dirty:
            if not group.pods and not group.bound_singly and self._groups.get(group.id) is group:
                del self._groups[group.id]
        return dirty

    def _update_pod(self, pod_id: str, pod: Pod | None, now: float, on_change: OnPodChange) -> None:
        info = self.by_id.get(pod_id)
        if info and (pod is None or pod.metadata.uid != info.pod.metadata.uid):
            self._remove(info)
            on_change(info, info.pod)
            info = None
        if pod is None:
            return
        before = info.pod if info else None
        if info is None:
            info = PodInfo(pod, _creation_time(pod, now))
            self.by_id[pod_id] = info
        info.pod = pod
        if info.group and before and _is_only_bound(info, before):
            self._dirty[info.group] = None  # This spares a burst of binds half of its parsing.
        else:
            self._stale[info] = None
        if pod.spec.node_name:
            info.assumed_node = None
        on_change(info, before)

    def _parse(self, info: PodInfo) -> None:
        read_before = info.keys_read
        self._leave_owner(info)
        self._parser.parse(info)
        if info.owner:
            self.by_owner.setdefault(info.owner.uid, {})[info] = None
        if info.keys_read != read_before:
            self._forget_reads(info, read_before)
            for key in info.keys_read:
                self._readers.setdefault(key, set()).add(info)
        self.pending.pop(info, None)
        if info.is_pending:
            self.pending[info] = None
        self.foreign_pending.discard(info)
        if _is_foreign_pending(info):
            self.foreign_pending.add(info)
        self._join_group(info)
        self._note_missed_gang(info)

    def _note_missed_gang(self, info: PodInfo) -> None:
        if info.missed_gang:
            info.missed_gang.bound_singly.discard(info)
            self._dirty[info.missed_gang] = None
            info.missed_gang = None
        if info.record and not info.record.gang and info.gang and info.is_live:
            group = self._groups.setdefault(info.gang.id, PodGroup(info.gang.id, is_gang=True))
            group.bound_singly.add(info)
            self._dirty[group] = None
            info.missed_gang = group

    def _join_group(self, info: PodInfo) -> None:
        gang_id = _gang_id_of(info)
        group_id = gang_id or info.pod.id
        if info.group and info.group.id != group_id:
            self._leave_group(info)
        group = self._groups.get(group_id)
        if group is None:
            group = PodGroup(group_id, is_gang=gang_id is not None)
            self._groups[group_id] = group
        if info.record and info.record.in_core and info.pod.has_ended:
            group.lost_tasks[info.role] = info.task
        info.group = group
        group.pods[info] = None
        self._dirty[group] = None

    def _leave_group(self, info: PodInfo) -> None:
        group = info.group
        if group is None:
            return
        if info.record and info.record.in_core and not info.pod.has_ended:
            group.lost_tasks[info.role] = info.task
        info.group = None
        del group.pods[info]
        self._dirty[group] = None

    def _leave_owner(self, info: PodInfo) -> None:
        if info.owner:
            del self.by_owner[info.owner.uid][info]
            if not self.by_owner[info.owner.uid]:
                del self.by_owner[info.owner.uid]

    def _remove(self, info: PodInfo) -> None:
        info.deleted = True
        self._leave_owner(info)
        del self.by_id[info.pod.id]
        self.pending.pop(info, None)
        self.foreign_pending.discard(info)
        self._forget_reads(info, info.keys_read)
        self._parser.referenced_labels.update(info.label_refs, frozenset())
        self._parser.claims.set_claims(info, {})
        self._leave_group(info)
        self._note_missed_gang(info)

    def _forget_reads(self, info: PodInfo, keys: Iterable[ObjectKey]) -> None:
        for key in keys:
            self._readers[key].discard(info)
            if not self._readers[key]:
                del self._readers[key]


def _creation_time(pod: Pod, now: float) -> float:
    """Return when a pod was made, more finely than the API server's whole seconds.

    For a new pod our own clock is the better one. An older pod is dated late in its second, so
    that it never passes a pod that came before it.
    """
    timestamp = pod.metadata.creation_timestamp
    if timestamp is None:
        return now
    created_at = timestamp.timestamp() + _REST_OF_THE_SECOND
    return now if now - created_at < _JUST_CREATED else created_at


def _is_only_bound(info: PodInfo, before: Pod) -> bool:
    """Say whether our own Binding is all that has changed a pod, so that it parses as it did."""
    pod = info.pod
    if not info.assumed_node:
        return False
    metadata = replace(
        before.metadata,
        resource_version=pod.metadata.resource_version,
        generation=pod.metadata.generation,
        annotations=pod.metadata.annotations,
    )
    changed = pod.metadata.annotations.items() ^ before.metadata.annotations.items()
    return (
        pod.metadata == metadata
        and all(key in WRITTEN_AT_BINDING for key, _ in changed)
        and pod.spec == replace(before.spec, node_name=info.assumed_node)
        and pod.status == replace(before.status, conditions=pod.status.conditions)
        and all(each.type == "PodScheduled" for each in pod.status.conditions)
    )


def _is_foreign_pending(info: PodInfo) -> bool:
    if info.managed or info.node or not info.is_live or info.pod.spec.scheduling_gates:
        return False
    return wants_gpus(info.pod)


def _gang_id_of(info: PodInfo) -> str | None:
    # A pod that is shutting down stands alone, so that its gang can go on without it.
    if not info.managed or info.is_terminating:
        return None
    if info.record:
        return info.record.gang
    return info.gang.id if info.gang else None


def _has_same_spec(old: Object | None, new: Object | None) -> bool:
    """Say whether only a budget's status has changed, so that it covers the same pods."""
    return (
        isinstance(old, PodDisruptionBudget)
        and isinstance(new, PodDisruptionBudget)
        and old.spec == new.spec
    )
