"""This module holds what one team uses now, and what it has used of late."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from giveway._engine.quota.guarantees import GuaranteeAllocator
from giveway._model.resources import Amounts


class DecayedUsage:
    """DecayedUsage keeps a present level for each key, and a mean of its past that fades."""

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        self.present: dict[str, int] = {}
        self.total = 0
        self.since = -math.inf
        """When the total last rose from nothing, or fell to it."""
        self._since_before = -math.inf
        self._past: dict[str, tuple[float, float]] = {}
        """Each key's mean, and the moment for which it was worked out."""

    def past(self, key: str, now: float) -> float:
        mean, at = self._past.get(key, (0.0, now))
        level = self.present.get(key, 0)
        return level + (mean - level) * math.exp2((at - now) / self._half_life)

    def present_and_past(self, key: str, now: float) -> float:
        return self.present.get(key, 0) + self.past(key, now)

    def add(self, key: str, amount: int, now: float) -> None:
        self._past[key] = (self.past(key, now), now)
        self.present[key] = self.present.get(key, 0) + amount
        if self.total in (0, -amount):
            # A job that is entered again in the same moment has made no break.
            since = self._since_before if self.since == now else now
            self._since_before = self.since
            self.since = since
        self.total += amount

    def means(self, now: float) -> dict[str, float]:
        """Return the means that are worth storing."""
        means = {key: self.past(key, now) for key in self._past}
        return {key: mean for key, mean in means.items() if mean >= 1}

    def restore_since(self, since: float, now: float) -> None:
        """Restore `since`, whether the team's jobs are added before this or at the same moment."""
        self.since = since if self.total else now
        self._since_before = since

    def restore(self, means: Mapping[str, float], at: float, now: float) -> None:
        """Take up the means that were stored at an earlier moment."""
        fade = 0.5 ** (max(0.0, now - at) / self._half_life)
        for key, mean in means.items():
            self._past[key] = (mean * fade, now)
            self.present.setdefault(key, 0)


@dataclass(eq=False, slots=True, kw_only=True)
class TeamUsage:
    """A TeamUsage is the account of one team. Quotas keeps its amounts up to date.

    Amounts are thousandths of a GPU, and are as planned unless their name says otherwise.
    """

    # Of the team's whole subtree.
    guarantee: GuaranteeAllocator
    planned: Amounts = field(default_factory=dict)
    allocated: Amounts = field(default_factory=dict)
    protected: int = 0
    """What its protected jobs use, which its cap limits."""
    subtree_jobs: int = 0
    """How many jobs there are, in any phase."""

    # Of the team's own jobs.
    own_jobs: int = 0
    elastic: int = 0
    """What elastic replicas use. They count in none of the fields below."""
    borrowed: DecayedUsage
    """By model, what the jobs use that no guarantee covers."""
    protected_unguaranteed: int = 0
    """How much of that its protected jobs use. Only fair share takes it for borrowed."""
    borrowed_by_tier: list[Amounts]
    by_user: DecayedUsage
