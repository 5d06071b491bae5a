"""This module defines the backfill reservation that a starving job holds."""

from dataclasses import dataclass

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.rank import Rank
from giveway._model.resources import Placement


@dataclass(frozen=True, eq=False)
class Reservation:
    """A Reservation sets GPUs aside for a starving job, as they come free."""

    job: JobInfo
    rank: Rank
    """It does not hold against a job of a better rank than this."""
    models: frozenset[str]
    placement: Placement
    """This is empty if a team's limit stops the job. Then it only holds back the job's team."""
    ready_by: float | None
    """When time limits will have freed all of it, if known. A job that ends by then may use it."""

    def has_same_effect(self, other: "Reservation") -> bool:
        return (
            self.rank == other.rank
            and self.models == other.models
            and set(self.placement) == set(other.placement)
            and self.ready_by == other.ready_by
        )
