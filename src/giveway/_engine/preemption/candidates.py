"""This module says from which jobs an attempt may choose its victims, and what each would cost."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.preemption.bounds import Bounds, bounds_on_nodes, bounds_on_victims
from giveway._engine.preemption.consolidation import Consolidation
from giveway._engine.rules import cost
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.equals import Equals
from giveway._engine.rules.grace import grace_cap_of
from giveway._engine.rules.order import AMONG_EQUALS, Attempt, may_preempt, reason_by_rank
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Task
from giveway._policy.schema import VictimOrder

# Naming an enum's member is slow before Python 3.12.
_FAIR_SHARE = PreemptionReason.FAIR_SHARE
_LAST_RESORT = PreemptionReason.LAST_RESORT
_STARVATION = PreemptionReason.STARVATION


class Candidates(NamedTuple):
    """Candidates are the jobs from which one search chooses its victims."""

    cost_of: Callable[[JobInfo], VictimCost | None]
    """This gives None for a job that may not be a victim."""
    bounds: Bounds
    equals: Equals | None = None
    consolidation: Consolidation | None = None


def gpus_within_reach(state: State, tier: int) -> int:
    """Return the GPUs that a borrower of this tier could have without preempting an equal."""
    index = state.quotas.candidates
    lower_ranks = index.replica_gpus + sum(index.borrowing_gpus[tier + 1 :])
    return state.cluster.free.gpus_as_planned + lower_ranks


def outranked_candidates(state: State, attempt: Attempt) -> Iterator[Candidates]:
    """Yield the candidates of the lowest tier, then also those of the next, and so on.

    So what a job would lose can spare it among its own tier, but never costs a higher tier a job.
    A set of candidates is left out if it adds nobody, or would not free enough GPUs.
    """
    job = attempt.job
    index = state.quotas.candidates
    is_entitled = not attempt.rank.is_borrowing
    by_tier = state.policy.preemption.victim_order is VictimOrder.LOWER_TIERS_FIRST
    missing = attempt.flavor.gpus - state.cluster.free.gpus_as_planned - index.replica_gpus
    # Whether the next set would offer anything that the last one yielded did not.
    has_more = bool(index.replica_gpus or state.cluster.free.vacating_nodes)
    has_more = has_more or Consolidation.is_possible(state, attempt)
    for tier in reversed(range(0 if is_entitled else job.tier + 1, len(state.policy.tiers))):
        gpus = index.borrowing_gpus[tier]
        if is_entitled and (attempt.protected or job.team.parent or tier > job.tier):
            gpus += index.guaranteed[job.team.root][tier]
        missing -= gpus
        has_more = has_more or gpus > 0
        if gpus and missing <= 0 and by_tier:
            has_more = False
            yield from candidates_up_to(state, attempt, tier)
    # The sums above leave out other teams' guaranteed jobs, which are a last resort.
    if attempt.protected or (has_more and missing <= 0):
        yield from candidates_up_to(state, attempt, 0)


def candidates_with_equals(state: State, equals: Equals) -> Iterator[Candidates]:
    attempt = equals.attempt
    reach = gpus_within_reach(state, attempt.job.tier) + equals.gpus
    if equals.gpus and (reach >= attempt.flavor.gpus or not attempt.rank.is_borrowing):
        yield from candidates_up_to(state, attempt, 0, equals)


def candidates_up_to(
    state: State, attempt: Attempt, top_tier: int, equals: Equals | None = None
) -> Iterator[Candidates]:
    """Yield the candidates from `top_tier` down, unless they are too few. Tier 0 is the highest."""

    def cost_of(victim: JobInfo) -> VictimCost | None:
        if victim in state.pinned or (victim.tier < top_tier and not victim.is_replica):
            return None
        reason = reason_by_rank(attempt, victim, state.policy)
        if reason is None and equals:
            reason = equals.reason_for(victim)
        return victim_cost(state, attempt, victim, reason, top_tier) if reason else None

    def cost_of_moving(job: JobInfo) -> VictimCost:
        return victim_cost(state, attempt, job, PreemptionReason.CONSOLIDATION, top_tier)

    consolidation = None
    if Consolidation.is_possible(state, attempt):
        consolidation = Consolidation(state, attempt, cost_of_moving)
    movable = consolidation.largest_movable if consolidation else 0
    if bounds := bounds_on_victims(state, attempt, top_tier, equals, movable):
        yield Candidates(cost_of, bounds, equals, consolidation)


def borrowers_of(state: State, attempt: Attempt) -> Candidates:
    """Return the other teams' jobs on the devices that an attempt's team has booked.

    Those beside them count too, if it asks for no more CPUs and memory than go with its GPUs.
    """
    own = attempt.within
    names = dict.fromkeys(name for booking in own for name in booking.devices)
    nodes = [state.cluster.nodes[name] for name in names]
    tasks = set(attempt.flavor.request.tasks)
    is_modest = all(_is_in_proportion(task, node) for task in tasks for node in nodes)

    def cost_of(victim: JobInfo) -> VictimCost | None:
        others = [booking for booking in own if not booking.is_for(victim.team)]
        is_beside = (
            is_modest and len(others) == len(own) and not names.keys().isdisjoint(victim.nodes)
        )
        if not (is_beside or any(booking.touches(victim.placement) for booking in others)):
            return None
        if victim in state.pinned or not may_preempt(attempt.job, victim, state.policy):
            return None
        return victim_cost(state, attempt, victim, PreemptionReason.RESERVATION, top_tier=0)

    return Candidates(cost_of, bounds_on_nodes(state, names))


def _is_in_proportion(task: Task, node: NodeInfo) -> bool:
    part = task.gpus / (node.size or 1)
    return task.cpu <= part * node.capacity.cpu and task.memory <= part * node.capacity.memory


def victim_cost(
    state: State, attempt: Attempt, victim: JobInfo, reason: PreemptionReason, top_tier: int
) -> VictimCost:
    """Return the cost of a victim. `bounds_on_victims` must never give more than this does."""
    policy = state.policy
    grace_cap = grace_cap_of(attempt.job, policy)
    loss = state.cost_curve(victim, grace_cap, policy).at(state.now)
    if state.sharers:
        for sharer in state.stopped_with(victim):
            # It works on the victim's GPUs, though it is charged for none of them.
            scale = cost.size_of(sharer.gpus + victim.gpus) / cost.size_of(sharer.gpus)
            loss += scale * state.cost_curve(sharer, grace_cap, policy).at(state.now)
    total = 1 + min(math.floor(loss), cost.MOST_COST_OF_A_LOSS)
    if reason is _LAST_RESORT:
        total += cost.last_resort_cost(victim, policy)
    if victim.phase is not RUNNING or victim.is_replica:
        return VictimCost(total, reason)
    # A job that would not come back goes last in its tier, but before a higher one. So does a
    # service that yields only to guarantees.
    goes_last = not (victim.spec.comes_back and victim.spec.preemptible)
    if goes_last and top_tier in (0, victim.tier):
        total += cost.NO_RETURN_PENALTY
    share_lost = 0.0
    if reason is _FAIR_SHARE:
        share_lost = state.quotas.fair_share.weighted(victim.team, victim.usage)

    min_runtime_ends = victim.started_at + policy.preemption.min_runtime
    if state.now < min_runtime_ends and not attempt.protected:
        # A job has no min_runtime against one that had the better claim when it started.
        claim_since = math.inf if reason in AMONG_EQUALS else attempt.waiting_since
        if reason is _STARVATION and attempt.starving:
            claim_since = state.starving_at(attempt.job) or math.inf
        if victim.started_at < claim_since:
            return VictimCost(
                total + cost.MIN_RUNTIME_PENALTY, reason, min_runtime_ends, share_lost
            )
    return VictimCost(total, reason, None, share_lost)
