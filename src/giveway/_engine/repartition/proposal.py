"""This module chooses the next change of layout, or says why a job that wants one gets none.

Three things keep layouts from flapping. A card keeps a layout for `mig.keep_for`, and longer after
a failure. A card is not taken from the jobs that go before the one that wants it changed. And a
card is cut only once for one wait of one job, in case it is something else that the job lacks.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from giveway._engine.admission.attempts import attempts_on, with_its_wait
from giveway._engine.base.job_info import job_ids
from giveway._engine.mig_plan import MigNode
from giveway._engine.placement.flavors import Flavor
from giveway._engine.repartition.demand import Demand, Target
from giveway._engine.repartition.offers import (
    Offer,
    OfferSearch,
    cards_to_change,
    free_devices,
    is_opened,
    opened_cards,
    tasks_that_fit,
)
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.mig_changes import MigChange
from giveway._model.reasons import LayoutObstacle, LayoutStays, Reason
from giveway._model.resources import ALL_MODELS, WHOLE, Task

_MOST_CLASSES = 50
_MOST_DOUBLINGS = 5
_MOST_TASKS = 1024


class _Place(NamedTuple):
    """A _Place is a node whose cards could be changed for a job, were nothing in the way."""

    node: MigNode
    target: Target
    numbers: list[int]
    attempt: Attempt


class Proposal:
    """A Proposal goes through the waiting jobs in order, until one has a change that serves it."""

    def __init__(
        self,
        state: State,
        nodes: Sequence[MigNode],
        changes: Mapping[str, MigChange],
        waiting: Sequence[Demand],
    ) -> None:
        self._state = state
        self._rules = state.policy.mig
        self._changes = changes
        self._ahead = state.calendar.date_ahead
        self._waiting = [each for each in waiting if not each.is_held_by_policy]
        self._alike: dict[Hashable, tuple[list[int], list[MigNode]]] = {}
        """The nodes that are open, with their open cards. A fleet has few kinds of node."""
        for node in nodes:
            known = state.cluster.nodes.get(node.name)
            if known and known.is_in_service and is_opened(self._rules, node):
                key = node.cards, node.strategy
                if key not in self._alike:
                    self._alike[key] = opened_cards(self._rules, node), []
                self._alike[key][1].append(node)
        self._needs_ahead: dict[Hashable, list[tuple[Task, frozenset[str]]]] = {}
        self.refusals: dict[Demand, LayoutStays] = {}

    def make(self, candidates: Sequence[Demand]) -> MigChange | None:
        """Return one new change at most, since the next has to be planned on what it leaves."""
        ranked: list[tuple[Demand, list[_Place]]] = []
        for demand in sorted(candidates, key=lambda each: (each.job.tier, each.job.age)):
            if len(ranked) == _MOST_CLASSES:
                break
            if not demand.is_held_by_policy and (places := self._places_for(demand)):
                ranked.append((demand, places))
        ranked.sort(key=lambda each: (min(p.attempt.rank for p in each[1]), each[0].job.age))

        change = None
        under_way = sum(not each.has_ended for each in self._changes.values())
        too_weak: dict[Hashable, LayoutStays] = {}
        for demand, places in ranked:
            wanted = str(places[0].target)
            lasted_at = self._waiting_since(demand) + self._rules.after
            standing = _standing_of(demand, places[0].attempt)
            found: Offer | LayoutStays | None
            if self._state.now < lasted_at:
                found = LayoutStays(wanted, LayoutObstacle.DEMAND_IS_NEW, lasted_at)
            elif change or under_way >= self._rules.at_once:
                found = LayoutStays(wanted, LayoutObstacle.ANOTHER_CHANGE)
            else:
                found = too_weak.get(standing) or self._best_offer(demand, places)
            if isinstance(found, LayoutStays) and found.obstacle is LayoutObstacle.BUSY:
                too_weak[standing] = found
            if isinstance(found, Offer):
                change = MigChange(
                    node=found.node.name,
                    cards=found.cards(),
                    planned_at=self._state.now + self._ahead,
                    step_at=self._state.now + self._ahead,
                    for_job=demand.job.id,
                    victims=job_ids(found.victims),
                ).following(self._changes.get(found.node.name))
            elif found:
                self.refusals[demand] = found
        return change

    def _places_for(self, demand: Demand) -> list[_Place]:
        attempts: dict[Target, Attempt | None] = {}
        places: list[_Place] = []
        closed = set(demand.want.need.not_on)
        for opened, alike in self._alike.values():
            first = next((node for node in alike if node.name not in closed), None)
            if first and (found := cards_to_change(demand.want, first, opened)):
                target, numbers = found
                if target not in attempts:
                    attempts[target] = self._attempt(demand, target)
                if attempt := attempts[target]:
                    nodes = (node for node in alike if node.name not in closed)
                    places += (_Place(node, target, numbers, attempt) for node in nodes)
        return places

    def _attempt(self, demand: Demand, target: Target) -> Attempt | None:
        """Rank a job as if its devices were there. Return None if the policy would hold it then."""
        job = demand.job
        gpus = _size_of_task(demand, target) * demand.want.tasks
        usage = {ALL_MODELS: gpus, target.model: gpus}
        if any(limit.too_small_for(job.charge(usage)) for limit in job.limits):
            return None
        flavor = Flavor(job.spec.request, frozenset([target.model]), usage, gpus)
        attempts = attempts_on(self._state, job, [flavor])
        return None if isinstance(attempts, Reason) else with_its_wait(self._state, attempts[0])

    def _best_offer(self, demand: Demand, places: list[_Place]) -> Offer | LayoutStays | None:
        offers = []
        refusals = []
        tasks_wanted = cache(partial(self._tasks_wanted, demand))
        for place in places:
            found = self._offer_at(demand, place, tasks_wanted(place.target))
            if isinstance(found, Offer):
                offers.append(found)
            elif found:
                refusals.append(found)
        if offers := self._that_let_it_start(demand, places[0], offers):
            return min(offers, key=lambda offer: (offer.cost, offer.node.name))
        # An obstacle that time alone will lift is the most use to know of.
        return min(refusals, key=lambda each: (each.until is None, each.until), default=None)

    def _waiting_since(self, demand: Demand) -> float:
        """A sweep's tasks come to the queue one by one, and its demand is as old as its wait."""
        sweep = self._state.gated.sweep_of(demand.job)
        since = sweep.waiting_since if sweep else None
        return demand.job.waiting_since if since is None else min(since, demand.job.waiting_since)

    def _offer_at(self, demand: Demand, place: _Place, tasks: int) -> Offer | LayoutStays | None:
        wanted = str(place.target)
        last = self._changes.get(place.node.name)
        if last and not last.has_ended:
            return LayoutStays(wanted, LayoutObstacle.ANOTHER_CHANGE)
        numbers = [n for n in place.numbers if not self._was_cut_for(demand, last, n)]
        if not numbers:
            return LayoutStays(wanted, LayoutObstacle.ALREADY_TRIED)
        kept_until = {number: self._kept_until(last, number) for number in numbers}
        free = [number for number in numbers if kept_until[number] <= self._state.now]
        found = None
        if free:
            search = OfferSearch(
                self._state,
                place.node,
                demand,
                place.attempt,
                place.target,
                wanted_ahead=self._wanted_ahead(place),
                others=self._waiting,
            )
            found = search.run(free, tasks)
        if isinstance(found, Offer):
            return found
        if held := [until for until in kept_until.values() if until > self._state.now]:
            has_failed = last is not None and last.failures > 0
            obstacle = LayoutObstacle.LAST_FAILED if has_failed else LayoutObstacle.JUST_CHANGED
            return LayoutStays(wanted, obstacle, min(held))
        return LayoutStays(wanted, found) if found else None

    def _kept_until(self, last: MigChange | None, number: int) -> float:
        if last is None:
            return -float("inf")
        keep_for = self._rules.keep_for
        ends = [each.ended_at + keep_for for each in last.history if number in each.cards]
        if last.failures:
            ends.append(last.step_at + keep_for * 2 ** min(last.failures, _MOST_DOUBLINGS))
        return max(ends, default=-float("inf")) - self._ahead

    def _was_cut_for(self, demand: Demand, last: MigChange | None, number: int) -> bool:
        job = demand.job
        return last is not None and any(
            each.served == job.id and number in each.cards
            for each in last.history
            if each.ended_at - self._ahead >= job.waiting_since
        )

    def _wanted_ahead(self, place: _Place) -> set[int]:
        """Return the node's devices that jobs ahead of this one could use as they are."""
        node = self._state.cluster.nodes[place.node.name]
        own_place = place.attempt.rank, place.attempt.job.age
        if own_place not in self._needs_ahead:
            self._needs_ahead[own_place] = self._find_needs_ahead(place.attempt)
        wanted: set[int] = set()
        for task, models in self._needs_ahead[own_place]:
            numbers = [n for n, model in enumerate(node.models_for(task)) if model in models]
            if len(numbers) >= task.devices and not node.node_filter.filter(task):
                wanted.update(numbers)
        return wanted

    def _find_needs_ahead(self, attempt: Attempt) -> list[tuple[Task, frozenset[str]]]:
        """Return a task, with its models, for each kind of device and node that those jobs want."""
        found = {}
        for other in self._waiting:
            job_class = other.job_class
            is_ahead = (job_class.rank, other.job.age) < (attempt.rank, attempt.job.age)
            if other.job is attempt.job or job_class.refusal.inadmissible or not is_ahead:
                continue
            flavors = self._state.flavors.of(other.job)
            for flavor in () if isinstance(flavors, Reason) else flavors:
                for task in (task for task in flavor.request.tasks if task.devices):
                    nodes = task.constraints and task.constraints.nodes
                    found[task.devices, task.slice, nodes, flavor.models] = task, flavor.models
        return list(found.values())

    def _tasks_wanted(self, demand: Demand, target: Target) -> int:
        """Count the tasks of as many of a class's jobs as its limits would let run."""
        jobs = 1
        while jobs < len(demand.job_class) and jobs * demand.want.tasks < _MOST_TASKS:
            gpus = (jobs + 1) * demand.want.tasks * _size_of_task(demand, target)
            usage = {ALL_MODELS: gpus, target.model: gpus}
            if self._state.limits_for(demand.job, usage).obstacle():
                break
            jobs += 1
        return jobs * demand.want.tasks

    def _that_let_it_start(self, demand: Demand, place: _Place, offers: list[Offer]) -> list[Offer]:
        """Drop the offers if the job has its devices already, or all would not be enough."""
        if not offers:
            return []
        want = demand.want
        request = demand.job.spec.request
        label = request.topology.required if request.topology else None
        nodes = self._state.cluster.nodes
        offered = {offer.node.name: offer.tasks for offer in offers}
        now: Counter[str | None] = Counter()
        then: Counter[str | None] = Counter()

        def domain_of(name: str) -> str | None:
            return nodes[name].labels.get(label) if label else ""

        for name, node in nodes.items():
            tasks = 0
            if not node.node_filter.filter(want.task):
                devices = free_devices(self._state, node, place.attempt, want, place.target)
                tasks = int(min(devices // want.task.devices, tasks_that_fit(node, want)))
            most = 1 if request.one_per_node else want.tasks
            now[domain_of(name)] += min(tasks, most)
            then[domain_of(name)] += min(max(tasks, offered.get(name, 0)), most)
        del now[None], then[None]
        if max(now.values(), default=0) >= want.tasks:
            return []
        return [offer for offer in offers if then[domain_of(offer.node.name)] >= want.tasks]


def _size_of_task(demand: Demand, target: Target) -> int:
    task = demand.want.task
    return task.devices * (target.size if task.device_request else min(task.share, WHOLE))


def _standing_of(demand: Demand, attempt: Attempt) -> Hashable:
    """Return all that decides whom a job may stop, but its wait. An older job may stop more."""
    want = demand.want
    team = None if attempt.rank.is_borrowing else demand.job.team
    size = want.task.devices, want.tasks, want.task.device_request
    return attempt.rank, team, demand.job.spec.may_preempt, want.need, size
