"""This module counts the GPUs of NVIDIA's DRA driver, which a node's own resources do not show.

It leaves out MIG devices, since the driver lists every way in which a GPU could be partitioned.
"""

from collections import Counter

from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._kube.objects.dra import RESOURCE_CLAIMS, RESOURCE_SLICES, KubeDevice
from giveway._kube.objects.quantity import units
from giveway._model.resources import Device

_DRIVER = "gpu.nvidia.com"


def devices_by_node(objects: ClusterObjects) -> dict[str, list[Device]]:
    # By node, then by name, since a device is in two slices while its pool is being updated.
    devices: dict[str, dict[str, Device]] = {}
    for resource_slice in objects.all(RESOURCE_SLICES):
        spec = resource_slice.spec
        if spec.driver != _DRIVER:
            continue
        for device in spec.devices:
            if gpu := _whole_gpu(device.basic or device):
                devices.setdefault(spec.node_name, {})[device.name] = gpu
    return {node: list(by_name.values()) for node, by_name in devices.items()}


def _whole_gpu(device: KubeDevice) -> Device | None:
    attributes = {key: value.get("string") for key, value in device.attributes.items()}
    if attributes.get("type") != "gpu":
        return None
    memory = device.capacity.get("memory")
    memory_mib = units(memory.value) >> 20 if memory else 0
    return Device(str(attributes.get("productName") or ""), memory=memory_mib)


def device_counts_by_pod(objects: ClusterObjects) -> Counter[str]:
    """Return how many GPUs each pod has claimed. A shared claim counts for its first pod."""
    counts = Counter[str]()
    for claim in objects.all(RESOURCE_CLAIMS):
        if not claim.status.reserved_for:
            continue
        pod_id = f"{claim.metadata.namespace}/{claim.status.reserved_for[0].name}"
        for result in claim.results:
            if result.driver == _DRIVER and "mig" not in result.device:
                counts[pod_id] += 1
    return counts
