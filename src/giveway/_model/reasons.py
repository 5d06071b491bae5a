"""Why a job starts, waits or stops. Each reason is data, and can say itself in a sentence.

Reasons are stored under their tags, so a tag or field is never renamed.
"""

from enum import StrEnum

from msgspec import Struct

from giveway._model.job import Standing
from giveway._model.resources import ALL_MODELS, UNCUT, WHOLE, Part, show_gpus
from giveway._protocol.units import count_of, show_duration, show_memory

_JOBS_NAMED = 4


def _jobs(ids: tuple[str, ...]) -> str:
    more = f" and {len(ids) - _JOBS_NAMED} more" if len(ids) > _JOBS_NAMED else ""
    return f"job{'s' if len(ids) > 1 else ''} {', '.join(ids[:_JOBS_NAMED])}{more}"


Tally = tuple[tuple[str, int], ...]
"""How many nodes each objection rules out."""


def _nodes(tally: Tally) -> str:
    return "; ".join(f"{count_of(count, 'node')}: {objection}" for objection, count in tally)


class Reason(Struct, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def describe(self, now: float) -> str:
        raise NotImplementedError


# Why a job runs.


class Admitted(Reason, frozen=True, tag="admitted"):
    standing: Standing
    guarantor: str | None = None
    over_cap: bool = False
    overdue: bool = False

    def describe(self, now: float) -> str:
        text = {
            Standing.PROTECTED: "protected: it is never preempted",
            Standing.GUARANTEED: f"within the guarantee of team {self.guarantor}",
            Standing.BORROWING: "on borrowed capacity",
            Standing.SPARE: "a worker above its job's least, on GPUs that no other job wants",
        }[self.standing]
        if self.over_cap:
            text += "; unprotected, because it is beyond its team's cap on protected GPUs"
        return text + ("; it was overdue" if self.overdue else "")


# Why a job can never run as things are.


class TooLarge(Reason, frozen=True, tag="too-large"):
    needed: int
    total: int

    def describe(self, now: float) -> str:
        return f"needs {show_gpus(self.needed)}, and there are {self.total / WHOLE:g} in all"


class FitsNoNode(Reason, frozen=True, tag="fits-no-node"):
    part: Part
    count: int
    models: tuple[str, ...] = ()
    nodes: Tally = ()

    def describe(self, now: float) -> str:
        needs = [show_gpus(self.part.gpus, " or ".join(self.models))] if self.part.cards else []
        if self.part.slice != UNCUT:
            needs = [f"{count_of(self.part.cards, 'slice')} ({self.part.slice})"]
        needs += [count_of(self.part.cpu / WHOLE, "CPU")] if self.part.cpu else []
        needs += [f"{show_memory(self.part.memory)} of memory"] if self.part.memory else []
        wanted = " with ".join(needs) or "a node"
        detail = f" ({_nodes(self.nodes)})" if self.nodes else ""
        if self.count > 1:
            return f"needs {self.count} parts of up to {wanted}, and too few nodes fit them{detail}"
        return f"needs {wanted}, which fits no node{detail}"


class NoSuchDevice(Reason, frozen=True, tag="no-such-device"):
    """`profiles` are those that the cards could be cut into, if it named one that is not there."""

    wanted: str
    there_are: tuple[str, ...]
    profile: str = ""
    profiles: tuple[str, ...] = ()

    def describe(self, now: float) -> str:
        text = f"needs {self.wanted}, and there is none (there are: {'; '.join(self.there_are)})"
        if self.profile in self.profiles:
            return f"{text}. An administrator can cut some: giveway mig-plan --want {self.profile}"
        known = f". These cards' profiles are: {', '.join(self.profiles)}"
        return text + known * bool(self.profiles)


class DomainTooSmall(Reason, frozen=True, tag="domain-too-small"):
    """`largest` is None if no node has the label."""

    label: str
    needed: int
    largest: int | None

    def describe(self, now: float) -> str:
        needs = f"needs {show_gpus(self.needed)} within one {self.label}"
        if self.largest is None:
            return f"{needs}, and no node that it could use has a {self.label}"
        if self.largest >= self.needed:
            return f"{needs}, and none has enough nodes that fit its parts"
        return f"{needs}, and the largest has {self.largest / WHOLE:g}"


class LargerThanLimit(Reason, frozen=True, tag="larger-than-limit"):
    team: str
    limit: int
    needed: int
    model: str = ALL_MODELS

    def describe(self, now: float) -> str:
        limit = show_gpus(self.limit, self.model)
        return f"needs {show_gpus(self.needed)}, and team {self.team} is limited to {limit}"


# Why a job waits.


class AtLimit(Reason, frozen=True, tag="at-limit"):
    team: str
    limit: int
    used: int
    model: str = ALL_MODELS

    def describe(self, now: float) -> str:
        limit = show_gpus(self.limit, self.model)
        return f"team {self.team} uses {self.used / WHOLE:g} of its limit of {limit}"


class NotLent(Reason, frozen=True, tag="not-lent"):
    closed: int

    def describe(self, now: float) -> str:
        return f"other teams' lending limits close {show_gpus(self.closed)} to it"


class AtProtectedCap(Reason, frozen=True, tag="at-protected-cap"):
    team: str
    cap: int

    def describe(self, now: float) -> str:
        return (
            f"team {self.team} may protect {show_gpus(self.cap)}, "
            "and serving work does not run unprotected"
        )


class OverBudget(Reason, frozen=True, tag="over-budget"):
    team: str

    def describe(self, now: float) -> str:
        return f"team {self.team} has spent this month's budget, and may not borrow"


class CardsClosed(Reason, frozen=True, tag="cards-closed"):
    closed: int

    def describe(self, now: float) -> str:
        return f"it does not fit with {show_gpus(self.closed)} drained or failed"


class NoRoom(Reason, frozen=True, tag="no-room"):
    needed: int
    free: int
    standing: Standing

    def describe(self, now: float) -> str:
        return (
            f"needs {show_gpus(self.needed)} with {self.free / WHOLE:g} free, "
            f"and as a {self.standing} job it may not displace enough of the rest"
        )


class Scattered(Reason, frozen=True, tag="scattered"):
    def describe(self, now: float) -> str:
        return "enough GPUs are free, but not together where it can use them"


class NoDomainFree(Reason, frozen=True, tag="no-domain-free"):
    label: str

    def describe(self, now: float) -> str:
        return f"enough GPUs are free, but not within one {self.label}"


class AwaitingIdleGpus(Reason, frozen=True, tag="awaiting-idle-gpus"):
    def describe(self, now: float) -> str:
        return "it is a worker above its job's least, so it only takes GPUs that no other job wants"


class JustShrunk(Reason, frozen=True, tag="just-shrunk"):
    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return (
            f"it is a worker above its job's least, and that has just shrunk; it may grow in {left}"
        )


class NoSliceFree(Reason, frozen=True, tag="no-slice-free"):
    wanted: str

    def describe(self, now: float) -> str:
        return f"needs {self.wanted}, and jobs that it may not displace hold the slices that fit"


class ShortOfCpuOrMemory(Reason, frozen=True, tag="short-of-cpu-or-memory"):
    def describe(self, now: float) -> str:
        return "the CPUs or memory that it needs are held by jobs that it may not displace"


class NoNodeTakesIt(Reason, frozen=True, tag="no-node-takes-it"):
    nodes: Tally

    def describe(self, now: float) -> str:
        return f"it fits nowhere for now, even by preempting ({_nodes(self.nodes)})"


class BudgetForbids(Reason, frozen=True, tag="disruption-budget"):
    budget: str

    def describe(self, now: float) -> str:
        return f"it would displace more than disruption budget {self.budget} allows"


class LostItsPlace(Reason, frozen=True, tag="lost-its-place"):
    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it could not take the last place that it won, so it displaces nobody for {left}"


class VictimsTooYoung(Reason, frozen=True, tag="min-runtime"):
    victims: tuple[str, ...]
    until: float

    def describe(self, now: float) -> str:
        left = show_duration(self.until - now)
        return f"it would displace {_jobs(self.victims)}, safe for {left} more by min_runtime"


class NotYetWorthIt(Reason, frozen=True, tag="not-yet-worth-it"):
    victims: tuple[str, ...]
    until: float | None

    def describe(self, now: float) -> str:
        text = f"stopping {_jobs(self.victims)} would lose more GPU time than it has waited"
        if self.until is None:
            return text
        return f"{text}; it goes ahead in {show_duration(self.until - now)} at most"


class AwaitingRelease(Reason, frozen=True, tag="awaiting-release"):
    leaving: tuple[str, ...]

    def describe(self, now: float) -> str:
        return f"its place is kept, and it waits for {_jobs(self.leaving)} to stop"


class HeldBack(Reason, frozen=True, tag="held-back"):
    overdue: str

    def describe(self, now: float) -> str:
        return f"held back for its team's overdue job {self.overdue}"


class KeptForAnother(Reason, frozen=True, tag="kept-for-another"):
    overdue: str

    def describe(self, now: float) -> str:
        return f"the free GPUs are kept for overdue job {self.overdue}"


class Overdue(Reason, frozen=True, tag="overdue"):
    awaited: tuple[str, ...]

    def describe(self, now: float) -> str:
        return f"overdue: room is kept for it, and it waits for {_jobs(self.awaited)} to end"


class OverdueBlocked(Reason, frozen=True, tag="overdue-blocked"):
    blockers: tuple[str, ...]

    def describe(self, now: float) -> str:
        return (
            f"overdue, but blocked by {_jobs(self.blockers)}, "
            "which it cannot outrank or expect to end; nothing is kept for it"
        )


class Behind(Reason, frozen=True, tag="behind"):
    ahead: str

    def describe(self, now: float) -> str:
        return f"in line behind job {self.ahead}"


class AwaitingTurn(Reason, frozen=True, tag="awaiting-turn"):
    def describe(self, now: float) -> str:
        return "no free GPUs fit it, and jobs ahead of it are being planned first"


HELD_BY_POLICY = (AtLimit, LargerThanLimit, AtProtectedCap, OverBudget, HeldBack)
"""More GPUs would not help a job that waits for one of these."""


# Why a job is flagged.


class Idle(Reason, frozen=True, tag="idle"):
    """With no `stop_at`, it is kept. With `if_wanted`, it is stopped only for a job that waits.

    A disruption `budget`, or the hour's `cap`, may be in the way for now.
    """

    since: float
    below: float
    stop_at: float | None = None
    if_wanted: bool = False
    snoozed_until: float | None = None
    fails_others: bool = False
    budget: str | None = None
    cap: int | None = None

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
        wanted = ", if another job wants them" * self.if_wanted
        return f"{text}; unless it uses them, it may be stopped {when}{wanted}"


# Why a job stops.


class Ground(StrEnum):
    """The rule that lets one job displace another."""

    PROTECTED = "protected"
    LAST_RESORT = "last-resort"
    GUARANTEE = "guarantee"
    TIER = "tier"
    FAIR_SHARE = "fair-share"
    OVERDUE = "overdue"
    CONSOLIDATION = "consolidation"
    SPARE = "spare"


class Preempted(Reason, frozen=True, tag="preempted"):
    claimant: str
    ground: Ground
    despite_budget: str | None = None

    def describe(self, now: float) -> str:
        because = {
            Ground.PROTECTED: "which is protected",
            Ground.LAST_RESORT: "which is protected, as a last resort despite this job's guarantee",
            Ground.GUARANTEE: "which is within its team's guarantee",
            Ground.TIER: "which is of a higher tier",
            Ground.FAIR_SHARE: "whose team had less than its fair share",
            Ground.OVERDUE: "which it overtook and which is overdue",
            Ground.CONSOLIDATION: "which needs GPUs together; others are kept for this job",
            Ground.SPARE: "as a worker above its own job's least",
        }[self.ground]
        despite = self.despite_budget and f", overriding disruption budget {self.despite_budget}"
        return f"giving way to job {self.claimant}, {because}{despite or ''}"


class Resized(Reason, frozen=True, tag="resized"):
    """A job grows, unless it shrinks for a `claimant`."""

    claimant: str | None = None

    def describe(self, now: float) -> str:
        if self.claimant is None:
            return "restarting on more GPUs, which have been idle"
        return f"restarting on fewer GPUs, to make room for job {self.claimant}"


class TimeLimitReached(Reason, frozen=True, tag="time-limit"):
    limit: float

    def describe(self, now: float) -> str:
        return f"it reached its time limit of {show_duration(self.limit)}"


class Reclaimed(Reason, frozen=True, tag="reclaimed"):
    idle_for: float

    def describe(self, now: float) -> str:
        return f"its GPUs are reclaimed, after {show_duration(self.idle_for)} idle"


class Cancelled(Reason, frozen=True, tag="cancelled"):
    by: str

    def describe(self, now: float) -> str:
        return f"cancelled by {self.by}"


class BrokenGang(Reason, frozen=True, tag="broken-gang"):
    def describe(self, now: float) -> str:
        return "the rest of its gang is not running"


class Deleted(Reason, frozen=True, tag="deleted"):
    def describe(self, now: float) -> str:
        return "it has been deleted, and is shutting down"


class RunLost(Reason, frozen=True, tag="run-lost"):
    def describe(self, now: float) -> str:
        return "its run was cut off from outside the scheduler"


class Exited(Reason, frozen=True, tag="exited"):
    def describe(self, now: float) -> str:
        return "it ended by itself"


StopReason = Preempted | Resized | TimeLimitReached | Reclaimed | Cancelled | BrokenGang | Deleted

AnyReason = (
    Admitted
    | TooLarge
    | FitsNoNode
    | NoSuchDevice
    | DomainTooSmall
    | LargerThanLimit
    | AtLimit
    | NotLent
    | AtProtectedCap
    | OverBudget
    | Idle
    | CardsClosed
    | NoRoom
    | Scattered
    | NoDomainFree
    | AwaitingIdleGpus
    | JustShrunk
    | NoSliceFree
    | ShortOfCpuOrMemory
    | NoNodeTakesIt
    | BudgetForbids
    | LostItsPlace
    | VictimsTooYoung
    | NotYetWorthIt
    | AwaitingRelease
    | HeldBack
    | KeptForAnother
    | Overdue
    | OverdueBlocked
    | Behind
    | AwaitingTurn
    | StopReason
    | RunLost
    | Exited
)
