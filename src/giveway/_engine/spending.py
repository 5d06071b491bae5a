"""Monthly budgets. A team that has spent its own, or is under one that has, borrows no more."""

from collections import Counter

from giveway._model.events import Hours
from giveway._policy.prices import Prices
from giveway._policy.schema import Policy


def spend_limits_used(policy: Policy, hours: Hours) -> dict[str, float]:
    """For each team that has a budget, the part of it that has gone."""
    prices = Prices.of_policy(policy)
    held: Counter[str] = Counter()
    cost: Counter[str] = Counter()
    for team, by_model in hours.items():
        for above in policy.ancestors(team):
            held.update({above: sum(by_model.values())})
            cost.update({above: sum(n * prices.of(m).amount for m, n in by_model.items())})
    used = {}
    for team in dict.fromkeys([*policy.teams, *held]):
        if budget := policy.team(team).budget:
            pairs = ((held[team], budget.gpu_hours), (cost[team], budget.money))
            used[team] = max(spent / most for spent, most in pairs if most)
    return used


class Spending:
    def __init__(self) -> None:
        self.hours: Hours = {}
        self.known_at = 0.0
        self.exhausted: set[str] = set()

    def reckon(self, policy: Policy) -> bool:
        """True if another set of teams may borrow now."""
        before, used = self.exhausted, spend_limits_used(policy, self.hours)
        self.exhausted = {team for team, part in used.items() if part >= 1}
        return self.exhausted != before

    def in_the_way(self, policy: Policy, team: str) -> str | None:
        lineage = policy.ancestors(team) if self.exhausted else ()
        return next((above for above in lineage if above in self.exhausted), None)
