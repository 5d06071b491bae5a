"""This module reads the gangs that pods declare, in Giveway's keys or in other schedulers'."""

from typing import NamedTuple

from giveway._kube.client.informer import Lister
from giveway._kube.objects import pod_groups
from giveway._kube.objects.core import Pod
from giveway._kube.objects.pod_groups import KubePodGroup, PodGroupSpec
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads.job import job_of
from giveway._kube.translate.workloads.subgroups import gang_of_subgroup
from giveway._kube.translate.workloads.unread import pod_group_warnings
from giveway._kube.translate.workloads.workload import (
    MAX_GANG_SIZE,
    Gang,
    Role,
    gang_id,
    require_owner,
)
from giveway._protocol.quoting import quoted

GANG = f"{PREFIX}gang"
GANG_SIZE = f"{PREFIX}gang-size"

# Keys that name a PodGroup, with its kind.
_POD_GROUP_KEYS = {
    "scheduling.k8s.io/group-name": pod_groups.VOLCANO,
    "scheduling.volcano.sh/group-name": pod_groups.VOLCANO,
    "pod-group-name": pod_groups.KAI,
    "scheduling.x-k8s.io/pod-group": pod_groups.COSCHEDULING,
}
# Keys that name a gang which has no object, with the key of its size.
_SIZE_KEYS = {
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
    "pod-group.scheduling.sigs.k8s.io/name": "pod-group.scheduling.sigs.k8s.io/min-available",
}
# Keys that give the size of a gang of one owner's pods.
_OWNER_SIZE_KEYS = ("scheduling.volcano.sh/group-min-member", "kai.scheduler/batch-min-member")
_VOLCANO_TASK = "volcano.sh/task-spec"
_MAX_NAME_LENGTH = 253


class ForeignDeclaration(NamedTuple):
    """This is the gang that a pod declares for another scheduler, with its PodGroup if any."""

    gang: Gang | None = None
    group: PodGroupSpec | None = None
    warnings: tuple[str, ...] = ()


def giveway_gang(pod: Pod, keys: Keys, lister: Lister) -> Gang | None:
    """Return the gang that Giveway's keys declare. The name `true` stands for the pod's owner."""
    if GANG_SIZE in keys:
        roles = _roles_from_size(keys, GANG_SIZE)
        if keys.get(GANG, "true") == "true":
            return _gang_of_owner(pod, roles, GANG_SIZE)
        return _named_gang(pod, keys, GANG, roles)
    if GANG not in keys:
        return None
    job = job_of(pod, lister)
    if job is None:
        raise _bad_size(GANG_SIZE, "is missing")  # Only a Job says how many pods it has.
    roles = {"": Role(job.spec.wanted_pods(job.status.succeeded))}
    return _gang_of_owner(pod, roles, GANG, excludes_succeeded=True)


def foreign_declaration(pod: Pod, keys: Keys, lister: Lister) -> ForeignDeclaration:
    """Return what a pod declares for Kueue, Volcano, KAI, coscheduling or kube-scheduler."""
    for name_key, size_key in _SIZE_KEYS.items():
        if name_key in keys:
            roles = _roles_from_size(keys, size_key)
            return ForeignDeclaration(_named_gang(pod, keys, name_key, roles))
    for size_key in _OWNER_SIZE_KEYS:
        if size_key in keys:
            if keys[size_key].strip() in ("0", "1"):  # Both schedulers take either for no gang.
                return ForeignDeclaration()
            roles = _roles_from_size(keys, size_key)
            return ForeignDeclaration(_gang_of_owner(pod, roles, size_key))
    if group := _pod_group_of(pod, keys, lister):
        gang = _gang_of_pod_group(pod, keys, group)
        warnings = pod_group_warnings(pod, keys, group.spec, gang.size if gang else 1)
        return ForeignDeclaration(gang, group.spec, warnings)
    return ForeignDeclaration()


def _pod_group_of(pod: Pod, keys: Keys, lister: Lister) -> KubePodGroup | None:
    for key, kind in _POD_GROUP_KEYS.items():
        if name := keys.get(key):
            return require_owner(lister, kind, pod, name[:_MAX_NAME_LENGTH])
    if pod.spec.scheduling_group:
        name = pod.spec.scheduling_group.pod_group_name
        return require_owner(lister, pod_groups.NATIVE, pod, name[:_MAX_NAME_LENGTH])
    return None


def _gang_of_pod_group(pod: Pod, keys: Keys, group: KubePodGroup) -> Gang | None:
    spec = group.spec
    min_size = spec.min_member or spec.scheduling_policy.gang.min_count
    # KAI's older PodGroups have a minimum of their own, which may be above their subgroups'.
    if spec.sub_groups and spec.min_member <= sum(each.min_member or 0 for each in spec.sub_groups):
        return gang_of_subgroup(pod, group)
    if min_size <= 1:
        return None
    # As in Volcano, tasks' own minimums count only if the gang's covers them.
    if spec.min_task_member and sum(spec.min_task_member.values()) == min_size:
        roles = {task: Role(count) for task, count in spec.min_task_member.items()}
        role = keys.get(_VOLCANO_TASK, "")
    else:
        roles = {"": Role(min_size)}
        role = ""
    return Gang(gang_id(pod, "podgroup", group.metadata.name), roles, role, group.metadata.uid)


def _roles_from_size(keys: Keys, key: str) -> dict[str, Role]:
    """Return the one role of a gang whose size is in a key."""
    text = keys.get(key, "").strip()
    if not text:
        raise _bad_size(key, "is missing")
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= MAX_GANG_SIZE):
        raise _bad_size(key, f"is {quoted(text)}")
    return {"": Role(int(text))}


def _bad_size(key: str, problem: str) -> NotSchedulable:
    return NotSchedulable(
        PendingReason.INVALID, f"{key} {problem}. Give the number of pods, up to {MAX_GANG_SIZE}."
    )


def _named_gang(pod: Pod, keys: Keys, key: str, roles: dict[str, Role]) -> Gang:
    name = keys[key]
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise NotSchedulable(
            PendingReason.INVALID, f"{key} is {quoted(name)}, which is not a usable name."
        )
    return Gang(gang_id(pod, "gang", name), roles)


def _gang_of_owner(
    pod: Pod, roles: dict[str, Role], key: str, *, excludes_succeeded: bool = False
) -> Gang:
    """Return the gang of all the pods of a pod's controller, as `key` has asked for."""
    owner = pod.metadata.controller
    if owner is None:
        raise NotSchedulable(
            PendingReason.INVALID, f"{key} needs a gang to apply to. Name one in {GANG}."
        )
    revision = pod.metadata.labels.get("pod-template-hash")
    if owner.kind == "ReplicaSet" and revision:
        # In a rolling update, neither of a Deployment's ReplicaSets has a whole gang.
        return Gang(gang_id(pod, "deployment", owner.name.removesuffix(f"-{revision}")), roles)
    return Gang(
        gang_id(pod, owner.kind.lower(), owner.name),
        roles,
        owner_uid=owner.uid,
        excludes_succeeded=excludes_succeeded,
    )
