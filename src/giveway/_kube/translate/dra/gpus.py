"""This module finds the GPUs among the devices of NVIDIA's and AMD's drivers.

A driver may list one card several times: whole, for passing to a virtual machine, and as each
partition that it could be cut into. The engine gets one Device for all of those.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.dra.devices import PoolDevice
from giveway._model import mig
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, DeviceState, Node, Slice

NVIDIA_DRIVER = "gpu.nvidia.com"
AMD_DRIVER = "gpu.amd.com"
MIG_CLASS = "mig.nvidia.com"
GPU_DRIVERS = (NVIDIA_DRIVER, AMD_DRIVER)
BY_CLAIM = "a ResourceClaim"
"""A slice has this in place of an extended resource, so that only a claim can ask for it."""

_BUS_ID = "resource.kubernetes.io/pciBusID"
_MIG_NAME = re.compile(r"-mig-(\d)g(\d+)gb")

CounterSets = Mapping[str, Mapping[str, int]]


class Gpu(NamedTuple):
    """This is one of a node's Devices, under the model name that its driver gives."""

    node: str
    device: Device
    uuid: str


def find_gpus(driver: str, devices: Sequence[PoolDevice], counters: CounterSets) -> list[Gpu]:
    """Return the GPUs of one node's devices of a pool, and set each device's `gpu` and `size`."""
    if driver == NVIDIA_DRIVER:
        return _nvidia_gpus(devices, counters)
    return _amd_gpus(devices) if driver == AMD_DRIVER else []


def names_a_gpu_driver(expressions: Iterable[str]) -> bool:
    """Guess whether selectors are for GPUs, where no device can be tried."""
    text = "".join(expressions).replace("'", '"')
    return any(f'"{driver}"' in text for driver in GPU_DRIVERS)


def has_plugin_gpus(node: Node) -> bool:
    """Say whether a device plugin offers GPUs on a node, given as it is without its slices."""
    return any(device.state is not DeviceState.FAILED for device in node.devices)


def slice_by_name(driver: str, name: str) -> Slice | None:
    """Guess how much of a GPU a device is that is not listed, as while its driver restarts."""
    if match := _MIG_NAME.search(name) if driver == NVIDIA_DRIVER else None:
        return mig.slice_of("", f"{match[1]}g.{match[2]}gb")
    return UNPARTITIONED if driver in GPU_DRIVERS else None


def _nvidia_gpus(devices: Sequence[PoolDevice], counters: CounterSets) -> list[Gpu]:
    gpus = []
    cards: dict[str, str] = {}
    """The id of a card by anything that tells it: its UUID, its bus id or its counter set."""
    for device in sorted(devices, key=lambda device: device.text("type") in ("mig", "vfio")):
        kind = device.text("type")
        counter_sets = [each.counter_set for each in device.spec.consumes_counters]
        if kind == "mig":
            device.profile = _profile(device)
        if kind == "mig" and not counter_sets:
            part = mig.slice_of(_model(device), device.profile, resource=BY_CLAIM)
            gpus.append(_as_device(device, part))
            continue

        uuid = device.text("parentUUID" if kind == "mig" else "uuid")
        marks = [mark for mark in (uuid, device.text(_BUS_ID)) if mark] or counter_sets
        card = next((cards[mark] for mark in (*marks, *counter_sets) if mark in cards), "")
        if kind == "mig":
            if not card:
                # A card that cannot leave MIG mode by itself is listed only as its partitions.
                gpus.append(_card_behind(device, uuid, counters))
                card = gpus[-1].device.id
            device.gpu, device.size = card, _partition_size(device, counters)
        elif kind == "vfio" and card:
            device.gpu, device.size = card, WHOLE
        else:
            gpus.append(_as_device(device, UNPARTITIONED))
        cards |= dict.fromkeys(marks, device.gpu)
        if len(counter_sets) == 1 and kind != "mig" and _takes_all(device, counters):
            cards[counter_sets[0]] = device.gpu
    return gpus


def _card_behind(partition: PoolDevice, uuid: str, counters: CounterSets) -> Gpu:
    counter_set = partition.spec.consumes_counters[0].counter_set
    name, is_marked, _ = partition.name.partition("-mig-")
    card = partition.id.removesuffix(partition.name) + (name if is_marked else uuid or counter_set)
    memory = mebibytes(counters.get(counter_set, {}).get("memory"))
    return Gpu(partition.node, Device(_model(partition), memory=memory, id=card), uuid)


def _partition_size(device: PoolDevice, counters: CounterSets) -> int:
    """Charge a partition as the device plugin's slice of its profile is, if it names one."""
    if device.profile != "unknown":
        return mig.slice_of(_model(device), device.profile).size
    return max(1, min(_counter_shares(device, counters), default=WHOLE))


def _takes_all(device: PoolDevice, counters: CounterSets) -> bool:
    return all(share == WHOLE for share in _counter_shares(device, counters))


def _counter_shares(device: PoolDevice, counters: CounterSets) -> list[int]:
    return [
        min(WHOLE, WHOLE * thousandths(counter.value) // total)
        for consumed in device.spec.consumes_counters
        for name, counter in consumed.counters.items()
        if (total := counters.get(consumed.counter_set, {}).get(name, 0)) > 0
    ]


def _profile(device: PoolDevice) -> str:
    try:
        return mig.parse_profile(device.text("profile"))
    except ValueError:
        return "unknown"


def _amd_gpus(devices: Sequence[PoolDevice]) -> list[Gpu]:
    """AMD's partitions are cut beforehand, and those of one card are equal."""
    parents = {
        device: device.text("parentPciAddr") or device.text(_BUS_ID) or device.text("pciAddr")
        for device in devices
        if device.text("type") == "amdgpu-partition"
    }
    siblings = Counter(parents.values())
    gpus = []
    for device in devices:
        parts = siblings[parents[device]] if parents.get(device) else 1
        part = Slice(max(1, WHOLE // parts), resource=BY_CLAIM) if parts > 1 else UNPARTITIONED
        gpus.append(_as_device(device, part))
    return gpus


def _as_device(device: PoolDevice, part: Slice) -> Gpu:
    device.gpu, device.size = device.id, part.size
    memory = mebibytes(device.capacity("memory"))
    own = Device(_model(device), memory=memory, slice=part, id=device.id)
    return Gpu(device.node, own, device.text("uuid"))


def _model(device: PoolDevice) -> str:
    """Spell a product's name as its maker's node label does."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", device.text("productName")).split()
    return ("_" if device.driver == AMD_DRIVER else "-").join(words)


def mebibytes(amount: int | None) -> int:
    return max(0, amount or 0) // 1000 >> 20
