"""This machine's cards, as one node."""

import os
from dataclasses import dataclass

import psutil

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

_VIRTUAL_MEMORY = 80 * 1024
_NO_DEVICE = Slice(size=0)
_FARTHEST_BY_PCIE = 50
_ONE_NVLINK = 10_000


@dataclass(eq=False)
class Slot:
    """A card or a MIG slice keeps its slot for the server's life.

    `position` is a card's number in PCI order. A card with MIG on has a `cut` of no size, as has a
    slice that has been taken away.
    """

    device: str
    model: str
    position: int | None
    memory: int = 0
    cut: Slice = UNPARTITIONED
    parent: "Slot | None" = None
    reading: GpuReading | None = None
    fault: str | None = None


class Machine:
    def __init__(self, virtual_gpus: int | None, drained: list[str]) -> None:
        self.virtual = virtual_gpus is not None
        self.slots = [
            Slot(f"virtual-{n}", VIRTUAL_MODEL, n, _VIRTUAL_MEMORY)
            for n in range(virtual_gpus or 0)
        ]
        self.drained = drained
        self.problem: str | None = None
        self.cpu = len(os.sched_getaffinity(0)) * WHOLE
        self.memory = psutil.virtual_memory().total >> 20
        self._links: dict[str, dict[str, tuple[int, int]]] = {}

    @property
    def cards(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.parent is None]

    def node(self) -> Node:
        cards = tuple(Device(s.model, self.state_of(s), s.memory, s.cut) for s in self.slots)
        return Node(NODE, cards, self.cpu, self.memory, links=self._link_scores())

    def _link_scores(self) -> Links:
        """Any NVLink beats PCIe, whose distance also tells NUMA nodes apart."""

        def score(one: Slot, other: Slot) -> int:
            known = self._links.get(one.device, {})
            nvlinks, distance = known.get(other.device, (0, _FARTHEST_BY_PCIE))
            return nvlinks * _ONE_NVLINK + _FARTHEST_BY_PCIE - distance

        if not any(self._links.values()):
            return ()
        return tuple(tuple(score(one, other) for other in self.slots) for one in self.slots)

    def state_of(self, slot: Slot) -> DeviceState:
        if slot.fault:
            return DeviceState.FAILED
        drained = (slot.parent or slot).device in self.drained or slot.device in self.drained
        return DeviceState.DRAINED if drained else DeviceState.OPEN

    def take(self, reading: NvmlReading) -> None:
        """When NVML as a whole fails, the last good reading stands."""
        if reading.error:
            self.problem = None if reading.absent else f"GPUs cannot be read: {reading.error}."
            return
        self.problem, self._links = None, reading.links
        unseen = {slot.device: slot for slot in self.cards}
        named = {card.uuid for card in reading.cards}
        for position, card in enumerate(reading.cards):
            # A card that gives no name is taken for the one that was last in its position.
            device = card.uuid or next(
                (d for d, slot in unseen.items() if slot.position == position and d not in named),
                _nameless(position),
            )
            slot = unseen.pop(device, None) or unseen.pop(_nameless(position), None)
            if slot is None:
                self.slots.append(slot := Slot(device, "unknown", position))
            slot.device, slot.model, slot.position = device, card.name or slot.model, position
            slot.reading, slot.fault = None if card.fault else card, card.fault
            if not card.fault:
                slot.memory, slot.cut = (
                    _usable(card),
                    UNPARTITIONED if card.slices is None else _NO_DEVICE,
                )
        for slot in unseen.values():
            slot.position, slot.reading, slot.fault = None, None, "it is no longer listed"
        # Slices come after the cards, whose numbers then stay those of nvidia-smi.
        for slot in self.cards:
            self._take_slices(slot)

    def _take_slices(self, card: Slot) -> None:
        unseen = {slot.device: slot for slot in self.slots if slot.parent is card}
        for found in (card.reading and card.reading.slices) or ():
            slot = unseen.pop(found.uuid, None)
            if slot is None:
                self.slots.append(slot := Slot(found.uuid, card.model, None, parent=card))
            profile = found.name.rpartition("MIG ")[2]
            slot.cut, slot.reading, slot.fault = mig.slice_of(card.model, profile), found, None
            slot.memory = _usable(found) or mig.memory_of(card.model, profile)
        for slot in unseen.values():
            slot.reading, slot.fault = None, card.fault or "it is no longer listed"
            slot.cut = slot.cut if card.fault else _NO_DEVICE

    def devices_of(self, placement: Placement) -> list[str]:
        return [self.slots[card].device for spot in placement for card in spot.devices]

    def slot_numbers(self, devices: list[str]) -> list[int]:
        """Devices that the machine no longer has are left out."""
        return [number for number, slot in enumerate(self.slots) if slot.device in devices]

    def allowance(self, number: int, share: int) -> int:
        """The MiB that a share of a device comes to."""
        slot = self.slots[number]
        return slot.memory * min(share, slot.cut.size) // max(slot.cut.size, 1)

    def least_allowance(self, devices: list[str], share: int) -> int | None:
        return min((self.allowance(n, share) for n in self.slot_numbers(devices)), default=None)

    def visible_devices(self, devices: list[str]) -> str | None:
        """CUDA_VISIBLE_DEVICES for a run, or None if one of its cards has gone."""
        slots = [self.slots[number] for number in self.slot_numbers(devices)]
        if sum(not slot.fault and slot.cut.size > 0 for slot in slots) != len(devices):
            return None
        # CUDA numbers its devices otherwise once any card has MIG on.
        if any(card.cut != UNPARTITIONED for card in self.cards):
            return ",".join(slot.device for slot in slots)
        return ",".join(map(str, sorted(slot.position or 0 for slot in slots)))


def _usable(reading: GpuReading) -> int:
    return max(0, (reading.memory_mib or 0) - reading.memory_reserved_mib)


def _nameless(position: int) -> str:
    return f"unreadable-{position}"
