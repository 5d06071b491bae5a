"""Running the search for victims: in each domain, and within disruption budgets if it can."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.budgets import BudgetTrial
from giveway._engine.company import Company, in_some_domain
from giveway._engine.costs import BUDGET_PENALTY, Price
from giveway._engine.entry import JobInfo
from giveway._engine.host import NodeInfo
from giveway._engine.order import Bid
from giveway._engine.pacing import is_large
from giveway._engine.placement import LessKeeps
from giveway._engine.state import State
from giveway._engine.timers import earliest
from giveway._engine.topology import Region, of_models, required_regions
from giveway._engine.trial import Market, Trial
from giveway._engine.victims import Clearance, Search

_REGIONS_COMPARED = 16


class Searched(NamedTuple):
    """`budget` names one that ruled a victim out."""

    clearance: Clearance | None
    steps: int
    first_to_come_of_age: float | None
    budget: str | None


def search(
    state: State, bid: Bid, market: Market, less_keeps: LessKeeps, allowed: Mapping[str, int]
) -> Searched:
    cluster = state.cluster
    trials: list[tuple[Trial, BudgetTrial]] = []

    def attempt(region: Region, company: Company) -> Clearance | None:
        quota = state.quota_trial(bid.entry, bid.offer.usage)
        budgets = BudgetTrial(allowed, state.stopping)
        trial = Trial(cluster, bid, market, quota, budgets, company, less_keeps, region)
        trials.append((trial, budgets))
        return Search(trial).run()

    demand, books = bid.offer.demand, (cluster.on_paper,)
    found = (
        in_some_domain(cluster, demand, books, lambda host: host.size, partial(attempt, region))
        for region in _likeliest_regions(state, bid, market)
    )
    clearances = islice(filter(None, found), _REGIONS_COMPARED)
    clearance = min(clearances, key=lambda each: each.cost, default=None)
    wakes = clearance and not bid.protected
    return Searched(
        clearance,
        sum(trial.steps for trial, _ in trials),
        _first_to_come_of_age(state, [trial for trial, _ in trials]) if wakes else None,
        next((budgets.in_the_way for _, budgets in trials if budgets.in_the_way), None),
    )


def _first_to_come_of_age(state: State, trials: list[Trial]) -> float | None:
    """In a large cluster one does every second, so all are awaited together."""
    min_runtime = state.policy.preemption.min_runtime
    young_since = state.now - min_runtime - 1
    if is_large(state):
        young = (entry.started_at >= young_since for trial in trials for entry in trial.compared)
        return state.now + min_runtime if min_runtime and any(young) else None
    return earliest(*(trial.first_to_come_of_age(young_since) for trial in trials))


def _likeliest_regions(state: State, bid: Bid, market: Market) -> list[Region]:
    """Those in which enough could be freed, with those that lack the least first."""

    def could_be_freed(host: NodeInfo) -> int:
        return host.gpus_soon + sum(
            spot.task.gpus
            for entry, spots in host.tenants.items()
            if market.price(entry) or (market.moves and market.moves.price(entry))
            for spot in spots
        )

    supply = of_models(could_be_freed, bid.offer.models)
    regions = required_regions(state.cluster, bid.offer.demand, supply)
    return sorted(regions, key=lambda region: -sum(host.gpus_soon for host in region or ()))


def search_despite_budgets(
    state: State, bid: Bid, market: Market, less_keeps: LessKeeps
) -> Searched:
    """Each victim beyond a budget is marked with it."""
    budgets = BudgetTrial(state.budgets, state.stopping)

    def price(entry: JobInfo) -> Price | None:
        found = market.price(entry)
        if found and budgets.exceeded(entry):
            return replace(found, cost=found.cost + BUDGET_PENALTY)
        return found

    searched = search(state, bid, market._replace(price=price, moves=None), less_keeps, {})
    victims = searched.clearance.victims if searched.clearance else {}
    for victim in sorted(victims, key=lambda entry: victims[entry].cost):
        victims[victim] = replace(victims[victim], despite_budget=budgets.exceeded(victim))
        budgets.spend(victim, +1)
    return searched
