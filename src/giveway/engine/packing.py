"""Which spot leaves the most capacity usable by the shapes of job that have been arriving."""

from giveway.engine.cluster import Profile
from giveway.engine.room import Room, adjusted, pick_cards
from giveway.model.resources import Demand, Part, Spot

_SHAPES_SCORED = 32
_ARRIVALS_BETWEEN_REFRESHES = 256
_KEPT_AT_REFRESH = 0.9
_FORGOTTEN_BELOW = 0.05
_LARGEST_MEMO = 200_000

Shape = tuple[Part, tuple[str, ...]]


class Packing:
    def __init__(self) -> None:
        self._seen: dict[Shape, float] = {}
        self._arrivals = 0
        self._refresh_at = 1
        self._mix: list[tuple[Shape, float]] = []
        self._losses: dict[tuple[Profile, Part, frozenset[str]], float | None] = {}
        self._usable: dict[tuple[object, ...], float] = {}

    def observe(self, demand: Demand) -> None:
        for part in demand.parts:
            if part.cards:
                shape = (part.shape(), demand.models)
                self._seen[shape] = self._seen.get(shape, 0) + 1
        self._arrivals += 1
        # The mix is held still for a while, so that scores can be remembered.
        if self._arrivals >= self._refresh_at:
            self._refresh_at += min(self._arrivals, _ARRIVALS_BETWEEN_REFRESHES)
            self._mix = sorted(self._seen.items(), key=lambda item: -item[1])[:_SHAPES_SCORED]
            self._seen = {
                shape: count * _KEPT_AT_REFRESH
                for shape, count in self._seen.items()
                if count > _FORGOTTEN_BELOW
            }
            self._forget_scores()

    def loss(self, profile: Profile, part: Part, wanted: frozenset[str]) -> float | None:
        """The usable capacity that placing the part would take, or None if it does not fit."""
        key = (profile, part, wanted)
        if key not in self._losses:
            if len(self._losses) > _LARGEST_MEMO:
                self._forget_scores()
            models = tuple(model for model, _ in profile.cards)
            room = Room(tuple(left for _, left in profile.cards), profile.cpu, profile.memory)
            cards = pick_cards(room, models, part, wanted)
            if cards is None:
                self._losses[key] = None
            else:
                after = adjusted(room, Spot("", cards, part), -1)
                self._losses[key] = round(self._score(models, room) - self._score(models, after), 3)
        return self._losses[key]

    def _forget_scores(self) -> None:
        self._losses.clear()
        self._usable.clear()

    def _score(self, models: tuple[str, ...], room: Room) -> float:
        key = (models, room.cards, room.cpu, room.memory)
        if key not in self._usable:
            scores = (count * _usable_by(shape, models, room) for shape, count in self._mix)
            self._usable[key] = sum(scores)
        return self._usable[key]


def _usable_by(shape: Shape, models: tuple[str, ...], room: Room) -> int:
    """What one job of the shape could choose from, plus what repeated copies of it would fill."""
    part, wanted = shape
    usable = [
        left
        for model, left in zip(models, room.cards, strict=True)
        if left >= part.share and (not wanted or model in wanted)
    ]
    if len(usable) < part.cards:
        return 0
    copies = sum(left // part.share for left in usable) // part.cards
    if part.cpu:
        copies = min(copies, room.cpu // part.cpu)
    if part.memory:
        copies = min(copies, room.memory // part.memory)
    return sum(usable) + copies * part.gpus if copies > 0 else 0
