"""This module describes who is expected to hold the GPUs, whichever scheduler starts the jobs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from giveway._model.calendar import BookingView, Period
from giveway._model.resources import Placement


@dataclass(slots=True)
class ExpectedRun:
    """This is a run that is under way, or is expected to start. Its job may well end sooner."""

    job_id: str
    team: str
    tier: str
    gpus: int
    starts_at: float
    ends_at: float
    """Infinity if it has no time limit, and nothing is known to stop it."""
    placement: Placement = ()
    has_started: bool = False


class BookedPeriod(NamedTuple):
    """This is one period of a reservation or of maintenance, on the engine's clock."""

    period: Period
    devices: dict[str, tuple[int, ...]]
    gpus: dict[str, int]

    @property
    def starts_at(self) -> float:
        return self.period.starts_at

    @property
    def ends_at(self) -> float:
        """Infinity if it lasts until it is undone."""
        return self.period.ends_at or math.inf


@dataclass(frozen=True, kw_only=True)
class FleetForecast:
    """This says what will happen if no job arrives, and none ends before its time limit.

    `running` and `estimated` are a rough answer for any fleet. `placed` is an exact one, which
    may not reach far.
    """

    at: float
    running: list[ExpectedRun]
    """The runs under way, each to its time limit."""
    estimated: list[ExpectedRun]
    """The waiting jobs for which there is a rough start. They have no placement."""
    waiting: int
    """How many jobs are in the queue."""
    held_back: int = 0
    """How many more wait, and are kept out of the queue by the policy."""
    placed: list[ExpectedRun]
    """The runs under way, and those that the second engine starts before `placed_until`."""
    placed_until: float
    followed: frozenset[str] = frozenset()
    """The jobs of the queue that the second engine was told of."""
    bookings: list[BookingView]
    is_slurms: bool = False
    problem: str | None = None

    @property
    def left_out(self) -> int:
        return self.waiting - len(self.followed)
