"""These reasons say why a job runs, and why one is flagged or promoted."""

from msgspec import field

from giveway._model.calendar import Period
from giveway._model.job import QuotaClass
from giveway._model.reasons.base import Reason, describe_period
from giveway._protocol.units import show_duration


class Admitted(Reason, frozen=True, tag="admitted"):
    """The job runs, in this quota class."""

    quota_class: QuotaClass = field(name="standing")
    guarantor: str | None = None
    """The team whose guarantee covers it."""
    over_cap: bool = False
    """Whether its tier is protected, but its team's cap has no room for it."""
    starving: bool = field(default=False, name="overdue")

    def describe(self, now: float) -> str:
        text = {
            QuotaClass.PROTECTED: "protected: it is never preempted",
            QuotaClass.GUARANTEED: f"within the guarantee of team {self.guarantor}",
            QuotaClass.BORROWING: "on borrowed capacity",
            QuotaClass.ELASTIC: "an extra worker of an elastic job, on GPUs that nobody else wants",
        }[self.quota_class]
        if self.over_cap:
            text += "; unprotected, because it is beyond its team's cap on protected GPUs"
        if self.starving:
            text += "; it was overdue"
        return text


class Idle(Reason, frozen=True, tag="idle"):
    """The job's GPUs have been less than `below` per cent busy for too long."""

    since: float
    below: float
    stop_at: float | None = None
    """When it may be reclaimed. With None, it will not be."""
    if_wanted: bool = False
    """Whether it is reclaimed only if another job waits for its GPUs."""
    snoozed_until: float | None = None
    fails_others: bool = False
    budget: str | None = None
    """A disruption budget that forbids the reclaim for now."""
    cap: int | None = None
    """The most reclaims in an hour, if that has been reached."""

    def describe_use(self, now: float) -> str:
        """Say how idle the job has been, with no word on what will come of that."""
        idle_for = show_duration(now - self.since)
        return f"its GPUs have been under {self.below:g}% busy for {idle_for}"

    def describe(self, now: float) -> str:
        text = self.describe_use(now)
        if self.snoozed_until is not None:
            return f"{text}; it is snoozed for {show_duration(self.snoozed_until - now)} more"
        if self.fails_others:
            return f"{text}; it is kept, since its eviction could fail the other pods of its Job"
        if self.stop_at is None:
            return f"{text}; the policy does not reclaim it"
        when = "at any moment"
        if self.stop_at > now:
            when = f"in {show_duration(self.stop_at - now)}"
        elif self.budget:
            when = f"once disruption budget {self.budget} allows"
        elif self.cap is not None:
            when = f"once the cap of {self.cap} an hour allows"
        wanted = ", if another job wants them" if self.if_wanted else ""
        return f"{text}; unless it uses them, it may be stopped {when}{wanted}"


class DeadlineAtRisk(Reason, frozen=True, tag="deadline-at-risk"):
    """The job will end after its deadline, if it needs all of its time limit."""

    deadline: float
    needs: float
    """The seconds of its time limit that it has yet to run."""
    danger: str = ""
    """A clause on why, unless that is simply for lack of time."""

    def describe(self, now: float) -> str:
        if self.danger:
            left = show_duration(self.deadline - now)
            return f"its deadline, in {left}, is in danger: {self.danger}"
        return (
            f"its deadline is in danger: that is in {show_duration(self.deadline - now)}, "
            f"and it may need {show_duration(self.needs)} more"
        )


class DeadlineMissed(Reason, frozen=True, tag="deadline-missed"):
    """The job's deadline has passed, and the job has not ended."""

    deadline: float

    def describe(self, now: float) -> str:
        return "it has missed its deadline, and carries on"


class WillLoseWork(Reason, frozen=True, tag="will-lose-work"):
    """The job is to be stopped for a period of the calendar, and does not save on notice."""

    period: Period

    def describe(self, now: float) -> str:
        period = describe_period(self.period, now)
        return f"it will be stopped, and lose what it has not saved, for {period}"


class Escalated(Reason, frozen=True, tag="escalated"):
    """The job is promoted, since it has no more time to lose before its deadline."""

    tier: str
    deadline: float

    def describe(self, now: float) -> str:
        left = show_duration(self.deadline - now)
        return f"it is promoted to tier {self.tier}, since its deadline is in {left}"
