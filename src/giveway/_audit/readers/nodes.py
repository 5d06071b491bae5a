"""This module reads a cluster's nodes, with GPUs that their own resources do not show."""

from collections import Counter

from msgspec.structs import replace

from giveway._audit.fleet import FleetNode
from giveway._audit.readers import dra
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._engine import Resources
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import NODES
from giveway._kube.translate.devices import MAX_DEVICES, NVIDIA_GPU, WHOLE_GPU_RESOURCES, model_of
from giveway._kube.translate.resources import CORDON, gpus_in, node_of, requests_of
from giveway._model.resources import UNPARTITIONED, Device, Node
from giveway._protocol.units import count_of

# Taints by which Kubernetes or an autoscaler marks a node that is unhealthy, new or being removed.
_DOWN_TAINT_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "karpenter.sh/unregistered",
)


def read_nodes(objects: ClusterObjects, pods: list[Pod], notes: list[str]) -> dict[str, FleetNode]:
    """Return the nodes by name, with nothing allocated yet, and add any warning to `notes`."""
    held = Counter[str]()
    for pod in pods:
        held[pod.spec.node_name] += gpus_in(requests_of(pod)).get(NVIDIA_GPU, 0)

    nodes = {}
    overcommitted = []
    for node in _listed_nodes(objects):
        # A pod keeps its GPUs when the device plugin stops offering them.
        missing = min(held[node.name], MAX_DEVICES) - len(node.devices)
        if missing > 0:
            node = _with_more_devices(node, missing)
            overcommitted.append(node.name)
        nodes[node.name] = FleetNode(node, Resources.of(node), _device_sizes(node), _is_down(node))
    if overcommitted:
        notes.append(
            f"pods hold more GPUs than are allocatable on {count_of(len(overcommitted), 'node')}, "
            f"such as {overcommitted[0]}. Those GPUs are counted too. Check the device plugin."
        )
    return nodes


def _listed_nodes(objects: ClusterObjects) -> list[Node]:
    """Return each node that has a Node object or a ResourceSlice."""
    nodes = {node.metadata.name: node_of(node, {}) for node in objects.all(NODES)}
    for name, devices in dra.devices_by_node(objects).items():
        node = nodes.get(name) or Node(name, ())
        if not node.devices:
            extended = dict(node.extended) | {NVIDIA_GPU: len(devices)}
            nodes[name] = replace(node, devices=tuple(devices), extended=tuple(extended.items()))
    return list(nodes.values())


def _with_more_devices(node: Node, count: int) -> Node:
    device = node.devices[0] if node.devices else Device(model_of(dict(node.labels)))
    return replace(node, devices=node.devices + (device,) * count)


def _device_sizes(node: Node) -> dict[str, int]:
    offered = (name for name, count in node.extended if count and name in WHOLE_GPU_RESOURCES)
    whole_gpu_resource = next(offered, NVIDIA_GPU)
    sizes = {}
    for device in node.devices:
        resource = whole_gpu_resource if device.slice == UNPARTITIONED else device.slice.resource
        sizes[resource] = device.slice.size
    return sizes


def _is_down(node: Node) -> bool:
    """Return whether a node is out of service. A cordon is someone's choice, and does not count."""
    return any(
        taint.key.startswith(_DOWN_TAINT_PREFIXES) and taint.key != CORDON.key
        for taint in node.taints
    )
