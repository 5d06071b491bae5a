"""This module explains why a job fits nowhere, by counting the nodes that each cause rules out."""

from collections import Counter
from collections.abc import Callable, Container

from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import InterPodAffinity, placing_order
from giveway._model.reasons import NodeCounts
from giveway._model.resources import Request, Task

_OBJECTIONS_NAMED = 6
_NO_OBJECTION = "room for only part of the gang"


def count_objections(
    cluster: Cluster,
    request: Request,
    models: Container[str],
    free_on: Callable[[NodeInfo], Resources],
    affinity: InterPodAffinity | None = None,
) -> NodeCounts:
    """Count the objections to the task that the fewest nodes would take."""

    def objection(node: NodeInfo, task: Task) -> str:
        free = free_on(node)
        devices = node.spec.devices
        if filtered := node.node_filter.filter(task):
            return filtered
        if resource := free.insufficient(task):
            return f"not enough {resource}"
        if task.devices and devices and all(device.slice != task.slice for device in devices):
            if task.device_request:
                return "its GPUs are not partitioned as it asks"
            return "only time-slices or MIG slices, which it does not ask for"
        if free.pick_devices(node.models_for(task), task, models) is None:
            return "not enough GPUs"
        if affinity and (filtered := affinity.filter(node, task)):
            return filtered
        return _NO_OBJECTION

    by_task = (
        Counter(objection(node, task) for node in cluster.nodes.values())
        for task in dict.fromkeys(placing_order(request))
    )
    worst = min(by_task, key=lambda counts: counts[_NO_OBJECTION])
    return tuple(worst.most_common(_OBJECTIONS_NAMED))
