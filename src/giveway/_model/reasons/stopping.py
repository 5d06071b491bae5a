"""These reasons say why a job stops or ends, and why one that has ended runs again."""

from enum import StrEnum

from msgspec import field

from giveway._model.calendar import Period
from giveway._model.reasons.base import (
    Reason,
    describe_period,
)
from giveway._protocol.command.exits import describe_exit
from giveway._protocol.units import show_duration, show_memory


class PreemptionReason(StrEnum):
    """This names the rule that lets one job preempt another. Users know it as the ground."""

    PROTECTED = "protected"
    LAST_RESORT = "last-resort"
    GUARANTEE = "guarantee"
    TIER = "tier"
    FAIR_SHARE = "fair-share"
    STARVATION = "overdue"
    HEAD_START = "head-start"
    HEAD_START_OVER = "head-start-over"
    CONSOLIDATION = "consolidation"
    ELASTIC = "spare"
    RESERVATION = "reservation"


_PREEMPTION_WORDS = {
    PreemptionReason.PROTECTED: "which is protected",
    PreemptionReason.LAST_RESORT: (
        "which is protected, as a last resort despite this job's guarantee"
    ),
    PreemptionReason.GUARANTEE: "which is within its team's guarantee",
    PreemptionReason.TIER: "which is of a higher tier",
    PreemptionReason.FAIR_SHARE: "whose team had less than its fair share",
    PreemptionReason.STARVATION: "which has waited too long",
    PreemptionReason.HEAD_START: "which is a new gang, and gets a head start",
    PreemptionReason.HEAD_START_OVER: "whose GPUs this job had for its head start",
    PreemptionReason.CONSOLIDATION: "which needs GPUs together; this job moves to other GPUs",
    PreemptionReason.ELASTIC: "since it is only an extra worker of an elastic job",
    PreemptionReason.RESERVATION: "whose team has reserved these GPUs",
}


class Preempted(Reason, frozen=True, tag="preempted"):
    """The job gives way to another."""

    preemptor: str = field(name="claimant")
    cause: PreemptionReason = field(name="ground")
    despite_budget: str | None = None

    def describe(self, now: float) -> str:
        text = f"giving way to job {self.preemptor}, {_PREEMPTION_WORDS[self.cause]}"
        if self.despite_budget:
            text += f", overriding disruption budget {self.despite_budget}"
        return text


class Resized(Reason, frozen=True, tag="resized"):
    """An elastic job restarts in order to grow, or to shrink for a `preemptor`."""

    preemptor: str | None = field(default=None, name="claimant")

    def describe(self, now: float) -> str:
        if self.preemptor is None:
            return "restarting on more GPUs, which have been idle"
        return f"restarting on fewer GPUs, to make room for job {self.preemptor}"


class Cleared(Reason, frozen=True, tag="calendar"):
    """The job leaves GPUs that are set aside for a team, or for maintenance. It is no failure."""

    period: Period

    def describe(self, now: float) -> str:
        return f"giving way to {describe_period(self.period, now)}"


class TimeLimitReached(Reason, frozen=True, tag="time-limit"):
    """The job has run for its time limit."""

    limit: float

    def describe(self, now: float) -> str:
        return f"it reached its time limit of {show_duration(self.limit)}"


class Reclaimed(Reason, frozen=True, tag="reclaimed"):
    """The job is stopped because it left its GPUs idle."""

    idle_for: float

    def describe(self, now: float) -> str:
        return f"its GPUs are reclaimed, after {show_duration(self.idle_for)} idle"


class Cancelled(Reason, frozen=True, tag="cancelled"):
    """A user cancelled the job."""

    by: str

    def describe(self, now: float) -> str:
        return f"cancelled by {self.by}"


class Requeued(Reason, frozen=True, tag="requeued"):
    """A user asked for the job to be stopped and queued again."""

    by: str

    def describe(self, now: float) -> str:
        return f"requeued by {self.by}"


class Repeated(Reason, frozen=True, tag="repeated"):
    """A user asked for a job that had ended to run again."""

    by: str
    from_checkpoint: bool

    def describe(self, now: float) -> str:
        return f"{'resumed' if self.from_checkpoint else 'rerun from the start'} by {self.by}"


class DependencyFailed(Reason, frozen=True, tag="dependency-failed"):
    """The job can never start, since one that it was to run after has ended badly."""

    job: str

    def describe(self, now: float) -> str:
        return f"it was to run after job {self.job}, which did not succeed"


class TasksEnded(Reason, frozen=True, tag="tasks-ended"):
    """The job is a sweep, and none of its tasks is left."""

    all_succeeded: bool

    def describe(self, now: float) -> str:
        if self.all_succeeded:
            return "all of its tasks have succeeded"
        return "its tasks have ended, and not all of them succeeded"


class BrokenGang(Reason, frozen=True, tag="broken-gang"):
    """Only a part of the job's gang is running, and that can do no work."""

    def describe(self, now: float) -> str:
        return "the rest of its gang is not running"


class Deleted(Reason, frozen=True, tag="deleted"):
    """The job's pod has been deleted, and still holds its GPUs."""

    def describe(self, now: float) -> str:
        return "its pod has been deleted, and its GPUs are not yet free"


class RunLost(Reason, frozen=True, tag="run-lost"):
    """The run was interrupted, as by a reboot, though the engine had not asked for that."""

    def describe(self, now: float) -> str:
        return "its run was cut off from outside the scheduler"


class Exited(Reason, frozen=True, omit_defaults=True, tag="exited"):
    """The job's command ended without being asked to. Only a driver can fill in how."""

    exit_code: int | None = None
    signal: int | None = None
    """The signal that killed it. A command that exits with 137 by itself has none."""
    memory_limit: int | None = None
    """The job's limit in MiB, if the kernel killed a process of it for going past that."""

    def describe(self, now: float) -> str:
        if self.memory_limit:
            limit = show_memory(self.memory_limit)
            return f"it was killed for using more than its {limit} of memory; raise --memory"
        return describe_exit(self.exit_code, self.signal)


StopReason = (
    Preempted
    | Resized
    | Cleared
    | TimeLimitReached
    | Reclaimed
    | Cancelled
    | Requeued
    | BrokenGang
    | Deleted
)
