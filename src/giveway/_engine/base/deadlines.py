"""This module holds what the engine keeps on the jobs that have deadlines."""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.timers import Timers
from giveway._model.calendar import DeadlineState


class Deadlines:
    """Deadlines says which jobs lifecycle/deadlines.py has to look at, and when."""

    def __init__(self) -> None:
        self.jobs: dict[JobInfo, None] = {}
        """The jobs that have deadlines."""
        self.to_review: dict[JobInfo, None] = {}
        """The jobs that have changed, or whose time has come."""
        self.timers: Timers[JobInfo] = Timers()
        self.refused: dict[JobInfo, str] = {}
        """The jobs that cannot be promoted, though they will need to be, with the cause."""
        self.would_fit: dict[JobInfo, bool] = {}
        """Whether each urgent job would fit without its team's jobs, as of `would_fit_at`."""
        self.would_fit_at: tuple[float, int] | None = None
        self.flagged: dict[str, tuple[float, DeadlineState]] = {}
        """By the id of a job, what its driver has been told of which deadline."""
        self.forecast_late: dict[JobInfo, tuple[float, str]] = {}
        """The deadline that a driver expects each of these jobs to miss, and why."""

    def forget(self, job: JobInfo) -> None:
        self.timers.set(job, None)
        self.to_review.pop(job, None)
        self.refused.pop(job, None)
        self.flagged.pop(job.id, None)
        self.forecast_late.pop(job, None)
        self.jobs.pop(job, None)
