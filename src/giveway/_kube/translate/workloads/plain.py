"""Bare pods, Deployments, StatefulSets, and the pods of any other controller."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.workloads.workload import Workload

SERVING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


def adapt(pod: Pod, lookup: Lister) -> Workload:
    owner = pod.metadata.controller
    if owner is None:
        return Workload()
    keeps_its_name = owner.kind == "StatefulSet"
    return Workload(
        owner_key=f"{owner.uid}/{pod.metadata.name if keeps_its_name else ''}",
        serving=owner.kind in SERVING_KINDS,
    )
