"""Waste that shows in the queue. Only GPUs that a waiting job would use are counted."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from giveway._audit.findings import Finding, Kind, Uncounted
from giveway._audit.fleet import Fleet, Holder, Seat, Site, Waiter
from giveway._engine import Resources
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.resources import CORDON
from giveway._model.constraints import NodeRequirements, selects
from giveway._model.gpu_models import models_named
from giveway._model.resources import WHOLE, Binding, Task, show_gpus
from giveway._protocol.units import count_of, show_duration

_NAMED = 3

_Plan = list[tuple[Site, Task]]


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _NAMED} more" if len(distinct) > _NAMED else ""
    return ", ".join(distinct[:_NAMED]) + more


def _asked(part: Task) -> tuple[str, int]:
    return max(((n, amount) for n, amount in part.extended if is_gpu(n)), key=lambda pair: pair[1])


def _rule(part: Task) -> NodeRequirements:
    return part.constraints.nodes if part.constraints else NodeRequirements()


def _size(plan: _Plan) -> Counter[str]:
    gpus = Counter[str]()
    for site, part in plan:
        resource, count = _asked(part)
        gpus[site.model] += count * site.sizes[resource]
    return gpus


def _fitted(
    waiter: Waiter, rooms: dict[Site, Resources], despite_taints: bool = False
) -> _Plan | None:
    plan = _Plan()
    for part in sorted(waiter.parts, key=lambda part: -_asked(part)[1]):
        for site, room in rooms.items():
            if room.insufficient(part):
                continue
            chosen = all(selects(each, site.suits.labels) for _, each in _rule(part).selectors)
            if chosen and (despite_taints or not site.suits.filter(part)):
                rooms[site] = room.sub(Binding("", (), part))
                plan.append((site, part))
                break
        else:
            return None if waiter.needs_all else plan
    return plan


class Queue:
    """Goes through the waiting jobs, the most important first, and uses each free GPU once."""

    def __init__(self, fleet: Fleet, uncounted: Uncounted) -> None:
        self._fleet, self._uncounted = fleet, uncounted
        self._sites = {site.node.name: site for site in fleet.sites if not site.is_down}
        self._with_free = [site for site in self._sites.values() if site.free]
        self._idle_quota = {quota: quota.has - quota.uses for quota in fleet.quotas}
        self._seats: dict[str, list[tuple[Holder, Seat]]] = {}
        for holder in sorted(fleet.holders, key=lambda holder: holder.importance, reverse=True):
            for seat in holder.seats:
                self._seats.setdefault(seat.node, []).append((holder, seat))
        self._passed = Counter[int]()
        """By seat, the devices that some waiting job has been found to be behind."""
        self._teams_waiting = {waiter.team for waiter in fleet.waiters}
        self._least_important = max((h.importance for h in fleet.holders), default=(-1, 0))

    def findings(self) -> Iterator[Finding]:
        hopeless = set[object]()
        for waiter in sorted(self._fleet.waiters, key=lambda each: (each.importance, each.since)):
            shape = (
                tuple(waiter.parts),
                waiter.importance,
                waiter.held_by,
                waiter.models,
                waiter.needs_all,
            )
            if shape in hopeless:
                continue
            if plan := self._plan(waiter, despite_taints=False):
                self._take(plan)
                found = self._held_by_quota(waiter, plan)
            elif waiter.held_by:
                found = None
            else:
                found = self._reserved(waiter) or self._fragmented(waiter) or self._inverted(waiter)
            if found:
                yield found
            elif not plan:
                hopeless.add(shape)

    def _says(self, waiter: Waiter) -> str:
        count = sum(_asked(part)[1] for part in waiter.parts)
        waited = show_duration(self._fleet.at - waiter.since)
        return f"It has waited {waited} for {count_of(count, 'GPU')}"

    def _of_its_models(self, waiter: Waiter, sites: Iterable[Site]) -> Iterable[Site]:
        if not waiter.models:
            return sites
        wanted = models_named(waiter.models, self._fleet.gpus)
        return [site for site in sites if site.model in wanted]

    def _plan(self, waiter: Waiter, *, despite_taints: bool) -> _Plan | None:
        rooms = {site: site.room for site in self._of_its_models(waiter, self._with_free)}
        return _fitted(waiter, rooms, despite_taints)

    def _take(self, plan: _Plan) -> None:
        for site, part in plan:
            site.room = site.room.sub(Binding("", (), part))
        self._with_free = [site for site in self._with_free if site.free]

    def _held_by_quota(self, waiter: Waiter, plan: _Plan) -> Finding | None:
        waiting = self._teams_waiting
        idle = [q for q, left in self._idle_quota.items() if left > 0 and q.team not in waiting]
        if not waiter.held_by or not idle:
            return None
        gpus, lenders = Counter[str](), []
        for model, wanted in _size(plan).items():
            for quota in idle:
                if lent := min(wanted - gpus[model], self._idle_quota[quota]):
                    self._idle_quota[quota] -= lent
                    gpus[model] += lent
                    lenders.append(
                        f"{quota.team} uses {quota.uses / WHOLE:g} of its {show_gpus(quota.has)}"
                    )
        evidence = (
            f"{self._says(waiter)}, held by {waiter.held_by}. They are free, and {_some(lenders)}."
        )
        mend = "Let teams borrow idle quota, and get it back when they need it, as guarantees do."
        return Finding(Kind.IDLE_QUOTA, waiter.id, waiter.team, gpus, evidence, mend)

    def _reserved(self, waiter: Waiter) -> Finding | None:
        if not (plan := self._plan(waiter, despite_taints=True)):
            return None
        barred = [(site, why) for site, part in plan if (why := site.suits.filter(part))]
        if not barred:
            return None
        sites = list(dict.fromkeys(site for site, _ in barred))
        evidence = (
            f"{self._says(waiter)}. {show_gpus(sum(site.free for site in sites))} sit free on "
            f"{_some(site.node.name for site in sites)}, behind {_some(why for _, why in barred)}."
        )
        self._take(plan)
        mend = (
            "Open the pool to work that can be preempted, and protect its owner with a guarantee."
        )
        if all(why == f"taint {CORDON.key}" for _, why in barred):
            mend = "Uncordon the nodes if their upkeep is over, or give them back."
        return Finding(Kind.RESERVED, waiter.id, waiter.team, _size(plan), evidence, mend)

    def _fragmented(self, waiter: Waiter) -> Finding | None:
        """Only among like devices, and only if their nodes could take the job when empty."""
        largest = max(waiter.parts, key=lambda part: _asked(part)[1])
        resource, at_once = _asked(largest)
        wanted = sum(count for name, count in map(_asked, waiter.parts) if name == resource)
        pools: dict[tuple[str, int], list[Site]] = {}
        for site in self._of_its_models(waiter, self._with_free):
            if site.room.extended.get(resource, 0) > 0 and not site.suits.filter(largest):
                pools.setdefault((site.model, site.sizes[resource]), []).append(site)
        for kind, sites in pools.items():
            free = sum(site.room.extended[resource] for site in sites)
            if free >= wanted and _fitted(waiter, self._emptied(resource, kind)):
                break
        else:
            return None
        sites.sort(key=lambda site: -site.room.extended[resource])
        most, lack = sites[0].room.extended[resource], sites[0].room.insufficient(largest)
        why = (
            f"at most {most} on any one"
            if most < at_once
            else f"with too little {lack or 'room'} beside them"
        )
        evidence = (
            f"{self._says(waiter)}. {free} are free on {count_of(len(sites), 'node')}, {why}."
        )
        plan = _Plan()
        for site in sites:
            if count := min(wanted, site.room.extended[resource]):
                plan.append((site, Task(count, extended=((resource, count),))))
                wanted -= count
        self._take(plan)
        mend = "Pack small jobs together, and move some to clear a node, as Giveway does."
        return Finding(Kind.FRAGMENTED, waiter.id, waiter.team, _size(plan), evidence, mend)

    def _emptied(self, resource: str, kind: tuple[str, int]) -> dict[Site, Resources]:
        alike = (s for s in self._sites.values() if (s.model, s.sizes.get(resource)) == kind)
        return {site: Resources.of(site.node) for site in alike}

    def _inverted(self, waiter: Waiter) -> Finding | None:
        if waiter.importance >= self._least_important:
            return None
        behind: list[tuple[Holder, Seat, int]] = []
        taken = Counter[int]()
        for part in waiter.parts:
            if not (found := self._in_its_way(waiter, part, taken)):
                return None
            behind += found
            taken.update({id(seat): count for _, seat, count in found})
        gpus = Counter[str]()
        for holder, seat, count in behind:
            gpus += self._uncounted.take(holder, count * seat.gpus // seat.devices, seat)
            self._passed[id(seat)] += count
        names = _some(f"{holder.id} ({holder.tier})" for holder, _, _ in behind)
        evidence = f"{self._says(waiter)}, though it is {waiter.tier}, behind {names}."
        mend = "Rank work in tiers, and have the lower save and give way, as Giveway does."
        return Finding(Kind.INVERTED, waiter.id, waiter.team, gpus, evidence, mend)

    def _in_its_way(
        self, waiter: Waiter, part: Task, taken: Counter[int]
    ) -> list[tuple[Holder, Seat, int]]:
        """The less important holders on the first node where their going would be enough."""
        resource, count = _asked(part)
        others = replace(
            part, extended=tuple(pair for pair in part.extended if not is_gpu(pair[0]))
        )
        for site in self._of_its_models(waiter, self._sites.values()):
            room, found = site.room, []
            short = count - max(0, room.extended.get(resource, 0))
            for holder, seat in self._seats.get(site.node.name, ()):
                if holder.importance <= waiter.importance:
                    break
                room = room.add(Binding("", (), seat.part))
                left = seat.devices - self._passed[id(seat)] - taken[id(seat)]
                if seat.resource == resource and min(short, left) > 0:
                    found.append((holder, seat, min(short, left)))
                    short -= left
            if found and short <= 0 and not (room.insufficient(others) or site.suits.filter(part)):
                return found
        return []
