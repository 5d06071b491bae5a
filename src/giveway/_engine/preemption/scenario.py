"""This module lets a search suppose that some jobs have gone, while nothing real is changed."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import Reservation
from giveway._engine.base.team import Team
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import InterPodAffinity
from giveway._engine.placement.topology import Region
from giveway._engine.preemption.candidates import Candidates
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.disruption_budgets import BudgetScenario
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Binding, Task

# A job that could be preempted only for one of these reasons is moved instead, if it can be.
_BETTER_MOVED = (
    PreemptionReason.LAST_RESORT,
    PreemptionReason.FAIR_SHARE,
    PreemptionReason.STARVATION,
)
_CONSOLIDATION = PreemptionReason.CONSOLIDATION


class SearchRequest(NamedTuple):
    """A SearchRequest says for whom a search looks for victims, and what it must leave alone."""

    attempt: Attempt
    candidates: Candidates
    reservations: Container[Reservation]
    """Those whose GPUs it may not use."""
    disruption_budgets: Mapping[str, int]
    """How many disruptions each budget allows. A budget that is not here binds nobody."""


class Scenario:
    """A Scenario is the cluster as it would be, with some victims gone and a preemptor placed.

    It starts from the planned accounts, and holds only its differences from them.
    """

    def __init__(
        self, state: State, search: SearchRequest, region: Region, affinity: InterPodAffinity
    ) -> None:
        attempt = search.attempt
        self.cluster = state.cluster
        self.limits = state.limits
        self.preemptor = attempt.job
        self.request = attempt.flavor.request
        self.candidates = search.candidates
        self.region = region
        self._models = attempt.flavor.models
        self._reservations = search.reservations

        # What is supposed.
        self.victims: dict[JobInfo, VictimCost] = {}
        self.destinations: dict[JobInfo, Binding] = {}
        """Where each job that might be moved would go."""
        self.tasks_on: dict[NodeInfo, list[Task]] = {}
        """The preemptor's tasks that have been given a node. They are not taken from `free`."""
        self.placed_in_order: list[tuple[NodeInfo, Task]] = []

        # What follows from that.
        self.free: dict[NodeInfo, Resources] = {}
        """What would be free on each node that has been looked at."""
        self.affinity = affinity
        self.quota = state.quota_scenario(attempt.job, attempt.flavor.usage)
        self.budgets = BudgetScenario(search.disruption_budgets, state.stopping)
        self._share_lost: dict[Team, float] = {}

        # A move frees no quota, and could bring a job next to a preemptor that minds.
        may_move_jobs = not (affinity.applies or self.quota.shortfall())
        self.consolidation = search.candidates.consolidation if may_move_jobs else None

        # The work done so far.
        self.costs: dict[JobInfo, VictimCost | None] = {}
        self.jobs_compared: set[JobInfo] = set()
        """The jobs whose cost, or a bound on it, has been worked out."""
        self.nodes_tried = 0

    @property
    def steps(self) -> int:
        return self.nodes_tried + len(self.jobs_compared)

    # Victims.

    def cost_of(self, job: JobInfo) -> VictimCost | None:
        """Return what it costs to preempt or move a job, or None if neither is allowed."""
        if job in self.costs:
            return self.costs[job]
        self.jobs_compared.add(job)
        is_needed = self.affinity.applies and self.affinity.depends_on(job)
        cost = None if is_needed else self.candidates.cost_of(job)
        if self.consolidation and (cost is None or cost.reason in _BETTER_MOVED):
            cost = self.consolidation.cost_of(job) or cost
        self.costs[job] = cost
        return cost

    def may_evict(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        """Say whether the order, disruption budgets and fair share allow one more victim."""
        cost = self.cost_of(job)
        if cost is None:
            return False
        if job.spec.disruption_budgets and self.budgets.exceeded(job, along_with):
            return False
        if not cost.share_lost:
            return True
        teammates = (self.costs[other] for other in along_with if other.team is job.team)
        share = cost.share_lost + sum(other.share_lost for other in teammates if other)
        return share + self._share_lost.get(job.team, 0.0) <= self.candidates.share_to_lose(
            job.team
        )

    def evict(self, job: JobInfo) -> None:
        self.victims[job] = self._count_victim(job, +1)

    def put_back(self, job: JobInfo) -> None:
        self._count_victim(job, -1)
        del self.victims[job]

    def _count_victim(self, job: JobInfo, times: int) -> VictimCost:
        cost = self.cost_of(job)
        assert cost is not None
        for binding in job.placement:
            node = self.cluster.nodes[binding.node]
            self.free[node] = self.free_on(node).add(binding, times)
            self.affinity.add_task(node, binding.task, -times)
        self.budgets.spend(job, times)
        self._share_lost[job.team] = self._share_lost.get(job.team, 0.0) + times * cost.share_lost
        if cost.reason is _CONSOLIDATION:
            destination = self.destinations[job]
            node = self.cluster.nodes[destination.node]
            self.free[node] = self.free_on(node).add(destination, -times)
        else:
            self.quota.release(job, times)
        return cost

    def first_min_runtime_end(self, started_since: float) -> float | None:
        """Return when the first of the compared jobs that `min_runtime` shields stops being so."""
        recent = [job for job in self.jobs_compared if job.started_at >= started_since]
        for job in sorted(recent, key=attrgetter("started_at", "age")):
            cost = self.cost_of(job)
            if cost and cost.min_runtime_ends is not None:
                return cost.min_runtime_ends
        return None

    # Nodes.

    def nodes_of(self, job: JobInfo) -> Iterator[NodeInfo]:
        return (self.cluster.nodes[binding.node] for binding in job.placement)

    def free_on(self, node: NodeInfo) -> Resources:
        free = self.free.get(node)
        if free is None:
            free = node.free_as_planned
            if node.reservations:
                free = node.less_reservations(free, self._reservations)
            self.free[node] = free
        return free

    def may_use(self, node: NodeInfo, task: Task) -> bool:
        """Say whether the task could run on the node, if enough jobs left it."""
        if self.request.one_per_node and node in self.tasks_on:
            return False
        if task.devices and self.region is not None and node not in self.region:
            return False
        return not node.node_filter.filter(task)

    def may_use_as_it_is(self, node: NodeInfo, task: Task) -> bool:
        """Say whether a node that has the devices free would take the task, with no victim."""
        if not self.may_use(node, task):
            return False
        if task.constraints is None:
            return True
        return not (node.free.insufficient(task) or self.affinity.filter(node, task))

    def fits(self, node: NodeInfo, free: Resources, tasks: list[Task]) -> bool:
        if len(tasks) == 1:
            [task] = tasks
            return free.pick_devices(node.models_for(task), task, self._models) is not None
        return self._bindings(node, free, tasks, None) is not None

    def accepts(
        self, node: NodeInfo, tasks: list[Task], free: Resources, gone: Iterable[JobInfo]
    ) -> bool:
        """Say whether the node takes the last of these tasks, once the `gone` jobs leave `free`."""
        if not self.fits(node, free, tasks):
            return False
        if not self.affinity.applies:
            return True
        leaving = [
            (self.cluster.nodes[binding.node], binding.task)
            for job in gone
            for binding in job.placement
        ]
        for other_node, task in leaving:
            self.affinity.remove_task(other_node, task)
        objection = self.affinity.filter(node, tasks[-1])
        for other_node, task in leaving:
            self.affinity.add_task(other_node, task)
        return objection is None

    # The preemptor's own tasks.

    def place(self, node: NodeInfo, task: Task, victims: Iterable[JobInfo]) -> None:
        self.tasks_on.setdefault(node, []).append(task)
        self.placed_in_order.append((node, task))
        for victim in victims:
            self.evict(victim)
        self.affinity.place_own_task(node, task)

    def bindings(self, node: NodeInfo, free: Resources, tasks: list[Task]) -> list[Binding]:
        """Choose devices for tasks on one node, preferring those that are already free."""
        return self._bindings(node, free, tasks, node.free_as_allocated) or []

    def _bindings(
        self, node: NodeInfo, free: Resources, tasks: list[Task], free_sooner: Resources | None
    ) -> list[Binding] | None:
        bindings: list[Binding] = []
        for task in tasks:
            if bindings:
                free = free.sub(bindings[-1])
            binding = node.binding_for(free, task, self._models, free_sooner)
            if binding is None:
                return None
            bindings.append(binding)
        return bindings

    # Moves.

    def find_destinations(self, node: NodeInfo, task: Task, victims: Sequence[JobInfo]) -> bool:
        """Find a place for each of these victims that is to be moved, and say whether all have one.

        A job that has none gets the cost of a plain preemption from then on, if that is allowed.
        """
        if self.consolidation is None:
            return True
        to_move = [
            job for job in victims if (cost := self.costs[job]) and cost.reason is _CONSOLIDATION
        ]
        if not to_move:
            return True
        free = self._free_for_moved_jobs(node, task, victims)
        found = {}
        for job in sorted(to_move, key=lambda job: -job.gpus):
            self.nodes_tried += 1
            destination = self.consolidation.destination_of(job, free)
            if destination is None:
                self.costs[job] = self.candidates.cost_of(job)
                return False
            found[job] = destination
            new_node = self.cluster.nodes[destination.node]
            free[new_node] = free.get(new_node, new_node.free).sub(destination)
        self.destinations.update(found)
        return True

    def _free_for_moved_jobs(
        self, next_node: NodeInfo, next_task: Task, victims: Sequence[JobInfo]
    ) -> dict[NodeInfo, Resources]:
        """Return what a moved job could take on the nodes that this scenario has changed."""
        tasks_on = {**self.tasks_on, next_node: [*self.tasks_on.get(next_node, ()), next_task]}
        destinations = (self.cluster.nodes[binding.node] for binding in self.destinations.values())
        free_by_node = {}
        for node in dict.fromkeys([*tasks_on, *destinations]):
            free = self.free_on(node)
            if node is next_node:
                free = node.without_jobs(free, victims)
            for binding in self.bindings(node, free, tasks_on.get(node, [])):
                free = free.sub(binding)
            free_by_node[node] = free.min(node.free)
        return free_by_node
