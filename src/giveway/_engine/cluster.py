"""The nodes, what is free on each, and an index of that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from giveway._engine.entry import JobInfo
from giveway._engine.host import Grip, Kind, NodeInfo, Profile, grip_of
from giveway._engine.residents import Residents
from giveway._engine.room import Resources, adjusted, holds, least
from giveway._model.resources import (
    ALL_MODELS,
    WHOLE,
    Amounts,
    Binding,
    DeviceState,
    Node,
    Placement,
    Request,
    Slice,
    Task,
    add_amounts,
)

if TYPE_CHECKING:
    from giveway._engine.overtaking import Keep


class Cluster:
    def __init__(self) -> None:
        self.hosts: dict[str, NodeInfo] = {}
        self.on_paper, self.held = Residents(), Residents()
        self.kept_hosts: dict[NodeInfo, None] = {}
        self.vacating_hosts: dict[NodeInfo, None] = {}
        self.open_capacity: Amounts = {}
        self.capacity: Amounts = {ALL_MODELS: 0}
        self.gpus_free = 0
        self.gpus_soon = 0
        self.loose_spots = 0
        self.fitted: Counter[tuple[Kind, int]] = Counter()
        """How many cards there are of each kind and memory."""
        self.no_room_for: set[tuple[Request, frozenset[str]]] = set()
        """What has failed to fit on these models, since anything last came free."""
        self._free_by_kind: dict[Kind, int] = {}
        self._domains: dict[str, dict[str, list[NodeInfo]]] = {}
        self._hosts_by_whole_free: list[int] = []
        self._index: list[dict[Profile, dict[NodeInfo, None]]] = []
        self._serials = itertools.count()

    def set_node(self, node: Node) -> None:
        self._domains.clear()
        self.no_room_for.clear()
        host = self.hosts.get(node.name)
        if host is None:
            host = self.hosts[node.name] = NodeInfo(node, next(self._serials))
        else:
            self._count_cards(host, -1)
            self._unindex(host)
            # Running jobs may still hold cards that have vanished, so their numbers stay.
            lost = [
                replace(c, state=DeviceState.FAILED) for c in host.node.devices[len(node.devices) :]
            ]
            host.describe(replace(node, devices=(*node.devices, *lost)))
        while len(self._index) <= len(host.node.devices):
            self._index.append({})
            self._hosts_by_whole_free.append(0)
        self._count_cards(host, +1)
        self._reindex(host)

    def remove_node(self, name: str) -> None:
        self._domains.clear()
        host = self.hosts.pop(name)
        assert not host.holders, f"{name} is still held"
        self._count_cards(host, -1)
        self._unindex(host)

    def with_cards(self, placement: Placement, *, leaving: bool) -> Placement:
        """Number the cards of spots that are running already, disturbing claims the least."""
        spots: list[Binding] = []
        taken: dict[NodeInfo, set[int]] = {}
        for spot in placement:
            if spot.task.devices and not spot.devices:
                host = self.hosts[spot.node]
                used, now, soon = taken.setdefault(host, set()), host.now.devices, host.soon.devices
                # What is leaving is most likely a victim, whose cards are claimed.
                ranked = sorted(
                    (card in used, -now[card], soon[card] * (1 if leaving else -1), not model, card)
                    for card, model in enumerate(host.models_for(spot.task))
                    if host.node.devices[card].slice == spot.task.slice
                )
                spot = replace(
                    spot, devices=tuple(sorted(r[-1] for r in ranked[: spot.task.devices]))
                )
                used.update(spot.devices)
            spots.append(spot)
        return tuple(spots)

    def usage_of(self, placement: Placement) -> Amounts:
        usage = {ALL_MODELS: 0}
        for spot in placement:
            cards = self.hosts[spot.node].node.devices
            usage[ALL_MODELS] += spot.task.gpus
            for card in spot.devices:
                usage[cards[card].model] = usage.get(cards[card].model, 0) + spot.task.share
        return usage

    def has_room_for(self, placement: Placement, *, held: bool) -> bool:
        """On paper or beside what is held, whether or not the cards take new work."""
        rooms: dict[NodeInfo, Resources] = {}
        for spot in placement:
            host = self.hosts[spot.node]
            room = rooms.get(host, host.now if held else host.soon)
            if not holds(room, spot):
                return False
            rooms[host] = adjusted(room, spot, -1)
        return True

    def is_open(self, placement: Placement) -> bool:
        return all(self.hosts[s.node].open_kinds[card] for s in placement for card in s.devices)

    def book(self, entry: JobInfo, sign: int, *, held: bool) -> None:
        """Enter (+1) or remove (-1) a job's placement, either as held or on paper."""
        if sign < 0:
            self.no_room_for.clear()
        for spot in entry.placement:
            host = self.hosts[spot.node]
            self._unindex(host)
            if held:
                host.now = adjusted(host.now, spot, -sign)
            else:
                host.soon = adjusted(host.soon, spot, -sign)
                if spot.devices:
                    grip = Grip.FIXED if entry.outside else grip_of(entry.job, entry.protected)
                    host.grips[grip] += sign
                    self.loose_spots += sign * (grip is Grip.LOOSE)
            if spot.task.constraints:
                (self.held if held else self.on_paper).book(host, spot.task.constraints, sign)
            book = host.holders if held else host.tenants
            if sign > 0:
                book.setdefault(entry, []).append(spot)
            else:
                book.pop(entry, None)
            self._reindex(host)

    def book_keep(self, keep: Keep, sign: int) -> None:
        for spot in keep.placement:
            host = self.hosts[spot.node]
            self._unindex(host)
            if sign > 0:
                host.keeps.setdefault(keep, []).append(spot)
            else:
                host.keeps.pop(keep, None)
            self._reindex(host)

    def profiles_for(self, part: Task) -> Iterator[tuple[Profile, dict[NodeInfo, None]]]:
        """Hosts whose free room may take the part, fullest first. Kept hosts are left out."""
        share, cpu = part.share * bool(part.devices), part.cpu
        for profiles in self._index[part.devices * (part.share == WHOLE) :]:
            for profile, hosts in profiles.items():
                if profile.roomiest >= share and (profile.cpu >= cpu or not cpu):
                    yield profile, hosts

    def count_alike(self, profile: Profile) -> int:
        return len(self._index[_sums_of(profile)[0]].get(profile, ()))

    def profiles_emptiest_first(self) -> Iterator[tuple[Profile, dict[NodeInfo, None]]]:
        for profiles in reversed(self._index):
            yield from profiles.items()

    def gpus_free_of(self, models: Iterable[str], slices: Iterable[Slice]) -> int:
        return sum(self._free_by_kind.get(kind, 0) for kind in itertools.product(models, slices))

    def domains(self, label: str) -> dict[str, list[NodeInfo]]:
        """The hosts that have a label, by its value."""
        if label not in self._domains:
            found = self._domains[label] = {}
            for host in self.hosts.values():
                if label in host.suits.labels:
                    found.setdefault(host.suits.labels[label], []).append(host)
        return self._domains[label]

    def might_fit(self, demand: Request, gpus: int) -> bool:
        """A quick test that every job which fits the free GPUs passes."""
        if gpus > self.gpus_free:
            return False
        parts = demand.tasks
        whole = min([part.devices if part.share == WHOLE else 0 for part in parts])
        return sum(self._hosts_by_whole_free[whole:]) >= (len(parts) if demand.one_per_node else 1)

    def _count_cards(self, host: NodeInfo, sign: int) -> None:
        for card in host.node.devices:
            amounts = {ALL_MODELS: card.slice.size, card.model: card.slice.size}
            self.fitted[(card.model, card.slice), card.memory] += sign
            add_amounts(self.capacity, amounts, sign)
            if card.state is DeviceState.OPEN:
                add_amounts(self.open_capacity, amounts, sign)

    def _unindex(self, host: NodeInfo) -> None:
        for kind, left in host.free_cards:
            self._free_by_kind[kind] -= left
        self.gpus_free -= host.gpus_free
        self.gpus_soon -= host.gpus_soon
        self._hosts_by_whole_free[host.whole_free] -= 1
        self.vacating_hosts.pop(host, None)
        if host.profile is None:
            del self.kept_hosts[host]
            return
        profiles = self._index[host.whole_free]
        del profiles[host.profile][host]
        if not profiles[host.profile]:
            del profiles[host.profile]

    def _reindex(self, host: NodeInfo) -> None:
        host.free = least(host.now, host.soon)
        profile = host.profile_of(host.free)
        host.whole_free, host.gpus_free, host.free_cards = _sums_of(profile)
        for kind, left in host.free_cards:
            self._free_by_kind[kind] = self._free_by_kind.get(kind, 0) + left
        host.gpus_soon = host.gpus_free
        if host.soon != host.free:
            host.gpus_soon = sum([left for _, left in host.open_cards(host.soon)])
            self.vacating_hosts[host] = None
        self.gpus_free += host.gpus_free
        self.gpus_soon += host.gpus_soon
        self._hosts_by_whole_free[host.whole_free] += 1
        if host.keeps:
            host.profile = None
            self.kept_hosts[host] = None
        else:
            host.profile = profile
            self._index[host.whole_free].setdefault(profile, {})[host] = None


@lru_cache(maxsize=1 << 14)
def _sums_of(profile: Profile) -> tuple[int, int, tuple[tuple[Kind, int], ...]]:
    """Its whole cards, and its GPUs in all and by kind."""
    by_kind: Counter[Kind] = Counter()
    for kind, left in profile.cards:
        by_kind[kind] += left
    return sum(left == WHOLE for _, left in profile.cards), by_kind.total(), tuple(by_kind.items())
