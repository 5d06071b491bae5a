"""This module describes the engine's state to drivers, in values that do not change with it."""

from collections import Counter

from msgspec import Struct

from giveway._engine.base.job_info import PLANNED, JobInfo, Phase, job_ids
from giveway._engine.base.team import Team
from giveway._engine.lifecycle.idle import idle_status
from giveway._engine.lifecycle.nominations import awaited_by
from giveway._engine.queue import JobClass
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.job import Job, QuotaClass
from giveway._model.progress import JobProgress
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts, Placement, Request

# These reasons are true of the first job of a class, but not of the jobs behind it.
_TRUE_OF_THE_HEAD_ALONE = (
    reasons.WithinMinRuntime,
    reasons.NotYetWorthIt,
    reasons.Starving,
    reasons.StarvingBlocked,
)


class JobView(Struct, frozen=True):
    """A JobView says how one job stands."""

    job: Job
    tier: str
    """The tier that it counts as, which a new policy may have lowered."""
    phase: Phase
    reason: reasons.Reason
    """Why it runs, waits or stops."""
    quota_class: QuotaClass | None
    """None while it waits or stops."""
    placement: Placement
    gpus: int
    over_cap: bool
    """Whether its team's cap keeps it from being protected."""
    starving_at: float | None
    idle: reasons.Idle | None
    external: bool
    waiting_since: float
    progress: JobProgress


class TeamView(Struct, frozen=True):
    """A TeamView says what one team may use, and what it does, in thousandths of a GPU."""

    name: str
    parent: str | None
    guarantee: Amounts
    limit: Amounts
    protected_cap: int | None
    used: int
    """What its whole subtree holds."""
    protected: int
    """What the protected jobs of its whole subtree use."""
    borrowed: int
    """What its own jobs borrow."""
    elastic: int
    """What its own elastic replicas use."""
    over_limit: int


# Jobs.


def reason_for(state: State, job: JobInfo) -> reasons.Reason:
    if job.stop_reason:
        return job.stop_reason
    if job.phase is Phase.RUNNING:
        return state.admitted(job)
    if job.phase is Phase.NOMINATED:
        return reasons.AwaitingRelease(job_ids(awaited_by(state, job)))
    job_class = state.queue.class_of[job]
    if job_class.head is not job and isinstance(job_class.refusal.reason, _TRUE_OF_THE_HEAD_ALONE):
        return reasons.Behind(job_class.head.id)
    return job_class.refusal.reason


def view_job(state: State, job: JobInfo) -> JobView:
    waiting = job.phase is Phase.WAITING
    if waiting:
        capped = state.quotas.cap_in_the_way(job.team, job.gpus)
        over_cap = state.wants_protection(job) and capped is not None
    else:
        over_cap = state.quotas.is_over_cap(job)
    return JobView(
        job=job.spec,
        tier=state.policy.tiers[job.tier].name,
        phase=job.phase,
        reason=reason_for(state, job),
        quota_class=job.rank.quota_class if job.phase in PLANNED else None,
        placement=() if waiting else job.whole_placement,
        gpus=_gpus_of(job),
        over_cap=over_cap,
        starving_at=state.starving_at(job) if waiting else None,
        idle=idle_status(state, job),
        external=job.external,
        waiting_since=job.waiting_since,
        progress=job.progress,
    )


def _gpus_of(job: JobInfo) -> int:
    if job.request is job.spec.request and job.request.has_device_request:
        # No device can serve it, so it has no size. Count each device as a whole GPU.
        return WHOLE * sum(task.devices for task in job.request.tasks)
    return job.with_replicas.task.gpus if job.with_replicas else job.gpus


def borrowed_fraction(job: JobInfo) -> float | None:
    """Return how much of its GPUs a job borrows, or None while it has no quota class."""
    if job.phase not in PLANNED:
        return None
    if job.rank.quota_class in (QuotaClass.BORROWING, QuotaClass.ELASTIC):
        return 1.0
    return 1 - job.gpus / job.with_replicas.task.gpus if job.with_replicas else 0.0


# The queue.


def _classes_of_drivers(state: State) -> list[JobClass]:
    return [job_class for job_class in state.queue.classes() if not job_class.head.is_internal]


def view_waiting(state: State) -> list[tuple[JobView, int]]:
    groups = [list(job_class) for job_class in _classes_of_drivers(state)]
    groups += [[job] for job in state.nominated]
    return [
        (view_job(state, min(jobs, key=lambda job: job.waiting_since)), len(jobs))
        for jobs in groups
    ]


def _waiting_for_room(state: State) -> list[JobClass]:
    """Return the waiting jobs, but for those that more GPUs would not help."""
    classes = _classes_of_drivers(state)
    return [each for each in classes if not isinstance(each.refusal.reason, reasons.HELD_BY_POLICY)]


def unmet_requests(state: State) -> dict[Request, int]:
    counts: Counter[Request] = Counter()
    for job_class in _waiting_for_room(state):
        counts[job_class.request] += len(job_class)
    return dict(counts)


def short_of_nodes(state: State) -> set[str]:
    """Return the jobs that wait for room, as far as their limits would admit them in turn."""
    admitted: Counter[tuple[Team, str]] = Counter()

    def admit(job: JobInfo, usage: Amounts) -> bool:
        charges = {}
        for team in job.team.limited_by:
            for model, limit in team.rules.limit.items():
                wanted = usage.get(model, 0)
                used = state.quotas.usage[team].planned.get(model, 0) + admitted[team, model]
                if wanted and used + wanted > limit:
                    return False
                charges[team, model] = wanted
        admitted.update(charges)
        return True

    found = set()
    waiting = [job for job_class in _waiting_for_room(state) for job in job_class]
    for job in sorted(waiting, key=lambda job: (job.tier, job.age)):
        flavors = state.flavors.of(job.spec.request, job.team)
        if isinstance(flavors, reasons.Reason):
            usages = [{ALL_MODELS: job.gpus}]
        else:
            usages = [flavor.usage for flavor in flavors]
        if any(admit(job, usage) for usage in usages):
            found.add(job.id)
    return found


# Teams.


def view_teams(state: State) -> list[TeamView]:
    """Return the teams that the policy names, and any others that have jobs."""
    views = []
    for team, usage in state.quotas.usage.items():
        if not usage.subtree_jobs and team.name not in state.policy.teams:
            continue
        limits = team.rules.limit.items()
        view = TeamView(
            name=team.name,
            parent=team.rules.parent,
            guarantee=team.guarantee,
            limit=team.rules.limit,
            protected_cap=team.rules.protected,
            used=usage.allocated.get(ALL_MODELS, 0),
            protected=usage.protected,
            borrowed=sum(usage.borrowed.present.values()),
            elastic=usage.elastic,
            over_limit=sum(
                max(0, usage.allocated.get(model, 0) - limit) for model, limit in limits
            ),
        )
        views.append(view)
    return views
