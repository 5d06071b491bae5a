"""This module describes what has changed in the cluster, and which changes a job waits for."""

from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.limit import Limit
from giveway._engine.base.reservation import Reservation
from giveway._engine.base.team import Team
from giveway._model.reasons import Reason

Obstacle = JobInfo | str
"""A job, or the name of a disruption budget, that is in a waiting job's way."""
LimitsReached = list[list[Limit]]
"""For each flavor of a waiting job, the limits that stop it."""


@dataclass(slots=True)
class Changes:
    """Changes are all that has happened since the waiting jobs were last woken."""

    freed: bool = False
    """GPUs or quota have come free."""
    other: bool = False
    """Something else may have made a victim of a job, or made one cheaper."""
    trees: dict[Team, None] = field(default_factory=dict)
    """The roots of the team trees in which a guarantee or a cap may have more room."""
    obstacles: list[Obstacle] = field(default_factory=list)
    """The jobs that have ended or saved, and the disruption budgets that have changed."""
    limits: dict[Limit, None] = field(default_factory=dict)
    """The limits against which more counts, or less."""

    def clear(self) -> None:
        self.freed = self.other = False
        self.trees.clear()
        self.obstacles.clear()
        self.limits.clear()


class Refusal(Struct, frozen=True, gc=False):
    """A Refusal says why a job has to wait, and names what would have it tried again at once.

    So does a better rank. Any other change has it tried once its back-off has ended.
    """

    reason: Reason
    try_again_at: float | None = None
    """When time alone will change the answer."""
    obstacles: Collection[Obstacle] = ()
    short_of_gpus: bool = False
    """It borrows, and the free GPUs and those of lower ranks are together too few for it."""
    victim_ready_at: float | None = None
    """When another job's `min_runtime` ends. That counts as any other change."""
    postponed_until: float | None = None
    """It has not searched at all, and is to do so then."""
    reservation: Reservation | None = None
    """What is to be reserved for it meanwhile, if it is starving."""
    inadmissible: bool = False
    """It cannot run as things are, so it is ahead of nobody and cannot starve."""
    limits_reached: LimitsReached | None = None
    """If this is set, the job is tried again as soon as it is no longer true."""
    at_user_limit: bool = False
    """Its user's limit stops it. That is nobody else's doing, so it cannot starve either."""

    @property
    def may_starve(self) -> bool:
        return not (self.inadmissible or self.at_user_limit)
