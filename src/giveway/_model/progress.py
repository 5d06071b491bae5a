"""A job's progress is all that it carries from one attempt to the next."""

from msgspec import Struct, field
from msgspec.structs import replace

from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.job import Checkpointing
from giveway._model.reasons import (
    Cancelled,
    Exited,
    Preempted,
    Reason,
    Resized,
    StopReason,
    TimeLimitReached,
)


def saved_work(
    declared: Checkpointing, stats: CheckpointStats, started_at: float, now: float
) -> float:
    """Return the seconds of a run up to its last checkpoint: as reported, or else as declared."""
    if stats.at is not None and stats.at >= started_at:
        return min(stats.at, now) - started_at
    if declared.interval:
        return (now - started_at) // declared.interval * declared.interval
    return 0.0


class JobProgress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is what has happened to a job so far, over all of its attempts.

    The engine keeps one for each job. A driver stores it, and hands it back with Submitted or
    Adopted. Both count with the methods here, so that they count alike.
    """

    attempts: int = 0
    """How many times the job has started."""
    preemptions: int = 0
    retries: int = 0
    """How many times it has been queued again after a failure."""
    time_outs: int = 0
    """How many times it has been queued again at its time limit."""
    waiting_since: float | None = None
    """When it last joined the queue. None means when it was submitted."""
    failed_nominations: int = field(default=0, name="losses")
    """How many times it won a place and then could not take it."""
    nomination_failed_at: float = field(default=0, name="lost_at")
    time_used: float = 0
    """How much of its time limit went on runs that ended in a resize."""
    time_run: float = 0
    """How long its earlier runs lasted in all."""
    time_saved: float = 0
    """How much of that is kept in its checkpoints. Only a deadline goes by this."""
    checkpoints: CheckpointStats = field(default=NO_CHECKPOINTS, name="saving")

    def after_start(self) -> "JobProgress":
        return replace(self, attempts=self.attempts + 1)

    def after_stop(self, reason: Reason | None, now: float, ran: float) -> "JobProgress":
        """Count a run that was stopped after `ran` seconds.

        A resized job carries on within the same time limit. Any other gets its whole limit again.
        """
        return replace(
            self,
            preemptions=self.preemptions + (1 if isinstance(reason, Preempted) else 0),
            waiting_since=now,
            time_used=self.time_used + ran if isinstance(reason, Resized) else 0,
            time_run=self.time_run + ran,
        )

    def after_requeue(self, reason: Reason | None, now: float, ran: float) -> "JobProgress":
        """Count a run that has ended, of a job that is to run again."""
        return replace(
            self.after_stop(reason, now, ran),
            retries=self.retries + isinstance(reason, Exited),
            time_outs=self.time_outs + isinstance(reason, TimeLimitReached),
        )

    def after_saving(
        self, declared: Checkpointing, reason: Reason | None, started_at: float, now: float
    ) -> "JobProgress":
        """Count what a run that has just ended has saved."""
        saved = saved_work(declared, self.checkpoints, started_at, now)
        had_notice = isinstance(reason, StopReason) and not isinstance(reason, Cancelled)
        if declared.on_notice and had_notice and not self.checkpoints.failed_at_notice:
            saved = saved or now - started_at
        return replace(self, time_saved=self.time_saved + saved)

    def after_failed_nomination(self, now: float) -> "JobProgress":
        return replace(
            self, failed_nominations=self.failed_nominations + 1, nomination_failed_at=now
        )

    def with_checkpoints(self, checkpoints: CheckpointStats) -> "JobProgress":
        return replace(self, checkpoints=checkpoints)

    def with_failed_nominations_of(self, other: "JobProgress") -> "JobProgress":
        """Keep whichever of two accounts knows of more failed nominations."""
        if other.failed_nominations <= self.failed_nominations:
            return self
        return replace(
            self,
            failed_nominations=other.failed_nominations,
            nomination_failed_at=other.nomination_failed_at,
        )
