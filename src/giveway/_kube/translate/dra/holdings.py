"""This module counts the GPUs of claims, for those who only watch and so evaluate no selector."""

from collections import Counter
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import list_pages
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import (
    SLICES,
    DeviceClass,
    ExactDeviceRequest,
    ResourceClaimSpec,
    ResourceSlice,
)
from giveway._kube.translate.devices import model_of
from giveway._kube.translate.dra.gpus import (
    GPU_DRIVERS,
    MIG_CLASS,
    NVIDIA_DRIVER,
    has_plugin_gpus,
    names_a_gpu_driver,
)
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.dra.requests import alternatives
from giveway._model.claims import ClaimedDevice
from giveway._model.resources import Device, DeviceState, Node, Slice

_GPU_CLASSES = (*GPU_DRIVERS, MIG_CLASS, "vfio.gpu.nvidia.com")
"""The classes that those drivers' own charts install."""


def claim_names_of(pod: Pod) -> list[str]:
    """Return the names of a pod's claims, as far as they have been made."""
    names = [entry.resource_claim_name for entry in pod.spec.resource_claims]
    names += [status.resource_claim_name for status in pod.status.resource_claim_statuses]
    return list(dict.fromkeys(filter(None, [*names, extended_claim_name(pod)])))


def extended_claim_name(pod: Pod) -> str:
    """Return the claim that stands for resources in a pod's containers, if it has one."""
    status = pod.status.extended_resource_claim_status
    return status.resource_claim_name if status else ""


async def list_inventory(api: Api) -> Inventory:
    """Read a cluster's slices. There are none if it has no DRA, or they may not be listed."""
    try:
        slices = [
            msgspec.json.decode(raw, type=ResourceSlice)
            async for page in list_pages(api, SLICES.paths()[0])
            for raw in page.items or ()
        ]
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        slices = []
    return Inventory(slices)


def with_listed_gpus(node: Node, inventory: Inventory) -> Node:
    """Return a node with the GPUs in its slices, unless a device plugin offers the same cards."""
    gpus = inventory.gpus(node.name, dict(node.labels))
    if not gpus or has_plugin_gpus(node):
        return node
    return replace(node, devices=gpus)


def unlisted_gpus(
    node: Node, held: Collection[ClaimedDevice], before: Node | None = None
) -> list[Device]:
    """Return as failed the GPUs that claims hold and the node lacks, so that they stay charged.

    A driver that is restarting lists no devices, while its pods run on.
    """
    if not held:
        return []
    listed = {device.id for device in node.devices}
    missing = {each.gpu: each for each in held if each.gpu not in listed}
    known = {device.id: device for device in before.devices} if before else {}
    gpus = (
        known.get(gpu) or Device(_usual_model(node), slice=Slice(each.share, each.profile), id=gpu)
        for gpu, each in sorted(missing.items())
    )
    return [replace(gpu, state=DeviceState.FAILED) for gpu in gpus]


def gpus_by_model(claimed: Iterable[ClaimedDevice], node: Node) -> Counter[str]:
    """Return the thousandths of a GPU that some devices of a node are charged as."""
    models = {device.id: device.model for device in node.devices}
    gpus = Counter[str]()
    for each in claimed:
        if each.gpu:
            # A driver that is restarting lists no devices.
            gpus[models[each.gpu] if each.gpu in models else _usual_model(node)] += each.share
    return gpus


def _usual_model(node: Node) -> str:
    return node.devices[0].model if node.devices else model_of(dict(node.labels))


def cards_asked_for(spec: ResourceClaimSpec, classes: Iterable[DeviceClass]) -> int | None:
    """Return how many of NVIDIA's cards a claim wants, if any whole ones would do.

    It is 0 if the claim is for other devices than GPUs, and None if only a scheduler could tell.
    """
    of_gpus = {*_GPU_CLASSES, *(each.metadata.name for each in classes if _selects_gpus(each))}
    cards = 0
    for request in spec.devices.requests:
        ways = alternatives(request).values()
        if not any(way.device_class_name in of_gpus and not way.admin_access for way in ways):
            continue
        if spec.devices.constraints or not (request.exactly and _takes_any_card(request.exactly)):
            return None
        cards += request.exactly.count
    return cards


def _selects_gpus(device_class: DeviceClass) -> bool:
    selectors = device_class.spec.selectors
    return names_a_gpu_driver(each.cel.expression for each in selectors if each.cel)


def _takes_any_card(request: ExactDeviceRequest) -> bool:
    return (
        request.device_class_name == NVIDIA_DRIVER
        and request.allocation_mode == "ExactCount"
        and not (request.selectors or request.capacity)
    )
