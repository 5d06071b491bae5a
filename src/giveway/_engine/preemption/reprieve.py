"""This module takes back the victims that a finished search turns out not to need.

As in kube-scheduler, that is called a reprieve. It happens before anyone has been given notice.
"""

import itertools
from collections.abc import Container

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._model.resources import Task


def reprieve_unneeded_victims(scenario: PreemptionScenario, first: Container[JobInfo] = ()) -> None:
    """Put back each victim beside which the preemptor fits: `first`, and then the most costly."""
    victims = scenario.victim_costs()
    # A victim that is a gang may have freed nodes that the preemptor has not used.
    unused_nodes: list[NodeInfo] = []
    if not scenario.on_tasks:
        freed = dict.fromkeys(itertools.chain(*map(scenario.nodes_of, victims)))
        unused_nodes = [node for node in freed if node not in scenario.tasks_on]

    for victim in sorted(victims, key=lambda job: (job not in first, -victims[job].cost)):
        before = scenario.checkpoint()
        scenario.evict(victim, -1)
        is_needed = (
            scenario.limits.shortfall()
            or not scenario.still_suits()
            or not _make_room_for(scenario, victim, unused_nodes)
        )
        if is_needed:
            scenario.rollback(before)


def _make_room_for(
    scenario: PreemptionScenario, returning: JobInfo, unused_nodes: list[NodeInfo]
) -> bool:
    """Shift the preemptor's tasks that are in a returning job's way onto unused nodes.

    If that cannot be done for all of them, change nothing and return False.
    """
    shifts: dict[NodeInfo, NodeInfo] = {}
    for node in dict.fromkeys(scenario.nodes_of(returning)):
        tasks = scenario.tasks_on.get(node)
        if not tasks or scenario.fits(node, scenario.free_on(node), tasks):
            continue
        available = (other for other in unused_nodes if other not in shifts.values())
        new_node = next((other for other in available if _takes(scenario, other, tasks)), None)
        if new_node is None:
            return False
        shifts[node] = new_node

    for node, new_node in shifts.items():
        scenario.shift(node, new_node)
        unused_nodes.append(node)
    return True


def _takes(scenario: PreemptionScenario, node: NodeInfo, tasks: list[Task]) -> bool:
    if node in scenario.tasks_on or not all(scenario.may_use(node, task) for task in tasks):
        return False
    return scenario.fits(node, scenario.free_on(node), tasks)
