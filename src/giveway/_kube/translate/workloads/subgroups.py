"""This module reads the tree of subgroups in one of KAI's PodGroups.

A group needs its first `minSubGroup` children, or else all of them. Each further child can be done
without, but is of no use in part, so it is a gang of its own.
"""

from collections import defaultdict

from giveway._kube.objects.core import Pod
from giveway._kube.objects.pod_groups import KubePodGroup, SubGroup
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads.workload import Gang, Role, gang_id
from giveway._protocol.quoting import quoted

_SUBGROUP_NAME = "kai.scheduler/subgroup-name"
_ROOT = ""


def gang_of_subgroup(pod: Pod, group: KubePodGroup) -> Gang:
    """Return a pod's gang, whose roles are the subgroups that have no children."""
    spec = group.spec
    names = {subgroup.name for subgroup in spec.sub_groups} - {_ROOT}
    if len(names) < len(spec.sub_groups):
        raise NotSchedulable(PendingReason.INVALID, "its PodGroup's subgroups need distinct names.")
    children: dict[str, list[SubGroup]] = defaultdict(list)
    for subgroup in spec.sub_groups:
        children[subgroup.parent or _ROOT].append(subgroup)

    # A gang is known by the subgroup at its top.
    roles_by_top: dict[str, dict[str, Role]] = defaultdict(dict)
    to_visit = [(SubGroup(_ROOT, min_sub_group=spec.min_sub_group), _ROOT)]
    while to_visit:
        subgroup, top = to_visit.pop()
        if subgroup.name not in children:
            roles_by_top[top][subgroup.name] = Role(subgroup.min_member or 0)
            continue
        for position, child in enumerate(children[subgroup.name]):
            is_needed = subgroup.min_sub_group is None or position < subgroup.min_sub_group
            to_visit.append((child, top if is_needed else child.name))

    role = pod.metadata.labels.get(_SUBGROUP_NAME, "")
    for top, roles in roles_by_top.items():
        if role in roles:
            name = f"{group.metadata.name}/{top}" if top else group.metadata.name
            return Gang(gang_id(pod, "podgroup", name), roles, role, group.metadata.uid)
    raise NotSchedulable(
        PendingReason.INVALID,
        f"{_SUBGROUP_NAME} is {quoted(role)}. "
        "Name a subgroup of the pod's PodGroup that has no subgroups of its own.",
    )
