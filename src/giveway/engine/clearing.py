"""Running the search for victims: in each domain, and within disruption budgets if it can."""

from collections.abc import Mapping
from typing import NamedTuple

from giveway.engine.budgets import BudgetTrial
from giveway.engine.company import Company, in_some_domain
from giveway.engine.costs import BUDGET_PENALTY, Price
from giveway.engine.entry import Entry
from giveway.engine.order import Bid
from giveway.engine.placement import LessKeeps
from giveway.engine.state import State
from giveway.engine.timers import earliest
from giveway.engine.victims import Clearance, Market, Search
from giveway.model.resources import WHOLE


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
    trials: list[tuple[Search, BudgetTrial]] = []

    def attempt(company: Company) -> Clearance | None:
        quota = state.quota_trial(bid.entry, bid.offer.usage)
        budgets = BudgetTrial(allowed, state.stopping)
        trials.append((Search(cluster, bid, market, quota, budgets, company, less_keeps), budgets))
        return trials[-1][0].run()

    clearance = in_some_domain(
        cluster,
        bid.entry.job.demand,
        (cluster.on_paper,),
        lambda host: WHOLE * len(host.node.cards),
        attempt,
    )
    return Searched(
        clearance,
        sum(trial.steps for trial, _ in trials),
        earliest(*(trial.first_to_come_of_age() for trial, _ in trials)) if clearance else None,
        next((budgets.in_the_way for _, budgets in trials if budgets.in_the_way), None),
    )


def search_despite_budgets(
    state: State, bid: Bid, market: Market, less_keeps: LessKeeps
) -> Searched:
    """Each victim beyond a budget is marked with it."""
    budgets = BudgetTrial(state.budgets, state.stopping)

    def price(entry: Entry) -> Price | None:
        found = market.price(entry)
        if found and budgets.exceeded(entry):
            return found._replace(cost=found.cost + BUDGET_PENALTY)
        return found

    searched = search(state, bid, market._replace(price=price), less_keeps, {})
    victims = searched.clearance.victims if searched.clearance else {}
    for victim in sorted(victims, key=lambda entry: victims[entry].cost):
        victims[victim] = victims[victim]._replace(despite_budget=budgets.exceeded(victim))
        budgets.spend(victim, +1)
    return searched
