"""The arithmetic of fitting parts on one node."""

from collections.abc import Container, Mapping, Sequence
from types import MappingProxyType

from msgspec import Struct

from giveway._model.resources import WHOLE, Binding, Node, Request, Task

CardModels = Sequence[str | None]
"""Each card's model, or None for a card that takes no new work or is of another slice."""


class Resources(Struct, frozen=True, gc=False):
    """What is free. An amount is negative where outside work has over-committed it."""

    devices: tuple[int, ...]
    cpu: int
    memory: int
    extended: Mapping[str, int] = MappingProxyType({})

    @classmethod
    def of(cls, node: Node) -> "Resources":
        return capacity_of(node)

    def add(self, binding: Binding) -> "Resources":
        return adjusted(self, binding, +1)

    def sub(self, binding: Binding) -> "Resources":
        return adjusted(self, binding, -1)

    def insufficient(self, task: Task) -> str | None:
        return lacking(self, task)


def capacity_of(node: Node) -> Resources:
    sizes = tuple(card.slice.size for card in node.devices)
    return Resources(sizes, node.cpu, node.memory, dict(node.extended))


def adjusted(room: Resources, spot: Binding, sign: int) -> Resources:
    """The room with a spot given back (+1) or taken (-1)."""
    part, cards = spot.task, list(room.devices)
    change = sign * part.share
    for card in spot.devices:
        cards[card] += change
    extras = room.extended
    if part.extended:
        extras = dict(extras)
        for name, amount in part.extended:
            extras[name] = extras.get(name, 0) + sign * amount
    return Resources(
        tuple(cards), room.cpu + sign * part.cpu, room.memory + sign * part.memory, extras
    )


def least(one: Resources, other: Resources) -> Resources:
    if one == other:
        return one
    cards = tuple(map(min, one.devices, other.devices))
    extras = {name: min(left, other.extended.get(name, 0)) for name, left in one.extended.items()}
    return Resources(cards, min(one.cpu, other.cpu), min(one.memory, other.memory), extras)


def lacking(room: Resources, part: Task) -> str | None:
    """A resource, other than cards, of which the room has too little."""
    if part.cpu and part.cpu > room.cpu:
        return "cpu"
    if part.memory and part.memory > room.memory:
        return "memory"
    for name, amount in part.extended:
        if amount > room.extended.get(name, 0):
            return name
    return None


def holds(room: Resources, spot: Binding) -> bool:
    share = spot.task.share
    return not lacking(room, spot.task) and all(room.devices[c] >= share for c in spot.devices)


def pick_cards(
    room: Resources,
    models: CardModels,
    part: Task,
    wanted: Container[str],
    sooner: Resources | None = None,
) -> tuple[int, ...] | None:
    """The fullest cards that take the part; first those that are also free in `sooner`."""
    if lacking(room, part):
        return None
    share, free = part.share, room.devices
    usable = [card for card, left in enumerate(free) if left >= share and models[card] in wanted]
    if len(usable) < part.devices:
        return None
    if share < WHOLE:
        usable.sort(key=free.__getitem__)
    if sooner is not None:
        usable.sort(key=lambda card: sooner.devices[card] < share)
    return tuple(sorted(usable[: part.devices]))


def largest_first(demand: Request) -> list[Task]:
    return sorted(demand.tasks, key=lambda part: (part.gpus, part.cpu, part.memory), reverse=True)
