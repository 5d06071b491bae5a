"""This module tracks the machine's GPUs and MIG slices, and presents them as one node."""

import os
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import psutil

from giveway._drivers.local.host.visibility import Visibility, Visible
from giveway._model import mig
from giveway._model.resources import (
    UNPARTITIONED,
    WHOLE,
    Device,
    DeviceState,
    Links,
    Node,
    Placement,
    Slice,
)
from giveway._sources.nvml.reader import GpuReading, NvmlReading

NODE = "local"
VIRTUAL_MODEL = "virtual"

_VIRTUAL_MEMORY_MIB = 80 * 1024
_NO_CAPACITY = Slice(size=0)
_MAX_PCIE_DISTANCE = 50
_NVLINK_SCORE = 10_000
_UNLISTED = "it is no longer listed"
PROHIBITED = "its compute mode is Prohibited"


@dataclass(eq=False)
class Slot:
    """A slot holds one GPU or MIG slice for as long as that exists, so its number never changes."""

    device: str
    """The device's UUID, or a made-up name if it is virtual or cannot be read."""
    model: str
    position: int | None
    """A GPU's number in PCI order. A slice has none, nor has a GPU that has disappeared."""
    memory: int = 0
    """The MiB that jobs can use, or 0 if that is unknown."""
    slice: Slice = UNPARTITIONED
    """How much of a GPU it is. The size is 0 for a GPU with MIG on, and for a deleted slice."""
    parent: "Slot | None" = None
    """The GPU that a slice is part of."""
    reading: GpuReading | None = None
    fault: str | None = None
    """Why it cannot be used."""
    is_served: bool = True
    """Whether the server may give it out, or its slices. CUDA_VISIBLE_DEVICES can say no."""
    stated_family: mig.Family | None = None
    """A GPU's MIG profiles, as NVML last stated them. It may not while MIG is off."""

    @property
    def family(self) -> mig.Family | None:
        return self.stated_family or mig.family_of(self.model, self.memory)

    @property
    def capacity(self) -> Slice:
        return self.slice if self.is_served else _NO_CAPACITY


class Machine:
    """A Machine is the inventory of this host, as NVML last reported it."""

    def __init__(self, virtual_gpus: int | None, drained: list[str]) -> None:
        self.virtual = virtual_gpus is not None
        self.slots = [
            Slot(f"virtual-{number}", VIRTUAL_MODEL, number, _VIRTUAL_MEMORY_MIB)
            for number in range(virtual_gpus or 0)
        ]
        """The engine and users know a device by its index here."""
        self.drained = drained
        """The devices that an admin has closed to new jobs."""
        self.problem: str | None = None
        """Why the last reading failed."""
        self.cpu = len(os.sched_getaffinity(0)) * WHOLE
        self.memory = psutil.virtual_memory().total >> 20
        self._links: dict[str, dict[str, tuple[int, int]]] = {}
        """The number of NVLinks and the PCIe distance between each two GPUs."""
        self.cards: tuple[GpuReading, ...] = ()
        """The GPUs of the last good reading."""
        self.readings = 0
        """How many good readings there have been."""
        self.may_be_partitioned: Callable[[], bool] = lambda: False
        """This says whether MIG may be turned on while a job that starts now still runs."""
        self.visibility: Visibility | None = None
        """The CUDA_VISIBLE_DEVICES that the server keeps to."""
        self.visible: Visible | None = None
        """What that named at the first reading, when each GPU's position became its number."""

    async def keep_to(self, visibility: Visibility | None, first_reading: NvmlReading) -> None:
        """Serve only the devices that this setting names. Call it before the first update."""
        self.visibility = visibility
        if visibility and first_reading.cards:
            self.visible = await visibility.resolve_as_cuda_does(first_reading.cards)

    @property
    def gpus(self) -> list[Slot]:
        """The slots of the physical GPUs, without their slices."""
        return [slot for slot in self.slots if slot.parent is None]

    @property
    def served_gpus(self) -> list[Slot]:
        return [gpu for gpu in self.gpus if gpu.is_served]

    def slices_of(self, gpu: Slot) -> list[Slot]:
        return [slot for slot in self.slots if slot.parent is gpu and slot.slice.size]

    def serves_all_of(self, gpu: Slot) -> bool:
        """Say whether the server has a whole GPU, and not just some of its slices."""
        return self.visible is None or self.slots.index(gpu) in self.visible.gpus

    def node(self) -> Node:
        """Describe the machine for the engine."""
        devices = tuple(map(self._device_of, self.slots))
        return Node(NODE, devices, self.cpu, self.memory, links=self._link_scores())

    def _device_of(self, slot: Slot) -> Device:
        card = self.slots.index(slot.parent) if slot.parent and slot.slice.size else None
        return Device(slot.model, self.state_of(slot), slot.memory, slot.capacity, part_of=card)

    def _link_scores(self) -> Links:
        """Score each pair. Any NVLink beats PCIe, whose distance also tells NUMA nodes apart."""

        def score(one: Slot, other: Slot) -> int:
            known = self._links.get(one.device, {})
            nvlinks, distance = known.get(other.device, (0, _MAX_PCIE_DISTANCE))
            return nvlinks * _NVLINK_SCORE + _MAX_PCIE_DISTANCE - distance

        if not any(self._links.values()):
            return ()
        return tuple(tuple(score(one, other) for other in self.slots) for one in self.slots)

    def state_of(self, slot: Slot) -> DeviceState:
        if slot.fault:
            return DeviceState.FAILED
        gpu = slot.parent or slot
        if slot.device in self.drained or gpu.device in self.drained:
            return DeviceState.DRAINED
        return DeviceState.OPEN

    def update(self, reading: NvmlReading, held: Container[str] = ()) -> None:
        """Apply a reading. When NVML as a whole fails, the last good one stands.

        A new slice takes the number of one that had gone before, unless a job has that `held`.
        """
        if reading.error:
            self.problem = None if reading.absent else f"GPUs cannot be read: {reading.error}."
            return
        self.problem = None
        self.cards = reading.cards
        self.readings += 1
        self._links = reading.links
        self._update_gpus(reading)
        # Slices come after the GPUs, whose numbers then stay those of nvidia-smi.
        listed = {part.uuid for card in reading.cards for part in card.slices or ()}
        vacant = [
            number
            for number, slot in enumerate(self.slots)
            if slot.parent and not (slot.slice.size or slot.device in listed or slot.device in held)
        ]
        for gpu in self.gpus:
            self._update_slices(gpu, vacant)
        if self.visibility and reading.cards:
            self.visible = self.visible or self.visibility.resolve(reading.cards)
            self._mark_served(self.visible)

    def _mark_served(self, visible: Visible) -> None:
        for slot in self.slots:
            slot.is_served = self.serves_all_of(slot.parent or slot)
            if slot.parent and slot.device in visible.slices:
                slot.is_served = True
                slot.parent.is_served = True

    def _update_gpus(self, reading: NvmlReading) -> None:
        unseen = {slot.device: slot for slot in self.gpus}
        listed = {found.uuid for found in reading.cards}
        for position, found in enumerate(reading.cards):
            device = found.uuid or _guess_device(position, unseen, listed)
            slot = unseen.pop(device, None) or unseen.pop(_placeholder_name(position), None)
            if slot is None:
                slot = Slot(device, "unknown", position)
                self.slots.append(slot)
            slot.device = device
            slot.model = found.name or slot.model
            slot.position = position
            slot.fault = PROHIBITED if found.is_prohibited else found.fault
            if found.fault:
                slot.reading = None
            else:
                slot.reading = found
                slot.memory = _usable_memory(found)
                slot.slice = UNPARTITIONED if found.slices is None else _NO_CAPACITY
                if found.profiles:
                    slot.stated_family = mig.family_with(slot.model, slot.memory, found.profiles)
        for slot in unseen.values():
            slot.position = None
            slot.reading = None
            slot.fault = _UNLISTED

    def _update_slices(self, gpu: Slot, vacant: list[int]) -> None:
        unseen = {slot.device: slot for slot in self.slots if slot.parent is gpu}
        listed = gpu.reading.slices if gpu.reading else None
        for found in listed or ():
            slot = unseen.pop(found.uuid, None)
            if slot is None:
                slot = Slot(found.uuid, gpu.model, None, parent=gpu)
                if vacant:
                    self.slots[vacant.pop(0)] = slot
                else:
                    self.slots.append(slot)
            slot.slice = mig.slice_of(gpu.model, found.profile)
            slot.reading = found
            slot.fault = gpu.fault
            slot.memory = _usable_memory(found) or mig.memory_of(gpu.model, found.profile)
        for slot in unseen.values():
            slot.reading = None
            slot.fault = gpu.fault or _UNLISTED
            if not gpu.fault:  # The slice was deleted, and is not merely unreadable.
                slot.slice = _NO_CAPACITY

    def devices_of(self, placement: Placement) -> list[str]:
        return [self.slots[number].device for binding in placement for number in binding.devices]

    def slot_numbers(self, devices: list[str]) -> list[int]:
        """Return the devices' numbers, leaving out any device that the machine does not have."""
        return [number for number, slot in enumerate(self.slots) if slot.device in devices]

    def memory_allowance(self, number: int, share: int) -> int:
        """Return how many MiB a share of a device amounts to."""
        slot = self.slots[number]
        return slot.memory * min(share, slot.slice.size) // max(slot.slice.size, 1)

    def min_memory_allowance(self, devices: list[str], share: int) -> int | None:
        """Return the MiB that a job with this share may use on every one of the devices."""
        numbers = self.slot_numbers(devices)
        return min((self.memory_allowance(number, share) for number in numbers), default=None)

    def visible_devices(self, devices: list[str]) -> str | None:
        """Return CUDA_VISIBLE_DEVICES for a run, or None if one of its devices has gone."""
        slots = [self.slots[number] for number in self.slot_numbers(devices)]
        usable = [slot for slot in slots if not slot.fault and slot.slice.size > 0]
        if len(usable) != len(devices):
            return None
        # CUDA numbers its devices differently once any GPU has MIG on, and may skip a failed one.
        is_in_doubt = any(gpu.fault or gpu.slice != UNPARTITIONED for gpu in self.gpus)
        if is_in_doubt or (self.may_be_partitioned() and any(gpu.family for gpu in self.gpus)):
            return ",".join(slot.device for slot in slots)
        positions = sorted(slot.position or 0 for slot in slots)
        return ",".join(map(str, positions))


def _guess_device(position: int, unseen: Mapping[str, Slot], listed: set[str]) -> str:
    """Name a GPU that reports no UUID. It is taken for the one that was last in its position."""
    for device, slot in unseen.items():
        if slot.position == position and device not in listed:
            return device
    return _placeholder_name(position)


def _placeholder_name(position: int) -> str:
    return f"unreadable-{position}"


def _usable_memory(reading: GpuReading) -> int:
    return max(0, (reading.memory_mib or 0) - reading.memory_reserved_mib)
