"""This module reserves GPUs for a starving job, so that small jobs cannot pass it for ever.

It uses the search for victims, with other costs. A job that could be preempted costs almost
nothing, and one that has to be waited for costs the time until it ends.
"""

from itertools import islice
from typing import NamedTuple

from giveway._engine.base.job_info import JobInfo, Phase, job_ids
from giveway._engine.base.reservation import STARVATION, Reservation
from giveway._engine.preemption.candidates import Candidates
from giveway._engine.preemption.scenario import SearchRequest
from giveway._engine.preemption.search import find_victims
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt, preemption_reason, yields_within_team
from giveway._engine.rules.reservations import reservations_against
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason, Reason, Starving, StarvingBlocked
from giveway._model.resources import Request

_COST_OF_PREEMPTING = 1
_LEAST_COST_OF_WAITING = 1000
_LONGEST_WAIT = 365 * 86400
_BLOCKERS_NAMED = 16


class ReservationResult(NamedTuple):
    """A ReservationResult holds what was reserved for a starving job, and why it waits."""

    reservation: Reservation | None
    """None if the job would not fit even once all that it can wait for had ended."""
    reason: Reason | None
    steps: int


def plan_reservation(state: State, attempt: Attempt) -> ReservationResult:
    costs = {job: _cost_of_waiting_for(state, attempt, job) for job in state.planned}
    blockers = [job for job, cost in costs.items() if cost is None]
    if not _might_fit_beside(state, blockers, attempt.flavor.request):
        return ReservationResult(None, _blocked_by(blockers, attempt), steps=len(costs))

    candidates = Candidates([state.planned], costs.get, share_to_lose=lambda team: 0.0)
    reservations = reservations_against(state, attempt)
    search = SearchRequest(attempt, candidates, reservations, state.disruption_budgets)
    result = find_victims(state, search)
    if result.plan is None:
        return ReservationResult(None, _blocked_by(blockers, attempt), result.steps)

    awaited = [job for job, cost in result.plan.victims.items() if cost.reason is None]
    # GPUs that its team's limit would not let it use are not worth keeping idle.
    within_quota = state.quota_scenario(attempt.job, attempt.flavor.usage).obstacle() is None
    reservation = Reservation(
        purpose=STARVATION,
        job=attempt.job,
        rank=attempt.rank,
        models=attempt.flavor.models,
        placement=result.plan.placement if within_quota else (),
        starts_at=_all_gone_by(state, awaited),
    )
    reason = Starving(job_ids(awaited)) if awaited and within_quota else None
    return ReservationResult(reservation, reason, result.steps)


def _cost_of_waiting_for(state: State, attempt: Attempt, other: JobInfo) -> VictimCost | None:
    """Return None for a job that the starving one can neither preempt nor count on outlasting."""
    reason = preemption_reason(attempt, other, state.policy, may_preempt_overtakers=True)
    if reason is not None and reason is not PreemptionReason.FAIR_SHARE:
        return VictimCost(_COST_OF_PREEMPTING, reason)
    if other.external or other.phase is Phase.STUCK or other.spec.serving:
        return None
    is_later_teammate = yields_within_team(other, attempt.job) and not other.protected
    if other.rank < attempt.rank and not is_later_teammate:
        return None
    # The best GPUs to reserve are those that a time limit will soon free.
    gone = _gone_by(state, other)
    wait = _LONGEST_WAIT if gone is None else min(max(gone - state.now, 0), _LONGEST_WAIT)
    return VictimCost(_LEAST_COST_OF_WAITING + int(wait), reason=None)


def _gone_by(state: State, job: JobInfo) -> float | None:
    if job.phase is not Phase.RUNNING:
        return None
    return gone_by(job, job.started_at, state.policy.preemption)


def _all_gone_by(state: State, jobs: list[JobInfo]) -> float | None:
    ends = [end for job in jobs if (end := _gone_by(state, job)) is not None]
    return max(ends) if ends and len(ends) == len(jobs) else None


def _might_fit_beside(state: State, staying: list[JobInfo], request: Request) -> bool:
    """Make a quick test, which every request that could fit beside these jobs passes."""
    smallest_task = min(task.gpus for task in request.tasks)
    if not smallest_task:
        return True
    gpus_left = {name: node.size for name, node in state.cluster.nodes.items()}
    for job in staying:
        for binding in job.placement:
            gpus_left[binding.node] -= binding.task.gpus
    nodes_with_room = sum(gpus >= smallest_task for gpus in gpus_left.values())
    return nodes_with_room >= (len(request.tasks) if request.one_per_node else 1)


def _blocked_by(blockers: list[JobInfo], attempt: Attempt) -> Reason | None:
    models = attempt.flavor.models
    relevant = (job for job in blockers if not models or not models.isdisjoint(job.usage))
    named = list(islice(relevant, _BLOCKERS_NAMED))
    return StarvingBlocked(job_ids(named)) if named else None
