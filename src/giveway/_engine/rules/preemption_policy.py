"""This module decides whether a preemption is worth what it costs.

A job preempts once the GPU time that it has spent waiting reaches what its victims would lose.
So a small job that has just arrived does not throw away a large job's hours of work.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.base.timers import earliest
from giveway._engine.rules.cost import (
    CPU_ONLY_COUNTS_AS,
    VictimCost,
    loses_more_with_time,
    lost_gpu_time,
    size_of,
    tier_factor,
    unsaved_work,
    victim_cost,
)
from giveway._engine.rules.grace import grace_cap_of
from giveway._engine.rules.order import AMONG_EQUALS, Attempt
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import ALL_MODELS
from giveway._policy.schema import Policy, Preemption


class Verdict(NamedTuple):
    """A Verdict says whether to preempt now, and if not, when that may change."""

    is_worthwhile: bool
    ask_again_at: float | None = None
    worthwhile_by: float | None = None
    """The latest that it will be worthwhile, if that is known."""


def weigh_preemption(
    state: State, attempt: Attempt, victims: Mapping[JobInfo, VictimCost]
) -> Verdict:
    if attempt.protected or attempt.starving:
        return Verdict(is_worthwhile=True)
    now = state.now
    preemptor = attempt.job
    rules = state.policy.preemption
    cap = grace_cap_of(preemptor, state.policy)

    # 1. Once its patience has run out, the job disregards the victims that it outranks.
    patience_ends = preemptor.waiting_since + rules.patience
    is_owed_nothing = _only_fits_a_gap_in_its_guarantee(state, attempt)
    equals = [
        victim
        for victim, cost in victims.items()
        if cost.reason in AMONG_EQUALS or (is_owed_nothing and victim.tier <= preemptor.tier)
    ]
    counted = equals if now >= patience_ends else list(victims)
    weights = {victim: _weight_of_loss(attempt, victim, victims[victim]) for victim in counted}

    # 2. Compare what the victims would lose with what the job has lost by waiting.
    size = attempt.flavor.gpus or CPU_ONLY_COUNTS_AS
    lost = sum(lost_gpu_time(victim, now, cap, rules) * weights[victim] for victim in counted)
    deficit = lost - size * (now - preemptor.waiting_since)
    if deficit <= 1:
        return Verdict(is_worthwhile=True)

    # 3. Work out when that could change: its wait catches up, a victim saves, or patience ends.
    accruing = [
        victim
        for victim in counted
        if victim.phase is RUNNING and loses_more_with_time(victim, cap, rules)
    ]
    gain_per_second = size - sum(size_of(victim) * weights[victim] for victim in accruing)
    catches_up = math.ceil(now + deficit / gain_per_second) if gain_per_second > 0 else None
    checkpoints = [_next_checkpoint(victim, now, cap, rules) for victim in accruing]
    if now >= patience_ends:
        return Verdict(False, earliest(catches_up, *checkpoints), catches_up)
    worthwhile_by = catches_up if equals else earliest(catches_up, patience_ends)
    return Verdict(False, earliest(catches_up, patience_ends, *checkpoints), worthwhile_by)


def _only_fits_a_gap_in_its_guarantee(state: State, attempt: Attempt) -> bool:
    """Say whether the job is guaranteed only because a larger one of its team is borrowing.

    For example, a team is guaranteed 8 GPUs and runs a job of 16, which does not fit the guarantee.
    A job of 4 does, though the team already has more than it is owed.
    """
    team = attempt.job.team
    if attempt.guarantor is not team or ALL_MODELS not in team.guarantee:
        return False
    tiers = attempt.job.tier + 1
    candidates = state.quotas.candidates
    pools = (*candidates.guaranteed[team][:tiers], *candidates.borrowing[team][:tiers])
    used = state.quotas.usage[team].protected + sum(pool.gpus for pool in pools)
    return used + attempt.flavor.gpus > team.guarantee[ALL_MODELS]


def _weight_of_loss(attempt: Attempt, victim: JobInfo, cost: VictimCost) -> int:
    """Return how many times over the preemptor must have waited for this victim's loss."""
    times_preempted = 1 + victim.progress.preemptions
    if cost.reason is PreemptionReason.CONSOLIDATION:
        return tier_factor(max(attempt.job.tier - victim.tier, 0)) * times_preempted
    # Only a guarantee is as quick to preempt a job again as it was the first time.
    return times_preempted if attempt.guarantor is None else 1


def _next_checkpoint(job: JobInfo, now: float, cap: float, rules: Preemption) -> float | None:
    """Return when a job is expected to save. None if it reports its saves, as each is an event."""
    interval = job.spec.checkpointing.interval
    if not interval or not job.spec.comes_back or job.saved_at is not None:
        return None
    due = now + interval - unsaved_work(job, now, cap, rules)
    return max(math.ceil(due), math.floor(now) + 1)


class PreemptionPolicy(NamedTuple):
    """A PreemptionPolicy says which victims are cheapest, and when to stop them.

    The default is Giveway's. The `priority` baseline has its own.
    """

    victim_cost: Callable[[Attempt, JobInfo, PreemptionReason, float, Policy], VictimCost] = (
        victim_cost
    )
    weigh: Callable[[State, Attempt, Mapping[JobInfo, VictimCost]], Verdict] = weigh_preemption
    has_lower_bounds: bool = True
    """Whether the search may prune by LowerBounds, which hold for the default cost alone."""
