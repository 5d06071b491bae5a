"""A reason says why a job starts, waits or stops, both as data and in words.

The words are a clause that can follow "job 7 waits:". Reasons are stored under their tags, so a
tag or a field's stored name never changes.
"""

from enum import StrEnum

from msgspec import Struct, field

from giveway._model.calendar import Period
from giveway._model.job import QuotaClass
from giveway._model.mig_changes import MigStep
from giveway._model.resources import (
    ALL_MODELS,
    CPUS,
    JOBS,
    MEMORY,
    WHOLE,
    Task,
    is_of_gpus,
    show_amount,
    show_gpus,
)
from giveway._protocol.command.exits import describe_exit
from giveway._protocol.units import count_of, show_duration, show_memory

_JOBS_NAMED = 4


def name_jobs(ids: tuple[str, ...]) -> str:
    text = "jobs " if len(ids) > 1 else "job "
    text += ", ".join(ids[:_JOBS_NAMED])
    if len(ids) > _JOBS_NAMED:
        text += f" and {len(ids) - _JOBS_NAMED} more"
    return text


NodeCounts = tuple[tuple[str, int], ...]
"""How many nodes each objection rules out."""


def _nodes(counts: NodeCounts) -> str:
    return "; ".join(f"{count_of(count, 'node')}: {objection}" for objection, count in counts)


def _needs(needed: int, resource: str) -> str:
    if resource == JOBS:
        return "would be a running job"
    return f"needs {show_amount(needed, ALL_MODELS if is_of_gpus(resource) else resource)}"


def _used(used: int, resource: str) -> str:
    if resource == MEMORY:
        return show_memory(used)
    return f"{used / WHOLE:g}" if resource == CPUS or is_of_gpus(resource) else str(used)


def _period(period: Period, now: float) -> str:
    text = period.title
    times = []
    if not period.has_begun(now):
        times.append(f"begins in {show_duration(period.starts_at - now)}")
    if period.ends_at is None:
        times.append("has no set end")
    elif now < period.ends_at:
        times.append(f"ends in {show_duration(period.ends_at - now)}")
    return f"{text}, which {' and '.join(times)}" if times else text


class Reason(Struct, frozen=True, tag_field="kind"):
    """This is the base of all reasons. A reason's `kind` is its tag, which is public."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def describe(self, now: float) -> str:
        raise NotImplementedError


# Why a job runs.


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


# Why a job can never run as things are.


class TooLarge(Reason, frozen=True, tag="too-large"):
    """The job needs more GPUs than the fleet has."""

    needed: int
    total: int

    def describe(self, now: float) -> str:
        return f"needs {show_gpus(self.needed)}, and there are {self.total / WHOLE:g} in all"


class FitsNoNode(Reason, frozen=True, tag="fits-no-node"):
    """Even on an empty fleet, too few nodes fit the job's `count` tasks. `task` is the largest."""

    task: Task = field(name="part")
    count: int
    models: tuple[str, ...] = ()
    nodes: NodeCounts = ()

    def describe(self, now: float) -> str:
        task = self.task
        needs = []
        if str(task.slice):
            needs.append(f"{count_of(task.devices, 'slice')} ({task.slice})")
        elif task.devices:
            needs.append(show_gpus(task.gpus, " or ".join(self.models)))
        if task.cpu:
            needs.append(count_of(task.cpu / WHOLE, "CPU"))
        if task.memory:
            needs.append(f"{show_memory(task.memory)} of memory")
        wanted = " with ".join(needs) or "a node"
        detail = f" ({_nodes(self.nodes)})" if self.nodes else ""
        if self.count > 1:
            return f"needs {self.count} parts of up to {wanted}, and too few nodes fit them{detail}"
        return f"needs {wanted}, which fits no node{detail}"


class NoSuchDevice(Reason, frozen=True, tag="no-such-device"):
    """The fleet has no device of the kind that the job asks for."""

    wanted: str
    there_are: tuple[str, ...]
    profile: str = ""
    profiles: tuple[str, ...] = ()
    """If it named a MIG profile that is not there, those that the GPUs could be partitioned in."""

    def describe(self, now: float) -> str:
        text = f"needs {self.wanted}, and there is none"
        if self.there_are:
            text += f" (there are: {'; '.join(self.there_are)})"
        if self.profile in self.profiles:
            command = f"giveway mig-plan --want {self.profile} (on a cluster, add --kubernetes)"
            return f"{text}. An administrator can make some: {command}"
        if self.profiles:
            return f"{text}. These cards' profiles are: {', '.join(self.profiles)}"
        return text


class DomainTooSmall(Reason, frozen=True, tag="domain-too-small"):
    """No rack, or other domain that the job must stay within, could hold it."""

    label: str
    needed: int
    largest: int | None
    """None if no node has the label."""

    def describe(self, now: float) -> str:
        needs = f"needs {show_gpus(self.needed)} within one {self.label}"
        if self.largest is None:
            return f"{needs}, and no node that it could use has a {self.label}"
        if self.largest >= self.needed:
            return f"{needs}, and none has enough nodes that fit its parts"
        return f"{needs}, and the largest has {self.largest / WHOLE:g}"


class LargerThanLimit(Reason, frozen=True, tag="larger-than-limit"):
    """The job alone is larger than a team's limit."""

    team: str
    limit: int
    needed: int
    resource: str = field(default=ALL_MODELS, name="model")
    """A GPU model, or ALL_MODELS, CPUS or MEMORY."""

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"{_needs(self.needed, self.resource)}, and team {self.team} is limited to {limit}"


class LargerThanUserLimit(Reason, frozen=True, tag="larger-than-user-limit"):
    """The job alone is larger than its user's limit."""

    user: str
    limit: int
    needed: int
    resource: str = ALL_MODELS

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"{_needs(self.needed, self.resource)}, and user {self.user} is limited to {limit}"


class RequestUnstated(Reason, frozen=True, tag="request-unstated"):
    """A new job asks for no CPUs, or no memory, which would be a way round a limit on them."""

    holder: str
    """Whose limit it is, as in "team fraud"."""
    resources: tuple[str, ...]

    def describe(self, now: float) -> str:
        what = " and ".join("CPUs" if each == CPUS else each for each in self.resources)
        return f"does not state its {what}, on which {self.holder} has a limit"


# Why a job waits.


class AtLimit(Reason, frozen=True, tag="at-limit"):
    """The job would take a team past its limit."""

    team: str
    limit: int
    used: int
    resource: str = field(default=ALL_MODELS, name="model")

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"team {self.team} uses {_used(self.used, self.resource)} of its limit of {limit}"


class AtUserLimit(Reason, frozen=True, tag="at-user-limit"):
    """The job would take its user past their limit."""

    user: str
    limit: int
    used: int
    resource: str = ALL_MODELS

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"user {self.user} uses {_used(self.used, self.resource)} of their limit of {limit}"


class NotLent(Reason, frozen=True, tag="not-lent"):
    """The job would need GPUs that other teams' lending limits withhold."""

    withheld: int = field(name="closed")

    def describe(self, now: float) -> str:
        return f"other teams' lending limits keep it from {show_gpus(self.withheld)}"


class AtProtectedCap(Reason, frozen=True, tag="at-protected-cap"):
    """A serving job waits for room under its team's cap on protected GPUs."""

    team: str
    cap: int

    def describe(self, now: float) -> str:
        return (
            f"team {self.team} may protect {show_gpus(self.cap)}, "
            "and serving work does not run unprotected"
        )


class OverBudget(Reason, frozen=True, tag="over-budget"):
    """The job would have to borrow, and a team has reached its spend limit for the month."""

    team: str

    def describe(self, now: float) -> str:
        return f"team {self.team} has spent this month's budget, and may not borrow"


class DevicesUnavailable(Reason, frozen=True, tag="cards-closed"):
    """The job would fit only with devices that are drained or have failed."""

    unavailable: int = field(name="closed")

    def describe(self, now: float) -> str:
        return f"it does not fit with {show_gpus(self.unavailable)} drained or failed"


class InsufficientGpus(Reason, frozen=True, tag="no-room"):
    """Too few GPUs are free, and the job may not preempt enough of the jobs that hold the rest."""

    needed: int
    free: int
    quota_class: QuotaClass = field(name="standing")

    def describe(self, now: float) -> str:
        needs = f"it needs {show_gpus(self.needed)}"
        if not self.free:
            return f"{needs}, and all are busy with jobs that it is not allowed to preempt"
        free = f"{self.free / WHOLE:g} {'are' if self.free > WHOLE else 'is'} free"
        return f"{needs}, only {free}, and it is not allowed to preempt enough jobs"


class Fragmented(Reason, frozen=True, tag="scattered"):
    """Enough GPUs are free, but they are spread over too many nodes."""

    def describe(self, now: float) -> str:
        return "enough GPUs are free, but not together where it can use them"


class NoDomainFree(Reason, frozen=True, tag="no-domain-free"):
    """The job would fit now, but for the domain that it must stay within."""

    label: str

    def describe(self, now: float) -> str:
        return f"enough GPUs are free, but not within one {self.label}"


class AwaitingIdleGpus(Reason, frozen=True, tag="awaiting-idle-gpus"):
    """An elastic replica preempts nobody, so it waits for free GPUs."""

    def describe(self, now: float) -> str:
        return (
            "it is an extra worker of an elastic job, so it waits for GPUs that nobody else wants"
        )


class JustShrunk(Reason, frozen=True, tag="just-shrunk"):
    """An elastic replica waits for its job's growth cooldown to end."""

    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return (
            f"it is an extra worker of an elastic job that has just shrunk, and may grow in {left}"
        )


class NoSliceFree(Reason, frozen=True, tag="no-slice-free"):
    """Every slice that would serve the job is in use."""

    wanted: str

    def describe(self, now: float) -> str:
        return f"needs {self.wanted}, and all are busy with jobs that it is not allowed to preempt"


class AwaitingLayout(Reason, frozen=True, tag="mig-change"):
    """A node's cards are getting a MIG layout that would serve the job."""

    node: str
    layout: str
    step: MigStep

    def describe(self, now: float) -> str:
        text = f"node {self.node} is getting a MIG layout that would serve it ({self.layout})"
        return text if self.step is MigStep.CUTTING else f"{text}, once its jobs have left"


class LayoutObstacle(StrEnum):
    """This says why cards that the policy opens to it are not given another MIG layout."""

    DEMAND_IS_NEW = "demand-is-new"
    JUST_CHANGED = "just-changed"
    LAST_FAILED = "last-failed"
    BUSY = "busy"
    WANTED_AS_IT_IS = "wanted-as-it-is"
    SET_ASIDE = "set-aside"
    ANOTHER_CHANGE = "another-change"
    ALREADY_TRIED = "already-tried"


_LAYOUT_OBSTACLES = {
    LayoutObstacle.DEMAND_IS_NEW: "that is done only for demand that lasts",
    LayoutObstacle.JUST_CHANGED: "a card is left alone for a while after each change",
    LayoutObstacle.LAST_FAILED: "the last change there has failed",
    LayoutObstacle.BUSY: "the cards have jobs that it may not stop, or not yet",
    LayoutObstacle.WANTED_AS_IT_IS: "jobs ahead of it wait for the cards as they are",
    LayoutObstacle.SET_ASIDE: "the cards are set aside, drained or have failed",
    LayoutObstacle.ANOTHER_CHANGE: "another change has to end first",
    LayoutObstacle.ALREADY_TRIED: "the cards have been changed for it once, and it did not start",
}


class LayoutStays(Reason, frozen=True, tag="mig-layout-stays"):
    """Another MIG layout would serve the job, and the cards do not get one as things are."""

    wanted: str
    obstacle: LayoutObstacle
    until: float | None = None
    """When time alone will lift the obstacle."""

    def describe(self, now: float) -> str:
        text = f"needs {self.wanted}. A new MIG layout could provide that, but "
        text += _LAYOUT_OBSTACLES[self.obstacle]
        if self.until is not None and self.until > now:
            text += f" ({show_duration(self.until - now)} to go)"
        return text


class ShortOfCpuOrMemory(Reason, frozen=True, tag="short-of-cpu-or-memory"):
    """The job would fit now, but for the CPUs or memory that it needs."""

    def describe(self, now: float) -> str:
        return "the CPUs or memory that it needs are held by jobs that it is not allowed to preempt"


class NoNodeTakesIt(Reason, frozen=True, tag="no-node-takes-it"):
    """A job with constraints fits no node for now."""

    nodes: NodeCounts

    def describe(self, now: float) -> str:
        return f"it fits nowhere for now, even by preempting ({_nodes(self.nodes)})"


Shortage = (
    InsufficientGpus | NoSliceFree | ShortOfCpuOrMemory | NoNodeTakesIt | Fragmented | NoDomainFree
)
"""These say what a job is short of."""


def _what_is_short(shortage: Shortage, now: float) -> str:
    """Describe a shortage without a word on whom the job may preempt."""
    match shortage:
        case InsufficientGpus(needed=needed, free=0):
            return f"it needs {show_gpus(needed)}, and all are busy"
        case InsufficientGpus(needed=needed, free=free):
            return f"it needs {show_gpus(needed)}, with only {free / WHOLE:g} free"
        case NoSliceFree(wanted=wanted):
            return f"it needs {wanted}, and all are busy"
        case ShortOfCpuOrMemory():
            return "the CPUs or memory that it needs are in use"
        case NoNodeTakesIt(nodes=nodes):
            return f"it fits nowhere for now ({_nodes(nodes)})"
    return shortage.describe(now)


class PreemptionOff(Reason, frozen=True, tag="preemption-off"):
    """The job does not fit in what is free, and the policy stops no job for another."""

    shortage: Shortage

    def describe(self, now: float) -> str:
        short = _what_is_short(self.shortage, now)
        return f"{short}; preemption is turned off in the policy, so it waits for jobs to end"


class VictimsCannotSave(Reason, frozen=True, tag="victims-cannot-save"):
    """The job does not fit in what is free, and the policy spares these jobs from it."""

    shortage: Shortage
    spared: tuple[str, ...]

    def describe(self, now: float) -> str:
        return (
            f"{_what_is_short(self.shortage, now)}; {name_jobs(self.spared)} cannot save, "
            "and the policy stops such a job only for a higher tier"
        )


OVERLAP = "overlap"
"""A made-up budget that allows nothing, since Kubernetes evicts no pod that two budgets select."""


class DisruptionBudgetForbids(Reason, frozen=True, tag="disruption-budget"):
    """The job could make room only by breaking a disruption budget."""

    budget: str

    def describe(self, now: float) -> str:
        if self.budget == OVERLAP:
            return "its victim is under two disruption budgets, and Kubernetes evicts no such pod"
        return f"it would have to evict more pods than disruption budget {self.budget} allows"


class NominationFailed(Reason, frozen=True, tag="lost-its-place"):
    """The job could not take the last place that it won, and backs off from preempting."""

    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it could not start in the last place that it won, so it preempts nobody for {left}"


class WithinMinRuntime(Reason, frozen=True, tag="min-runtime"):
    """The job's cheapest victims have not yet run for `min_runtime`."""

    victims: tuple[str, ...]
    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it will be able to preempt {name_jobs(self.victims)} in {left}, after min_runtime"


class NotYetWorthIt(Reason, frozen=True, tag="not-yet-worth-it"):
    """Preempting would cost the victims more than waiting has cost the job."""

    victims: tuple[str, ...]
    until: float | None
    """The latest that it will go ahead, if that is known."""

    def describe(self, now: float) -> str:
        text = (
            f"preempting {name_jobs(self.victims)} now would lose more work than waiting has cost"
        )
        if self.until is None:
            return text
        return f"{text}; notice will be given within {show_duration(self.until - now)}"


class AwaitingRelease(Reason, frozen=True, tag="awaiting-release"):
    """The job is nominated for a place, and starts once the jobs that are leaving it have gone."""

    leaving: tuple[str, ...]

    def describe(self, now: float) -> str:
        return f"it is next on its GPUs, and waits for {name_jobs(self.leaving)} to stop"


class HeldBack(Reason, frozen=True, tag="held-back"):
    """An earlier job of the same team is starving, and goes first."""

    starving_job: str = field(name="overdue")

    def describe(self, now: float) -> str:
        return f"its team's job {self.starving_job} has waited too long, and goes first"


class ReservedForAnother(Reason, frozen=True, tag="kept-for-another"):
    """The GPUs that the job would take are reserved for a starving job."""

    starving_job: str = field(name="overdue")

    def describe(self, now: float) -> str:
        return f"the free GPUs are kept for job {self.starving_job}, which has waited too long"


class Starving(Reason, frozen=True, tag="overdue"):
    """The job is starving, and has a reservation on GPUs that other jobs still use."""

    awaited: tuple[str, ...]

    def describe(self, now: float) -> str:
        return (
            f"it is overdue, so GPUs are kept for it; it waits for {name_jobs(self.awaited)} to end"
        )


class StarvingBlocked(Reason, frozen=True, tag="overdue-blocked"):
    """The job is starving, but no reservation would let it start."""

    blockers: tuple[str, ...]

    def describe(self, now: float) -> str:
        return (
            f"it is overdue, but blocked by {name_jobs(self.blockers)}, "
            "which it may not preempt and which may never end; no GPUs are kept for it"
        )


class Booked(Reason, frozen=True, tag="reserved"):
    """The GPUs that the job would take are set aside in the calendar."""

    period: Period
    end_by: float | None = None
    """If its time limit ended by then, it would be gone in time."""
    could_save: bool = False
    """Whether it could have the GPUs if it saved on notice."""
    repeat: str | None = None
    """How often the period recurs, if the job is too long for the time between any two."""
    longest_run: float = 0
    """The time limit that would fit between two of those."""
    repeats_until: float | None = None
    """The latest that one of those begins, if they come to an end."""

    def describe(self, now: float) -> str:
        text = f"the GPUs that it needs are set aside for {_period(self.period, now)}"
        ways = []
        if self.repeat:
            text += f"; that repeats {'on weekdays' if self.repeat == 'weekdays' else self.repeat}"
            if self.repeats_until is not None:
                text += f" for another {show_duration(self.repeats_until - now)}"
            text += ", and as it is, the job will never fit between its periods"
            if self.longest_run > 0:
                ways.append(f"had a time limit under {show_duration(self.longest_run)}")
        elif self.end_by is not None and self.end_by > now:
            ways.append(f"had a time limit under {show_duration(self.end_by - now)}")
        if self.could_save:
            ways.append("saved on notice")
        return f"{text}; it could use them if it {' or '.join(ways)}" if ways else text


class BehindDeadline(Reason, frozen=True, tag="behind-deadline"):
    """A job of the same team and tier is near its latest start, and goes first."""

    urgent_job: str

    def describe(self, now: float) -> str:
        return f"its team's job {self.urgent_job} has a deadline, and goes first"


class Behind(Reason, frozen=True, tag="behind"):
    """A job that is just like this one is ahead of it."""

    ahead: str

    def describe(self, now: float) -> str:
        return f"in line behind job {self.ahead}"


class AwaitingTurn(Reason, frozen=True, tag="awaiting-turn"):
    """The engine has not yet searched for victims for this job."""

    def describe(self, now: float) -> str:
        return "no free GPUs fit it, and jobs ahead of it are being planned first"


HELD_BY_POLICY = (
    AtLimit,
    AtUserLimit,
    LargerThanLimit,
    LargerThanUserLimit,
    AtProtectedCap,
    OverBudget,
    HeldBack,
    BehindDeadline,
    Booked,
)
"""More GPUs would not help a job that waits for one of these."""


# Why a job is outside the queue, and why it joins it.


class OnHold(Reason, frozen=True, tag="on-hold"):
    """A user has put the job on hold."""

    by: str

    def describe(self, now: float) -> str:
        return f"{self.by} has put it on hold, until 'giveway release'"


class AwaitingJobs(Reason, frozen=True, tag="dependency"):
    """The job is to run after others."""

    after: tuple[str, ...]
    after_any: tuple[str, ...]

    def describe(self, now: float) -> str:
        needs = [f"{name_jobs(self.after)} to succeed"] if self.after else []
        needs += [f"{name_jobs(self.after_any)} to end"] if self.after_any else []
        return f"it waits for {', and for '.join(needs)}"


class NotBefore(Reason, frozen=True, tag="not-before"):
    """The job's owner has named a time for it to join the queue."""

    until: float

    def describe(self, now: float) -> str:
        return f"it is to begin in {show_duration(self.until - now)}"


class AwaitingRetry(Reason, frozen=True, tag="back-off"):
    """The job has failed, and pauses before it is tried again."""

    until: float
    retry: int
    retries: int

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it failed, and retry {self.retry} of {self.retries} is due in {left}"


class AwaitingTasks(Reason, frozen=True, tag="sweep-turn"):
    """The job is a task of a sweep, and other tasks go before it."""

    sweep: str
    at_once: int | None

    def describe(self, now: float) -> str:
        cap = f", which runs {self.at_once:,} at once" if self.at_once else ""
        return f"it waits for its turn in sweep {self.sweep}{cap}"


class Eligible(Reason, frozen=True, tag="eligible"):
    """The job's gate is open."""

    def describe(self, now: float) -> str:
        return "nothing holds it back, so it joins the queue"


# Why a job is flagged.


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

    def describe(self, now: float) -> str:
        text = (
            f"its GPUs have been under {self.below:g}% busy for {show_duration(now - self.since)}"
        )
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
        return (
            f"it will be stopped, and lose what it has not saved, for {_period(self.period, now)}"
        )


class Escalated(Reason, frozen=True, tag="escalated"):
    """The job is promoted, since it has no more time to lose before its deadline."""

    tier: str
    deadline: float

    def describe(self, now: float) -> str:
        left = show_duration(self.deadline - now)
        return f"it is promoted to tier {self.tier}, since its deadline is in {left}"


# Why a job stops.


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
        return f"giving way to {_period(self.period, now)}"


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
        return "it has been deleted, and is shutting down"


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

AnyReason = (
    Admitted
    | TooLarge
    | FitsNoNode
    | NoSuchDevice
    | DomainTooSmall
    | LargerThanLimit
    | LargerThanUserLimit
    | RequestUnstated
    | AtLimit
    | AtUserLimit
    | NotLent
    | AtProtectedCap
    | OverBudget
    | Idle
    | DevicesUnavailable
    | InsufficientGpus
    | Fragmented
    | NoDomainFree
    | AwaitingIdleGpus
    | JustShrunk
    | NoSliceFree
    | AwaitingLayout
    | LayoutStays
    | ShortOfCpuOrMemory
    | NoNodeTakesIt
    | PreemptionOff
    | VictimsCannotSave
    | DisruptionBudgetForbids
    | NominationFailed
    | WithinMinRuntime
    | NotYetWorthIt
    | AwaitingRelease
    | HeldBack
    | ReservedForAnother
    | Starving
    | StarvingBlocked
    | Booked
    | BehindDeadline
    | DeadlineAtRisk
    | DeadlineMissed
    | WillLoseWork
    | Escalated
    | Behind
    | AwaitingTurn
    | OnHold
    | AwaitingJobs
    | NotBefore
    | AwaitingRetry
    | AwaitingTasks
    | Eligible
    | StopReason
    | Repeated
    | DependencyFailed
    | TasksEnded
    | RunLost
    | Exited
)
