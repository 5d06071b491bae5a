"""This module says whether a fleet has enough GPUs for the reservations that overlap in time.

It is bipartite matching: each count is given GPUs, and others are moved to make room. A set of GPUs
is an integer with a bit for each device of the fleet, which keeps that quick on a large one.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from giveway._model.gpu_models import models_like
from giveway._model.resources import ALL_MODELS, WHOLE, Device, Node
from giveway._policy.schema import CalendarEntry


class Shortage(NamedTuple):
    """A Shortage is some counts that together ask for more GPUs than could serve them."""

    askers: tuple[str, ...]
    takers: tuple[str, ...]
    """The entries that name GPUs which could have served."""
    wanted: int
    available: int
    is_choosy: bool
    """Whether the fleet has other GPUs, of no use to them."""


@dataclass(eq=False)
class _Count:
    """A _Count is what one entry asks for of one model, or of any."""

    name: str
    is_for_team: bool
    wanted: int
    suitable: int
    held: int = 0
    lacking: int = 0


class _Fleet:
    """This turns models, nodes and cards into sets of GPUs.

    Slices count as the whole GPUs that they add up to. An entry that names their card takes
    those. One that names a slice takes none, so what is in doubt is never refused.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.by_model: dict[str, int] = defaultdict(int)
        self._nodes: dict[str, tuple[int, tuple[Device, ...]]] = {}
        self._on_cards: dict[int, int] = defaultdict(int)
        first = 0
        for node in nodes:
            self._nodes[node.name] = first, node.devices
            sizes = Counter[str]()
            for number, device in enumerate(node.devices):
                before = round(sizes[device.model] / WHOLE)
                sizes[device.model] += device.slice.size % WHOLE
                if device.slice.size >= WHOLE or round(sizes[device.model] / WHOLE) > before:
                    self.by_model[device.model] |= 1 << first + number
                    card = number if device.slice.size >= WHOLE else device.part_of
                    if card is not None:
                        self._on_cards[card] |= 1 << first + number
            first += len(node.devices)
        self.gpus = _union(self.by_model.values())

    def has_nodes(self, names: Iterable[str]) -> bool:
        return all(name in self._nodes for name in names)

    def within(self, entry: CalendarEntry) -> int:
        gpus = _union(self._on_cards[n] for n in entry.cards) if entry.cards else self.gpus
        places = (self._nodes[name] for name in entry.nodes if name in self._nodes)
        on_nodes = _union((1 << len(devices)) - 1 << first for first, devices in places)
        return gpus & on_nodes if entry.nodes else gpus


class GpuMatching:
    """This gives GPUs to the entries that are added, until they are removed.

    A count on a node or a model that the fleet lacks is left out, since that may yet join it.
    """

    def __init__(self, entries: Mapping[str, CalendarEntry], nodes: Sequence[Node]) -> None:
        has_counts = any(entry.gpus for entry in entries.values())
        self._fleet = _Fleet(nodes if has_counts else ())
        self._named = {n: self._fleet.within(e) for n, e in entries.items() if not e.gpus}
        self._counts = {name: self._counts_of(name, entry) for name, entry in entries.items()}
        self._takers: dict[str, int] = {}
        self._askers: dict[_Count, None] = {}
        self._taken = 0
        self._held = 0

    def add(self, name: str) -> None:
        if named := self._named.get(name):
            self._takers[name] = named
            self._taken |= named
            for count in self._askers if named & self._held else ():
                self._release(count, count.held & named)
        for count in self._counts[name]:
            count.lacking = count.wanted
            self._askers[count] = None

    def remove(self, name: str) -> None:
        if self._takers.pop(name, 0):
            self._taken = _union(self._takers.values())
        for count in self._counts[name]:
            self._release(count, count.held)
            del self._askers[count]

    def shortage(self) -> Shortage | None:
        """Give each count what it lacks, or else say why that cannot be done for a team."""
        for count in [count for count in self._askers if count.lacking]:
            while count.lacking:
                tried = {count}
                if found := self._find(count, count.lacking, tried):
                    count.lacking -= found
                elif any(each.is_for_team for each in tried):
                    return self._shortage_of([each for each in self._askers if each in tried])
                else:
                    count.lacking = 0  # Maintenance makes do with what there is.
        return None

    def _counts_of(self, name: str, entry: CalendarEntry) -> list[_Count]:
        fleet = self._fleet
        if not entry.gpus or not fleet.has_nodes(entry.nodes):
            return []
        within = fleet.within(entry)
        counts = []
        for model, gpus in entry.gpus.items():
            if models := models_like([] if model == ALL_MODELS else [model], fleet.by_model):
                suitable = within & _union(fleet.by_model[each] for each in models)
                counts.append(_Count(name, bool(entry.team), gpus // WHOLE, suitable))
        return counts

    def _find(self, count: _Count, wanted: int, tried: set[_Count]) -> int:
        """Give a count up to so many more GPUs: free ones, or those of counts that find others."""
        free = _lowest(count.suitable & ~(self._held | self._taken), wanted)
        count.held |= free
        self._held |= free
        found = free.bit_count()
        for other in self._askers:
            if found == wanted:
                break
            if other not in tried and (of_use := other.held & count.suitable):
                tried.add(other)
                replaced = self._find(other, min(wanted - found, of_use.bit_count()), tried)
                moved = _lowest(of_use, replaced)
                other.held ^= moved
                count.held |= moved
                found += replaced
        return found

    def _release(self, count: _Count, gpus: int) -> None:
        count.held ^= gpus
        self._held ^= gpus
        count.lacking += gpus.bit_count()

    def _shortage_of(self, counts: list[_Count]) -> Shortage:
        suitable = _union(count.suitable for count in counts)
        return Shortage(
            askers=tuple(dict.fromkeys(count.name for count in counts)),
            takers=tuple(name for name, gpus in self._takers.items() if gpus & suitable),
            wanted=sum(count.wanted for count in counts),
            available=(suitable & ~self._taken).bit_count(),
            is_choosy=suitable != self._fleet.gpus,
        )


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _lowest(gpus: int, count: int) -> int:
    """Return so many of a set's GPUs, or all if it has no more."""

    def first(bits: int) -> int:
        return gpus & (1 << bits) - 1

    return first(bisect_left(range(gpus.bit_length()), count, key=lambda n: first(n).bit_count()))
