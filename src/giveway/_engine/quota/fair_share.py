"""This module measures teams' weighted use of borrowed GPUs.

A team's weighted use is what it borrows, divided by its weight. Fair share tries to make that
equal among the teams that want more.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from giveway._engine.base.cache import Cache
from giveway._engine.base.team import Team
from giveway._engine.quota.usage import TeamUsage
from giveway._model.resources import ALL_MODELS, Amounts
from giveway._policy import schema

_ROUNDING_TOLERANCE = 1e-6
# Where a few jobs fill the fleet, only taking turns can give teams their shares.
_WEIGHT_OF_THE_PRESENT = 0.2


class WeightedUse(Struct, frozen=True, gc=False):
    """A WeightedUse is a team's present weighted use, as a job of one tier sees it."""

    total: float
    """In all tiers."""
    from_tier_up: float
    """In that tier and those above it."""
    gpus_per_unit: float
    """The most thousandths of a GPU that one unit of it can stand for."""

    def lead_over(self, other: "WeightedUse", gain: float) -> float:
        """Return how much this team can lose, without the other ending up ahead after its gain.

        Both measures must allow it. By the total alone, a team could lose a job on account of its
        lower tiers, take their place with it, and so be ahead and behind by turns.
        """
        lead = min(self.total - other.total, self.from_tier_up - other.from_tier_up)
        return lead - gain + _ROUNDING_TOLERANCE


class FairShare:
    """FairShare works out teams' weights and weighted use, and caches both by tree."""

    def __init__(self, usage: Mapping[Team, TeamUsage], rules: schema.FairShare) -> None:
        self._usage = usage
        self._half_life = rules.half_life
        self._weight_of_present = _WEIGHT_OF_THE_PRESENT if rules.over_time else 1
        self._heaviest_first: dict[int, list[tuple[Team, WeightedUse]]] = {}
        self._now = -math.inf
        self._pasts = Cache(self._past_and_present)
        self._uses_with_past = Cache(self._use_with_past)
        self._weights: dict[Team, dict[tuple[Team, str], float]] = {}
        self._uses: dict[Team, dict[tuple[Team, int], WeightedUse]] = {}

    def forget_weights(self, team: Team) -> None:
        """Call this when a team gets its first job or loses its last."""
        if team.root.children:
            self._weights.pop(team.root, None)
            self._move_to(-math.inf)
            self.forget_uses(team)

    def forget_uses(self, team: Team) -> None:
        """Call this at any change to what a team borrows."""
        self._uses.pop(team.root, None)
        self._heaviest_first.clear()
        self._pasts.pop(team, None)
        self._uses_with_past.pop(team, None)

    def weight(self, team: Team, model: str) -> float:
        """Return the team's part of its root's weight.

        A parent's weight is split over its children that have jobs, and its own jobs.
        """
        try:
            return self._weights[team.root][team, model]
        except KeyError:
            pass
        weight = 1.0
        if team.children:
            weight = team.rules.weight_for(model) / self._weight_below(team, model)
        for ancestor in team.ancestors:
            weight *= ancestor.rules.weight_for(model)
            if ancestor.parent:
                weight /= self._weight_below(ancestor.parent, model)
        self._weights.setdefault(team.root, {})[team, model] = weight
        return weight

    def _weight_below(self, team: Team, model: str) -> float:
        members = [child for child in team.children if self._usage[child].subtree_jobs]
        if self._usage[team].own_jobs:
            members.append(team)
        return sum(member.rules.weight_for(model) for member in members) or 1.0

    def weighted(self, team: Team, usage: Amounts) -> float:
        total = 0.0
        for model, amount in usage.items():
            if model != ALL_MODELS:
                total += amount / self.weight(team, model)
        # The usage of a waiting job that has to mix models names none of them.
        return total or usage.get(ALL_MODELS, 0) / self.weight(team, ALL_MODELS)

    def uses_with_past(self, now: float) -> Mapping[Team, float]:
        """Return what borrowers queue by. The team with the least goes first."""
        self._move_to(now)
        return self._uses_with_past

    def _move_to(self, now: float) -> None:
        if now != self._now:
            self._now = now
            self._pasts.clear()
            self._uses_with_past.clear()

    def _use_with_past(self, team: Team) -> float:
        past, present = self._pasts[team]
        return past + self._weight_of_present * present

    def ahead_from(self, other: Team, team: Team, lead: float, now: float) -> float:
        """Return from when another team's past use will exceed this one's, if nothing changes.

        It must do so by what its present use adds in `lead` seconds. Infinity means never.
        """
        self._move_to(now)
        past, present = self._pasts[other]
        own_past, own_present = self._pasts[team]
        margin = present * math.copysign(1 - math.exp2(-abs(lead) / self._half_life), lead)
        behind_by = own_past + margin - past
        if behind_by <= 0:
            return now
        ahead_in_the_end = present - margin - own_present
        if ahead_in_the_end <= _ROUNDING_TOLERANCE:
            return math.inf
        wait = self._half_life * math.log2(1 + behind_by / ahead_in_the_end)
        return math.floor(now + wait) + 1

    def _past_and_present(self, team: Team) -> tuple[float, float]:
        borrowed = self._usage[team].borrowed
        past = present = 0.0
        for model, amount in borrowed.present.items():
            weight = self.weight(team, model)
            past += borrowed.past(model, self._now) / weight
            present += amount / weight
        return past, present

    def heaviest_first(self, tier: int, teams: Iterable[Team]) -> list[tuple[Team, WeightedUse]]:
        """Return the present use of the teams that borrow in a tier."""
        if tier not in self._heaviest_first:
            uses = [(team, self.present_use(team, tier)) for team in teams]
            self._heaviest_first[tier] = sorted(uses, key=lambda pair: -pair[1].total)
        return self._heaviest_first[tier]

    def present_use(self, team: Team, tier: int) -> WeightedUse:
        """Return what fair share preempts by, until it is even."""
        uses = self._uses.setdefault(team.root, {})
        use = uses.get((team, tier))
        if use is None:
            usage = self._usage[team]
            borrowed = usage.borrowed.present
            upper_tiers = usage.borrowed_by_tier[: tier + 1]
            use = uses[team, tier] = WeightedUse(
                total=self.weighted(team, borrowed),
                from_tier_up=sum([self.weighted(team, part) for part in upper_tiers if part]),
                gpus_per_unit=max([self.weight(team, model) for model in borrowed], default=0.0),
            )
        return use
