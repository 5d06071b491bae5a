"""The plain schedulers that a policy is compared with."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec.structs import replace

from giveway._engine.costs import Judge, Verdict, price_by_age
from giveway._engine.engine import Engine, Scheduler
from giveway._engine.room import Resources, adjusted, capacity_of, largest_first, pick_cards
from giveway._model import events
from giveway._model.decisions import Decision, Finish, Start
from giveway._model.job import Job, Outcome, QuotaClass
from giveway._model.reasons import Admitted, Exited
from giveway._model.resources import Binding, Node, Placement, Request
from giveway._policy.schema import Policy


class BaselineName(StrEnum):
    FIFO = "fifo"
    PARTITIONED = "partitioned"
    POOLED = "pooled"
    PRIORITY = "priority"


def baseline(name: BaselineName, policy: Policy, owners: Mapping[str, str]) -> Scheduler:
    if name is not BaselineName.PRIORITY:
        return Baseline(name, owners)
    rules = replace(policy.preemption, consolidate=False)
    at_once = Judge(price_by_age, lambda *_: Verdict(pays=True))
    return Engine(replace(policy, preemption=rules), at_once)


def nodes_to_hold(nodes: Iterable[Node], demands: Iterable[Request]) -> set[str]:
    """A few of the nodes, on which each of the demands fits when it is alone."""
    pool = _Pool()
    for node in nodes:
        pool.add(node)
    return {spot.node for demand in demands for spot in pool.place(demand) or ()}


class _Pool:
    """Some nodes, and the jobs that wait for them in order of arrival."""

    def __init__(self) -> None:
        self.nodes: dict[str, tuple[Node, list[str]]] = {}
        self.rooms: dict[str, Resources] = {}
        self.free: dict[str, int] = {}
        self.waiting: dict[Request, deque[tuple[int, Job]]] = {}
        self.no_room_for: set[Request] = set()
        self._possible: dict[Request, bool] = {}

    def add(self, node: Node) -> None:
        self.nodes[node.name] = (node, [card.model for card in node.devices])
        self.rooms[node.name] = capacity_of(node)
        self.free[node.name] = sum(self.rooms[node.name].devices)

    def book(self, placement: Placement, sign: int) -> None:
        for spot in placement:
            self.rooms[spot.node] = adjusted(self.rooms[spot.node], spot, -sign)
            self.free[spot.node] -= sign * spot.task.gpus
        if sign < 0:
            self.no_room_for.clear()

    def could_ever_run(self, demand: Request) -> bool:
        if demand not in self._possible:
            empty = _Pool()
            for node, _ in self.nodes.values():
                empty.add(node)
            self._possible[demand] = empty.place(demand) is not None
        return self._possible[demand]

    def place(self, demand: Request) -> Placement | None:
        """A required topology is met in the first domain that can. A preference is ignored."""
        label = demand.topology and demand.topology.required
        if not label:
            return self._place_among(self.free, demand)
        domains: dict[str, dict[str, int]] = {}
        for name, (node, _) in self.nodes.items():
            if domain := dict(node.labels).get(label):
                domains.setdefault(domain, {})[name] = self.free[name]
        return next(filter(None, (self._place_among(d, demand) for d in domains.values())), None)

    def _place_among(self, free: Mapping[str, int], demand: Request) -> Placement | None:
        """One part takes the fullest node that fits; a gang's parts take the emptiest."""
        parts = largest_first(demand)
        names = [name for name, left in free.items() if left >= parts[-1].gpus]
        if len(names) < len(parts) and demand.one_per_node:
            return None
        names.sort(key=free.__getitem__, reverse=len(parts) > 1)
        spots: list[Binding] = []
        rooms: dict[str, Resources] = {}
        for part in parts:
            for name in names:
                room, (_, models) = rooms.get(name) or self.rooms[name], self.nodes[name]
                cards = pick_cards(room, models, part, demand.models or models)
                if cards is not None:
                    spots.append(Binding(name, cards, part))
                    if demand.one_per_node:
                        names.remove(name)
                    else:
                        rooms[name] = adjusted(room, spots[-1], -1)
                    break
            else:
                return None
        return tuple(spots)


class Baseline:
    """It takes no notice of tiers.

    `owners` maps nodes to teams. Teams that own no node share those that have no owner.
    """

    def __init__(self, name: BaselineName, owners: Mapping[str, str]) -> None:
        self._head_blocks = name is BaselineName.FIFO
        self._owners = {} if name is BaselineName.POOLED else owners
        self._pools = {owner: _Pool() for owner in (*self._owners.values(), None)}
        self._running: dict[str, tuple[_Pool, Placement]] = {}
        self._serials = itertools.count()

    def next_wake(self) -> None:
        return None

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]:
        decisions: list[Decision] = []
        changed: dict[_Pool, None] = {}
        for event in batch:
            if isinstance(event, events.NodeChanged):
                self._pools[self._owners.get(event.node.name)].add(event.node)
            elif isinstance(event, events.RunEnded):
                pool, placement = self._running.pop(event.job_id)
                pool.book(placement, -1)
                changed[pool] = None
                decisions.append(Finish(event.job_id, Exited(), Outcome.FINISHED))
            elif isinstance(event, events.Submitted):
                job = event.job
                pool = self._pools.get(job.team) or self._pools[None]
                # A job that its team's nodes can never hold is left out, so that it blocks nobody.
                if pool.could_ever_run(job.request):
                    pool.waiting.setdefault(job.request, deque()).append((next(self._serials), job))
                    changed[pool] = None
        for pool in changed:
            decisions += self._start_what_fits(pool)
        return decisions

    def _start_what_fits(self, pool: _Pool) -> list[Decision]:
        decisions: list[Decision] = []
        heads = [alike[0] for alike in pool.waiting.values()]
        heapq.heapify(heads)
        while heads:
            _, job = heapq.heappop(heads)
            placement = None if job.request in pool.no_room_for else pool.place(job.request)
            if placement is None:
                pool.no_room_for.add(job.request)
                if self._head_blocks:
                    break
                continue
            pool.book(placement, +1)
            self._running[job.id] = (pool, placement)
            decisions.append(Start(job.id, Admitted(QuotaClass.BORROWING), 1, placement))
            alike = pool.waiting[job.request]
            alike.popleft()
            if alike:
                heapq.heappush(heads, alike[0])
            else:
                del pool.waiting[job.request]
        return decisions
