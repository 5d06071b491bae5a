"""Placing a whole claimant on paper, at the least cost in victims."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.company import placing_order
from giveway._engine.costs import COST_CLASSES, YOUNG_PENALTY, Price
from giveway._engine.entry import JobInfo
from giveway._engine.host import NodeInfo
from giveway._engine.one_host import Option, at_best, cheapest
from giveway._engine.options import Options
from giveway._engine.trial import Trial
from giveway._model.resources import Binding, Placement, Task

# Once it has enough good hosts, the search stops looking for better after pricing so many jobs.
_JOBS_COMPARED = 768


class Clearance(NamedTuple):
    placement: Placement
    victims: dict[JobInfo, Price]

    @property
    def cost(self) -> int:
        return sum(price.cost for price in self.victims.values())


class Search:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._order: list[tuple[NodeInfo, Task]] = []

    def run(self) -> Clearance | None:
        trial = self._trial
        if not self._get_within_quota():
            return None
        left = len(trial.demand.tasks)
        for part, copies in itertools.groupby(placing_order(trial.demand)):
            count = len(list(copies))
            for batch in [1] * count if trial.company.reaches_past_a_host else [count]:
                if not self._place(part, batch, left):
                    return None
                left -= batch
        self._put_back_unneeded()
        placement: list[Binding] = []
        for host, parts in trial.parts.items():
            placement += trial.spots(host, trial.room(host), parts, host.now) or ()
        for entry, spot in trial.destinations.items():
            if entry in trial.victims:
                trial.victims[entry] = replace(trial.victims[entry], destination=spot)
        # Only now is it known how a job that mixes models divides between them.
        trial.quota.usage = trial.cluster.usage_of(tuple(placement))
        return None if trial.quota.shortfall() else Clearance(tuple(placement), trial.victims)

    def _get_within_quota(self) -> bool:
        trial = self._trial
        shortfall = trial.quota.shortfall()
        if not shortfall:
            return True
        for entry in self._cheapest_by_the_gpu(shortfall):
            if not trial.may_go(entry):
                continue
            trial.displace(entry, +1)
            before, shortfall = shortfall, trial.quota.shortfall()
            if not shortfall:
                return True
            if shortfall >= before:
                trial.displace(entry, -1)
                shortfall = before
        return False

    def _cheapest_by_the_gpu(self, wanted: int) -> Iterator[JobInfo]:
        """Priced a batch at a time, as a few will do. Any that bears a penalty comes after all."""
        trial = self._trial
        suspects = itertools.chain(*map(reversed, trial.market.suspects))
        penalised: list[tuple[int, int, JobInfo]] = []
        while batch := list(itertools.islice(suspects, _JOBS_COMPARED)):
            plain: list[tuple[int, int, JobInfo]] = []
            for entry in batch:
                if entry.gpus and (price := trial.price(entry)):
                    kind = plain if price.cost < YOUNG_PENALTY else penalised
                    kind.append((price.cost // min(entry.gpus, wanted), -entry.age[1], entry))
            yield from (entry for *_, entry in sorted(plain))
        yield from (entry for *_, entry in sorted(penalised))

    def _candidate_hosts(
        self, part: Task, count: int, seen: set[NodeInfo]
    ) -> Iterator[tuple[NodeInfo, int]]:
        """Each comes with the cost below which no later host can be of a better class."""
        trial = self._trial
        cluster = trial.cluster
        if trial.region is not None and part.devices:
            yield from ((host, 0) for host in trial.region)
            return
        for host in itertools.chain(list(trial.rooms), cluster.vacating_hosts, cluster.kept_hosts):
            yield host, 0
        for _, hosts in cluster.profiles_for(part):
            for host in itertools.islice((h for h in hosts if trial.is_open(h, part)), count):
                yield host, 0
        yield from ((host, 0) for host in (trial.moves.hosts() if trial.moves else ()))
        dearer: dict[int, list[JobInfo]] = {ceiling: [] for ceiling in COST_CLASSES.values()}
        cheapest_class, by_name, team = min(dearer), cluster.hosts, trial.team
        # The latest to start have the least to lose.
        for entry in itertools.chain(*map(reversed, trial.market.suspects)):
            placement = entry.placement
            if len(placement) == 1 and by_name[placement[0].node] in seen:
                continue
            last_resort = entry.guarantor is not None and entry.team is not team
            ceiling = COST_CLASSES[last_resort, entry.job.comes_back]
            if ceiling == cheapest_class:
                for spot in placement:
                    yield by_name[spot.node], ceiling
            else:
                dearer[ceiling].append(entry)
        for ceiling, entries in dearer.items():
            for entry in entries:
                yield from ((host, ceiling) for host in trial.hosts_of(entry))

    def _place(self, part: Task, count: int, parts_left: int) -> bool:
        trial = self._trial
        options = Options(partial(self._option, part=part, parts_left=parts_left, exact=False))
        seen: set[NodeInfo] = set()
        hosts = self._candidate_hosts(part, count, seen)
        while count:
            while (known := options.pop()) is None:
                if not self._survey(hosts, seen, options, part, count, parts_left):
                    return False
            host = known.host
            # Earlier picks may have used the host up, or what a victim's team could spare.
            current = known.victims is not None and not trial.parts and not trial.moves
            option = known if current else self._try(host, part, parts_left)
            if option is None:
                continue
            worse = known.victims is None or option.cost > known.cost
            if worse and options.has_better_than(option):
                options.add(option)
                continue
            victims = option.victims or ()
            if trial.moves and not trial.find_destinations(trial.moves, host, part, victims):
                options.add(self._try(host, part, parts_left))
                continue
            trial.parts.setdefault(host, []).append(part)
            self._order.append((host, part))
            count, parts_left = count - 1, parts_left - 1
            for victim in victims:
                trial.displace(victim, +1)
            trial.company.place(host, part)
            touched = dict.fromkeys([host, *itertools.chain(*map(trial.hosts_of, victims))])
            for other in touched if count else ():
                options.add(self._try(other, part, parts_left))
        return True

    def _survey(
        self,
        hosts: Iterator[tuple[NodeInfo, int]],
        seen: set[NodeInfo],
        options: Options,
        part: Task,
        count: int,
        parts_left: int,
    ) -> bool:
        """Add the best that more hosts could offer. False if there were no more."""
        trial, gpus = self._trial, part.gpus
        floors, compared = trial.market.floors, trial.compared
        good, seen_before, enough = 0, len(seen), len(compared) + _JOBS_COMPARED
        for host, ceiling in hosts:
            if host in seen:
                continue
            seen.add(host)
            if not trial.may_use(host, part):
                continue
            trial.tries += 1
            if floors and host.gpus_soon < gpus and host not in trial.rooms:
                compared.update(host.tenants)
                costs = floors.on(host, parts_left)
                floor = at_best(host, gpus, gpus - host.gpus_soon, costs) if costs else None
                if floor is None:
                    continue
                if good > count or floor[0] >= ceiling // parts_left:
                    options.add_floor(floor)
                    if good > count and len(compared) >= enough:
                        break
                    continue
            if option := self._option(host, part, parts_left, exact=False):
                options.add(option)
                if good <= count and 0 < option.cost < ceiling // parts_left:
                    good += not self._is_young(host)
                if good > count and len(compared) >= enough:
                    break
        return len(seen) > seen_before

    def _is_young(self, host: NodeInfo) -> bool:
        trial = self._trial
        prices = map(trial.prices.get, host.tenants)
        return any(price and price.safe_until is not None for price in prices)

    def _try(self, host: NodeInfo, part: Task, parts_left: int) -> Option | None:
        if not self._trial.may_use(host, part):
            return None
        self._trial.tries += 1
        return self._option(host, part, parts_left, exact=True)

    def _option(self, host: NodeInfo, part: Task, parts_left: int, *, exact: bool) -> Option | None:
        trial = self._trial
        parts, room = [*trial.parts.get(host, ()), part], trial.room(host)
        gpus = part.gpus if len(parts) == 1 else sum(each.gpus for each in parts)
        free = sum([left for left in room.devices if left > 0])
        if gpus <= free and trial.takes(host, room, parts, ()):
            return Option(0, sum(room.devices), 0, host.serial, host, ())
        costs = {}
        for entry in host.tenants:
            price = trial.price(entry)
            if not price or entry in trial.victims:
                continue
            if not (price.load or entry.job.disruption_budgets) or trial.may_go(entry):
                # A gang's cost is spread over those of its hosts that the claimant could use.
                hosts = len(entry.placement)
                costs[entry] = price.cost // (hosts if hosts < parts_left else parts_left) or 1
        if not costs:
            return None
        if not exact:
            bound = at_best(host, gpus, gpus - free, costs)
            return bound and Option(*bound, None)
        return cheapest(
            host, room, costs, lambda left, gone: trial.takes(host, left, parts, gone), trial.may_go
        )

    def _put_back_unneeded(self) -> None:
        """A victim is spared if the claimant still fits, even by moving to other freed hosts."""
        trial = self._trial
        if len(trial.victims) < 2:
            return
        freed = dict.fromkeys(itertools.chain(*map(trial.hosts_of, trial.victims)))
        spare = [] if trial.company.matters else [h for h in freed if h not in trial.parts]
        for victim in sorted(trial.victims, key=lambda entry: -trial.victims[entry].cost):
            trial.displace(victim, -1)
            if (
                trial.quota.shortfall()
                or self._has_bad_company()
                or not self._rehouse(victim, spare)
            ):
                trial.displace(victim, +1)

    def _has_bad_company(self) -> bool:
        trial = self._trial
        company, objected = trial.company, False
        if not company.matters:
            return False
        for host, part in self._order:
            company.shift(host, part, -1)
        for host, part in self._order:
            objected = objected or bool(company.objection(host, part))
            company.shift(host, part, +1)
        return objected

    def _rehouse(self, returning: JobInfo, spare: list[NodeInfo]) -> bool:
        trial = self._trial
        moved: dict[NodeInfo, list[Task]] = {}
        for host in dict.fromkeys(trial.hosts_of(returning)):
            parts = trial.parts.get(host)
            if not parts or trial.fits(host, trial.room(host), parts):
                continue
            empty = (
                other
                for other in spare
                if other not in trial.parts
                and other not in moved
                and all(trial.may_use(other, part) for part in parts)
            )
            home = next(
                (other for other in empty if trial.fits(other, trial.room(other), parts)), None
            )
            if home is None:
                return False
            moved[host], moved[home] = [], parts
        for host, parts in moved.items():
            if parts:
                trial.parts[host] = parts
            else:
                del trial.parts[host]
                spare.append(host)
        return True
