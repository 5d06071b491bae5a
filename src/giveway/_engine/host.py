"""One node, with who is on it and what is left."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

from giveway._engine.eligibility import NodeFilter
from giveway._engine.entry import JobInfo
from giveway._engine.links import best_connected
from giveway._engine.room import CardModels, Resources, adjusted, capacity_of, least, pick_cards
from giveway._model.job import Job
from giveway._model.resources import WHOLE, Binding, DeviceState, Node, Slice, Task

if TYPE_CHECKING:
    from giveway._engine.overtaking import Keep

Kind = tuple[str, Slice]
"""A model, and how much of it a card is."""


class Grip(IntEnum):
    """How hard a job is to shift from its node."""

    LOOSE = 0
    COSTLY = 1
    FIXED = 2


_GRIPS = tuple(Grip)
_MOST_PROFILES_KEPT = 2048


def grip_of(job: Job, protected: bool) -> Grip:
    if protected or not job.preemptible or not job.comes_back:
        return Grip.FIXED
    return Grip.LOOSE if job.checkpointing.on_notice or job.replica_of else Grip.COSTLY


class Profile(Struct, frozen=True, cache_hash=True, gc=False):
    """Hosts with one profile are interchangeable, so placement scores only one of them.

    `cards` are those with something left, and `grip` is the tightest of a tenant with GPUs.
    """

    cards: tuple[tuple[Kind, int], ...]
    cpu: int
    memory: int
    size: int
    grip: Grip
    roomiest: int
    empty: bool


class NodeInfo:
    """`soon` is the room on paper, `now` the room that is not held, `free` what is in both."""

    def __init__(self, node: Node, serial: int) -> None:
        self.serial = serial
        self.tenants: dict[JobInfo, list[Binding]] = {}
        self.holders: dict[JobInfo, list[Binding]] = {}
        self.keeps: dict[Keep, list[Binding]] = {}
        self.grips = [0] * len(Grip)
        self.profile: Profile | None = None
        self.whole_free = self.gpus_free = self.gpus_soon = 0
        self.free_cards: tuple[tuple[Kind, int], ...] = ()
        self.describe(node)

    def describe(self, node: Node) -> None:
        self.node = node
        self.suits = NodeFilter(node)
        self.open_kinds = tuple(
            (card.model, card.slice) if card.state is DeviceState.OPEN else None
            for card in node.devices
        )
        self.models = frozenset(card.model for card in node.devices)
        self._models: dict[Slice, CardModels] = {}
        self.capacity = capacity_of(node)
        self.size = sum(self.capacity.devices)
        self._profiles = _profiles_of_hosts_with(self.open_kinds, self.capacity.devices)
        self.soon = self._less(self.tenants)
        self.now = self._less(self.holders)
        self.free = least(self.now, self.soon)

    def _less(self, entries: dict[JobInfo, list[Binding]]) -> Resources:
        room = self.capacity
        for spots in entries.values():
            for spot in spots:
                room = adjusted(room, spot, -1)
        return room

    def models_for(self, part: Task) -> CardModels:
        models = self._models.get(part.slice)
        if models is None:
            models = self._models[part.slice] = tuple(
                kind[0] if kind and kind[1] == part.slice else None for kind in self.open_kinds
            )
        return models

    def spot_for(
        self, room: Resources, part: Task, wanted: frozenset[str], sooner: Resources | None = None
    ) -> Binding | None:
        """On the best-connected cards, where it is known how they are connected."""
        models = self.models_for(part)
        cards = pick_cards(room, models, part, wanted, sooner)
        if cards and self.node.links:
            # Links decide only among cards that are otherwise as good as those picked.
            def likeness(card: int) -> object:
                return room.devices[card], sooner and sooner.devices[card] < part.share

            picked = set(map(likeness, cards))
            alike = [
                c for c, model in enumerate(models) if model in wanted and likeness(c) in picked
            ]
            if len(picked) == 1 or part.share == WHOLE:
                cards = best_connected(self.node.links, alike, part.devices)
        return None if cards is None else Binding(self.node.name, cards, part)

    def open_cards(self, room: Resources) -> list[tuple[Kind, int]]:
        pairs = zip(self.open_kinds, room.devices, strict=True)
        return [(kind, left) for kind, left in pairs if left > 0 and kind is not None]

    def profile_of(self, room: Resources) -> Profile:
        grips = self.grips
        grip = _GRIPS[2 if grips[2] else 1 if grips[1] else 0]
        key = (room.devices, room.cpu, room.memory, grip)
        if (profile := self._profiles.get(key)) is None:
            if len(self._profiles) > _MOST_PROFILES_KEPT:
                self._profiles.clear()
            cards = tuple(sorted(self.open_cards(room)))
            roomiest = max([left for _, left in cards], default=0)
            empty = self.size > 0 and room.devices == self.capacity.devices
            profile = Profile(cards, room.cpu, room.memory, self.size, grip, roomiest, empty)
            self._profiles[key] = profile
        return profile


@lru_cache(maxsize=64)
def _profiles_of_hosts_with(*cards: object) -> dict[tuple[object, ...], Profile]:
    """Shared by hosts that are alike."""
    return {}
