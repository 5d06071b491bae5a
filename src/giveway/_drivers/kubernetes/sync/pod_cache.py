"""Every pod that matters, in its group, described again when anything that it rests on changes."""

from collections.abc import Callable, Collection, Iterable, Mapping

from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.pod_parser import PodParser, wants_gpus
from giveway._kube.client.informer import WILDCARD, InformerCache, ObjectKey
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import PODS
from giveway._kube.objects.meta import Object
from giveway._kube.objects.policy import DISRUPTION_BUDGETS, PodDisruptionBudget
from giveway._kube.translate.referenced_labels import matches_any

# The API server states times to the second, so for a new pod our own clock is the better one.
# An older one is dated late in its second, so that it never passes a pod that came before it.
_JUST_MADE, _REST_OF_THE_SECOND = 1.0, 0.999


class PodCache:
    def __init__(self, mirror: InformerCache, describer: PodParser) -> None:
        self._mirror, self.describer = mirror, describer
        self.members: dict[str, PodInfo] = {}
        self.pending: dict[PodInfo, None] = {}
        self.rivals: set[PodInfo] = set()
        """Other schedulers' pods that wait for GPUs."""
        self._groups: dict[str, PodGroup] = {}
        self._readers: dict[ObjectKey, set[PodInfo]] = {}
        self._stale: dict[PodInfo, None] = {}
        self._dirty: dict[PodGroup, None] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._stale or self._dirty)

    def review(self, members: Iterable[PodInfo]) -> None:
        """Have these described again at the next step."""
        self._stale.update(dict.fromkeys(members))
        self._mirror.changed.set()

    def touch(self, group: PodGroup | None) -> None:
        """Have a group pictured again at the next step."""
        if group:
            self._dirty[group] = None
            self._mirror.changed.set()

    def review_those_on(self, nodes: Collection[str]) -> list[PodInfo]:
        found = [m for m in self.members.values() if m.node in nodes] if nodes else []
        self.review(found)
        for group in self._groups.values() if nodes else ():
            if any(spot.node in nodes for _, spot in group.vacancies):
                group.vacancies.clear()
                self.touch(group)
        return found

    def take(
        self,
        changes: Mapping[ObjectKey, Object | None],
        now: float,
        on_change: Callable[[PodInfo, Pod | None], None],
    ) -> None:
        """`on_change` gets each member whose pod changed or went, and the pod as it was."""
        for (kind, namespace, name), old in changes.items():
            new = self._mirror.get(kind, namespace, name)
            if kind is PODS:
                self._take_pod(f"{namespace}/{name}", new, now, on_change)
            elif not (kind is DISRUPTION_BUDGETS and _selects_alike(old, new)):
                for key in (
                    (kind, namespace, name),
                    (kind, namespace, WILDCARD),
                    (kind, WILDCARD, WILDCARD),
                ):
                    self._stale.update(dict.fromkeys(self._readers.get(key, ())))

    def _take_pod(
        self,
        pod_id: str,
        pod: Pod | None,
        now: float,
        on_change: Callable[[PodInfo, Pod | None], None],
    ) -> None:
        member = self.members.get(pod_id)
        if member and (pod is None or pod.metadata.uid != member.pod.metadata.uid):
            self._remove(member)
            on_change(member, member.pod)
            member = None
        if pod is None:
            return
        before = member.pod if member else None
        if member is None:
            created = pod.metadata.creation_timestamp
            born_at = created.timestamp() + _REST_OF_THE_SECOND if created else now
            member = self.members[pod_id] = PodInfo(
                pod, now if now - born_at < _JUST_MADE else born_at
            )
        member.pod = pod
        if pod.spec.node_name:
            member.assumed_on = None
        self._stale[member] = None
        on_change(member, before)

    def describe_stale(self) -> list[PodInfo]:
        """A rule that asks about a new label makes every pod that has the label stale in turn."""
        described: dict[PodInfo, None] = {}
        while self._stale:
            stale, self._stale = [m for m in self._stale if not m.gone], {}
            for member in sorted(stale, key=lambda member: member.born_at):
                self._describe(member)
                described[member] = None
            if words := self.describer.vocabulary.take_new():
                self._stale = {
                    member: None
                    for member in self.members.values()
                    if member.late_parts or matches_any(member.pod.metadata.labels, words)
                }
        return list(described)

    def take_dirty(self) -> list[PodGroup]:
        dirty, self._dirty = list(self._dirty), {}
        for group in dirty:
            if not group.members and self._groups.get(group.id) is group:
                del self._groups[group.id]
        return dirty

    def _describe(self, member: PodInfo) -> None:
        before = member.read
        self.describer.describe(member)
        if member.read != before:
            self._forget_reads(member, before)
            for key in member.read:
                self._readers.setdefault(key, set()).add(member)
        self.pending.pop(member, None)
        if member.is_pending:
            self.pending[member] = None
        self.rivals.discard(member)
        waits = not member.node and member.is_live and not member.pod.spec.scheduling_gates
        if not member.ours and waits and wants_gpus(member.pod):
            self.rivals.add(member)
        self._regroup(member, _gang_of(member))

    def _regroup(self, member: PodInfo, gang_id: str | None) -> None:
        group_id = gang_id or member.pod.id
        if member.group and member.group.id != group_id:
            self._leave_group(member)
        group = self._groups.get(group_id)
        if group is None:
            group = self._groups[group_id] = PodGroup(group_id, is_gang=gang_id is not None)
        if member.record and member.record.core and member.pod.has_ended:
            group.parts_lost[member.role] = member.part
        member.group = group
        group.members[member] = self._dirty[group] = None

    def _leave_group(self, member: PodInfo) -> None:
        if group := member.group:
            if member.record and member.record.core and not member.pod.has_ended:
                group.parts_lost[member.role] = member.part
            del group.members[member]
            self._dirty[group], member.group = None, None

    def _remove(self, member: PodInfo) -> None:
        member.gone = True
        del self.members[member.pod.id]
        self.pending.pop(member, None)
        self.rivals.discard(member)
        self._forget_reads(member, member.read)
        self.describer.vocabulary.update(member.words, frozenset())
        self._leave_group(member)

    def _forget_reads(self, member: PodInfo, keys: Iterable[ObjectKey]) -> None:
        for key in keys:
            self._readers[key].discard(member)
            if not self._readers[key]:
                del self._readers[key]


def _gang_of(member: PodInfo) -> str | None:
    """A pod that is shutting down stands alone, so that its gang can go on without it."""
    if not member.ours or member.is_leaving:
        return None
    if member.record:
        return member.record.gang
    return member.gang.id if member.gang else None


def _selects_alike(old: Object | None, new: Object | None) -> bool:
    return (
        isinstance(old, PodDisruptionBudget)
        and isinstance(new, PodDisruptionBudget)
        and old.spec == new.spec
    )
