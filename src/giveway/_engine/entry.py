"""One job's life in the engine.

The engine keeps two books. *On paper* is how things will be once every job under notice has gone
and every claimant has started: all ranking and planning is done there, so a decision that is still
being carried out is never made twice. *Held* is what is really occupied, and only gates starts.

    phase      on paper   held
    WAITING    no         no
    CLAIMING   yes        no      its place is kept until its victims have gone
    RUNNING    yes        yes
    STOPPING   no         yes     under notice, or told to stop
    STUCK      yes        yes     outlived its stop, so nothing is planned on its going

Two kinds of entry are the engine's own, and no driver hears of them. A *standby* claims the place
in which a stopping job is to start again. A *worker* is one card of an elastic job above its least,
and is in the phase of its `core`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import Struct

from giveway._model.job import Job, QuotaClass
from giveway._model.progress import JobProgress
from giveway._model.reasons import StopReason
from giveway._model.resources import Amounts, Placement, Request

if TYPE_CHECKING:
    from giveway._engine.teams import Group, TeamBooks


class Phase(StrEnum):
    NEW = "new"
    WAITING = "waiting"
    NOMINATED = "nominated"
    RUNNING = "running"
    STOPPING = "stopping"
    STUCK = "stuck"
    CLOSED = "closed"


NEXT_PHASES = {
    Phase.NEW: {Phase.WAITING, Phase.NOMINATED, Phase.RUNNING},
    Phase.WAITING: {Phase.NOMINATED, Phase.CLOSED},
    Phase.NOMINATED: {Phase.RUNNING, Phase.WAITING, Phase.CLOSED},
    Phase.RUNNING: {Phase.STOPPING, Phase.WAITING, Phase.CLOSED},
    Phase.STOPPING: {Phase.RUNNING, Phase.STUCK, Phase.WAITING, Phase.CLOSED},
    Phase.STUCK: {Phase.WAITING, Phase.CLOSED},
}
# For the hottest code: before Python 3.12, naming a member of an enum takes as long as a call.
RUNNING, STUCK = Phase.RUNNING, Phase.STUCK
PLANNED = frozenset({Phase.NOMINATED, Phase.RUNNING, Phase.STUCK})
ALLOCATED = frozenset({Phase.RUNNING, Phase.STOPPING, Phase.STUCK})

Rank = tuple[int, int, int]
"""Lower goes first: standing, then distance to the guarantee, then tier."""

SPARE_RANK: Rank = (3, 0, 0)
_MOST_EXTRA_TURNS = 8
_STANDINGS = tuple(QuotaClass)


def rank_of(team: TeamBooks, tier: int, protected: bool, guarantor: TeamBooks | None) -> Rank:
    if protected:
        return (0, 0, tier)
    if guarantor is not None:
        return (1, team.depth - guarantor.depth, tier)
    return (2, 0, tier)


def standing_of(rank: Rank) -> QuotaClass:
    return _STANDINGS[rank[0]]


@dataclass(slots=True)
class Quiet:
    """A span in which the run that started at `run` has been idle without a break."""

    run: float
    since: float
    until: float
    flagged: bool = False
    warned_at: float | None = None


class Exposure(Struct, frozen=True, gc=False):
    """The least cost of stopping a run, as time passes.

    It is `fixed`, and `rate` times `weight` for each second of work that is not saved. Work begins
    `lag` after `since`, and is saved at every `interval`.
    """

    fixed: int
    weight: int
    rate: int
    since: float
    lag: float
    interval: float
    safe_until: float


class JobInfo:
    """A job with all that the engine knows of it. `tier` counts from 0, the highest."""

    __slots__ = (
        "age",
        "announced",
        "attempts",
        "core",
        "deadline",
        "demand",
        "evicted_others",
        "exposure",
        "gpus",
        "group",
        "guarantor",
        "job",
        "losses",
        "lost_at",
        "outside",
        "overdue_epoch",
        "passed_since",
        "phase",
        "placement",
        "preemptions",
        "protected",
        "quiet",
        "saved_at",
        "saving",
        "snoozed_until",
        "spare",
        "standby",
        "started_at",
        "started_overdue",
        "stop_reason",
        "stop_sent",
        "team",
        "tier",
        "time_used",
        "usage",
        "waiting_since",
        "workers",
    )

    def __init__(
        self, job: Job, serial: int, team: TeamBooks, tier: int, history: JobProgress
    ) -> None:
        self.job = job
        self.age = (job.submitted_at, serial)
        self.size_as(job.request)
        self.spare, self.standby = job.replica_of is not None, False
        self.core: JobInfo | None = None
        self.workers: Sequence[JobInfo] = ()
        self.team = team
        self.tier = tier
        self.phase = Phase.NEW
        self.outside = False
        self.attempts = history.attempts
        self.preemptions = history.preemptions
        self.time_used = history.time_used

        since = history.waiting_since
        self.waiting_since = job.submitted_at if since is None else since
        self.passed_since: float | None = None
        self.overdue_epoch = -1
        self.evicted_others = False
        self.losses, self.lost_at = history.failed_nominations, history.nomination_failed_at
        self.announced: str | None = None

        self.placement: Placement = ()
        self.usage: Amounts = {}
        self.protected = False
        self.guarantor: TeamBooks | None = None
        self.group: Group | None = None
        self.exposure: Exposure | None = None
        self.started_at = 0.0
        self.started_overdue = False
        self.saved_at: float | None = None
        self.saving = history.checkpoints
        self.quiet: Quiet | None = None
        self.snoozed_until = 0.0

        self.stop_reason: StopReason | None = None
        self.deadline = 0.0
        self.stop_sent = False

    @property
    def progress(self) -> JobProgress:
        return JobProgress(
            attempts=self.attempts,
            preemptions=self.preemptions,
            waiting_since=self.waiting_since,
            failed_nominations=self.losses,
            nomination_failed_at=self.lost_at,
            time_used=self.time_used,
            checkpoints=self.saving,
        )

    def size_as(self, demand: Request) -> None:
        """The job's demand with its wishes worked out: as placed, or as least it could be."""
        self.demand, self.gpus = demand, demand.gpus

    def succeed(self, old: JobInfo) -> None:
        """Take over what the engine had learned of an earlier description of the job."""
        if old.age[0] == self.age[0]:
            self.age = old.age
        if old.phase not in ALLOCATED:
            self.passed_since = old.passed_since
        self.quiet = old.quiet
        if old.losses > self.losses:
            self.losses, self.lost_at = old.losses, old.lost_at

    def overdue_at(self, max_overtake: float) -> float | None:
        """Later for each preemption: a job that cannot keep its place evicts others in vain."""
        since, turns = self.passed_since, 1 + min(self.preemptions, _MOST_EXTRA_TURNS)
        return None if since is None else since + max_overtake * turns

    def enter(self, phase: Phase) -> None:
        assert phase in NEXT_PHASES[self.phase], f"{self.job.id}: {self.phase} -> {phase}"
        self.phase = phase

    @property
    def rank(self) -> Rank:
        if self.spare:
            return SPARE_RANK
        return rank_of(self.team, self.tier, self.protected, self.guarantor)

    @property
    def immovable(self) -> bool:
        fixed = self.protected or self.outside or self.phase is STUCK
        return fixed or not self.job.preemptible

    def __repr__(self) -> str:
        return f"<{self.job.id} {self.phase}>"


def job_ids(entries: list[JobInfo]) -> tuple[str, ...]:
    in_order = sorted(entries, key=lambda entry: entry.age)
    return tuple(dict.fromkeys((entry.core or entry).job.id for entry in in_order))
