"""This module lists the means by which a cluster hands out cards and their parts, and ranks them.

The scheduler publishes the list as a table, for `giveway run` and the chart's admission policy.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.dra import DEVICE_CLASSES
from giveway._kube.translate.devices import AMD_GPU, NVIDIA_GPU
from giveway._kube.translate.dra.devices import PoolDevice
from giveway._kube.translate.dra.extended import class_of
from giveway._kube.translate.dra.gpus import AMD_DRIVER, MIG_CLASS, NVIDIA_DRIVER, mebibytes
from giveway._kube.translate.dra.inventory import Inventory
from giveway._model.gpu_models import models_named
from giveway._model.resources import WHOLE, Device, DeviceRequest, DeviceState, Node, SharingMode

_RESOURCES = {NVIDIA_DRIVER: NVIDIA_GPU, AMD_DRIVER: AMD_GPU}
"""Each driver's class of cards has the driver's name."""
_PREFERENCE = (SharingMode.SHARE, SharingMode.MIG, SharingMode.REPLICA, SharingMode.WHOLE)


class Means(Struct, frozen=True, array_like=True, order=True):
    """This is one way to get a GPU. The chart's policy reads the first seven fields by position."""

    resource: str
    """What a container asks for. With none, the pod needs a claim of its own."""
    mode: SharingMode
    """SHARE is any amount of a card's consumable capacity."""
    size: int
    memory: int
    most: int
    """How many a pod can have, on one of the nodes."""
    profile: str
    model: str
    device_class: str = ""
    """This and the rest are only for the devices of a DRA driver."""
    driver: str = ""
    is_shareable: bool = False
    """Whether claims share the device, so that one for all of it has to say so."""
    shares: int = 0
    """How many claims the device takes, if its driver counts those beside its memory."""


def as_table(means: Iterable[Means]) -> str:
    """Return a line for each, best first. This is text that an admission policy can split."""
    return "\n".join(" ".join(map(str, astuple(each))) for each in sorted(means, key=_rank))


def from_table(table: str) -> list[Means]:
    rows = [line.split(" ") for line in table.splitlines()]
    return msgspec.convert(rows, list[Means], strict=False)


def best_means(means: Iterable[Means], wish: DeviceRequest, count: int) -> list[Means]:
    """Return those that would serve, best first. Whole cards are among them only if no part is."""
    serving = [each for each in means if count <= each.most and _serves(each, wish)]
    parts = [each for each in serving if each.mode is not SharingMode.WHOLE]
    return sorted(parts or serving, key=_rank)


def of_models(means: Collection[Means], names: Collection[str]) -> list[Means]:
    models = models_named(names, {each.model for each in means})
    return [each for each in means if each.model in models]


def driver_of(resource: str) -> str:
    """Return the DRA driver of the GPUs that a device plugin has as this resource."""
    return AMD_DRIVER if resource == AMD_GPU else NVIDIA_DRIVER


def yet_to_come(driver: str, wish: DeviceRequest) -> Means:
    """Return the means by which a DRA driver would offer a profile, or a card, that it lacks."""
    card = Means("", SharingMode.WHOLE, WHOLE, wish.memory, 1, "", "", driver, driver)
    if not wish.profile:
        return card
    return replace(card, mode=SharingMode.MIG, profile=wish.profile, device_class=MIG_CLASS)


def _rank(means: Means) -> tuple[object, ...]:
    """Capacity is cut to measure, so it comes first. Of two equal parts, the isolated one does."""
    is_fixed = means.mode is not SharingMode.SHARE
    order = _PREFERENCE.index(means.mode)
    return is_fixed, means.size, order, not means.resource, means.memory, means


def _serves(means: Means, wish: DeviceRequest) -> bool:
    if means.memory < wish.memory or not wish.is_met_by(means.size):
        return False
    if wish.profile not in ("", means.profile):
        return False
    if means.mode is SharingMode.SHARE:
        # Capacity is as little isolated as a replica, and has to be asked for by amount.
        return SharingMode.REPLICA in wish.modes and bool(wish.size or wish.memory)
    return means.mode in wish.modes and (not means.profile or SharingMode.MIG in wish.modes)


def means_on(node: Node, inventory: Inventory) -> frozenset[Means]:
    """Return a node's means. Those of a DRA driver have yet to pass through `with_classes`."""
    working = [device for device in node.devices if device.state is not DeviceState.FAILED]
    found = [_by_plugin(device, node) for device in working if not device.id]
    if not found:
        models = {device.id: device.model for device in working}
        for pool in inventory.pools_of(node.name).values():
            for device in pool.devices.values():
                if device.gpu in models and not device.unsupported:
                    found += _by_driver(device, models[device.gpu], node)
    return frozenset(replace(each, most=each.most or n) for each, n in Counter(found).items())


def _by_plugin(device: Device, node: Node) -> Means:
    part = device.slice
    mode = SharingMode.MIG if part.profile else SharingMode.WHOLE
    if part.replicas > 1:
        mode = SharingMode.REPLICA
    resource = part.resource or (AMD_GPU if dict(node.extended).get(AMD_GPU) else NVIDIA_GPU)
    most = 1 if part.one_each else 0
    return Means(resource, mode, part.size, device.memory, most, part.profile, device.model)


def _by_driver(device: PoolDevice, model: str, node: Node) -> Iterator[Means]:
    resource = _RESOURCES[device.driver]
    memory = mebibytes(device.capacity("memory"))
    whole = Means(
        resource,
        SharingMode.WHOLE,
        device.size,
        memory,
        most=0,
        profile="",
        model=model,
        device_class=device.driver,
        driver=device.driver,
        is_shareable=device.is_shared,
        shares=(device.capacity("shares") or 0) // 1000 if device.is_shared else 0,
    )
    kind = device.text("type")
    if kind == "mig" and (profile := device.text("profile")).split() == [profile]:
        yield replace(whole, mode=SharingMode.MIG, profile=profile, device_class=MIG_CLASS)
    elif kind not in ("mig", "vfio") and device.size == WHOLE:
        yield whole if dict(node.extended).get(resource) else replace(whole, resource="")
        if device.is_shared and memory:
            yield replace(whole, mode=SharingMode.SHARE)


def with_classes(means: Iterable[Means], lister: Lister) -> Iterator[Means]:
    """Leave out what no class stands for, and the resources that no class serves.

    Where one serves `nvidia.com/gpu`, the scheduler writes the pod's claim, so that can be for a
    part of a card just as well.
    """
    for each in means:
        if not each.driver:
            yield each
        elif lister.get(DEVICE_CLASSES, "", each.device_class):
            is_served = each.resource and class_of(each.resource, lister)
            yield each if is_served else replace(each, resource="")
        elif each.mode is not SharingMode.MIG and (
            serving := class_of(_RESOURCES[each.driver], lister)
        ):
            yield replace(each, device_class=serving.metadata.name)
