"""This module defines the reservation, which is the one way to hold a place that is not yet in use.

    purpose      the place is held for                       it is
    NOMINATION   a job that waits for its victims to leave   firm
    RESTART      the next run of a job that is stopping      firm
    STARVATION   a starving job, as the GPUs come free       tentative

A *firm* reservation is in the plan, and counts against its team, since its job is NOMINATED. For a
restart that job is a stand-in, of which no driver hears. A *tentative* one only marks devices,
which other jobs may still be using. rules/reservations.py says who may use reserved GPUs.

The places of a running gang's missing pods need no reservation: they are part of its placement, so
that fair share and the search for victims count the gang at its full size.
"""

from enum import StrEnum, auto

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.rank import BEST_RANK, Rank
from giveway._engine.base.team import Team
from giveway._model.resources import Placement


class Purpose(StrEnum):
    """A Purpose says why a place is held. The table at the top of this module explains them."""

    NOMINATION = auto()
    RESTART = auto()
    STARVATION = auto()


NOMINATION, RESTART, STARVATION = Purpose


class Reservation(Struct, frozen=True, eq=False):
    """A Reservation holds a place for a job. `State.reserve` adds one, and `release` drops it."""

    purpose: Purpose
    job: JobInfo
    placement: Placement
    """This is empty if a team's limit stops a starving job. Then it only holds back that team."""
    rank: Rank = BEST_RANK
    """A job of a better rank than this may use the place as if it were free."""
    models: frozenset[str] = frozenset()
    """The GPU models on which later jobs of the same team are held back."""
    starts_at: float | None = None
    """When the place will be needed, if that is known. A job that is gone by then may use it."""
    expires_at: float | None = None
    against: frozenset[Team] | None = None
    """The teams whose jobs of its own rank have to honour it. None stands for all."""
    held_until: float | None = None
    """Until when it is kept from jobs that would lose work by giving it back. Then, None."""

    @property
    def is_firm(self) -> bool:
        return self.purpose is not STARVATION

    def has_same_effect(self, other: "Reservation") -> bool:
        return (
            self.rank == other.rank
            and self.models == other.models
            and set(self.placement) == set(other.placement)
            and self.starts_at == other.starts_at
            and self.against == other.against
            and self.held_until == other.held_until
        )
