"""This module chooses the victims on one node, and keeps the nodes in order of what they cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.preemption.bounds import NodeBound, bound_for_node
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._model.resources import WHOLE, Task


@dataclass(order=True, slots=True)
class NodeCandidate:
    """A NodeCandidate is a node with the victims that make room on it. The lesser is the better."""

    cost: int
    gpus_free: int
    """What is free on the node once the victims have gone. The tightest fit is the best."""
    seniority: int
    """This is less if the oldest of the victims was submitted later."""
    node_serial: int
    node: NodeInfo = field(compare=False)
    victims: Sequence[JobInfo] | None = field(compare=False)
    """None until they have been chosen. Until then, the fields above are lower bounds."""


def estimate_node(
    scenario: PreemptionScenario, task: Task, tasks_left: int, node: NodeInfo
) -> NodeCandidate | None:
    """Return the least that one more task could cost on a node, or None if it cannot be cleared."""
    tasks = [*scenario.tasks_on.get(node, ()), task]
    gpus_needed = sum([each.gpus for each in tasks])
    gpus_free = sum([amount for amount in scenario.free_on(node).devices if amount > 0])
    if gpus_needed <= gpus_free and (as_it_is := _without_victims(scenario, node, tasks)):
        return as_it_is
    costs = _costs_on(scenario, node, tasks_left)
    bound = bound_for_node(node, gpus_needed, gpus_free, costs) if costs else None
    return NodeCandidate(*bound, victims=None) if bound else None


def evaluate_node(
    scenario: PreemptionScenario, task: Task, tasks_left: int, node: NodeInfo
) -> NodeCandidate | None:
    """Choose the victims for one more task on a node, or return None if it cannot be cleared."""
    tasks = [*scenario.tasks_on.get(node, ()), task]
    if as_it_is := _without_victims(scenario, node, tasks):
        return as_it_is
    costs = _costs_on(scenario, node, tasks_left)
    return _select_victims(scenario, node, tasks, costs) if costs else None


def _without_victims(
    scenario: PreemptionScenario, node: NodeInfo, tasks: list[Task]
) -> NodeCandidate | None:
    free = scenario.free_on(node)
    if not scenario.accepts(node, tasks, free):
        return None
    return NodeCandidate(0, sum(free.devices), 0, node.serial, node, victims=())


def _costs_on(scenario: PreemptionScenario, node: NodeInfo, tasks_left: int) -> dict[JobInfo, int]:
    """Return the cost of each job on the node that could still become a victim."""
    costs = {}
    for job in node.planned_jobs:
        cost = scenario.cost_of(job)
        if cost is None or job in scenario.victims:
            continue
        if (cost.share_lost or job.spec.disruption_budgets) and not scenario.may_evict(job):
            continue
        # A gang's cost is spread over as many of its nodes as the preemptor could use.
        costs[job] = cost.cost // min(len(job.placement), tasks_left) or 1
    return costs


def _select_victims(
    scenario: PreemptionScenario, node: NodeInfo, tasks: list[Task], costs: dict[JobInfo, int]
) -> NodeCandidate | None:
    """Choose cheap victims out of `costs`, so that the node takes all of these tasks.

    The exact answer is a knapsack problem, so this takes the better of two greedy ones.
    """
    free_without_all = node.without_jobs(scenario.free_on(node), costs)
    if not scenario.accepts(node, tasks, free_without_all, costs):
        return None

    def cost_per_gpu(job: JobInfo) -> int:
        return costs[job] * WHOLE // max(node.gpus_of(job), 1)

    found = [_greedy_victims(scenario, node, tasks, costs, cost_per_gpu)]
    if len(costs) > 1 and (found[0] is None or len({job.gpus for job in costs}) > 1):
        found.append(_greedy_victims(scenario, node, tasks, costs, costs.__getitem__))
    return min(filter(None, found), default=None)


def _greedy_victims(
    scenario: PreemptionScenario,
    node: NodeInfo,
    tasks: list[Task],
    costs: dict[JobInfo, int],
    order: Callable[[JobInfo], int],
) -> NodeCandidate | None:
    # 1. Remove jobs in order, the newest first among equals, until the tasks fit.
    free = scenario.free_on(node)
    victims: list[JobInfo] = []
    for job in sorted(costs, key=lambda job: (order(job), -job.age.serial)):
        if scenario.may_evict(job, victims):
            victims.append(job)
            free = node.without_jobs(free, [job])
            if scenario.accepts(node, tasks, free, victims):
                break
    else:
        return None

    # 2. Add back each that is not needed after all, the most costly first.
    for job in sorted(victims[:-1], key=costs.__getitem__, reverse=True):
        free_with_it = node.with_job(free, job)
        others = [victim for victim in victims if victim is not job]
        if scenario.accepts(node, tasks, free_with_it, others):
            victims = others
            free = free_with_it

    cost = sum(map(costs.__getitem__, victims))
    oldest = min(victim.age.serial for victim in victims)
    return NodeCandidate(cost, sum(free.devices), -oldest, node.serial, node, victims)


class CandidateHeap:
    """A CandidateHeap gives out nodes best first.

    A node may go in as a bound. It is looked at more closely only once it could be the best.
    """

    def __init__(self, look_closer: Callable[[NodeInfo], NodeCandidate | None]) -> None:
        self._look_closer = look_closer
        self._candidates: list[NodeCandidate] = []
        self._bounds: list[NodeBound] = []

    def add(self, candidate: NodeCandidate | None) -> None:
        if candidate:
            heappush(self._candidates, candidate)

    def add_bound(self, bound: NodeBound) -> None:
        heappush(self._bounds, bound)

    def pop(self) -> NodeCandidate | None:
        self._resolve_bounds(None)
        return heappop(self._candidates) if self._candidates else None

    def has_better_than(self, rival: NodeCandidate) -> bool:
        self._resolve_bounds(rival)
        return bool(self._candidates) and self._candidates[0] < rival

    def _resolve_bounds(self, rival: NodeCandidate | None) -> None:
        """Look closer at each bound that might beat both the best candidate and the rival."""
        bounds = self._bounds
        candidates = self._candidates
        while bounds:
            best = rival
            if candidates and (rival is None or candidates[0] < rival):
                best = candidates[0]
            if (
                best
                and (best.cost, best.gpus_free, best.seniority, best.node_serial) < bounds[0][:4]
            ):
                return
            node = heappop(bounds)[-1]
            self.add(self._look_closer(node))
