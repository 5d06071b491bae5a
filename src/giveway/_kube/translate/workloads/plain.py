"""This is the adapter for bare pods, Deployments, StatefulSets and any other controller's pods."""

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.workloads.workload import Workload
from giveway._protocol.quoting import quoted

SERVING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")
# The last two are Argo's and Tekton's, whose pods are steps.
_KINDS_OF_SINGLE_PODS = (*SERVING_KINDS, "Job", "Workflow", "TaskRun")


def adapt(pod: Pod, lister: Lister) -> Workload:
    owner = pod.metadata.controller
    if owner is None:
        return Workload()
    # A StatefulSet replaces a pod with one of the same name. Other owners' pods are all alike.
    identity = pod.metadata.name if owner.kind == "StatefulSet" else ""
    return Workload(owner_key=f"{owner.uid}/{identity}", serving=owner.kind in SERVING_KINDS)


def unknown_kind_warnings(pod: Pod) -> tuple[str, ...]:
    """Return a warning for a pod in no gang, if its owner's pods may need each other."""
    owner = pod.metadata.controller
    if owner is None or owner.kind in _KINDS_OF_SINGLE_PODS:
        return ()
    warning = (
        f"Giveway does not know the kind {quoted(owner.kind)}, so it starts and preempts its pods "
        f"singly. If they need each other, set {PREFIX}gang-size. "
        f'If not, set {PREFIX}gang: "false".'
    )
    return (warning,)
