"""Teams' weighted use of the surplus."""

from msgspec import Struct

from giveway._engine.teams import TeamBooks
from giveway._model.resources import ALL_MODELS, Amounts

TOLERANCE = 1e-6


class Use(Struct, frozen=True, gc=False):
    """A team's use in all tiers, and in one tier and those above it.

    A unit of it stands for `heaviest` thousandths of a GPU at most.
    """

    total: float
    upper: float
    heaviest: float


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
    total = 0.0
    for model, amount in usage.items():
        if model != ALL_MODELS:
            total += amount / weight(team, model)
    return total or usage.get(ALL_MODELS, 0) / weight(team, ALL_MODELS)


def place_in_queue(team: TeamBooks, now: float) -> float:
    """Present and past use together. The team with the least goes first."""
    surplus = team.surplus
    return sum(surplus.with_past(model, now) / weight(team, model) for model in surplus.present)


def present_use(team: TeamBooks, tier: int) -> Use:
    changes, use = team.present_uses.get(tier, (-1, None))
    if use is None or changes != team.root.changes:
        present, by_tier = team.surplus.present, team.surplus_by_tier[: tier + 1]
        upper = sum([weighed(team, usage) for usage in by_tier if usage])
        heaviest = max([weight(team, model) for model in present], default=0.0)
        use = Use(weighed(team, present), upper, heaviest)
        team.present_uses[tier] = (team.root.changes, use)
    return use


def spare(victim: Use, claimant: Use, gain: float) -> float:
    """How much weighted use a team can lose without the claimant's team ending up ahead.

    Both measures of present use must allow it. By the first alone, a team could lose a job on
    account of its lower tiers, take their place with it, and so be ahead or behind by turns.
    """
    return min(victim.total - claimant.total, victim.upper - claimant.upper) - gain + TOLERANCE
