"""This is the adapter for bare pods, Deployments, StatefulSets and any other controller's pods."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.workloads.workload import Workload

SERVING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


def adapt(pod: Pod, lister: Lister) -> Workload:
    owner = pod.metadata.controller
    if owner is None:
        return Workload()
    # A StatefulSet replaces a pod with one of the same name. Other owners' pods are all alike.
    identity = pod.metadata.name if owner.kind == "StatefulSet" else ""
    return Workload(owner_key=f"{owner.uid}/{identity}", serving=owner.kind in SERVING_KINDS)
