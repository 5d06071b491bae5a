"""This module says which of dcgm-exporter's devices the GPUs of a claim could be.

The exporter's own labels do not serve. It names a claim's pods only with an option that is off by
default, never for a MIG slice, and also those that have mere admin access. But every series has the
UUID of its card, and so does the device in its ResourceSlice.
"""

from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from giveway._kube.translate.dra.devices import PoolDevice
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.dra.pools import Pool
from giveway._model.claims import ClaimedDevice


class ClaimedGpus(NamedTuple):
    """This is a card, or those of a card's MIG slices that telemetry cannot tell apart."""

    card: str
    """Its UUID. Without one, it cannot be measured."""
    profile: str = ""
    devices: int = 1
    is_exclusive: bool = True
    """Whether all of that is the pod's, so that any work on it is."""


UNKNOWN = ClaimedGpus("")


def claimed_gpus(
    claimed: Iterable[ClaimedDevice], inventory: Inventory, allocated: Container[str]
) -> list[ClaimedGpus]:
    """Return what to measure for a pod. `allocated` has the ids of all claims' devices."""
    shares = Counter[str]()
    for each in claimed:
        if each.gpu:
            shares[each.device] += each.share
    found = (inventory.device(device_id) for device_id in shares)
    gpus = (_to_measure(*each, shares, allocated) if each else UNKNOWN for each in found)
    return list(dict.fromkeys(gpus))


def instance_size(profile: str) -> str:
    """Return the part of a profile that sizes the GPU instance: 3g.40 of 1c.3g.40gb+me."""
    return profile.partition("gb")[0].rpartition("c.")[2]


def _to_measure(
    pool: Pool, device: PoolDevice, own: Counter[str], allocated: Container[str]
) -> ClaimedGpus:
    kind = device.text("type")
    if kind == "gpu":
        return ClaimedGpus(device.text("uuid"), is_exclusive=own[device.id] >= device.size)
    card, profile = device.text("parentUUID"), device.text("profile")
    if kind != "mig" or not profile:
        return UNKNOWN  # A card that is passed to a virtual machine is hidden from the exporter.

    # A slice that is cut on demand, and so draws on counters, exists only while it is allocated.
    alike = [
        other
        for other in pool.devices.values()
        if other is device or other.id in allocated or not other.spec.consumes_counters
        if other.text("parentUUID") == card
        and instance_size(other.text("profile")) == instance_size(profile)
    ]
    is_exclusive = all(own[other.id] >= other.size for other in alike)
    return ClaimedGpus(card, profile, len(alike), is_exclusive)
