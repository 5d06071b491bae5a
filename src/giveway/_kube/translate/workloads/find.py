"""This module chooses a pod's adapter, and its gang from among those that are declared."""

from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects import batch, pod_groups
from giveway._kube.objects.core import Pod
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads import (
    gang_keys,
    job,
    jobset,
    kubeflow,
    leaderworkerset,
    plain,
    raycluster,
)
from giveway._kube.translate.workloads.gang_keys import GANG, GANG_SIZE, ForeignDeclaration
from giveway._kube.translate.workloads.topology import with_declared_topology
from giveway._kube.translate.workloads.unread import unread_key_warnings
from giveway._kube.translate.workloads.workload import MAX_GANG_SIZE, Gang, Workload

KINDS = (
    batch.JOBS,
    jobset.JOBSETS,
    jobset.TRAINJOBS,
    leaderworkerset.LEADERWORKERSETS,
    *kubeflow.KINDS.values(),
    raycluster.RAYCLUSTERS,
    *pod_groups.KINDS,
)
"""The kinds that `workload_of` looks up."""

# JobSet and Kubeflow come before Job, since their pods can belong to Jobs too.
_ADAPTERS = (jobset.adapt, kubeflow.adapt, job.adapt, leaderworkerset.adapt, raycluster.adapt)

_DOES_WITHOUT = "Its gang is known without that, but a queue or a topology stated there is not."
_OTHER_SIZE = (
    f"the gang needs {{}} pods, as its owner or {GANG_SIZE} says, "
    "and not the {} declared for another scheduler."
)


def workload_of(pod: Pod, lister: Lister) -> Workload:
    """Return a pod's workload, or raise NotSchedulable.

    A gang's size in Giveway's keys wins. Next comes the owner, which alone knows in what order it
    makes its pods. Other schedulers' keys come last.
    """
    workload = _adapt(pod, lister)
    keys = workload.keys | pod.metadata.keys
    if unread := unread_key_warnings(pod, keys):
        workload = replace(workload, warnings=workload.warnings + unread)
    if keys.get(GANG) == "false":
        return with_declared_topology(replace(workload, gang=None), keys, None)

    gang = workload.gang
    if gang is None or GANG_SIZE in keys:
        gang = gang_keys.giveway_gang(pod, keys, lister)
        if gang and workload.gang and _is_a_part_of(gang, workload.gang):
            gang = replace(gang, is_all_of_owner=False)
    try:
        foreign = gang_keys.foreign_declaration(pod, keys, lister)
    except NotSchedulable as problem:
        if gang is None:
            raise
        foreign = ForeignDeclaration(warnings=(f"{problem} {_DOES_WITHOUT}",))
    warnings = workload.warnings + foreign.warnings
    if gang and foreign.gang and gang.size != foreign.gang.size:
        warnings += (_OTHER_SIZE.format(gang.size, foreign.gang.size),)
    gang = gang or foreign.gang
    if gang:
        _check_size(gang)
    elif foreign.group is None:
        warnings += plain.unknown_kind_warnings(pod)
    queue = workload.queue or (foreign.group.queue if foreign.group else "")
    workload = replace(workload, gang=gang, queue=queue, warnings=warnings)
    return with_declared_topology(workload, keys, foreign.group)


def _adapt(pod: Pod, lister: Lister) -> Workload:
    for adapt in _ADAPTERS:
        if workload := adapt(pod, lister):
            return workload
    return plain.adapt(pod, lister)


def _is_a_part_of(declared: Gang, whole: Gang) -> bool:
    """Return whether a gang is of a smaller owner, as of one Job among a JobSet's."""
    return declared.owner_uid not in ("", whole.owner_uid) and declared.size < whole.size


def _check_size(gang: Gang) -> None:
    if gang.size > MAX_GANG_SIZE or any(role.count < 0 for role in gang.roles.values()):
        raise NotSchedulable(
            PendingReason.UNSUPPORTED, f"a gang may have 1 to {MAX_GANG_SIZE} pods."
        )
