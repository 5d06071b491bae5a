"""This module describes one job to drivers: how it stands, and why."""

from msgspec import Struct

from giveway._engine.admission.explanations import reason_as_of_now
from giveway._engine.base.job_info import (
    ALLOCATED,
    PLANNED,
    JobInfo,
    Phase,
    job_ids,
)
from giveway._engine.base.mig_view import kind_of
from giveway._engine.calendar_views import view_deadline
from giveway._engine.lifecycle.gates import reason_at_gate
from giveway._engine.lifecycle.idle import idle_status
from giveway._engine.lifecycle.nominations import awaited_by
from giveway._engine.queue import JobClass
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.calendar import DeadlineView
from giveway._model.job import Job, QuotaClass
from giveway._model.mig import slice_of
from giveway._model.progress import JobProgress
from giveway._model.resources import (
    WHOLE,
    Placement,
    Task,
)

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
    deadline: DeadlineView | None = None
    is_sweep: bool = False


class JobBrief(Struct, frozen=True, gc=False):
    """A JobBrief is the part of a JobView that is cheap enough to make for every job."""

    job: Job
    tier: str
    phase: Phase
    gpus: int
    since: float
    """When its run began, or else its wait."""
    external: bool


def reason_for(state: State, job: JobInfo) -> reasons.Reason:
    if job.stop_reason:
        return job.stop_reason
    if job.phase is Phase.RUNNING:
        return state.admitted(job)
    if job.phase is Phase.NOMINATED:
        return reasons.AwaitingRelease(job_ids(awaited_by(state, job)))
    if job.phase is Phase.GATED:
        return reason_at_gate(state, job)
    job_class = state.queue.class_of[job]
    if state.mig.reasons and (of_layout := state.mig.reasons.get(kind_of(job))):
        return of_layout
    if job_class.head is not job and isinstance(job_class.refusal.reason, _TRUE_OF_THE_HEAD_ALONE):
        return reasons.Behind(job_class.head.id)
    return job_class.refusal.reason


def _shown_reason(state: State, job: JobInfo) -> reasons.Reason:
    reason = reason_for(state, job)
    job_class = state.queue.class_of.get(job)
    if job_class is None or reason is not job_class.refusal.reason:
        return reason
    return reason_of_class(state, job_class)


def reason_of_class(state: State, job_class: JobClass) -> reasons.Reason:
    """Return why a class waits now. That is worked out once between two cycles."""
    if job_class not in state.shown_reasons:
        state.shown_reasons[job_class] = reason_as_of_now(state, job_class)
    return state.shown_reasons[job_class]


def view_job(state: State, job: JobInfo) -> JobView:
    waiting = job.phase in (Phase.WAITING, Phase.GATED)
    if waiting:
        capped = state.quotas.cap_in_the_way(job.team, job.gpus)
        over_cap = state.wants_protection(job) and capped is not None
    else:
        over_cap = state.is_over_cap(job)
    return JobView(
        job=job.spec,
        tier=state.policy.tiers[job.tier].name,
        phase=job.phase,
        reason=_shown_reason(state, job),
        quota_class=job.rank.quota_class if job.phase in PLANNED else None,
        placement=() if waiting else job.whole_placement,
        gpus=_gpus_of(job),
        over_cap=over_cap,
        starving_at=state.starving_at(job) if job.phase is Phase.WAITING else None,
        idle=idle_status(state, job),
        external=job.external,
        waiting_since=job.waiting_since,
        progress=job.progress,
        deadline=view_deadline(state, job),
        is_sweep=job.id in state.gated.sweeps,
    )


def brief_of(state: State, job: JobInfo) -> JobBrief:
    since = job.started_at if job.phase in ALLOCATED else job.waiting_since
    tiers = state.policy.tiers
    return JobBrief(job.spec, tiers[job.tier].name, job.phase, _gpus_of(job), since, job.external)


def _gpus_of(job: JobInfo) -> int:
    if job.request is job.spec.request and job.request.has_device_request:
        return sum(task.devices * _size_asked_for(task) for task in job.request.tasks)
    return job.with_replicas.task.gpus if job.with_replicas else job.gpus


def _size_asked_for(task: Task) -> int:
    """No device can serve this task, so each counts as a whole GPU unless it names a profile."""
    wish = task.device_request
    return slice_of("", wish.profile).size if wish and wish.profile else WHOLE
