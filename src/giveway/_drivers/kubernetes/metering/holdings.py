"""This module says which GPUs a bound pod is charged for, by a device plugin or by claims."""

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.translate.devices import as_bound
from giveway._kube.translate.dra.holdings import gpus_by_model
from giveway._model.resources import Amounts, Node, Task


def plugin_task(info: PodInfo, node: Node) -> Task | None:
    """Return what a pod holds of a device plugin's GPUs, if anything."""
    return as_bound(info.task, node) if info.has_gpus_of_a_plugin else None


def gpus_of(info: PodInfo, node: Node) -> Amounts:
    gpus = gpus_by_model(info.claimed, node)
    if task := plugin_task(info, node):
        gpus[node.devices[0].model if node.devices else ""] += task.gpus
    return dict(gpus)
