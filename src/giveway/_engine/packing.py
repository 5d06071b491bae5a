"""Which spot leaves the most room for the shapes of job that have been arriving.

A host is worth the jobs that it could take. For each shape that is counted twice: as the GPUs that
one such job could choose from, and as the copies of it that would fit. A spot costs the worth that
it takes away, and a little more on an emptier host, which larger jobs than have come yet may need.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from giveway._engine.host import Grip, Kind, Profile
from giveway._engine.room import Resources, pick_cards
from giveway._model.resources import WHOLE, Request, Slice, Task

K = TypeVar("K")
V = TypeVar("V")

_SHAPES_SCORED = 64
_ARRIVALS_BETWEEN_REFRESHES = 256
_KEPT_AT_REFRESH = 0.9
_FORGOTTEN_BELOW = 0.05
_COST_OF_A_FREE_CARD = 0.025
_LARGEST_MEMO = 500_000

Shape = tuple[Task, tuple[str, ...]]
Cards = tuple[tuple[Kind, int], ...]
_Taker = tuple[int, int, int, float, float]
"""A shape's CPUs and memory, the copies that some cards could take, and its two worths."""


class _Memo(dict[K, V]):
    def __init__(self, work_out: Callable[[K], V]) -> None:
        self._work_out = work_out

    def __missing__(self, key: K) -> V:
        value = self[key] = self._work_out(key)
        return value


class Packing:
    def __init__(self) -> None:
        self._seen: dict[Shape, float] = {}
        self._arrivals = 0
        self._refresh_at = 1
        self._mix: list[tuple[Shape, float]] = []
        self._forget_scores()

    def __copy__(self) -> "Packing":
        twin = Packing()
        twin._seen, twin._mix = dict(self._seen), self._mix
        twin._arrivals, twin._refresh_at = self._arrivals, self._refresh_at
        return twin

    def observe(self, demand: Request) -> None:
        for part in demand.tasks:
            if part.devices:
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

    def losses(self, part: Task, wanted: frozenset[str], grip: Grip) -> dict[Profile, float | None]:
        """What placing the part costs on each profile, or None where it does not fit."""
        if self._worked_out > _LARGEST_MEMO:
            self._forget_scores()
        return self._losses[part.shape(), wanted, grip]

    def _forget_scores(self) -> None:
        self._worked_out = 0
        self._per_free_card = _COST_OF_A_FREE_CARD * sum(count for _, count in self._mix)
        self._losses = _Memo(self._losses_of)
        self._takers = _Memo(self._takers_of)
        self._worth = _Memo(self._worth_of)
        self._worth_if_cleared = _Memo(self._worth_to_large_jobs)

    def _losses_of(self, key: tuple[Task, frozenset[str], Grip]) -> dict[Profile, float | None]:
        part, wanted, grip = key
        size = Task(part.devices, part.share, slice=part.slice)

        def loss(profile: Profile) -> float | None:
            self._worked_out += 1
            cpu, memory = profile.cpu - part.cpu, profile.memory - part.memory
            if (part.cpu and cpu < 0) or (part.memory and memory < 0):
                return None
            if (cards := _less(profile.cards, size, wanted)) is None:
                return None
            lost = self._worth[profile.cards, profile.cpu, profile.memory]
            lost -= self._worth[cards, cpu, memory]
            if part.devices:
                lost += self._per_free_card * sum(left == WHOLE for _, left in profile.cards)
            if part.devices and grip > profile.grip:
                tightening = (grip - profile.grip) / Grip.FIXED
                lost += tightening * self._worth_if_cleared[profile.size]
            return round(lost, 6)

        return _Memo(loss)

    def _takers_of(self, cards: Cards) -> list[_Taker]:
        takers = []
        roomiest = max((left for _, left in cards), default=0)
        for (part, wanted), count in self._mix:
            if part.share > roomiest:
                continue
            choice, copies = _room_for(cards, part.devices, part.share, part.slice, wanted)
            if copies:
                takers.append((part.cpu, part.memory, copies, count * choice, count))
        return takers

    def _worth_of(self, key: tuple[Cards, int, int]) -> float:
        cards, cpus_left, memory_left = key
        worth = 0.0
        for cpu, memory, copies, worth_of_choice, worth_of_copy in self._takers[cards]:
            if cpu and cpu * copies > cpus_left:
                copies = cpus_left // cpu
            if memory and memory * copies > memory_left:
                copies = memory_left // memory
            if copies > 0:
                worth += worth_of_choice + worth_of_copy * copies
        return worth

    def _worth_to_large_jobs(self, size: int) -> float:
        """A host's worth to jobs that need all of it, which they keep while it can be cleared."""
        return sum(2 * count for (part, _), count in self._mix if part.gpus == size > WHOLE)


@lru_cache(maxsize=1 << 16)
def _less(cards: Cards, part: Task, wanted: frozenset[str]) -> Cards | None:
    models = [model if cut == part.slice else None for (model, cut), _ in cards]
    room = Resources(tuple(left for _, left in cards), 0, 0)
    picked = pick_cards(room, models, part, wanted)
    if picked is None:
        return None
    after = ((kind, left - part.share * (n in picked)) for n, (kind, left) in enumerate(cards))
    return tuple(sorted(card for card in after if card[1]))


@lru_cache(maxsize=1 << 17)
def _room_for(
    cards: Cards, count: int, share: int, cut: Slice, wanted: tuple[str, ...]
) -> tuple[float, int]:
    """How many jobs' worth of GPUs one such job could choose from, and how many would fit."""
    usable = [
        left
        for (model, its_cut), left in cards
        if left >= share and its_cut == cut and (not wanted or model in wanted)
    ]
    if len(usable) < count:
        return 0, 0
    return sum(usable) / (count * share), sum(left // share for left in usable) // count
