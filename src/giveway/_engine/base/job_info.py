"""This module holds what the engine knows of one job, and the phases of a job's life.

The engine keeps two accounts of the cluster. *Planned* is how things will be once every job under
notice has gone and every nominated job has started. All ranking and planning is done there, so a
decision that is still being carried out is never made twice. *Allocated* is what is really
occupied now. It says when a nominated job can start, and which free GPUs need no wait.

    phase       planned   allocated
    GATED       no        no         outside the queue, until its gate opens
    WAITING     no        no         in the queue
    NOMINATED   yes       no         has a place, and waits for its victims to leave it
    RUNNING     yes       yes
    STOPPING    no        yes        under notice, or told to stop
    STUCK       yes       yes        outlived its stop, so no plan counts on its going

The engine makes two kinds of job for itself, of which no driver hears. Each has the id of the job
that it serves. A *stand-in* is nominated for the place in which a stopping job is to start again.
A *replica* is one device above the minimum of an elastic job on one node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from giveway._engine.base.limit import Limit
from giveway._engine.base.rank import ELASTIC_RANK, Rank, rank_of
from giveway._engine.base.team import Team
from giveway._model.gates import Gate
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import StopReason
from giveway._model.resources import (
    ALL_MODELS,
    JOBS,
    MIG_SLICES,
    Amounts,
    Binding,
    Placement,
    Request,
    Task,
    add_amounts,
)
from giveway._policy.schema import Policy, Preemption


class Phase(StrEnum):
    """A Phase is one stage of a job's life. The table at the top of this module explains them."""

    NEW = "new"
    GATED = "gated"
    WAITING = "waiting"
    NOMINATED = "nominated"
    RUNNING = "running"
    STOPPING = "stopping"
    STUCK = "stuck"
    FINISHED = "finished"


NEXT_PHASES = {
    Phase.NEW: {Phase.GATED, Phase.WAITING, Phase.NOMINATED, Phase.RUNNING},
    Phase.GATED: {Phase.WAITING, Phase.FINISHED},
    Phase.WAITING: {Phase.NOMINATED, Phase.GATED, Phase.FINISHED},
    Phase.NOMINATED: {Phase.RUNNING, Phase.WAITING, Phase.GATED, Phase.FINISHED},
    Phase.RUNNING: {Phase.STOPPING, Phase.WAITING, Phase.FINISHED},
    Phase.STOPPING: {Phase.RUNNING, Phase.STUCK, Phase.WAITING, Phase.FINISHED},
    Phase.STUCK: {Phase.WAITING, Phase.FINISHED},
}
PENDING = frozenset({Phase.WAITING, Phase.NOMINATED})
PLANNED = frozenset({Phase.NOMINATED, Phase.RUNNING, Phase.STUCK})
ALLOCATED = frozenset({Phase.RUNNING, Phase.STOPPING, Phase.STUCK})

# For the hottest code: before Python 3.12, naming a member of an enum takes as long as a call.
NEW, GATED, WAITING, NOMINATED, RUNNING, STOPPING, STUCK, FINISHED = Phase


class Age(Struct, frozen=True, order=True, gc=False):
    """An Age orders jobs by when they came to the queue. The lesser of two is the older job."""

    since: float
    serial: int
    """The order in which the engine met the jobs, which breaks ties."""


@dataclass(slots=True)
class IdleSpan:
    """An IdleSpan is a time in which one run has been measured as idle, without a break."""

    run_started_at: float
    since: float
    until: float
    marked: bool = False
    """Whether the driver has been told that the job is idle."""
    warned_at: float | None = None
    """When the driver was told that the job will be reclaimed."""


_NO_USAGE: Amounts = {}
"""All jobs without a place share this, which saves 7 MB in a queue of 100,000."""


@dataclass(slots=True, eq=False, repr=False)
class JobInfo:
    """A JobInfo is a job with all of its scheduling state.

    Its phase is changed by `State.move` alone. What ranks or places it may be changed only while it
    is out of the plan: see `State.leave_plan`.
    """

    spec: Job
    """The job as it was submitted."""
    age: Age
    team: Team
    tier: int
    """Its place among the policy's tiers. 0 is the highest."""
    progress: JobProgress
    """What it carries from attempt to attempt."""
    limits: tuple[Limit, ...]
    """Those of its teams, and of its user."""
    phase: Phase = Phase.NEW
    id: str = field(init=False)
    request: Request = field(init=False)
    """Its request with device requests resolved: as placed, or else the smallest it could be."""
    gpus: int = field(init=False)
    """The size of `request`, in thousandths of a GPU."""

    # What kind of job it is.
    external: bool = False
    """Someone else started it. It counts against its team, and is never stopped."""
    is_internal: bool = False
    """The engine made it for itself, and no driver hears of it."""
    loses_no_work: bool = field(init=False)
    """It says that it saves on notice, and it would come back."""
    is_replica: bool = field(init=False)
    """It is an elastic replica: the engine's own, or a worker that a driver submitted."""
    replicas: Sequence[JobInfo] = ()
    """The engine's own replicas of this job."""
    with_replicas: Binding | None = None
    """While it has those, its own devices and theirs."""

    # While it waits.
    gate: Gate | None = None
    """What keeps it out of the queue, or will once its run has ended."""
    overtaken_since: float | None = None
    """When a smaller job first started ahead of it."""
    turns: tuple[int, int] = (-1, 0)
    """The last of State's epochs in which it took a turn from its equals, and how many it used."""
    start_by: float = math.inf
    """Its latest start, rounded, while its deadline puts it first in its team."""
    evicted_others: bool = False
    """Whether jobs were given notice for it."""
    announced_kind: str | None = None
    """The kind of reason in the last Wait decision, so that it is not repeated."""

    # While it has a place.
    placement: Placement = ()
    """The node and devices of each of its tasks."""
    usage: Amounts = field(default_factory=lambda: _NO_USAGE)
    """What `placement` is charged as, by model and in all."""
    protected: bool = False
    """Its tier is protected, and its team's cap had room for it."""
    guarantor: Team | None = None
    """The team whose guarantee covers it. With None, it borrows."""
    rank: Rank = ELASTIC_RANK
    """What the two fields above make it, with its tier. A waiting job's rank is in its Attempt."""
    started_at: float = 0.0
    """When its present run began."""
    started_starving: bool = False
    """Whether it was starving when it got its place."""
    saved_at: float | None = None
    """When this run last reported a checkpoint."""
    idle_span: IdleSpan | None = None
    """Since when its GPUs have been measured as idle, if they are."""
    snoozed_until: float = 0.0
    """Until when its owner has asked that it not be reclaimed."""

    # While it stops.
    stop_reason: StopReason | None = None
    """Why it was given notice."""
    grace_ends: float = 0.0
    """When its grace ends."""
    stop_sent: bool = False
    """Whether the driver has been told to stop it."""

    def __post_init__(self) -> None:
        self.id = self.spec.id
        self.set_request(self.spec.request)
        self.loses_no_work = self.spec.checkpointing.on_notice and self.spec.comes_back
        self.is_replica = self.spec.replica_of is not None

    def __repr__(self) -> str:
        return f"<{self.id} {self.phase}>"

    @property
    def models(self) -> frozenset[str]:
        """The GPU models that its placement is on."""
        return frozenset(self.usage) - {ALL_MODELS}

    @property
    def nodes(self) -> set[str]:
        return {binding.node for binding in self.placement}

    @property
    def whole_placement(self) -> Placement:
        """Its placement as drivers know it."""
        return (self.with_replicas,) if self.with_replicas else self.placement

    @property
    def never_a_victim(self) -> bool:
        if self.protected or self.external or self.phase is STUCK:
            return True
        return not (self.spec.preemptible or self.spec.yields_to_guarantees)

    @property
    def waiting_since(self) -> float:
        since = self.progress.waiting_since
        return self.spec.submitted_at if since is None else since

    def charge(self, gpus: Amounts, tasks: Iterable[Task] | None = None) -> Amounts:
        """Return what it counts as against limits, with these GPUs.

        `tasks` are its own with their claims resolved. Without them, it counts as it is placed.
        """
        is_a_job = not (self.is_replica or self.external or self.spec.completes_gang)
        # A driver knows only what an external job holds, and not what it asked for.
        request = self.request if self.external else self.spec.request
        slices = request.mig_slices(as_placed=self.external)
        charge = {**gpus, **slices, **self.request.cpus_and_memory, JOBS: int(is_a_job)}
        for task in [binding.task for binding in self.placement] if tasks is None else tasks:
            for profile in task.claimed_slices:
                add_amounts(charge, {MIG_SLICES + profile: 1})
        return charge

    def starving_at(self, rules: Preemption) -> float | None:
        """Return when the job will have been overtaken for too long, if it has been at all."""
        return None if self.overtaken_since is None else self.overtaken_since + rules.max_overtake

    def head_start_left(self, rules: Preemption) -> float:
        """Return what a waiting job has left of its first minutes. Only a gang gets any."""
        if len(self.spec.request.tasks) == 1:
            return 0.0
        return max(0.0, rules.head_start - self.progress.time_run)

    def is_shielded_from_equals(self, policy: Policy) -> bool:
        """Where starving jobs go before fair share, they keep the places that they have won."""
        return self.started_starving and policy.preemption.overdue_goes_first

    def set_request(self, request: Request) -> None:
        self.request = request
        self.gpus = request.gpus

    def set_guarantor(self, guarantor: Team | None) -> None:
        """Quotas calls this whenever the job enters the plan, or another guarantee covers it."""
        self.guarantor = guarantor
        if not self.is_replica:
            self.rank = rank_of(self.team, self.tier, self.protected, guarantor)

    def take_over_from(self, old: JobInfo) -> None:
        """Keep what only the engine knew of a job that its driver has described again."""
        if old.age.since == self.age.since:
            self.age = old.age
        if old.phase not in ALLOCATED:
            self.overtaken_since = old.overtaken_since
        self.idle_span = old.idle_span
        self.progress = self.progress.with_failed_nominations_of(old.progress)


def job_ids(jobs: Iterable[JobInfo]) -> tuple[str, ...]:
    """Return the ids that drivers know these jobs by, oldest first."""
    by_age = sorted(jobs, key=lambda job: job.age)
    return tuple(dict.fromkeys(job.id for job in by_age))
