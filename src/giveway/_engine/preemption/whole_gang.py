"""This module finds victims for a gang whose tasks could not be given nodes one at a time.

It supposes that every candidate has gone, backtracks, and puts back those that are not in the way.
"""

from collections.abc import Iterable
from itertools import islice

from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.placement.backtracking import Backtracking
from giveway._engine.placement.topology import Region
from giveway._engine.preemption.reprieve import reprieve_unneeded_victims
from giveway._engine.preemption.scenario import PreemptionScenario

_ARRANGEMENTS_TRIED = 16


def place_whole_gang(scenario: PreemptionScenario, regions: Iterable[Region]) -> bool:
    """Leave the scenario with the gang placed and its victims gone, or else return False."""
    fleet = scenario.cluster.nodes.values()
    jobs = dict.fromkeys(job for node in fleet for job in node.planned_jobs)
    for job in [job for job in jobs if scenario.may_evict(job)]:
        scenario.evict(job)
    if scenario.limits.shortfall():
        return False
    costs = scenario.victim_costs()
    # Budgets and fair shares allow each of these alone, but not all of them.
    rationed = {job for job in costs if not scenario.may_evict(job)}

    def cost_of_clearing(node: NodeInfo) -> tuple[bool, int]:
        victims = [job for job in node.planned_jobs if job in costs]
        return not rationed.isdisjoint(victims), sum(costs[job].cost for job in victims)

    nodes = sorted(fleet, key=cost_of_clearing)
    for region in regions:
        scenario.region = region
        all_gone = scenario.checkpoint()
        for _ in islice(Backtracking(scenario, nodes).arrangements(), _ARRANGEMENTS_TRIED):
            placed = scenario.checkpoint()
            reprieve_unneeded_victims(scenario, rationed)
            if _may_all_go(scenario):
                return True
            scenario.rollback(placed)
        scenario.rollback(all_gone)
    return False


def _may_all_go(scenario: PreemptionScenario) -> bool:
    victims = list(scenario.victims)
    before = scenario.checkpoint()
    for job in victims:
        scenario.evict(job, -1)
    allowed = all(scenario.may_evict(job, victims[:count]) for count, job in enumerate(victims))
    scenario.rollback(before)
    return allowed
