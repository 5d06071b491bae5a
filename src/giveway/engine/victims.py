"""Placing a whole claimant on paper, at the least cost in victims. Nothing real is changed."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence
from typing import TYPE_CHECKING, NamedTuple

from giveway.engine.budgets import BudgetTrial
from giveway.engine.cluster import Cluster
from giveway.engine.company import Company, placing_order
from giveway.engine.costs import COST_CLASSES, Price
from giveway.engine.entry import Entry
from giveway.engine.host import Host
from giveway.engine.one_host import Option, at_best, cheapest, without
from giveway.engine.order import Bid
from giveway.engine.placement import LessKeeps
from giveway.engine.quota import QuotaTrial
from giveway.engine.room import Room, adjusted, lacking, least, pick_cards
from giveway.engine.teams import TeamBooks
from giveway.engine.topology import Region
from giveway.model.reasons import Ground
from giveway.model.resources import Part, Placement, Spot

if TYPE_CHECKING:
    from giveway.engine.moves import Moves

# Once it has enough good hosts, the search stops looking for better after pricing so many jobs.
_JOBS_COMPARED = 768
_BETTER_MOVED = (Ground.LAST_RESORT, Ground.FAIR_SHARE, Ground.OVERDUE)


class Market(NamedTuple):
    """Who could give way, likeliest first; at what price; and how much each team can spare."""

    suspects: Sequence[Reversible[Entry]]
    price: Callable[[Entry], Price | None]
    spare: Callable[[TeamBooks], float]
    moves: Moves | None = None


class Clearance(NamedTuple):
    placement: Placement
    victims: dict[Entry, Price]

    @property
    def cost(self) -> int:
        return sum(price.cost for price in self.victims.values())


class Search:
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
        self._cluster, self._market, self._quota = cluster, market, quota
        self._budgets, self._company, self._less_keeps = budgets, company, less_keeps
        self._order: list[tuple[Host, Part]] = []
        self._demand, self._models, self._region = bid.offer.demand, bid.offer.models, region
        # A move frees no quota, and could bring a job next to a claimant that minds.
        self._moves = None if company.matters or quota.shortfall() else market.moves
        self._destinations: dict[Entry, Spot] = {}
        self._team = bid.entry.team
        self._prices: dict[Entry, Price | None] = {}
        self._rooms: dict[Host, Room] = {}
        self._parts: dict[Host, list[Part]] = {}
        self._victims: dict[Entry, Price] = {}
        self._load: dict[TeamBooks, float] = {}
        self.steps = 0

    def run(self) -> Clearance | None:
        if not self._get_within_quota():
            return None
        left = len(self._demand.parts)
        for part, copies in itertools.groupby(placing_order(self._demand)):
            count = len(list(copies))
            for batch in [1] * count if self._company.reaches_past_a_host else [count]:
                if not self._place(part, batch, left):
                    return None
                left -= batch
        self._put_back_unneeded()
        placement: list[Spot] = []
        for host, parts in self._parts.items():
            placement += self._spots(host, self._room(host), parts, host.now) or ()
        for entry, spot in self._destinations.items():
            if entry in self._victims:
                self._victims[entry] = self._victims[entry]._replace(destination=spot)
        # Only now is it known how a job that mixes models divides between them.
        self._quota.usage = self._cluster.usage_of(tuple(placement))
        return None if self._quota.shortfall() else Clearance(tuple(placement), self._victims)

    def first_to_come_of_age(self) -> float | None:
        moments = (p.safe_until for p in self._prices.values() if p and p.safe_until is not None)
        return min(moments, default=None)

    # The trial's books.

    def _price(self, entry: Entry) -> Price | None:
        if entry not in self._prices:
            self.steps += 1
            needed = self._company.depends_on(entry)
            price = None if needed else self._market.price(entry)
            if self._moves and (price is None or price.ground in _BETTER_MOVED):
                price = self._moves.price(entry) or price
            self._prices[entry] = price
        return self._prices[entry]

    def _room(self, host: Host) -> Room:
        if host not in self._rooms:
            self._rooms[host] = self._less_keeps(host, host.soon)
        return self._rooms[host]

    def _hosts_of(self, entry: Entry) -> Iterator[Host]:
        return (self._cluster.hosts[spot.node] for spot in entry.placement)

    def _displace(self, entry: Entry, sign: int) -> None:
        """Take a job out of the trial (+1), or put it back (-1)."""
        price = self._price(entry)
        assert price is not None
        for spot, host in zip(entry.placement, self._hosts_of(entry), strict=True):
            self._rooms[host] = adjusted(self._room(host), spot, sign)
            self._company.shift(host, spot.part, -sign)
        self._budgets.spend(entry, sign)
        self._load[entry.team] = self._load.get(entry.team, 0.0) + sign * price.load
        if price.ground is Ground.CONSOLIDATION:
            destination = self._destinations[entry]
            host = self._cluster.hosts[destination.node]
            self._rooms[host] = adjusted(self._room(host), destination, -sign)
        else:
            self._quota.release(entry, sign)
        if sign > 0:
            self._victims[entry] = price
        else:
            del self._victims[entry]

    def _may_go(self, entry: Entry, with_others: Sequence[Entry] = ()) -> bool:
        """Whether the order, disruption budgets and fair share allow one more victim."""
        price = self._price(entry)
        if price is None or (entry.job.budgets and self._budgets.exceeded(entry, with_others)):
            return False
        if not price.load:
            return True
        prices = (self._prices[other] for other in with_others if other.team is entry.team)
        load = price.load + sum(other.load for other in prices if other)
        return load + self._load.get(entry.team, 0.0) <= self._market.spare(entry.team)

    def _spots(
        self, host: Host, room: Room, parts: list[Part], sooner: Room | None = None
    ) -> list[Spot] | None:
        spots: list[Spot] = []
        for part in parts:
            if spots:
                room = adjusted(room, spots[-1], -1)
            spot = host.spot_for(room, part, self._models, sooner)
            if spot is None:
                return None
            spots.append(spot)
        return spots

    def _fits(self, host: Host, room: Room, parts: list[Part]) -> bool:
        if len(parts) == 1:
            return pick_cards(room, host.models_for(parts[0]), parts[0], self._models) is not None
        return self._spots(host, room, parts) is not None

    def _takes(self, host: Host, room: Room, parts: list[Part], gone: Iterable[Entry]) -> bool:
        """Whether the host takes the last of the parts. The room is without those that are gone."""
        if not self._fits(host, room, parts):
            return False
        company = self._company
        if not company.matters:
            return True
        leaving = [
            (self._cluster.hosts[spot.node], spot.part) for e in gone for spot in e.placement
        ]
        for there, part in leaving:
            company.shift(there, part, -1)
        objection = company.objection(host, parts[-1])
        for there, part in leaving:
            company.shift(there, part, +1)
        return objection is None

    def _may_use(self, host: Host, part: Part) -> bool:
        taken = self._demand.parts_apart and host in self._parts
        elsewhere = part.cards and self._region is not None and host not in self._region
        return not taken and not elsewhere and not host.suits.objection(part)

    def _is_open(self, host: Host, part: Part) -> bool:
        """Whether a host takes the part as it is, if it has the cards."""
        return self._may_use(host, part) and not (
            part.terms and (lacking(host.free, part) or self._company.objection(host, part))
        )

    # The steps.

    def _get_within_quota(self) -> bool:
        shortfall = self._quota.shortfall()
        if not shortfall:
            return True
        priced = [
            (price.cost // min(entry.gpus, shortfall), -entry.age[1], entry)
            for entry in itertools.chain(*self._market.suspects)
            if entry.gpus and (price := self._price(entry))
        ]
        for *_, entry in sorted(priced):
            if not self._may_go(entry):
                continue
            self._displace(entry, +1)
            before, shortfall = shortfall, self._quota.shortfall()
            if not shortfall:
                return True
            if shortfall >= before:
                self._displace(entry, -1)
                shortfall = before
        return False

    def _candidate_hosts(self, part: Part, count: int) -> Iterator[tuple[Host, int]]:
        """Each comes with the cost below which no later host can be of a better class."""
        cluster = self._cluster
        if self._region is not None and part.cards:
            yield from ((host, 0) for host in self._region)
            return
        for host in itertools.chain(list(self._rooms), cluster.vacating_hosts, cluster.kept_hosts):
            yield host, 0
        for _, hosts in cluster.profiles_for(part):
            for host in itertools.islice((h for h in hosts if self._is_open(h, part)), count):
                yield host, 0
        yield from ((host, 0) for host in (self._moves.hosts() if self._moves else ()))
        dearer: dict[int, list[Entry]] = {ceiling: [] for ceiling in COST_CLASSES.values()}
        cheapest_class = min(dearer)
        # The latest to start have the least to lose.
        for entry in itertools.chain(*map(reversed, self._market.suspects)):
            last_resort = entry.guarantor is not None and entry.team is not self._team
            ceiling = COST_CLASSES[last_resort, entry.job.comes_back]
            if ceiling == cheapest_class:
                for spot in entry.placement:
                    yield cluster.hosts[spot.node], ceiling
            else:
                dearer[ceiling].append(entry)
        for ceiling, entries in dearer.items():
            for entry in entries:
                yield from ((host, ceiling) for host in self._hosts_of(entry))

    def _place(self, part: Part, count: int, parts_left: int) -> bool:
        heap: list[Option] = []
        unseen = _each_once(self._candidate_hosts(part, count))
        while count and (heap or self._survey(unseen, heap, part, count, parts_left)):
            known = heapq.heappop(heap)
            host = known.host
            # Earlier picks may have used the host up, or what a victim's team could spare.
            current = known.victims is not None and not self._parts and not self._moves
            option = known if current else self._option(host, part, parts_left)
            if option is None:
                continue
            worse = known.victims is None or option.cost > known.cost
            if heap and worse and option > heap[0]:
                heapq.heappush(heap, option)
                continue
            victims = option.victims or ()
            if self._moves and not self._find_destinations(self._moves, host, part, victims):
                if other_way := self._option(host, part, parts_left):
                    heapq.heappush(heap, other_way)
                continue
            self._parts.setdefault(host, []).append(part)
            self._order.append((host, part))
            count, parts_left = count - 1, parts_left - 1
            for victim in victims:
                self._displace(victim, +1)
            self._company.place(host, part)
            touched = dict.fromkeys([host, *itertools.chain(*map(self._hosts_of, victims))])
            for other in touched if count else ():
                if changed := self._option(other, part, parts_left):
                    heapq.heappush(heap, changed)
        return count == 0

    def _find_destinations(
        self, moves: Moves, host: Host, part: Part, victims: Sequence[Entry]
    ) -> bool:
        """A job that has none is priced again, as one that cannot be moved."""
        movers = [v for v in victims if (p := self._prices[v]) and p.ground is Ground.CONSOLIDATION]
        if not movers:
            return True
        planned = {**self._parts, host: [*self._parts.get(host, ()), part]}
        chosen = (self._cluster.hosts[spot.node] for spot in self._destinations.values())
        rooms = {}
        for there in dict.fromkeys([*planned, *chosen]):
            room = without(there, self._room(there), victims if there is host else ())
            for spot in self._spots(there, room, planned.get(there, []), there.now) or ():
                room = adjusted(room, spot, -1)
            rooms[there] = least(room, there.free)
        found = {}
        for mover in sorted(movers, key=lambda entry: -entry.gpus):
            self.steps += 1
            if (destination := moves.destination(mover, rooms)) is None:
                self._prices[mover] = self._market.price(mover)
                return False
            found[mover], there = destination, self._cluster.hosts[destination.node]
            rooms[there] = adjusted(rooms.get(there, there.free), destination, -1)
        self._destinations.update(found)
        return True

    def _survey(
        self,
        hosts: Iterator[tuple[Host, int]],
        heap: list[Option],
        part: Part,
        count: int,
        parts_left: int,
    ) -> bool:
        """Add the best that more hosts could offer. Only the promising are worked out exactly."""
        good, priced_before = 0, len(self._prices)
        for host, ceiling in hosts:
            if option := self._option(host, part, parts_left, exact=False):
                heap.append(option)
                good += 0 < option.cost < ceiling // parts_left and not self._is_young(host)
                if good > count and len(self._prices) - priced_before >= _JOBS_COMPARED:
                    break
        heapq.heapify(heap)
        return bool(heap)

    def _is_young(self, host: Host) -> bool:
        prices = map(self._prices.get, host.tenants)
        return any(price and price.safe_until is not None for price in prices)

    def _option(self, host: Host, part: Part, parts_left: int, exact: bool = True) -> Option | None:
        if not self._may_use(host, part):
            return None
        self.steps += 1
        parts, room = [*self._parts.get(host, ()), part], self._room(host)
        if self._takes(host, room, parts, ()):
            return Option(0, sum(room.cards), 0, host.serial, host, ())
        # A gang's cost is spread over those of its hosts that the claimant could use.
        costs = {
            entry: price.cost // min(len(entry.placement), parts_left) or 1
            for entry in host.tenants
            if entry not in self._victims and (price := self._price(entry)) and self._may_go(entry)
        }
        if not costs:
            return None
        if not exact:
            return at_best(host, room, sum(each.gpus for each in parts), costs)
        return cheapest(
            host, room, costs, lambda left, gone: self._takes(host, left, parts, gone), self._may_go
        )

    def _put_back_unneeded(self) -> None:
        """A victim is spared if the claimant still fits, even by moving to other freed hosts."""
        if len(self._victims) < 2:
            return
        freed = dict.fromkeys(itertools.chain(*map(self._hosts_of, self._victims)))
        spare = [] if self._company.matters else [h for h in freed if h not in self._parts]
        for victim in sorted(self._victims, key=lambda entry: -self._victims[entry].cost):
            self._displace(victim, -1)
            if (
                self._quota.shortfall()
                or self._has_bad_company()
                or not self._rehouse(victim, spare)
            ):
                self._displace(victim, +1)

    def _has_bad_company(self) -> bool:
        company, objected = self._company, False
        if not company.matters:
            return False
        for host, part in self._order:
            company.shift(host, part, -1)
        for host, part in self._order:
            objected = objected or bool(company.objection(host, part))
            company.shift(host, part, +1)
        return objected

    def _rehouse(self, returning: Entry, spare: list[Host]) -> bool:
        moved: dict[Host, list[Part]] = {}
        for host in dict.fromkeys(self._hosts_of(returning)):
            parts = self._parts.get(host)
            if not parts or self._fits(host, self._room(host), parts):
                continue
            empty = (
                other
                for other in spare
                if other not in self._parts
                and other not in moved
                and not any(map(other.suits.objection, parts))
            )
            home = next(
                (other for other in empty if self._fits(other, self._room(other), parts)), None
            )
            if home is None:
                return False
            moved[host], moved[home] = [], parts
        for host, parts in moved.items():
            if parts:
                self._parts[host] = parts
            else:
                del self._parts[host]
                spare.append(host)
        return True


def _each_once(hosts: Iterable[tuple[Host, int]]) -> Iterator[tuple[Host, int]]:
    seen: set[Host] = set()
    for host, ceiling in hosts:
        if host not in seen:
            seen.add(host)
            yield host, ceiling
