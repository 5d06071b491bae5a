"""The arithmetic of fitting parts on one node."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from giveway.model.resources import WHOLE, Demand, Node, Part, Spot

CardModels = Sequence[str | None]
"""Each card's model, or None for a card that takes no new work."""


class Room(NamedTuple):
    """What is free. An amount is negative where outside work has over-committed it."""

    cards: tuple[int, ...]
    cpu: int
    memory: int


def capacity_of(node: Node) -> Room:
    return Room((WHOLE,) * len(node.cards), node.cpu, node.memory)


def adjusted(room: Room, spot: Spot, sign: int) -> Room:
    """The room with a spot given back (+1) or taken (-1)."""
    part, cards = spot.part, list(room.cards)
    change = sign * part.share
    for card in spot.cards:
        cards[card] += change
    return Room(tuple(cards), room.cpu + sign * part.cpu, room.memory + sign * part.memory)


def least(one: Room, other: Room) -> Room:
    if one == other:
        return one
    cards = tuple(map(min, one.cards, other.cards))
    return Room(cards, min(one.cpu, other.cpu), min(one.memory, other.memory))


def _has_cpu_and_memory(room: Room, part: Part) -> bool:
    return (not part.cpu or part.cpu <= room.cpu) and (
        not part.memory or part.memory <= room.memory
    )


def holds(room: Room, spot: Spot) -> bool:
    share = spot.part.share
    return _has_cpu_and_memory(room, spot.part) and all(room.cards[c] >= share for c in spot.cards)


def pick_cards(
    room: Room, models: CardModels, part: Part, wanted: Container[str], sooner: Room | None = None
) -> tuple[int, ...] | None:
    """The fullest cards that take the part; first those that are also free in `sooner`."""
    if not _has_cpu_and_memory(room, part):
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


def accepts(node: Node, demand: Demand) -> bool:
    """Whether the job's constraints allow the node, however full it is."""
    return not demand.node_labels or all(label in node.labels for label in demand.node_labels)
