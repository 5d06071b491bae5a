"""The books of one search for victims: the cluster as it would be. Nothing real is changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from giveway._engine.budgets import BudgetTrial
from giveway._engine.cluster import Cluster
from giveway._engine.company import Company
from giveway._engine.costs import Price
from giveway._engine.entry import JobInfo
from giveway._engine.floors import Floors
from giveway._engine.host import NodeInfo
from giveway._engine.one_host import without
from giveway._engine.order import Bid
from giveway._engine.placement import LessKeeps
from giveway._engine.quota import QuotaTrial
from giveway._engine.room import Resources, adjusted, lacking, least, pick_cards
from giveway._engine.teams import TeamBooks
from giveway._engine.topology import Region
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Binding, Task

if TYPE_CHECKING:
    from giveway._engine.moves import Moves

_BETTER_MOVED = (
    PreemptionReason.LAST_RESORT,
    PreemptionReason.FAIR_SHARE,
    PreemptionReason.STARVATION,
)


class Market(NamedTuple):
    """Who could give way, likeliest first; at what price; and how much each team can spare."""

    suspects: Sequence[Reversible[JobInfo]]
    price: Callable[[JobInfo], Price | None]
    spare: Callable[[TeamBooks], float]
    moves: Moves | None = None
    floors: Floors | None = None


class Trial:
    def __init__(
        self,
        cluster: Cluster,
        bid: Bid,
        market: Market,
        quota: QuotaTrial,
        budgets: BudgetTrial,
        company: Company,
        less_keeps: LessKeeps,
        region: Region,
    ) -> None:
        self.cluster, self.market, self.quota = cluster, market, quota
        self._budgets, self.company, self._less_keeps = budgets, company, less_keeps
        self.demand, self._models, self.region = bid.offer.demand, bid.offer.models, region
        # A move frees no quota, and could bring a job next to a claimant that minds.
        self.moves = None if company.matters or quota.shortfall() else market.moves
        self.destinations: dict[JobInfo, Binding] = {}
        self.team = bid.entry.team
        self.prices: dict[JobInfo, Price | None] = {}
        self.rooms: dict[NodeInfo, Resources] = {}
        self.parts: dict[NodeInfo, list[Task]] = {}
        self.victims: dict[JobInfo, Price] = {}
        self._load: dict[TeamBooks, float] = {}
        self.compared: set[JobInfo] = set()
        """The jobs that were priced, or whose floors were taken."""
        self.tries = 0

    @property
    def steps(self) -> int:
        return self.tries + len(self.compared)

    def first_to_come_of_age(self, young_since: float) -> float | None:
        recent = [entry for entry in self.compared if entry.started_at >= young_since]
        prices = map(self.price, sorted(recent, key=attrgetter("started_at", "age")))
        return next((p.safe_until for p in prices if p and p.safe_until is not None), None)

    def price(self, entry: JobInfo) -> Price | None:
        if entry in self.prices:
            return self.prices[entry]
        self.compared.add(entry)
        needed = self.company.matters and self.company.depends_on(entry)
        price = None if needed else self.market.price(entry)
        if self.moves and (price is None or price.ground in _BETTER_MOVED):
            price = self.moves.price(entry) or price
        self.prices[entry] = price
        return price

    def room(self, host: NodeInfo) -> Resources:
        if host not in self.rooms:
            self.rooms[host] = self._less_keeps(host, host.soon) if host.keeps else host.soon
        return self.rooms[host]

    def hosts_of(self, entry: JobInfo) -> Iterator[NodeInfo]:
        return (self.cluster.hosts[spot.node] for spot in entry.placement)

    def displace(self, entry: JobInfo, sign: int) -> None:
        """Take a job out of the trial (+1), or put it back (-1)."""
        price = self.price(entry)
        assert price is not None
        for spot, host in zip(entry.placement, self.hosts_of(entry), strict=True):
            self.rooms[host] = adjusted(self.room(host), spot, sign)
            self.company.shift(host, spot.task, -sign)
        self._budgets.spend(entry, sign)
        self._load[entry.team] = self._load.get(entry.team, 0.0) + sign * price.load
        if price.ground is PreemptionReason.CONSOLIDATION:
            destination = self.destinations[entry]
            host = self.cluster.hosts[destination.node]
            self.rooms[host] = adjusted(self.room(host), destination, -sign)
        else:
            self.quota.release(entry, sign)
        if sign > 0:
            self.victims[entry] = price
        else:
            del self.victims[entry]

    def may_go(self, entry: JobInfo, with_others: Sequence[JobInfo] = ()) -> bool:
        """Whether the order, disruption budgets and fair share allow one more victim."""
        price = self.price(entry)
        if price is None or (
            entry.job.disruption_budgets and self._budgets.exceeded(entry, with_others)
        ):
            return False
        if not price.load:
            return True
        prices = (self.prices[other] for other in with_others if other.team is entry.team)
        load = price.load + sum(other.load for other in prices if other)
        return load + self._load.get(entry.team, 0.0) <= self.market.spare(entry.team)

    def spots(
        self, host: NodeInfo, room: Resources, parts: list[Task], sooner: Resources | None = None
    ) -> list[Binding] | None:
        spots: list[Binding] = []
        for part in parts:
            if spots:
                room = adjusted(room, spots[-1], -1)
            spot = host.spot_for(room, part, self._models, sooner)
            if spot is None:
                return None
            spots.append(spot)
        return spots

    def fits(self, host: NodeInfo, room: Resources, parts: list[Task]) -> bool:
        if len(parts) == 1:
            return pick_cards(room, host.models_for(parts[0]), parts[0], self._models) is not None
        return self.spots(host, room, parts) is not None

    def takes(
        self, host: NodeInfo, room: Resources, parts: list[Task], gone: Iterable[JobInfo]
    ) -> bool:
        """Whether the host takes the last of the parts. The room is without those that are gone."""
        if not self.fits(host, room, parts):
            return False
        company = self.company
        if not company.matters:
            return True
        leaving = [(self.cluster.hosts[spot.node], spot.task) for e in gone for spot in e.placement]
        for there, part in leaving:
            company.shift(there, part, -1)
        objection = company.objection(host, parts[-1])
        for there, part in leaving:
            company.shift(there, part, +1)
        return objection is None

    def may_use(self, host: NodeInfo, part: Task) -> bool:
        taken = self.demand.one_per_node and host in self.parts
        elsewhere = part.devices and self.region is not None and host not in self.region
        return not taken and not elsewhere and not host.suits.filter(part)

    def is_open(self, host: NodeInfo, part: Task) -> bool:
        """Whether a host takes the part as it is, if it has the cards."""
        return self.may_use(host, part) and not (
            part.constraints and (lacking(host.free, part) or self.company.objection(host, part))
        )

    def find_destinations(
        self, moves: Moves, host: NodeInfo, part: Task, victims: Sequence[JobInfo]
    ) -> bool:
        """A job that has none is priced again, as one that cannot be moved."""
        movers = [
            v
            for v in victims
            if (p := self.prices[v]) and p.ground is PreemptionReason.CONSOLIDATION
        ]
        if not movers:
            return True
        planned = {**self.parts, host: [*self.parts.get(host, ()), part]}
        chosen = (self.cluster.hosts[spot.node] for spot in self.destinations.values())
        rooms = {}
        for there in dict.fromkeys([*planned, *chosen]):
            room = without(there, self.room(there), victims if there is host else ())
            for spot in self.spots(there, room, planned.get(there, []), there.now) or ():
                room = adjusted(room, spot, -1)
            rooms[there] = least(room, there.free)
        found = {}
        for mover in sorted(movers, key=lambda entry: -entry.gpus):
            self.tries += 1
            if (destination := moves.destination(mover, rooms)) is None:
                self.prices[mover] = self.market.price(mover)
                return False
            found[mover], there = destination, self.cluster.hosts[destination.node]
            rooms[there] = adjusted(rooms.get(there, there.free), destination, -1)
        self.destinations.update(found)
        return True
