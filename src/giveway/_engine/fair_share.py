"""Teams' weighted use of the surplus."""

from giveway._engine.teams import TeamBooks
from giveway._model.resources import ALL_MODELS, Amounts

TOLERANCE = 1e-6


def weight(team: TeamBooks, model: str) -> float:
    """A parent's weight is split over those of its children that have jobs, and its own jobs."""
    if model not in team.weights:
        own = team.rules.weight_for(model)
        result = own / _weight_below(team, model) if team.children else 1.0
        for member in team.lineage:
            result *= member.rules.weight_for(model)
            if member.parent:
                result /= _weight_below(member.parent, model)
        team.weights[model] = result
    return team.weights[model]


def _weight_below(team: TeamBooks, model: str) -> float:
    members = [child for child in team.children if child.subtree_jobs]
    return sum(m.rules.weight_for(model) for m in members + [team] * bool(team.own_jobs)) or 1.0


def weighed(team: TeamBooks, usage: Amounts) -> float:
    by_model = (n / weight(team, model) for model, n in usage.items() if model != ALL_MODELS)
    return sum(by_model) or usage.get(ALL_MODELS, 0) / weight(team, ALL_MODELS)


def place_in_queue(team: TeamBooks, now: float) -> float:
    """Present and past use together. The team with the least goes first."""
    surplus = team.surplus
    return sum(surplus.with_past(model, now) / weight(team, model) for model in surplus.present)


def present_use(team: TeamBooks, tier: int) -> tuple[float, float]:
    """Use in all tiers, and in this tier and those above it."""
    upper = sum(weighed(team, usage) for usage in team.surplus_by_tier[: tier + 1] if usage)
    return weighed(team, team.surplus.present), upper


def spare(victim: tuple[float, float], claimant: tuple[float, float], gain: float) -> float:
    """How much weighted use a team can lose without the claimant's team ending up ahead.

    Both measures of present use must allow it. By the first alone, a team could lose a job on
    account of its lower tiers, take their place with it, and so be ahead or behind by turns.
    """
    return min(victim[0] - claimant[0], victim[1] - claimant[1]) - gain + TOLERANCE


def in_gpus(team: TeamBooks, weighted_use: float) -> int:
    """The most of what a team is borrowing that so much weighted use could stand for."""
    heaviest = max((weight(team, model) for model in team.surplus.present), default=0.0)
    return int(weighted_use * heaviest)
