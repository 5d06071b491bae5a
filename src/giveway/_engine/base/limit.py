"""This module holds the limits of one team or user, with what counts against them."""

from dataclasses import dataclass, field

from giveway._model.reasons import (
    AtLimit,
    AtUserLimit,
    LargerThanLimit,
    LargerThanUserLimit,
    Reason,
)
from giveway._model.resources import Amounts


@dataclass(eq=False, slots=True)
class Limit:
    """A Limit bounds the jobs of a team's subtree, or of a user. Quotas keeps its use up to date.

    Its amounts are by GPU model, and under ALL_MODELS, CPUS, MEMORY, JOBS and MIG_SLICES.
    """

    name: str
    most: Amounts
    is_of_a_user: bool = False
    planned: Amounts = field(default_factory=dict)
    allocated: Amounts = field(default_factory=dict)

    def reached(self, resource: str, used: int) -> Reason:
        """Return the reason for a job that has to wait until less of a resource is used."""
        reason = AtUserLimit if self.is_of_a_user else AtLimit
        return reason(self.name, self.most[resource], used, resource)

    def too_small_for(self, charge: Amounts) -> Reason | None:
        """Return why a job could not start even if nothing else counted, or None if it could."""
        reason = LargerThanUserLimit if self.is_of_a_user else LargerThanLimit
        for resource, most in self.most.items():
            if charge.get(resource, 0) > most:
                return reason(self.name, most, charge[resource], resource)
        return None
