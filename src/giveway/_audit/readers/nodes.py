"""This module reads a cluster's nodes, with GPUs that their own resources do not show."""

from collections import Counter

from msgspec.structs import replace

from giveway._audit.fleet import FleetNode
from giveway._audit.readers.claims import ClusterClaims
from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._engine import Resources
from giveway._kube.objects.core import KubeNode, NodeStatus, Pod
from giveway._kube.objects.dra import RESOURCE_CLASSES
from giveway._kube.objects.kinds import NODES
from giveway._kube.translate.cards import is_under_hami, with_cards_counted
from giveway._kube.translate.devices import NVIDIA_GPU, WHOLE_GPU_RESOURCES, devices_of
from giveway._kube.translate.dra.holdings import with_listed_gpus
from giveway._kube.translate.resources import CORDON, gpus_in, node_of, requests_of
from giveway._model.resources import UNPARTITIONED, Node, Task
from giveway._protocol.units import count_of

# Taints by which Kubernetes or an autoscaler marks a node that is unhealthy, new or being removed.
_DOWN_TAINT_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "karpenter.sh/unregistered",
)


def read_nodes(
    objects: ClusterObjects, pods: list[Pod], claims: ClusterClaims, notes: list[str]
) -> dict[str, FleetNode]:
    """Return the nodes by name, with only claims allocated, and add any warning to `notes`."""
    held = Counter[str]()
    for pod in pods:
        if not claims.stands_for_its_requests(pod):
            held[pod.spec.node_name] += gpus_in(requests_of(pod)).get(NVIDIA_GPU, 0)
    inventory = claims.inventory

    nodes = {}
    overcommitted = []
    for kube_node in objects.all(NODES):
        name = kube_node.metadata.name
        # A pod keeps its GPUs when the device plugin stops offering them.
        if held[name] > len(devices_of(kube_node)) and not inventory.gpus(name, {}):
            kube_node = _with_capacity(kube_node, held[name])
            overcommitted.append(name)
        nodes[name] = node_of(with_cards_counted(kube_node), {})
    for name in inventory.nodes():
        if inventory.gpus(name, {}):
            nodes[name] = _with_dra_devices(nodes.get(name) or Node(name, ()), claims)
    if overcommitted:
        notes.append(
            f"pods hold more GPUs than are allocatable on {count_of(len(overcommitted), 'node')}, "
            f"such as {overcommitted[0]}. Those GPUs are counted too. Check the device plugin."
        )

    # HAMi hands out memory, so a replica that is free there may have no room.
    under_hami = {node.metadata.name for node in objects.all(NODES) if is_under_hami(node)}
    if under_hami:
        notes.append(
            f"HAMi shares the cards of {count_of(len(under_hami), 'node')}. A pod there counts as "
            "its part of a card's memory, and waiting pods are not tried on what is left."
        )
    fleet_nodes = {
        name: FleetNode(
            node, Resources.of(node), _device_sizes(node), _is_down(node) or name in under_hami
        )
        for name, node in nodes.items()
    }
    classes = objects.all(RESOURCE_CLASSES)
    is_served = any(each.spec.extended_resource_name == NVIDIA_GPU for each in classes)
    is_served = is_served or any(map(claims.stands_for_its_requests, pods))
    for node in fleet_nodes.values():
        if any(device.id for device in node.node.devices):
            node.serves_claims, node.serves_resources = True, is_served
            taken = node.free_devices(NVIDIA_GPU) - claims.free_cards(node)
            node.allocate(Task(taken, extended=((NVIDIA_GPU, taken),)))
    return fleet_nodes


def _with_capacity(node: KubeNode, gpus: int) -> KubeNode:
    """Return a node that has this many of NVIDIA's GPUs, though it offers no more than it did."""
    status = NodeStatus(
        capacity={**node.status.capacity, NVIDIA_GPU: gpus},
        allocatable={NVIDIA_GPU: 0, **node.status.allocatable},
    )
    return replace(node, status=status)


def _with_dra_devices(node: Node, claims: ClusterClaims) -> Node:
    """An audit counts a DRA driver's whole cards as it does a device plugin's."""
    node = with_listed_gpus(node, claims.inventory)
    cards = sum(bool(device.id) and device.slice == UNPARTITIONED for device in node.devices)
    if not cards:
        return node
    return replace(node, extended=tuple((dict(node.extended) | {NVIDIA_GPU: cards}).items()))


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
