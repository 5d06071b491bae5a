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
from giveway._engine.preemption.candidates import Candidates
from giveway._engine.preemption.limit_victims import evict_until_within_limits
from giveway._engine.preemption.node_selection import place_copies
from giveway._engine.preemption.reprieve import reprieve_unneeded_victims
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._engine.preemption.whole_gang import place_whole_gang
from giveway._engine.rules.cost import DISRUPTION_BUDGET_PENALTY, VictimCost
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.resources import Placement, Task

_REGIONS_COMPARED = 16


class Plan(NamedTuple):
    """A Plan says where a job will run, and who must leave for it."""

    attempt: Attempt
    placement: Placement
    victims: dict[JobInfo, VictimCost]

    @property
    def cost(self) -> int:
        return sum(victim.cost for victim in self.victims.values())


class SearchResult(NamedTuple):
    """A SearchResult holds the best plan that a search found, and what else it learned."""

    plan: Plan | None
    budget_in_the_way: str | None
    """A disruption budget that ruled a victim out."""


def find_victims(
    state: State, attempt: Attempt, candidates: Candidates, *, ignore_budgets: bool = False
) -> SearchResult:
    """Search each rack or other region that the job may use, and keep the cheapest plan."""
    budgets = {} if ignore_budgets else state.disruption_budgets
    scenarios: list[PreemptionScenario] = []

    def search_region(region: Region) -> Plan | None:
        scenarios.append(PreemptionScenario(state, attempt, candidates, budgets))
        scenarios[-1].region = region
        return _search_scenario(scenarios[-1])

    plans = map(search_region, _likeliest_regions(state, attempt, candidates))
    compared = itertools.islice(filter(None, plans), _REGIONS_COMPARED)
    best = min(compared, key=lambda plan: plan.cost, default=None)

    # One task's cheapest node may be the only one that another could have had.
    stuck = [each.region for each in scenarios if best is None and greedy_may_have_erred(each)]
    if stuck:
        no_moves = candidates._replace(consolidation=None)
        scenarios.append(PreemptionScenario(state, attempt, no_moves, budgets))
        if place_whole_gang(scenarios[-1], stuck):
            best = _plan_of(scenarios[-1])

    in_the_way = filter(None, (scenario.budgets.in_the_way for scenario in scenarios))
    return SearchResult(best, next(in_the_way, None))


def _search_scenario(scenario: PreemptionScenario) -> Plan | None:
    # a. If a team's limit stops the job, evict jobs that count against that limit.
    if not evict_until_within_limits(scenario):
        return None

    # b. Give each task, the largest first, the node on which its victims cost the least.
    tasks_left = len(scenario.request.tasks)
    for task, copies in _batches(scenario):
        if not place_copies(scenario, task, copies, tasks_left):
            return None
        tasks_left -= copies

    # c. Put back the victims that later choices have made needless.
    if len(scenario.victims) > 1:
        reprieve_unneeded_victims(scenario)

    # d. Choose devices. Only then is it known how a job that mixes GPU models counts in limits.
    return _plan_of(scenario)


def _batches(scenario: PreemptionScenario) -> list[tuple[Task, int]]:
    """Equal tasks share one selection, unless placing one changes which nodes suit the next."""
    tasks = placing_order(scenario.request)
    if scenario.reaches_other_nodes:
        return [(task, 1) for task in tasks]
    return [(task, len(list(copies))) for task, copies in itertools.groupby(tasks)]


def _plan_of(scenario: PreemptionScenario) -> Plan | None:
    placement = scenario.placement()
    scenario.limits.usage = scenario.cluster.usage_of(placement)
    if scenario.limits.shortfall():
        return None
    victims = scenario.victim_costs()
    for job, destination in scenario.destinations.items():
        if job in victims:
            victims[job] = replace(victims[job], destination=destination)
    return Plan(scenario.attempt, placement, victims)


def _likeliest_regions(state: State, attempt: Attempt, candidates: Candidates) -> list[Region]:
    """Return the regions in which enough could be freed. Those with the most free come first."""
    consolidation = candidates.consolidation

    def could_be_freed(node: NodeInfo) -> int:
        return node.gpus_free_as_planned + sum(
            node.gpus_of(job)
            for job in node.planned_jobs
            if candidates.cost_of(job) or (consolidation and consolidation.cost_of(job))
        )

    def gpus_free(region: Region) -> int:
        return sum(node.gpus_free_as_planned for node in region or ())

    supply = of_models(could_be_freed, attempt.flavor.models)
    regions = allowed_regions(state.cluster, attempt.flavor.request, supply)
    return sorted(regions, key=gpus_free, reverse=True)


def find_victims_despite_budgets(
    state: State, attempt: Attempt, candidates: Candidates
) -> Plan | None:
    """Search again, breaking as few disruption budgets as possible, and mark who breaks which."""
    budgets = DisruptionBudgets(state.disruption_budgets, state.stopping)

    def cost_with_penalty(job: JobInfo) -> VictimCost | None:
        cost = candidates.cost_of(job)
        if cost and budgets.exceeded(job):
            return replace(cost, cost=cost.cost + DISRUPTION_BUDGET_PENALTY)
        return cost

    penalised = candidates._replace(cost_of=cost_with_penalty, consolidation=None)
    plan, _ = find_victims(state, attempt, penalised, ignore_budgets=True)
    victims = plan.victims if plan else {}
    for job in sorted(victims, key=lambda job: victims[job].cost):
        victims[job] = replace(victims[job], despite_budget=budgets.exceeded(job))
        budgets.remove_job(job)
    return plan
