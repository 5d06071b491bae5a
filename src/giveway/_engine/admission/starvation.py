"""This module reserves GPUs for a starving job, so that small jobs cannot pass it for ever.

It uses the search for victims, with other costs. A job that could be preempted costs almost
nothing, and one that has to be waited for costs the time until it ends.
"""

import math
from itertools import islice

from giveway._engine.admission.attempts import is_at_user_limit, limit_in_the_way
from giveway._engine.admission.explanations import explain_wait
from giveway._engine.base.changes import Refusal
from giveway._engine.base.job_info import JobInfo, Phase, job_ids
from giveway._engine.base.reservation import STARVATION, Reservation
from giveway._engine.base.timers import earliest
from giveway._engine.preemption.bounds import bounds_on_waiting
from giveway._engine.preemption.candidates import Candidates
from giveway._engine.preemption.search import find_victims
from giveway._engine.rules.calendar import bookings_closed_to
from giveway._engine.rules.cost import VictimCost, cost_of_waiting
from giveway._engine.rules.equals import teams_ahead_of
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import (
    Attempt,
    may_preempt,
    overtook,
    reason_by_rank,
    yields_within_team,
)
from giveway._engine.state import State
from giveway._model.reasons import AtUserLimit, PreemptionReason, Starving, StarvingBlocked

_HELD_FOR = 3600
_BLOCKERS_NAMED = 16


def plan_reservation(state: State, attempts: list[Attempt]) -> Refusal | None:
    """Reserve on the first flavor on which the job would fit, once all it can wait for ended."""
    attempts = [attempt for attempt in attempts if not is_at_user_limit(state, attempt)]
    if not attempts:
        return None
    for attempt in attempts:
        if refusal := _reserve(state, attempt):
            return refusal
    attempt = attempts[0]
    if bookings_closed_to(state, attempt.job, attempt.protected, preempts=True):
        return None  # It may be waiting only for a period to end.
    models = attempt.flavor.models
    blockers = (
        job
        for job in state.planned
        if _cost_of(state, attempt, job) is None
        and (not models or not models.isdisjoint(job.usage))
    )
    named = list(islice(blockers, _BLOCKERS_NAMED))
    return Refusal(StarvingBlocked(job_ids(named))) if named else None


def _reserve(state: State, attempt: Attempt) -> Refusal | None:
    bounds = bounds_on_waiting(state, attempt)
    candidates = Candidates(lambda job: _cost_of(state, attempt, job), bounds)
    plan, _ = find_victims(state, attempt, candidates)
    if plan is None:
        return None
    # What a job that mixes GPU models takes of each is known only now.
    if isinstance(limit_in_the_way(state, attempt.job, plan.placement), AtUserLimit):
        return None
    awaited = [job for job, cost in plan.victims.items() if cost.reason is None]
    all_gone_by = max((_gone_by(state, job) for job in awaited), default=math.inf)
    # GPUs that its team's limit would not let it use are not worth keeping idle.
    within_quota = state.limits_on(attempt.job, attempt.flavor).obstacle() is None

    # The GPUs are held for a while from when they are first held against any team, and then lent.
    against, next_ahead_at = teams_ahead_of(state, attempt, to_preempt=False)
    held_until: float | None = state.now + _HELD_FOR
    old = state.reservation_of(attempt.job)
    if old and (old.against != frozenset() or not against):
        held_until = old.held_until if old.held_until and state.now < old.held_until else None
    reservation = Reservation(
        purpose=STARVATION,
        job=attempt.job,
        rank=attempt.rank,
        models=attempt.flavor.models,
        placement=plan.placement if within_quota else (),
        starts_at=all_gone_by if all_gone_by < math.inf else None,
        against=against,
        held_until=held_until,
    )
    is_waiting_for_them = awaited and within_quota
    reason = Starving(job_ids(awaited)) if is_waiting_for_them else explain_wait(state, attempt)
    return Refusal(reason, earliest(held_until, next_ahead_at), awaited, reservation=reservation)


def _cost_of(state: State, attempt: Attempt, other: JobInfo) -> VictimCost | None:
    """Return None for a job that the starving one can neither preempt nor count on outlasting."""
    if reason := reason_by_rank(attempt, other, state.policy):
        return VictimCost(1, reason)
    if other.external or other.phase is Phase.STUCK or other.spec.serving:
        return None
    is_later_teammate = yields_within_team(other, attempt.job) and not other.protected
    if other.rank < attempt.rank and not is_later_teammate:
        return None
    if overtook(other, attempt.job) and may_preempt(attempt.job, other, state.policy):
        return VictimCost(1, PreemptionReason.STARVATION)
    return VictimCost(int(cost_of_waiting(_gone_by(state, other) - state.now)), reason=None)


def _gone_by(state: State, job: JobInfo) -> float:
    is_running = job.phase is Phase.RUNNING
    return gone_by(job, job.started_at, state.policy.preemption) if is_running else math.inf
