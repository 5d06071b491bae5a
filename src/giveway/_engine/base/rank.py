"""This module defines the order of importance among jobs, waiting or running."""

from msgspec import Struct

from giveway._engine.base.team import Team
from giveway._model.job import QuotaClass

_CLASSES = (QuotaClass.PROTECTED, QuotaClass.GUARANTEED, QuotaClass.BORROWING, QuotaClass.ELASTIC)
_PROTECTED, _GUARANTEED, _BORROWING, _ELASTIC, _INADMISSIBLE = range(5)


class Rank(Struct, frozen=True, order=True, gc=False):
    """A Rank says how much a job matters. The lesser of two ranks starts first, and goes last."""

    class_order: int
    """Its quota class, as a number to sort by."""
    distance: int
    """How many steps up the team tree its guarantee is. Its own team's is at 0."""
    tier: int

    @property
    def quota_class(self) -> QuotaClass:
        return _CLASSES[self.class_order]

    @property
    def is_borrowing(self) -> bool:
        return self.class_order == _BORROWING


BEST_RANK = Rank(_PROTECTED, 0, 0)
ELASTIC_RANK = Rank(_ELASTIC, 0, 0)
INADMISSIBLE_RANK = Rank(_INADMISSIBLE, 0, 0)
"""This only sorts last the waiting jobs that cannot run as things are. It has no quota class."""


def rank_of(team: Team, tier: int, protected: bool, guarantor: Team | None) -> Rank:
    if protected:
        return Rank(_PROTECTED, 0, tier)
    if guarantor is not None:
        return Rank(_GUARANTEED, team.depth - guarantor.depth, tier)
    return Rank(_BORROWING, 0, tier)
