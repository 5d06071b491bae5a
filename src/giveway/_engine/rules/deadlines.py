"""This module works out how a job stands to its deadline, if it needs all of its time limit.

A deadline orders a team's own jobs of one tier, and may raise a job's tier once. It gives no right
to preempt, so the argument in order.py that evictions come to an end still holds.
"""

import math

from giveway._engine.base.job_info import ALLOCATED, PENDING, JobInfo
from giveway._engine.rules.closed_spans import closed_spans, last_closed_by
from giveway._engine.rules.grace import saves_all_its_work, time_to_leave
from giveway._engine.state import State
from giveway._model.calendar import DeadlineState
from giveway._model.progress import saved_work

_URGENT_WITHIN = 6 * 3600


def deadline_of(state: State, job: JobInfo) -> float:
    """Return a job's deadline on the engine's clock. With none, that is infinity."""
    deadline = job.spec.deadline
    return math.inf if deadline is None else deadline - state.calendar.date_ahead


def _needed_at_start(state: State, job: JobInfo) -> float:
    """Return how long its present run may take, or else its next."""
    rules = state.policy.preemption
    earlier_runs = job.progress.attempts - (job.phase in ALLOCATED)
    overhead = (
        earlier_runs * (rules.save_time + rules.restart_time) if job.progress.time_saved else 0
    )
    limit = job.spec.time_limit or 0
    return max(0, min(limit, limit - job.progress.time_saved + overhead))


def time_needed(state: State, job: JobInfo) -> float:
    """Return how much longer a job may have to run, if nothing interrupts it."""
    ran = state.now - job.started_at if job.phase in ALLOCATED else 0
    return max(0, _needed_at_start(state, job) - ran)


def latest_start(state: State, job: JobInfo, *, in_one_run: bool = False) -> float:
    """Return when a job has to start. For one that runs, that is if it were stopped now."""
    rules = state.policy.preemption
    needed = _needed_at_start(state, job)
    if job.phase in ALLOCATED and saves_all_its_work(job, rules):
        needed = time_needed(state, job) + rules.save_time + rules.restart_time
    elif job.phase in ALLOCATED:
        saved = saved_work(
            job.spec.checkpointing, job.progress.checkpoints, job.started_at, state.now
        )
        needed -= max(saved, (job.saved_at or job.started_at) - job.started_at)
    time_away = job.spec.return_delay if job.phase in ALLOCATED else 0
    return _latest_start_for(state, job, max(0, needed), in_one_run=in_one_run) - time_away


def _latest_start_for(
    state: State, job: JobInfo, needed: float, *, in_one_run: bool = False
) -> float:
    """Count back from the deadline, past the spans in which the job could not run anywhere."""
    rules = state.policy.preemption
    end = deadline_of(state, job)
    for begins, ends in reversed(closed_spans(state, job) if needed else ()):
        if begins < end and end - needed < ends:
            if saves_all_its_work(job, rules) and not in_one_run:
                needed += rules.save_time + rules.restart_time - max(0, end - ends)
            # No job preempts for GPUs that might close to it while its victims use their grace.
            end = begins - time_to_leave(job, rules) - rules.longest_grace
    return end - needed


def state_of(state: State, job: JobInfo) -> DeadlineState:
    if state.now > deadline_of(state, job):
        return DeadlineState.MISSED
    is_at_risk = is_too_late(state, job) or forecast_danger(state, job)
    return DeadlineState.AT_RISK if is_at_risk else DeadlineState.ON_TRACK


def is_too_late(state: State, job: JobInfo) -> bool:
    """Say whether a job has too little time left, even if no other job were in its way."""
    if sweep := state.gated.sweeps.get(job.id):
        has_more_to_start = sweep.sweep.uncreated or sweep.gated
        if not (has_more_to_start or any(task.phase in PENDING for task in sweep.active)):
            return False
    return state.now > _latest_start_for(state, job, time_needed(state, job))


def forecast_danger(state: State, job: JobInfo) -> str:
    deadline, danger = state.deadlines.forecast_late.get(job, (None, ""))
    return danger if deadline == job.spec.deadline else ""


def danger_to(state: State, job: JobInfo) -> str:
    """Return a clause on why a job is at risk, or nothing if that is simply for lack of time."""
    if not is_too_late(state, job):
        return forecast_danger(state, job)
    deadline = deadline_of(state, job)
    has_time = state.now + time_needed(state, job) <= deadline
    booking = last_closed_by(state, job, deadline) if has_time else None
    if booking is None:
        return ""
    return f"{booking.period.title} takes the GPUs that it needs, and leaves it too little time"


def is_flagged_itself(state: State, job: JobInfo) -> bool:
    """A sweep is flagged for its tasks, and an elastic job for its extra workers."""
    sweep = state.gated.sweep_of(job)
    is_spoken_for = job.spec.sweep_id and not (sweep and sweep.sweep.is_only_a_label)
    return not (is_spoken_for or job.is_replica or job.external)


def urgent_from(state: State, job: JobInfo) -> float:
    if job.spec.time_limit is None:
        return math.inf
    return latest_start(state, job) - max(_URGENT_WITHIN, job.spec.time_limit)
