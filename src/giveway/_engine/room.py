"""The arithmetic of fitting parts on one node."""

from collections.abc import Container, Mapping, Sequence
from types import MappingProxyType

from msgspec import Struct

from giveway._model.resources import WHOLE, Demand, Node, Part, Spot

CardModels = Sequence[str | None]
"""Each card's model, or None for a card that takes no new work or is of another slice."""


class Room(Struct, frozen=True, gc=False):
    """What is free. An amount is negative where outside work has over-committed it."""

    cards: tuple[int, ...]
    cpu: int
    memory: int
    extras: Mapping[str, int] = MappingProxyType({})


def capacity_of(node: Node) -> Room:
    sizes = tuple(card.slice.size for card in node.cards)
    return Room(sizes, node.cpu, node.memory, dict(node.extras))


def adjusted(room: Room, spot: Spot, sign: int) -> Room:
    """The room with a spot given back (+1) or taken (-1)."""
    part, cards = spot.part, list(room.cards)
    change = sign * part.share
    for card in spot.cards:
        cards[card] += change
    extras = room.extras
    if part.extras:
        extras = dict(extras)
        for name, amount in part.extras:
            extras[name] = extras.get(name, 0) + sign * amount
    return Room(tuple(cards), room.cpu + sign * part.cpu, room.memory + sign * part.memory, extras)


def least(one: Room, other: Room) -> Room:
    if one == other:
        return one
    cards = tuple(map(min, one.cards, other.cards))
    extras = {name: min(left, other.extras.get(name, 0)) for name, left in one.extras.items()}
    return Room(cards, min(one.cpu, other.cpu), min(one.memory, other.memory), extras)


def lacking(room: Room, part: Part) -> str | None:
    """A resource, other than cards, of which the room has too little."""
    if part.cpu and part.cpu > room.cpu:
        return "cpu"
    if part.memory and part.memory > room.memory:
        return "memory"
    for name, amount in part.extras:
        if amount > room.extras.get(name, 0):
            return name
    return None


def holds(room: Room, spot: Spot) -> bool:
    share = spot.part.share
    return not lacking(room, spot.part) and all(room.cards[c] >= share for c in spot.cards)


def pick_cards(
    room: Room, models: CardModels, part: Part, wanted: Container[str], sooner: Room | None = None
) -> tuple[int, ...] | None:
    """The fullest cards that take the part; first those that are also free in `sooner`."""
    if lacking(room, part):
        return None
    share, free = part.share, room.cards
    usable = [card for card, left in enumerate(free) if left >= share and models[card] in wanted]
    if len(usable) < part.cards:
        return None
    if share < WHOLE:
        usable.sort(key=free.__getitem__)
    if sooner is not None:
        usable.sort(key=lambda card: sooner.cards[card] < share)
    return tuple(sorted(usable[: part.cards]))


def largest_first(demand: Demand) -> list[Part]:
    return sorted(demand.parts, key=lambda part: (part.gpus, part.cpu, part.memory), reverse=True)
