"""Choosing a pod's adapter, and its gang from those that are declared."""

import contextlib

from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads import (
    gang_keys,
    job,
    jobset,
    leaderworkerset,
    plain,
    pytorchjob,
    raycluster,
)
from giveway._kube.translate.workloads.gang_keys import GANG, GANG_SIZE, Declared
from giveway._kube.translate.workloads.workload import LARGEST_GANG, Workload

KINDS = (
    job.JOBS,
    jobset.JOBSETS,
    jobset.TRAINJOBS,
    leaderworkerset.LEADERWORKERSETS,
    pytorchjob.PYTORCHJOBS,
    raycluster.RAYCLUSTERS,
    *gang_keys.KINDS,
)
_ADAPTERS = (jobset.adapt, job.adapt, leaderworkerset.adapt, pytorchjob.adapt, raycluster.adapt)


def workload_of(pod: Pod, lookup: Lister) -> Workload:
    """Our keys first; then the owner, which alone knows the order of its pods; then others'."""
    found = (adapt(pod, lookup) for adapt in _ADAPTERS)
    workload = next(filter(None, found), None) or plain.adapt(pod, lookup)
    keys = workload.keys | pod.metadata.keys
    if keys.get(GANG) == "false":
        return replace(workload, gang=None)
    gang, declared = workload.gang, Declared()
    if gang is None or GANG_SIZE in keys:
        gang = gang_keys.own_gang(pod, keys, lookup)
    if gang is None:
        declared = gang_keys.others_gang(pod, keys, lookup)
    else:
        with contextlib.suppress(NotSchedulable):
            declared = gang_keys.others_gang(pod, keys, lookup)
    gang = gang or declared.gang
    counts = [role.count for role in gang.roles.values()] if gang else [0]
    if sum(counts) > LARGEST_GANG or min(counts) < 0:
        raise NotSchedulable(
            PendingReason.UNSUPPORTED, f"a gang may have 1 to {LARGEST_GANG} pods."
        )
    return replace(workload, gang=gang, queue=workload.queue or declared.queue)
