"""This module reads a node's GPUs from its labels and the names of its resources.

One `nvidia.com/gpu` can be a whole GPU, a MIG slice, or a time-sliced replica of either.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.quantity import ResourceList, units
from giveway._model import mig
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, DeviceState, Node, Slice, Task

NVIDIA_GPU = "nvidia.com/gpu"
AMD_GPU = "amd.com/gpu"
WHOLE_GPU_RESOURCES = (NVIDIA_GPU, AMD_GPU)
SHARED_SUFFIX = ".shared"
"""NVIDIA's device plugin can add this to the name of a resource that it time-slices."""

PRODUCT_LABEL = "nvidia.com/gpu.product"
GKE_SHARING_LABEL = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_PARTITION_LABEL = "cloud.google.com/gke-gpu-partition-size"

MAX_DEVICES = 1024
"""No node is believed to have more than this of one resource."""

_MIG_RESOURCE_PREFIX = "nvidia.com/mig-"
_GKE_REPLICAS_LABEL = "cloud.google.com/gke-max-shared-clients-per-gpu"
_MODEL_LABELS = (
    PRODUCT_LABEL,
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
_MAX_MEMORY_MIB = 1 << 24


def is_gpu(resource: str) -> bool:
    if resource in (NVIDIA_GPU, NVIDIA_GPU + SHARED_SUFFIX, AMD_GPU):
        return True
    return bool(profile_in(resource))


def profile_in(resource: str) -> str:
    """Return the MIG profile that a resource of the mixed strategy names, or else nothing."""
    if not resource.startswith(_MIG_RESOURCE_PREFIX):
        return ""
    return _parse_profile(resource.removeprefix(_MIG_RESOURCE_PREFIX).removesuffix(SHARED_SUFFIX))


def resource_of(profile: str) -> str:
    """Return what a profile's slices go by under the mixed strategy. No resource has a plus."""
    return _MIG_RESOURCE_PREFIX + profile.replace("+", ".")


def _parse_profile(text: str) -> str:
    try:
        return mig.parse_profile(text)
    except ValueError:
        return ""


def count_in(labels: Mapping[str, str], key: str) -> int:
    """Return the number in a label, or 0 if it is absent or is not a number."""
    text = labels.get(key, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else 0


def model_of(labels: Mapping[str, str]) -> str:
    """Return the name of the physical GPU, so that its slices count against the same quota."""
    product = next((labels[key] for key in _MODEL_LABELS if key in labels), "")
    return product.removesuffix("-SHARED").partition("-MIG-")[0]


def devices_of(node: KubeNode) -> tuple[Device, ...]:
    """Return a node's devices. Those that it has but does not offer have failed."""
    devices: list[Device] = []
    for resource in sorted(filter(is_gpu, node.status.allocatable)):
        device = _device_of(node, resource)
        usable = _device_count(node.status.allocatable, resource)
        installed = _device_count(node.status.capacity, resource)
        devices += [device] * usable
        devices += [replace(device, state=DeviceState.FAILED)] * (installed - usable)
    return tuple(devices)


def _device_count(amounts: ResourceList, resource: str) -> int:
    return max(0, min(units(amounts.get(resource, 0)), MAX_DEVICES))


def _device_of(node: KubeNode, resource: str) -> Device:
    """Return what one unit of a GPU resource is on a node."""
    labels = node.metadata.labels
    model = model_of(labels)
    if resource == AMD_GPU:
        return Device(model)

    base_name = resource.removesuffix(SHARED_SUFFIX)
    memory = count_in(labels, f"{base_name}.memory")
    if memory > _MAX_MEMORY_MIB:
        memory >>= 20  # Some releases label it in bytes.
    profile = _profile_in_labels(labels) if base_name == NVIDIA_GPU else profile_in(resource)
    replicas = _replicas_of(node, resource)
    if profile:
        gpu_slice = mig.slice_of(model, profile, replicas)
        memory = memory or mig.memory_of(model, profile)
    elif replicas > 1:
        gpu_slice = Slice(max(1, WHOLE // replicas), replicas=replicas)
    else:
        return Device(model, memory=memory)

    # NVIDIA's device plugin refuses a request for several under MPS, and GKE's under time-sharing.
    one_each = (
        labels.get(f"{base_name}.sharing-strategy") == "mps"
        or labels.get(GKE_SHARING_LABEL) == "time-sharing"
    )
    gpu_slice = replace(gpu_slice, resource=resource, one_each=one_each)
    return Device(model, memory=memory // replicas, slice=gpu_slice)


def profile_in_product(product: str) -> str:
    """Return the MIG profile that a product's name has under the single strategy, or nothing."""
    return _parse_profile(product.removesuffix("-SHARED").partition("-MIG-")[2])


def _profile_in_labels(labels: Mapping[str, str]) -> str:
    """Return the MIG profile of a node under the single strategy, or else nothing."""
    product = labels.get(PRODUCT_LABEL, "")
    if "-MIG-" not in product and GKE_PARTITION_LABEL not in labels:
        return ""
    in_product = product.removesuffix("-SHARED").partition("-MIG-")[2]
    return _parse_profile(in_product or labels.get(GKE_PARTITION_LABEL, "")) or "unknown"


def _replicas_of(node: KubeNode, resource: str) -> int:
    """Return into how many time-slices each device behind a resource is divided."""
    labels = node.metadata.labels
    allocatable = node.status.allocatable
    base_name = resource.removesuffix(SHARED_SUFFIX)
    if resource == base_name and units(allocatable.get(base_name + SHARED_SUFFIX, 0)):
        return 1  # The replicas go by the other name, so these are the devices left whole.

    stated = count_in(labels, f"{base_name}.replicas") or count_in(labels, _GKE_REPLICAS_LABEL)
    if stated > 1:
        return stated
    is_shared = (
        resource != base_name
        or labels.get(f"{base_name}.product", "").endswith("-SHARED")
        or GKE_SHARING_LABEL in labels
    )
    if not is_shared:
        return 1
    physical = count_in(labels, f"{base_name}.count")
    return max(2, units(allocatable[resource]) // physical) if physical else 2


def is_size_guessed(device: Device, labels: Mapping[str, str]) -> bool:
    """Return whether a node's labels say that a device is a part of a card, but not which part."""
    if device.slice.profile == "unknown":
        return True
    base_name = device.slice.resource.removesuffix(SHARED_SUFFIX)
    stated = count_in(labels, f"{base_name}.replicas") or count_in(labels, _GKE_REPLICAS_LABEL)
    return device.slice.replicas > 1 and stated < 2 and not count_in(labels, f"{base_name}.count")


def as_bound(task: Task, node: Node) -> Task:
    """Return what a bound pod holds of its node, whatever its device request was.

    If it has several kinds of device, only the largest amount counts.
    """
    if task.devices > MAX_DEVICES:
        task = replace(task, devices=MAX_DEVICES)  # It has named its own node, which has no more.
    if not task.devices:
        return task
    if not task.device_request and all(device.slice is UNPARTITIONED for device in node.devices):
        return task
    requested = dict(task.extended)
    held = [
        (requested[resource] * gpu_slice.size, requested[resource], gpu_slice)
        for resource, gpu_slice in _slices_by_resource(node)
        if resource in requested
    ]
    if not held:
        return replace(task, share=WHOLE) if task.device_request else task
    _, count, gpu_slice = max(held)
    return replace(task, devices=min(count, MAX_DEVICES), share=gpu_slice.size, slice=gpu_slice)


def holds_several_replicas(task: Task, node: Node) -> bool:
    bound = as_bound(task, node)
    return bound.devices > 1 and bound.slice.replicas > 1


def with_one_replica_each(node: Node) -> Node:
    """Return a node that gives a pod one of its time-sliced replicas at most."""
    devices = (
        replace(device, slice=replace(device.slice, one_each=True))
        if device.slice.replicas > 1
        else device
        for device in node.devices
    )
    return replace(node, devices=tuple(devices))


def _slices_by_resource(node: Node) -> Iterator[tuple[str, Slice]]:
    for gpu_slice in dict.fromkeys(device.slice for device in node.devices):
        if gpu_slice == UNPARTITIONED:
            yield from ((resource, gpu_slice) for resource in WHOLE_GPU_RESOURCES)
        else:
            yield gpu_slice.resource, gpu_slice
