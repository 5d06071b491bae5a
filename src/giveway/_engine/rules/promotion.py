"""This module says when a job with a deadline is to be promoted, and what can forbid that."""

import math

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.base.team import Team
from giveway._engine.rules.calendar import bookings_closed_to
from giveway._engine.rules.closed_spans import leaves_room
from giveway._engine.rules.deadlines import deadline_of, latest_start
from giveway._engine.rules.grace import saves_all_its_work, time_to_clear
from giveway._engine.state import State
from giveway._model.resources import show_gpus
from giveway._policy.admission import may_use
from giveway._protocol.units import show_duration


def promotion_due_at(state: State, job: JobInfo) -> float | None:
    """Return when a job has only the time left that its new tier needs to get it GPUs."""
    policy = state.policy
    tier = policy.tier(job.spec.escalate_to or "")
    if job.spec.escalate_to is None or job.spec.time_limit is None or job.is_replica:
        return None
    if state.now > deadline_of(state, job) or (tier and policy.tiers.index(tier) >= job.tier):
        return None
    protects = bool(tier and tier.protected)
    margin = time_to_clear(policy.grace_cap(tier) if tier else 0)
    margin += 0 if protects else policy.preemption.min_runtime
    # While such a job runs, its latest start moves on as fast as time does.
    keeps_its_slack = job.phase is Phase.RUNNING and saves_all_its_work(job, policy.preemption)
    # A protected job is not stopped for the calendar, so it cannot run on both sides of a period.
    start = latest_start(state, job, in_one_run=protects and not keeps_its_slack)
    due_at = math.floor(start - margin)
    return None if keeps_its_slack and due_at > state.now else due_at


def why_never_promoted(state: State, job: JobInfo) -> str | None:
    """Return what in the policy rules out a job's promotion, which is known ahead of time."""
    name = job.spec.escalate_to or ""
    tier = state.policy.tier(name)
    if tier is None:
        return f"the policy has no tier {name}"
    if not may_use(state.policy, job.team.name, tier):
        return f"team {job.team.name} may not use tier {name}"
    if tier.max_time_limit is not None and (job.spec.time_limit or 0) > tier.max_time_limit:
        return f"tier {name} allows a time limit of only {show_duration(tier.max_time_limit)}"
    for team in job.team.ancestors if tier.protected else ():
        if (cap := team.rules.protected) is not None and max(job.gpus, 1) > cap:
            return f"team {team.name} may protect only {show_gpus(cap)}"
    return None


def why_not_promoted(state: State, job: JobInfo) -> str | None:
    tier = state.policy.tier(job.spec.escalate_to or "")
    if (cause := why_never_promoted(state, job)) or not (tier and tier.protected):
        return cause
    for team in job.team.ancestors:
        cap = team.rules.protected
        if cap is not None and _claimed_of_cap(state, team, cap) + max(job.gpus, 1) > cap:
            return f"team {team.name} has no room under its cap on protected GPUs"
    closed = bookings_closed_to(state, job, protected=True)
    if closed != bookings_closed_to(state, job, protected=False) and not leaves_room(
        state, job, closed
    ):
        return "as a protected job, it could not use the GPUs that the calendar has set aside"
    return None


def _claimed_of_cap(state: State, team: Team, cap: int) -> int:
    """Return the team's protected GPUs, with those of its jobs that are next to be protected."""
    quotas = state.quotas
    claims = [(job, 1) for job in quotas.over_cap.get(team.root, ())]
    claims += [(job, 1) for job in state.stopping if state.wants_protection(job)]
    for (_, tier), team_queue in state.queue.by_tree.get(team.root, {}).items():
        if state.policy.tiers[tier].protected:
            classes = team_queue.classes.values()
            claims += [(each.head, len(each)) for each in classes if each.refusal.may_starve]
    under_it = ((job, n) for job, n in claims if team in job.team.ancestors and job.gpus <= cap)
    return quotas.usage[team].protected + sum(job.gpus * count for job, count in under_it)
