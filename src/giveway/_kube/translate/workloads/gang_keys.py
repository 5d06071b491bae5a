"""Gangs that are declared on pods: in our keys, or in those of other schedulers."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import field

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import ApiStruct, Object
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads.job import job_of
from giveway._kube.translate.workloads.workload import LARGEST_GANG, Gang, Role, gang_id, needed
from giveway._protocol.quoting import quoted

GANG, GANG_SIZE = "giveway.dev/gang", "giveway.dev/gang-size"


class NativeGang(ApiStruct):
    min_count: int = 1


class NativePolicy(ApiStruct):
    gang: NativeGang = field(default_factory=NativeGang)


class PodGroupSpec(ApiStruct):
    """The fields of every project's PodGroup."""

    min_member: int = 0
    min_task_member: dict[str, int] = {}
    queue: str = ""
    scheduling_policy: NativePolicy = field(default_factory=NativePolicy)


class PodGroup(Object):
    spec: PodGroupSpec = field(default_factory=PodGroupSpec)


def _pod_groups(group: str, *versions: str) -> Kind[PodGroup]:
    return Kind("podgroups", PodGroup, group, versions, optional=True)


_VOLCANO = _pod_groups("scheduling.volcano.sh", "v1beta1")
_KAI = _pod_groups("scheduling.run.ai", "v2alpha2")
_COSCHEDULING = _pod_groups("scheduling.x-k8s.io", "v1alpha1")
_NATIVE = _pod_groups("scheduling.k8s.io", "v1", "v1beta1", "v1alpha3", "v1alpha2")
KINDS = (_VOLCANO, _KAI, _COSCHEDULING, _NATIVE)

_GROUP_KEYS = {
    "scheduling.k8s.io/group-name": _VOLCANO,
    "scheduling.volcano.sh/group-name": _VOLCANO,
    "pod-group-name": _KAI,
    "scheduling.x-k8s.io/pod-group": _COSCHEDULING,
}
_SIZE_KEYS = {
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
    "pod-group.scheduling.sigs.k8s.io/name": "pod-group.scheduling.sigs.k8s.io/min-available",
}
_VOLCANO_SIZE, _VOLCANO_TASK = "scheduling.volcano.sh/group-min-member", "volcano.sh/task-spec"


class Declared(NamedTuple):
    gang: Gang | None = None
    queue: str = ""


def _size(keys: Mapping[str, str], key: str) -> dict[str, Role]:
    text = keys.get(key, "").strip()
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= LARGEST_GANG):
        found = f"is {quoted(text)}" if text else "is missing"
        raise NotSchedulable(
            PendingReason.INVALID, f"{key} {found}. Give the number of pods, up to {LARGEST_GANG}."
        )
    return {"": Role(int(text))}


def _named(pod: Pod, keys: Mapping[str, str], key: str, roles: dict[str, Role]) -> Gang:
    name = keys[key]
    if not (0 < len(name) <= 253 and name.isprintable()):
        raise NotSchedulable(
            PendingReason.INVALID, f"{key} is {quoted(name)}, which is not a usable name."
        )
    return Gang(gang_id(pod, "gang", name), roles)


def _of_owner(pod: Pod, roles: dict[str, Role], key: str, *, net: bool = False) -> Gang:
    owner = pod.metadata.controller
    if owner is None:
        raise NotSchedulable(
            PendingReason.INVALID, f"{key} needs a gang to apply to. Name one in {GANG}."
        )
    revision = pod.metadata.labels.get("pod-template-hash")
    if owner.kind == "ReplicaSet" and revision:
        # In a rolling update, neither of a Deployment's ReplicaSets has a whole gang.
        return Gang(gang_id(pod, "deployment", owner.name.removesuffix(f"-{revision}")), roles)
    return Gang(gang_id(pod, owner.kind.lower(), owner.name), roles, "", owner.uid, net)


def own_gang(pod: Pod, keys: Mapping[str, str], lookup: Lister) -> Gang | None:
    if GANG_SIZE in keys and keys.get(GANG, "true") != "true":
        return _named(pod, keys, GANG, _size(keys, GANG_SIZE))
    if GANG_SIZE in keys:
        return _of_owner(pod, _size(keys, GANG_SIZE), GANG_SIZE)
    if GANG not in keys:
        return None
    job = job_of(pod, lookup)
    roles = {"": Role(job.spec.at_once(job.status.succeeded))} if job else _size(keys, GANG_SIZE)
    return _of_owner(pod, roles, GANG, net=True)


def others_gang(pod: Pod, keys: Mapping[str, str], lookup: Lister) -> Declared:
    for name_key, size_key in _SIZE_KEYS.items():
        if name_key in keys:
            return Declared(_named(pod, keys, name_key, _size(keys, size_key)))
    if _VOLCANO_SIZE in keys:
        return Declared(_of_owner(pod, _size(keys, _VOLCANO_SIZE), _VOLCANO_SIZE))
    named = [(kind, keys[key]) for key, kind in _GROUP_KEYS.items() if keys.get(key)]
    if pod.spec.scheduling_group:
        named.append((_NATIVE, pod.spec.scheduling_group.pod_group_name))
    if not named:
        return Declared()
    group = needed(lookup, named[0][0], pod, named[0][1][:253])
    spec, meta = group.spec, group.metadata
    least = spec.min_member or spec.scheduling_policy.gang.min_count
    roles, role = {"": Role(least)}, ""
    # As in Volcano, tasks' own minimums count only if the gang's covers them.
    if spec.min_task_member and sum(spec.min_task_member.values()) == least:
        roles = {task: Role(count) for task, count in spec.min_task_member.items()}
        role = keys.get(_VOLCANO_TASK, "")
    gang = Gang(gang_id(pod, "podgroup", meta.name), roles, role, meta.uid)
    return Declared(gang if least > 1 else None, spec.queue)
