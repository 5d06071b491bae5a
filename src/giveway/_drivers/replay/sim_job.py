"""This module describes a job in a replay: its progress, and its runs so far."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from giveway._model.job import Job
from giveway._model.resources import Placement


class RunOutcome(StrEnum):
    """This says how a run ended, or that the replay stopped first."""

    FINISHED = "finished"
    PREEMPTED = "preempted"
    CLEARED = "cleared"
    """It was stopped for a reservation or for maintenance."""
    TIMED_OUT = "timed-out"
    RUNNING = "running"


FINISHED, PREEMPTED, CLEARED, TIMED_OUT, RUNNING = RunOutcome


@dataclass(slots=True)
class SimRun:
    """A SimRun is one run of a job in a replay."""

    placement: Placement
    start: float
    end: float = math.inf
    outcome: RunOutcome = RUNNING


@dataclass(slots=True, eq=False)
class SimJob:
    """A SimJob is a job in a replay, with its progress and its runs so far."""

    job: Job
    duration: float
    """How long it runs if nothing interrupts it."""
    work_left: float
    """The seconds of work that were left when its latest run began, or once that was stopped."""
    redone: float = 0.0
    """The seconds of work that it has lost to preemptions."""
    stopping: RunOutcome | None = None
    """How its run is to end, if it has been told to stop and has not stopped yet."""
    was_promoted: bool = False
    runs: list[SimRun] = field(default_factory=list)

    @property
    def last_outcome(self) -> RunOutcome | None:
        """How its latest run ended, or None if it never started."""
        return self.runs[-1].outcome if self.runs else None

    @property
    def delay(self) -> float | None:
        """The time lost to waiting, restarts and redone work, or None if it has not ended."""
        outcome = self.last_outcome
        if outcome is not FINISHED and outcome is not TIMED_OUT:
            return None
        work_done = self.duration if outcome is FINISHED else self.duration - self.work_left
        return max(0.0, self.runs[-1].end - self.job.submitted_at - work_done)
