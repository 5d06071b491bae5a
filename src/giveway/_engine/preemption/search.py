"""This module is the search for victims: it finds where a job would fit at the least cost.

`find_victims` is its entry point, and `_search_scenario` lists its steps.
"""

import itertools
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.placement.affinity import placing_order
from giveway._engine.placement.backtracking import greedy_may_have_erred
from giveway._engine.placement.topology import Region, allowed_regions, of_models
from giveway._engine.preemption.node_selection import place_copies
from giveway._engine.preemption.quota_victims import evict_until_within_quota
from giveway._engine.preemption.reprieve import reprieve_unneeded_victims
from giveway._engine.preemption.scenario import PreemptionScenario, SearchRequest
from giveway._engine.preemption.whole_gang import place_whole_gang
from giveway._engine.rules.cost import DISRUPTION_BUDGET_PENALTY, VictimCost
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.state import State
from giveway._model.resources import Placement

_REGIONS_COMPARED = 16


class PreemptionPlan(NamedTuple):
    """A PreemptionPlan is a place for a job, with the victims that must leave it."""

    placement: Placement
    victims: dict[JobInfo, VictimCost]

    @property
    def cost(self) -> int:
        return sum(victim.cost for victim in self.victims.values())


class SearchResult(NamedTuple):
    """A SearchResult holds the best plan that a search found, and what else it learned."""

    plan: PreemptionPlan | None
    budget_in_the_way: str | None
    """A disruption budget that ruled a victim out."""


def find_victims(state: State, search: SearchRequest) -> SearchResult:
    """Search each rack or other region that the job may use, and keep the cheapest plan."""
    scenarios: list[PreemptionScenario] = []

    def search_region(region: Region) -> PreemptionPlan | None:
        scenarios.append(PreemptionScenario(state, search, region))
        return _search_scenario(scenarios[-1])

    plans = map(search_region, _likeliest_regions(state, search))
    compared = itertools.islice(filter(None, plans), _REGIONS_COMPARED)
    best = min(compared, key=lambda plan: plan.cost, default=None)

    # One task's cheapest node may be the only one that another could have had.
    stuck = [each.region for each in scenarios if best is None and greedy_may_have_erred(each)]
    if stuck:
        no_moves = search._replace(candidates=search.candidates._replace(consolidation=None))
        scenarios.append(PreemptionScenario(state, no_moves, None))
        if place_whole_gang(scenarios[-1], stuck):
            best = _plan_of(scenarios[-1])

    budgets = filter(None, (scenario.budgets.in_the_way for scenario in scenarios))
    return SearchResult(best, next(budgets, None))


def _search_scenario(scenario: PreemptionScenario) -> PreemptionPlan | None:
    # a. If a team's limit stops the job, evict jobs that count against that limit.
    if not evict_until_within_quota(scenario):
        return None

    # b. Give each task, the largest first, the node on which its victims cost the least.
    if not _place_tasks(scenario):
        return None

    # c. Put back the victims that later choices have made needless.
    if len(scenario.victims) > 1:
        reprieve_unneeded_victims(scenario)

    # d. Choose devices. Only then is it known how a job that mixes GPU models counts in quotas.
    return _plan_of(scenario)


def _place_tasks(scenario: PreemptionScenario) -> bool:
    tasks = placing_order(scenario.request)
    # Equal tasks share one selection, unless placing one changes which nodes suit the next.
    if scenario.reaches_other_nodes:
        batches = [(task, 1) for task in tasks]
    else:
        batches = [(task, len(list(copies))) for task, copies in itertools.groupby(tasks)]
    tasks_left = len(tasks)
    for task, copies in batches:
        if not place_copies(scenario, task, copies, tasks_left):
            return False
        tasks_left -= copies
    return True


def _plan_of(scenario: PreemptionScenario) -> PreemptionPlan | None:
    placement = scenario.placement()
    scenario.quota.usage = scenario.cluster.usage_of(placement)
    if scenario.quota.shortfall():
        return None
    victims = scenario.victim_costs()
    for job, destination in scenario.destinations.items():
        if job in victims:
            victims[job] = replace(victims[job], destination=destination)
    return PreemptionPlan(placement, victims)


def _likeliest_regions(state: State, search: SearchRequest) -> list[Region]:
    """Return the regions in which enough could be freed. Those with the most free come first."""
    flavor = search.attempt.flavor
    cost_of = search.candidates.cost_of
    consolidation = search.candidates.consolidation

    def could_be_freed(node: NodeInfo) -> int:
        return node.gpus_free_as_planned + sum(
            binding.task.gpus
            for job, bindings in node.planned_jobs.items()
            if cost_of(job) or (consolidation and consolidation.cost_of(job))
            for binding in bindings
        )

    def gpus_free(region: Region) -> int:
        return sum(node.gpus_free_as_planned for node in region or ())

    supply = of_models(could_be_freed, flavor.models)
    regions = allowed_regions(state.cluster, flavor.request, supply)
    return sorted(regions, key=gpus_free, reverse=True)


def find_victims_despite_budgets(state: State, search: SearchRequest) -> PreemptionPlan | None:
    """Search again, breaking as few disruption budgets as possible, and mark who breaks which."""
    budgets = DisruptionBudgets(state.disruption_budgets, state.stopping)

    def cost_with_penalty(job: JobInfo) -> VictimCost | None:
        cost = search.candidates.cost_of(job)
        if cost and budgets.exceeded(job):
            return replace(cost, cost=cost.cost + DISRUPTION_BUDGET_PENALTY)
        return cost

    candidates = search.candidates._replace(cost_of=cost_with_penalty, consolidation=None)
    plan, _ = find_victims(state, search._replace(candidates=candidates, disruption_budgets={}))
    victims = plan.victims if plan else {}
    for job in sorted(victims, key=lambda job: victims[job].cost):
        victims[job] = replace(victims[job], despite_budget=budgets.exceeded(job))
        budgets.remove_job(job)
    return plan
