"""This module says which GPUs a bound pod is charged for, by a device plugin or by claims."""

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.translate.devices import as_bound
from giveway._kube.translate.dra import extended
from giveway._kube.translate.dra.holdings import gpus_by_model
from giveway._model.resources import Amounts, Node, Task


def plugin_task(info: PodInfo, node: Node) -> Task | None:
    """Return what a pod holds of a device plugin's GPUs, if anything."""
    task = info.task
    if not task.devices or (task.claims and task.claims.gpu_count):
        return None
    has_claimed_gpus = any(device.gpu for device in info.claimed)
    are_its_containers = not info.pod.spec.resource_claims or any(
        claim.has_gpus for claim, name in info.claims.items() if name == extended.NAME
    )
    return None if has_claimed_gpus and are_its_containers else as_bound(task, node)


def gpus_of(info: PodInfo, node: Node) -> Amounts:
    gpus = gpus_by_model(info.claimed, node)
    if task := plugin_task(info, node):
        gpus[node.devices[0].model if node.devices else ""] += task.gpus
    return dict(gpus)
