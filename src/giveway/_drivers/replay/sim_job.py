"""This module describes a job in a replay: its progress, and its runs so far."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from giveway._model.job import Job
from giveway._model.resources import Placement
from giveway._sources.records import MeasuredUse


class RunOutcome(StrEnum):
    """This says how a run ended, or that the replay stopped first."""

    FINISHED = "finished"
    PREEMPTED = "preempted"
    CLEARED = "cleared"
    """It was stopped for a reservation or for maintenance."""
    TIMED_OUT = "timed-out"
    RECLAIMED = "reclaimed"
    """It was stopped as idle, or it got as far as a real reclaim let it."""
    RUNNING = "running"


FINISHED, PREEMPTED, CLEARED, TIMED_OUT, RECLAIMED, RUNNING = RunOutcome


class Reclaim(NamedTuple):
    """This is what came of stopping an idle run. Its amounts are seconds."""

    taken_back: float
    """The measured idle time that was still to come."""
    unsaved: float
    """The work that it had done before it fell idle, and had not saved."""
    back_at: float | None
    """When its job is submitted again, or None if that had no more work."""


@dataclass(slots=True)
class SimRun:
    """A SimRun is one run of a job in a replay."""

    placement: Placement
    start: float
    end: float = math.inf
    outcome: RunOutcome = RUNNING
    reclaim: Reclaim | None = None

    @property
    def back_at(self) -> float | None:
        """When its job is submitted again, if it was reclaimed with work still to do."""
        return self.reclaim.back_at if self.reclaim else None


@dataclass(slots=True, eq=False)
class SimJob:
    """A SimJob is a job in a replay, with its progress and its runs so far."""

    job: Job
    duration: float
    """How long it runs if nothing interrupts it."""
    work_left: float
    """The seconds of work that were left when its latest run began, or once that was stopped."""
    use: MeasuredUse | None = None
    redone: float = 0.0
    """The seconds of work that it has had to do again."""
    stopping: RunOutcome | None = None
    """How its run is to end, if it has been told to stop and has not stopped yet."""
    was_promoted: bool = False
    was_flagged: bool = False
    """Whether the engine has marked it as idle."""
    runs: list[SimRun] = field(default_factory=list)

    @property
    def last_outcome(self) -> RunOutcome | None:
        """How its latest run ended, or None if it never started."""
        return self.runs[-1].outcome if self.runs else None

    @property
    def has_ended(self) -> bool:
        outcome = self.last_outcome
        if outcome is RECLAIMED:
            return self.runs[-1].back_at is None
        return outcome is FINISHED or outcome is TIMED_OUT

    @property
    def delay(self) -> float | None:
        """The time lost to waiting, restarts and redone work, or None if it has not ended."""
        if not self.has_ended:
            return None
        # A job that is cut short gains nothing by that: only the time that it ran is taken off.
        work_done = self.duration - (0 if self.last_outcome is FINISHED else self.work_left)
        return max(0.0, self.runs[-1].end - self.job.submitted_at - work_done)
