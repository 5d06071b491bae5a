"""Bare pods, Deployments, StatefulSets, and the pods of any other controller."""

from giveway._sources.kubernetes.mirror import Lookup
from giveway._sources.kubernetes.objects import Pod
from giveway._sources.kubernetes.workloads.workload import Workload

SERVING = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


def adapt(pod: Pod, lookup: Lookup) -> Workload:
    owner = pod.metadata.controller
    if owner is None:
        return Workload()
    keeps_its_name = owner.kind == "StatefulSet"
    return Workload(
        lineage=f"{owner.uid}/{pod.metadata.name if keeps_its_name else ''}",
        serving=owner.kind in SERVING,
    )
