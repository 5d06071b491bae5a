"""This module works out how a job stands to its deadline, if it needs all of its time limit.

A deadline orders a team's own jobs of one tier, and may raise a job's tier once. It gives no right
to preempt, so the argument in order.py that evictions come to an end still holds.
"""

import math

from giveway._engine.base.job_info import ALLOCATED, PENDING, JobInfo, Phase
from giveway._engine.queue import JobClass, TeamQueue
from giveway._engine.rules.calendar import leaves_no_room, notice_due_at
from giveway._engine.rules.grace import gone_by, saves_in_time, time_to_clear
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.calendar import DeadlineState
from giveway._model.progress import saved_work
from giveway._policy.admission import may_use
from giveway._protocol.units import show_duration

_URGENT_WITHIN = 6 * 3600


def deadline_of(state: State, job: JobInfo) -> float:
    """Return a job's deadline on the engine's clock. With none, that is infinity."""
    deadline = job.spec.deadline
    return math.inf if deadline is None else deadline - state.calendar.date_ahead


def _saves_all_its_work(state: State, job: JobInfo) -> bool:
    rules = state.policy.preemption
    return job.loses_no_work and saves_in_time(job, rules.longest_grace, rules)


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


def latest_start(state: State, job: JobInfo) -> float:
    """Return when a job has to start. For one that runs, that is if it were stopped now."""
    needed = _needed_at_start(state, job)
    if job.phase in ALLOCATED and _saves_all_its_work(state, job):
        rules = state.policy.preemption
        needed = time_needed(state, job) + rules.save_time + rules.restart_time
    elif job.phase in ALLOCATED:
        saved = saved_work(
            job.spec.checkpointing, job.progress.checkpoints, job.started_at, state.now
        )
        needed -= max(saved, (job.saved_at or job.started_at) - job.started_at)
    return _latest_start_for(state, job, max(0, needed))


def _latest_start_for(state: State, job: JobInfo, needed: float) -> float:
    """Count back from the deadline, past the periods in which the job could not run anywhere."""
    rules = state.policy.preemption
    end = deadline_of(state, job)
    for booking in reversed(state.calendar.bookings):
        is_in_the_span = booking.period.starts_at < end and end - needed < booking.ends_at
        if needed and is_in_the_span and leaves_no_room(state, job, booking):
            if _saves_all_its_work(state, job):
                needed += rules.save_time + rules.restart_time - max(0, end - booking.ends_at)
            # No job preempts for GPUs that might close to it while its victims use their grace.
            end = notice_due_at(state, job, booking) - rules.longest_grace
    return end - needed


def state_of(state: State, job: JobInfo) -> DeadlineState:
    deadline = deadline_of(state, job)
    if state.now > deadline:
        return DeadlineState.MISSED
    if sweep := state.gated.sweeps.get(job.id):
        has_more_to_start = sweep.sweep.uncreated or sweep.gated
        if not (has_more_to_start or any(task.phase in PENDING for task in sweep.active)):
            return DeadlineState.ON_TRACK
    is_late = state.now > _latest_start_for(state, job, time_needed(state, job))
    return DeadlineState.AT_RISK if is_late else DeadlineState.ON_TRACK


def is_flagged_itself(job: JobInfo) -> bool:
    """A sweep is flagged for its tasks, and an elastic job for its extra workers."""
    return not (job.spec.sweep_id or job.is_replica or job.external)


# Going first in the team.


def urgent_from(state: State, job: JobInfo) -> float:
    if job.spec.time_limit is None:
        return math.inf
    return latest_start(state, job) - max(_URGENT_WITHIN, job.spec.time_limit)


def _most_urgent(team_queue: TeamQueue) -> JobClass | None:
    able = (job_class for job_class in team_queue.urgent if job_class.refusal.may_starve)
    return min(able, key=lambda job_class: job_class.urgency, default=None)


def lag_behind_deadlines(job_class: JobClass) -> float:
    """Return 0, unless a teammate's deadline goes first. The more, the farther back it stands.

    The teammates fall back, and the urgent job stays where it is. So it passes no other team's job.
    """
    first = _most_urgent(job_class.team_queue)
    return max(0, job_class.urgency - first.urgency) if first else 0


def urgent_teammate(state: State, attempt: Attempt) -> JobInfo | None:
    """Return a larger job with a deadline, for which the team's GPUs have to be left to gather."""
    job = attempt.job
    job_class = state.queue.class_of.get(job)
    first = _most_urgent(job_class.team_queue) if job_class else None
    if not (first and job_class and first.urgency < job_class.urgency):
        return None
    urgent = next(iter(first))
    if attempt.starving or job.spec.completes_gang or not 0 < job.gpus < urgent.gpus:
        return None
    if first.models and first.models.isdisjoint(attempt.flavor.models):
        return None
    if gone_by(job, state.now, state.policy.preemption) <= latest_start(state, urgent):
        return None
    # Leaving GPUs idle is of no use, unless the team's own would make up the rest.
    own = sum(state.quotas.usage[job.team].by_user.present.values())
    return urgent if own + state.cluster.free.gpus_as_planned >= urgent.gpus else None


# Promotion.


def promotion_due_at(state: State, job: JobInfo) -> float | None:
    """Return when a job has only the time left that its new tier needs to get it GPUs."""
    policy = state.policy
    tier = policy.tier(job.spec.escalate_to or "")
    if job.spec.escalate_to is None or job.spec.time_limit is None or job.is_replica:
        return None
    if state.now > deadline_of(state, job) or (tier and policy.tiers.index(tier) >= job.tier):
        return None
    rules = policy.preemption
    margin = time_to_clear(rules.grace) + (0 if tier and tier.protected else rules.min_runtime)
    due_at = math.floor(latest_start(state, job) - margin)
    # While such a job runs, its latest start moves on as fast as time does.
    keeps_its_slack = job.phase is Phase.RUNNING and _saves_all_its_work(state, job)
    return None if keeps_its_slack and due_at > state.now else due_at


def why_not_promoted(state: State, job: JobInfo) -> str | None:
    name = job.spec.escalate_to or ""
    tier = state.policy.tier(name)
    if tier is None:
        return f"the policy has no tier {name}"
    if not may_use(state.policy, job.team.name, tier):
        return f"team {job.team.name} may not use tier {name}"
    if tier.max_time_limit is not None and (job.spec.time_limit or 0) > tier.max_time_limit:
        return f"tier {name} allows a time limit of only {show_duration(tier.max_time_limit)}"
    for team in job.team.ancestors if tier.protected else ():
        if (cap := team.rules.protected) is not None:
            promised = (
                each.gpus for each in state.deadlines.promoted if team in each.team.ancestors
            )
            if state.quotas.usage[team].protected + sum(promised) + max(job.gpus, 1) > cap:
                return f"team {team.name} has no room under its cap on protected GPUs"
    return None
