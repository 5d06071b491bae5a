"""This module holds teams to their monthly spend limits, which the policy calls budgets.

A team that has reached its own limit, or is under a team that has, borrows no more.
"""

from collections import defaultdict

from giveway._engine.base.team import Team
from giveway._model.events import Hours
from giveway._policy.prices import Prices
from giveway._policy.schema import Policy


def spend_limits_used(policy: Policy, hours: Hours) -> dict[str, float]:
    """Return the fraction that has gone of each team's spend limit, for those that have one."""
    prices = Prices.of_policy(policy)
    gpu_hours: defaultdict[str, float] = defaultdict(float)
    money: defaultdict[str, float] = defaultdict(float)
    for team, by_model in hours.items():
        cost = sum(held * prices.of(model).amount for model, held in by_model.items())
        for ancestor in policy.ancestors(team):
            gpu_hours[ancestor] += sum(by_model.values())
            money[ancestor] += cost
    used = {}
    for team in dict.fromkeys([*policy.teams, *gpu_hours]):
        if budget := policy.team(team).budget:
            measures = ((gpu_hours[team], budget.gpu_hours), (money[team], budget.money))
            used[team] = max(spent / limit for spent, limit in measures if limit)
    return used


class SpendLimits:
    """SpendLimits holds what teams have spent this month, as a driver last reported it."""

    def __init__(self, policy: Policy, hours: Hours, known_at: float) -> None:
        self.hours = hours
        self.known_at = known_at
        used = spend_limits_used(policy, hours)
        self.exhausted = {team for team, fraction in used.items() if fraction >= 1}
        """The teams that have reached their limit."""

    def in_the_way(self, team: Team) -> str | None:
        """Return the nearest team whose limit keeps this one from borrowing."""
        for ancestor in team.ancestors:
            if ancestor.name in self.exhausted:
                return ancestor.name
        return None
