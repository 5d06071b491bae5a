"""These reasons say why a job waits in the queue."""

from enum import StrEnum

from msgspec import field

from giveway._model.calendar import Period
from giveway._model.job import QuotaClass
from giveway._model.mig_changes import MigStep
from giveway._model.reasons.base import (
    NodeCounts,
    Reason,
    describe_nodes,
    describe_period,
    name_jobs,
)
from giveway._model.resources import (
    ALL_MODELS,
    CPUS,
    MEMORY,
    WHOLE,
    is_of_gpus,
    show_amount,
    show_gpus,
)
from giveway._protocol.units import show_duration, show_memory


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
        return f"it fits nowhere for now, even by preempting ({describe_nodes(self.nodes)})"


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
            return f"it fits nowhere for now ({describe_nodes(nodes)})"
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
        text = f"the GPUs that it needs are set aside for {describe_period(self.period, now)}"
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


def _used(used: int, resource: str) -> str:
    if resource == MEMORY:
        return show_memory(used)
    return f"{used / WHOLE:g}" if resource == CPUS or is_of_gpus(resource) else str(used)
