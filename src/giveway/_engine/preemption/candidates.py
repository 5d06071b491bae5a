"""This module gathers the jobs that an attempt may preempt, without looking at any other job."""

from collections.abc import Callable, Reversible, Sequence
from typing import NamedTuple

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.preemption.bounds import LowerBounds
from giveway._engine.preemption.consolidation import Consolidation
from giveway._engine.quota.candidate_index import VictimPool
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.order import AMONG_EQUALS, Attempt, preemption_reason
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason

_FAIR_SHARE = PreemptionReason.FAIR_SHARE  # Naming an enum's member is slow before Python 3.12.


class Candidates(NamedTuple):
    """Candidates are the jobs from which one search chooses its victims."""

    pools: Sequence[Reversible[JobInfo]]
    """The pool whose jobs are likeliest to be chosen comes first."""
    cost_of: Callable[[JobInfo], VictimCost | None]
    """This gives None for a job that may not be a victim."""
    share_to_lose: Callable[[Team], float]
    """This gives how much weighted use a team may lose to fair share."""
    consolidation: Consolidation | None = None
    lower_bounds: LowerBounds | None = None


def find_candidates(
    state: State, attempt: Attempt, preemption_policy: PreemptionPolicy, *, with_equals: bool
) -> Candidates | None:
    """Return the attempt's candidates, or None if even all of them would not free enough GPUs.

    Without `with_equals`, they are only the jobs that the attempt outranks.
    """
    preemptor = attempt.job
    free = state.cluster.free
    fair_share = state.quotas.fair_share
    gain = fair_share.weighted(preemptor.team, attempt.flavor.usage)
    may_preempt_overtakers = (
        attempt.starving and preemptor.preempted_overtakers_in_epoch != state.epoch
    )
    with_equals = with_equals and preemptor.spec.may_preempt and state.policy.preemption.enabled

    outranked, outranked_gpus = _outranked_pools(state, attempt)
    equals: dict[VictimPool, int] = {}
    if with_equals and not attempt.protected:
        if may_preempt_overtakers:
            pools = _pools_of_equals(state, attempt)
            equals = {pool: pool.gpus for pool in pools if pool not in outranked}
        elif attempt.guarantor is None:
            borrowers = state.quotas.candidates.borrowers(preemptor.tier)
            equals = borrowers.above_share_of(preemptor.team, gain)
    if free.gpus_as_planned + outranked_gpus + sum(equals.values()) < attempt.flavor.gpus:
        return None

    consolidation = None
    if with_equals and Consolidation.is_possible(state, attempt):
        consolidation = Consolidation(state, attempt, preemption_policy)
    if not (outranked or equals or consolidation or free.vacating_nodes):
        return None

    lower_bounds = None
    if preemption_policy.has_lower_bounds:
        largest_movable = consolidation.largest_movable if consolidation else None
        lower_bounds = LowerBounds(state, attempt, outranked, equals, largest_movable)

    def cost_of(victim: JobInfo) -> VictimCost | None:
        reason = preemption_reason(attempt, victim, state.policy, may_preempt_overtakers)
        if reason is None or victim in state.pinned or (reason in AMONG_EQUALS and not with_equals):
            return None
        cost = preemption_policy.victim_cost(attempt, victim, reason, state.now, state.policy)
        if reason is _FAIR_SHARE:
            share_lost = fair_share.weighted(victim.team, victim.usage)
            return VictimCost(cost.cost, reason, cost.min_runtime_ends, share_lost)
        return cost

    own_use = fair_share.present_use(preemptor.team, preemptor.tier)

    def share_to_lose(team: Team) -> float:
        return fair_share.present_use(team, preemptor.tier).lead_over(own_use, gain)

    jobs = [pool.jobs for pool in (*outranked, *equals)]
    return Candidates(jobs, cost_of, share_to_lose, consolidation, lower_bounds)


def _outranked_pools(state: State, attempt: Attempt) -> tuple[dict[VictimPool, object], int]:
    """Return the pools that may hold jobs of a lower rank, lowest first, and their GPUs in all."""
    pools: dict[VictimPool, object] = {}
    if not attempt.job.spec.may_preempt:
        return pools, 0
    index = state.quotas.candidates
    is_entitled = attempt.protected or attempt.guarantor is not None
    highest_tier = 0 if is_entitled else attempt.job.tier + 1
    tiers = range(len(state.policy.tiers) - 1, highest_tier - 1, -1)

    gpus = index.replicas.gpus
    if index.replicas.jobs:
        pools[index.replicas] = None
    for tier in tiers:
        borrowers = index.borrowers(tier)
        pools.update(borrowers.pools)
        gpus += borrowers.gpus
    if is_entitled:
        for pool in _guaranteed_pools(state, attempt, tiers):
            if pool.jobs:
                pools[pool] = None
                gpus += pool.gpus
    return pools, gpus


def _guaranteed_pools(state: State, attempt: Attempt, tiers: range) -> list[VictimPool]:
    """Return the pools of guaranteed jobs in which a protected or guaranteed job may find some."""
    guaranteed = state.quotas.candidates.guaranteed
    own = attempt.job.team
    active = state.quotas.active_teams
    if attempt.protected:
        others = [team for team in active if team is not own]
    elif own.root.children:
        others = [team for team in active if team is not own and team.root is own.root]
    else:
        others = []
    # Under a parent, even a higher tier of its own team may have a farther guarantee than it does.
    any_own_tier = attempt.protected or own.parent is not None
    pools = [guaranteed[own][tier] for tier in tiers if any_own_tier or tier > attempt.job.tier]
    pools += [guaranteed[team][tier] for tier in tiers for team in others]
    return pools


def _pools_of_equals(state: State, attempt: Attempt) -> list[VictimPool]:
    """Return every team's pool of the attempt's own tier and quota class."""
    index = state.quotas.candidates
    by_team = index.guaranteed if attempt.guarantor else index.borrowing
    pools = (by_team[team][attempt.job.tier] for team in state.quotas.active_teams)
    return [pool for pool in pools if pool.jobs]
