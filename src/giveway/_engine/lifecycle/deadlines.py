"""This module acts on deadlines: it makes a job urgent, promotes it, and flags danger or a miss."""

import math

from giveway._engine.base.job_info import GATED, PENDING, WAITING, JobInfo
from giveway._engine.base.timers import earliest
from giveway._engine.lifecycle import gates
from giveway._engine.rules import deadlines, promotion
from giveway._engine.state import State
from giveway._model.calendar import DeadlineState
from giveway._model.decisions import FlagDeadline, Promote
from giveway._model.events import DeadlineForecast
from giveway._model.reasons import DeadlineAtRisk, DeadlineMissed, Escalated

_STEPS_IN_A_TIME_LIMIT = 60
"""A latest start is rounded to such a step, so that many urgent jobs make few classes."""


def review_changed_jobs(state: State) -> None:
    """Look at each job whose time has come or that has changed, the earliest deadline first."""
    watched = state.deadlines
    for job in sorted(watched.to_review, key=lambda job: (job.spec.deadline or 0, job.age)):
        promote_at = _promote_if_due(state, job)
        urgent_at = _set_urgency(state, job)
        changes_at = _flag(state, job)
        watched.timers.set(job, earliest(promote_at, urgent_at, changes_at))
    watched.to_review.clear()


def review_all(state: State) -> None:
    for job in state.jobs.values():
        state.note_deadline(job)


def note_forecast(state: State, job: JobInfo, forecast: DeadlineForecast) -> None:
    """The job is not reviewed, so that a forecast cannot move its promotion or its urgency."""
    if forecast.deadline != job.spec.deadline or not deadlines.is_flagged_itself(state, job):
        return
    if forecast.danger:
        state.deadlines.forecast_late[job] = forecast.deadline, forecast.danger
        _flag(state, job)
    else:
        state.deadlines.forecast_late.pop(job, None)


def _promote_if_due(state: State, job: JobInfo) -> float | None:
    """Return when to look again. A job that is refused is looked at when a cap may have room."""
    watched = state.deadlines
    watched.refused.pop(job, None)
    due_at = None if job.phase is GATED else promotion.promotion_due_at(state, job)
    if due_at is None:
        return None
    why_not = promotion.why_never_promoted if state.now < due_at else promotion.why_not_promoted
    if refusal := why_not(state, job):
        watched.refused[job] = refusal
        return None
    if state.now < due_at:
        return due_at
    tier = job.spec.escalate_to
    assert tier is not None
    state.update(job, job.spec.promoted_to(tier), protected=job.protected)
    gates.note_update(state, job)
    state.decisions.append(Promote(job.id, Escalated(tier, deadlines.deadline_of(state, job))))
    return None


def _set_urgency(state: State, job: JobInfo) -> float | None:
    """Return when a waiting job will become urgent, if it has yet to."""
    if job.phase is not WAITING or job.is_replica:
        return None
    urgent_from = deadlines.urgent_from(state, job)
    start_by = math.inf
    if urgent_from <= state.now <= deadlines.deadline_of(state, job):
        step = max(1, (job.spec.time_limit or 0) / _STEPS_IN_A_TIME_LIMIT)
        start_by = deadlines.latest_start(state, job) // step * step
    if start_by != job.start_by:
        state.leave_plan(job)
        job.start_by = start_by
        state.enter_plan(job)
    return urgent_from if state.now < urgent_from < math.inf else None


def _flag(state: State, job: JobInfo) -> float | None:
    """Return when time alone will next make the job's state worse."""
    if job.spec.deadline is None:
        return None
    deadline = deadlines.deadline_of(state, job)
    now_is = deadlines.state_of(state, job)
    told = job.spec.deadline, now_is
    is_known = state.deadlines.flagged.get(job.id) in (
        told,
        (job.spec.deadline, DeadlineState.MISSED),
    )
    is_news = now_is is not DeadlineState.ON_TRACK and not is_known
    if is_news and deadlines.is_flagged_itself(state, job):
        state.deadlines.flagged[job.id] = told
        needs = deadlines.time_needed(state, job)
        at_risk = DeadlineAtRisk(deadline, needs, deadlines.danger_to(state, job))
        is_missed = now_is is DeadlineState.MISSED
        state.decisions.append(
            FlagDeadline(job.id, DeadlineMissed(deadline) if is_missed else at_risk)
        )

    moments = [deadline]
    if job.phase in PENDING or job.phase is GATED:
        moments.append(deadlines.latest_start(state, job))
    return min(
        (math.floor(at) + 1 for at in moments if math.floor(at) + 1 > state.now), default=None
    )
