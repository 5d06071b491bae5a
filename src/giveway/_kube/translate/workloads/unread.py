"""This module warns of what is declared for another scheduler, and does not hold in Giveway."""

from collections import Counter

from giveway._kube.objects.core import Pod
from giveway._kube.objects.pod_groups import PodGroupSpec
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.resources import requests_of
from giveway._protocol.quoting import quoted

_TIER = f"{PREFIX}tier"
# Each key, with the value at which it matters (None for any), and Giveway's key that replaces it.
_UNREAD_KEYS = {
    "kueue.x-k8s.io/max-exec-time-seconds": (None, f"{PREFIX}time-limit"),
    "kueue.x-k8s.io/job-min-parallelism": (None, f"{PREFIX}gang-size"),
    "kai.scheduler/preemptibility": ("non-preemptible", _TIER),
    "priorityClassName": (None, _TIER),  # This label is KAI's too.
    "volcano.sh/preemptable": ("false", _TIER),
}
_NODE_POOL = "kai.scheduler/node-pool"

_FIRST_SUBGROUPS = (
    "minSubGroup is taken to mean the first so many subgroups. Each further one is a gang of its "
    "own, which may start without them, and in another domain."
)
_PARTITIONS = "the PodGroup's subGroupPolicy is not read, so pods beyond minMember start singly."
_TASK_MINIMUMS = (
    "the PodGroup's minTaskMember is not read, as it adds up to less than minMember. "
    "Any minMember of its pods start together."
)
_MIN_RESOURCES = (
    "the PodGroup's minResources is not read, so room is found only for the {} that it needs."
)


def unread_key_warnings(pod: Pod, keys: Keys) -> tuple[str, ...]:
    warnings = [
        f"{key} is not read. Set {replacement} in its place."
        for key, (value, replacement) in _UNREAD_KEYS.items()
        if key in keys and value in (None, keys[key].lower()) and replacement not in keys
    ]
    if _NODE_POOL in keys and _NODE_POOL not in pod.spec.node_selector:
        warnings.append(f"{_NODE_POOL} is not read. Put it in the pod's nodeSelector.")
    return tuple(warnings)


def pod_group_warnings(pod: Pod, keys: Keys, group: PodGroupSpec, size: int) -> tuple[str, ...]:
    """Return the warnings for a pod whose PodGroup needs `size` pods."""
    warnings = []
    if _may_do_without_a_subgroup(group):
        warnings.append(_FIRST_SUBGROUPS)
    if group.sub_group_policy:
        warnings.append(_PARTITIONS)
    if 0 < sum(group.min_task_member.values()) < group.min_member:
        warnings.append(_TASK_MINIMUMS)
    if _wants_more_than_its_pods(pod, group, size):
        warnings.append(_MIN_RESOURCES.format("one pod" if size == 1 else f"{size} pods"))
    if _TIER not in keys:
        if group.priority_class_name not in ("", pod.spec.priority_class_name):
            name = quoted(group.priority_class_name)
            warnings.append(f"the PodGroup's class {name} is not read. Give it to the pod.")
        if group.preemptibility == "non-preemptible":
            warnings.append(f"the PodGroup's preemptibility is not read. Set {_TIER} in its place.")
    return tuple(warnings)


def _may_do_without_a_subgroup(group: PodGroupSpec) -> bool:
    children = Counter(subgroup.parent or "" for subgroup in group.sub_groups)
    minimums = {subgroup.name: subgroup.min_sub_group for subgroup in group.sub_groups}
    minimums[""] = group.min_sub_group
    return any(least is not None and least < children[name] for name, least in minimums.items())


def _wants_more_than_its_pods(pod: Pod, group: PodGroupSpec, size: int) -> bool:
    """Operators write the sum of the gang's requests there, which needs no warning."""
    if not group.min_resources:
        return False
    try:
        requests = requests_of(pod) + Counter(pods=1000)
        return any(
            thousandths(amount) > size * requests[name]
            for name, amount in group.min_resources.items()
            # Volcano repeats each resource under the names that a ResourceQuota has for it.
            if not name.startswith(("requests.", "limits.", "count/"))
        )
    except ValueError:
        return True
