"""This module rations head starts, so that a stream of short jobs cannot live on them."""

import math

from giveway._engine.base.job_info import JobInfo

# A team may have one for a sixteenth of the time, and may save up for a few.
_WAIT_FOR_EACH_SECOND = 16
_MOST_SAVED_UP = 4
_MOST_OF_THE_BORROWED_GPUS = 1 / 16


class HeadStarts:
    """HeadStarts holds the jobs that have a head start, and what each team has had of late."""

    def __init__(self) -> None:
        self.jobs: dict[JobInfo, float] = {}
        """The seconds that each was given."""
        self.displaced: dict[JobInfo, set[str]] = {}
        """The teams that each has displaced, or has gone ahead of."""
        self.with_victims: set[JobInfo] = set()
        """Those that preempted to get theirs. The victims' save and restart count as part of it."""
        self._repaid_at: dict[str, float] = {}

    def next_at(self, team: str, length: float) -> float:
        credit = (_MOST_SAVED_UP - 1) * length * _WAIT_FOR_EACH_SECOND
        return self._repaid_at.get(team, -math.inf) - credit

    def has_room(self, borrowed: int) -> bool:
        """Say whether the runs that got a head start hold few enough of the borrowed GPUs."""
        return sum([job.gpus for job in self.jobs]) <= borrowed * _MOST_OF_THE_BORROWED_GPUS

    def begin(self, job: JobInfo, seconds: float, displaced: set[str], now: float) -> None:
        self.jobs[job] = seconds
        self.displaced[job] = displaced
        owed_until = max(now, self._repaid_at.get(job.team.name, now))
        self._repaid_at[job.team.name] = owed_until + seconds * _WAIT_FOR_EACH_SECOND

    def end(self, job: JobInfo, used: float) -> None:
        del self.displaced[job]
        self.with_victims.discard(job)
        unused = max(0.0, self.jobs.pop(job) - used)
        self._repaid_at[job.team.name] -= unused * _WAIT_FOR_EACH_SECOND
