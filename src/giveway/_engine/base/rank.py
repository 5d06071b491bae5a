"""This module defines the order of importance among jobs, waiting or running."""

from functools import cache

from msgspec import Struct

from giveway._engine.base.team import Team
from giveway._model.job import QuotaClass
from giveway._policy.schema import MAX_TEAMS, MAX_TIERS

_CLASSES = (QuotaClass.PROTECTED, QuotaClass.GUARANTEED, QuotaClass.BORROWING, QuotaClass.ELASTIC)
_PROTECTED, _GUARANTEED, _BORROWING, _ELASTIC = _CLASSES


class Rank(Struct, frozen=True, order=True, gc=False):
    """A Rank says how much a job matters. The lesser of two ranks starts first, and goes last."""

    number: int
    """It sorts by quota class, then by how far up the team tree its guarantee is, then by tier."""
    quota_class: QuotaClass
    tier: int
    is_borrowing: bool


@cache
def _rank(quota_class: QuotaClass, distance: int, tier: int) -> Rank:
    """Equal ranks are one object, which makes comparing places in the queue faster."""
    number = (_CLASSES.index(quota_class) * MAX_TEAMS + distance) * MAX_TIERS + tier
    return Rank(number, quota_class, tier, quota_class is _BORROWING)


BEST_RANK = _rank(_PROTECTED, 0, 0)
BEST_BORROWING_RANK = _rank(_BORROWING, 0, 0)
ELASTIC_RANK = _rank(_ELASTIC, 0, 0)
INADMISSIBLE_RANK = _rank(_ELASTIC, 1, 0)
"""This only sorts last the waiting jobs that cannot run as things are."""


def rank_of(team: Team, tier: int, protected: bool, guarantor: Team | None) -> Rank:
    if protected:
        return _rank(_PROTECTED, 0, tier)
    if guarantor is not None:
        return _rank(_GUARANTEED, team.depth - guarantor.depth, tier)
    return _rank(_BORROWING, 0, tier)
