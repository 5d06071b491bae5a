"""This module finds the cheapest nodes for a preemptor's tasks, by branch and bound.

The index of victims hands out the nodes in the order of lower bounds on their costs. Victims are
chosen on a node only while it could still be the best.
"""

import itertools
from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._model.resources import Task

_Choice = tuple[int, Sequence[JobInfo]]
"""Some victims on one node, after their cost."""
_NO_VICTIMS: _Choice = 0, ()


def place_copies(scenario: PreemptionScenario, task: Task, copies: int, tasks_left: int) -> bool:
    """Place copies of a task, with their victims. `tasks_left` counts all that have no node yet."""
    nodes = scenario.cluster.by_serial
    nodes_needed = copies if scenario.request.one_per_node else 1
    bounds = scenario.candidates.bounds
    unseen = bounds.cheapest_nodes(scenario.cluster, task.gpus, tasks_left, nodes_needed)
    next_unseen = next(unseen, None)
    if next_unseen is None:
        return False
    heap = [next_unseen]
    choices: dict[int, _Choice] = {}
    """What has been worked out since the last task was placed."""

    def look_again_at(jobs: Sequence[JobInfo]) -> None:
        # Bounds know nothing of the scenario, in which a victim has left all of its nodes.
        for node in dict.fromkeys(itertools.chain(*map(scenario.nodes_of, jobs))):
            heappush(heap, (0, node.gpus_free_as_planned, node.serial))

    look_again_at(list(scenario.victims))
    while heap:
        # 1. Choose victims on the node with the least key, and put it back if they cost more.
        key = heappop(heap)
        _, free, serial = key
        node = nodes[serial]
        choice = choices.get(serial) or _choose_victims(scenario, task, tasks_left, node)
        ends_the_search = copies == 1 and choice == _NO_VICTIMS
        if key is next_unseen and not ends_the_search and (next_unseen := next(unseen, None)):
            heappush(heap, next_unseen)
        if choice is None:
            continue
        cost, victims = choices[serial] = choice
        if heap and (cost, free, serial) > heap[0]:
            heappush(heap, (cost, free, serial))
            continue

        # 2. It is the best. Take it, if every job that is to be moved has somewhere to go.
        choices.clear()
        heappush(heap, (0, free, serial))
        if scenario.find_destinations(node, task, victims):
            for victim in victims:
                scenario.evict(victim)
            scenario.place(node, task)
            copies -= 1
            tasks_left -= 1
            if not copies:
                return True
            look_again_at([victim for victim in victims if len(victim.placement) > 1])
    return False


def _choose_victims(
    scenario: PreemptionScenario, task: Task, tasks_left: int, node: NodeInfo
) -> _Choice | None:
    """Choose cheap victims for one more task on a node, or return None if it cannot be cleared.

    The exact answer is a knapsack problem, so this takes the better of two greedy ones.
    """
    if (task.devices and node.models.isdisjoint(scenario.models)) or not scenario.may_use(
        node, task
    ):
        return None
    tasks = [*scenario.tasks_on.get(node, ()), task]
    free = scenario.free_on(node)
    if scenario.accepts(node, tasks, free):
        return _NO_VICTIMS

    costs = {}
    for job in node.planned_jobs:
        cost = scenario.cost_of(job)
        if cost is None or job in scenario.victims:
            continue
        if not (cost.share_lost or job.spec.disruption_budgets) or scenario.may_evict(job):
            # A gang's cost is spread over as many of its nodes as the preemptor could use.
            costs[job] = cost.cost // min(len(job.placement), tasks_left) or 1
    if not costs or not scenario.accepts(node, tasks, node.without_jobs(free, costs), costs):
        return None
    if len(costs) == 1:
        return sum(costs.values()), list(costs)

    found = [
        _greedy(scenario, node, tasks, costs, lambda job: costs[job] / (node.gpus_of(job) or 1))
    ]
    if found[0] is None or len({job.gpus for job in costs}) > 1:
        found.append(_greedy(scenario, node, tasks, costs, costs.__getitem__))
    return min(filter(None, found), key=lambda choice: choice[0], default=None)


def _greedy(
    scenario: PreemptionScenario,
    node: NodeInfo,
    tasks: list[Task],
    costs: dict[JobInfo, int],
    order: Callable[[JobInfo], float],
) -> _Choice | None:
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
    return sum(map(costs.__getitem__, victims)), victims
