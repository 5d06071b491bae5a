"""This machine's cards, as one node."""

import os
from dataclasses import dataclass

import psutil

from giveway.model.resources import WHOLE, Card, CardState, Node, Placement
from giveway.sources.nvml import CardReading, Reading

NODE = "local"
VIRTUAL_MODEL = "virtual"


@dataclass
class Slot:
    """A card keeps its slot for the server's life. `position` is its number in PCI order."""

    device: str
    model: str
    position: int | None
    reading: CardReading | None = None
    fault: str | None = None


class Machine:
    def __init__(self, virtual_gpus: int | None, drained: list[str]) -> None:
        self.virtual = virtual_gpus is not None
        self.slots = [Slot(f"virtual-{n}", VIRTUAL_MODEL, n) for n in range(virtual_gpus or 0)]
        self.drained = drained
        self.problem: str | None = None
        self.cpu = len(os.sched_getaffinity(0)) * WHOLE
        self.memory = psutil.virtual_memory().total >> 20

    def node(self) -> Node:
        cards = tuple(Card(slot.model, self.state_of(slot)) for slot in self.slots)
        return Node(NODE, cards, self.cpu, self.memory)

    def state_of(self, slot: Slot) -> CardState:
        if slot.fault:
            return CardState.FAILED
        return CardState.DRAINED if slot.device in self.drained else CardState.OPEN

    def take(self, reading: Reading) -> None:
        """When NVML as a whole fails, the last good reading stands."""
        if reading.error:
            self.problem = None if reading.absent else f"GPUs cannot be read: {reading.error}."
            return
        self.problem = None
        unseen = {slot.device: slot for slot in self.slots}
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
            slot.reading = None if card.fault else card
            slot.fault = "MIG is on, so it cannot be used whole" if card.mig else card.fault
        for slot in unseen.values():
            slot.position, slot.reading, slot.fault = None, None, "it is no longer listed"

    def devices_of(self, placement: Placement) -> list[str]:
        return [self.slots[card].device for spot in placement for card in spot.cards]

    def slot_numbers(self, devices: list[str]) -> list[int]:
        """Devices that the machine no longer has are left out."""
        return [number for number, slot in enumerate(self.slots) if slot.device in devices]

    def visible_devices(self, devices: list[str]) -> str | None:
        """CUDA_VISIBLE_DEVICES for a run, or None if one of its cards has gone."""
        slots = [self.slots[number] for number in self.slot_numbers(devices)]
        positions = sorted(s.position for s in slots if s.position is not None and not s.fault)
        return ",".join(map(str, positions)) if len(positions) == len(devices) else None


def _nameless(position: int) -> str:
    return f"unreadable-{position}"
