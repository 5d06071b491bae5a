"""This module decides whether a preemption is worth what it costs.

A job preempts once the GPU time that it has spent waiting reaches what its victims would lose.
So a small job that has just arrived does not throw away a large job's hours of work. As it waits,
each loss is first discounted, and in the end disregarded, so that not saving is no shield.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.base.changes import Refusal
from giveway._engine.base.job_info import JobInfo, job_ids
from giveway._engine.base.loss import CostCurve, Loss
from giveway._engine.base.timers import earliest
from giveway._engine.rules.cost import (
    VictimCost,
    loss_of,
    redone_work,
    size_of,
    tier_factor,
    weighted_loss,
)
from giveway._engine.rules.equals import saves_within_a_turn, without_gpus_since
from giveway._engine.rules.grace import grace_cap_of
from giveway._engine.rules.order import AMONG_EQUALS, Attempt
from giveway._engine.state import State
from giveway._model.reasons import NotYetWorthIt, PreemptionReason
from giveway._policy.schema import DAY

_DISCOUNT_FOR_A_GUARANTEE = 8
_DISCOUNT_FOR_A_TIER = 4
_DISCOUNT_FOR_FAIR_SHARE = 4
_LEAD_THAT_RISKS_WORK = 12 * 3600
_ROUNDING_TOLERANCE = 1e-3

_Victims = Mapping[JobInfo, VictimCost]


class _Charge(NamedTuple):
    """A _Charge is what one victim's loss counts for against a waiting job."""

    loss: Loss
    weight: float = 1
    discounted_from: float = math.inf
    discount: float = 1
    disregarded_from: float = math.inf

    def weight_at(self, moment: float) -> float:
        if moment >= self.disregarded_from:
            return 0
        return self.weight / self.discount if moment >= self.discounted_from else self.weight


def why_not_worthwhile(state: State, attempt: Attempt, victims: _Victims) -> Refusal | None:
    if attempt.protected or (attempt.starving and state.policy.preemption.overdue_goes_first):
        return None
    charges = [_charge(state, attempt, victim, cost.reason) for victim, cost in victims.items()]
    saves = [at for charge in charges if (at := charge.loss.next_save(state.now)) < math.inf]
    moment = _worthwhile_at(attempt, charges, saves, state.now)
    if moment is not None and (unsaved := _unsaved_equals(state, victims)):
        # A job at the front of a backlog has waited for days, mostly behind its own team. If all
        # that counted, teams would throw each other's work away at every turn.
        since = max(attempt.waiting_since, min(victim.started_at for victim in unsaved))
        moment = _worthwhile_at(replace(attempt, waiting_since=since), charges, saves, state.now)
        far_ahead_at = max(_far_ahead_at(state, attempt, victim) for victim in unsaved)
        if far_ahead_at < math.inf:
            moment = earliest(moment, _worthwhile_at(attempt, charges, saves, far_ahead_at))
    if not any(cost.reason in AMONG_EQUALS for cost in victims.values()):
        moment = earliest(moment, _outwaited_at(state, attempt, charges))
    if moment == state.now:
        return None
    try_again_at = moment
    if moment is None and saves:
        # Later saves may make it worthwhile. At best, a victim that saves would lose no work.
        least = [
            each._replace(loss=Loss(each.loss.fixed)) if each.loss.interval < math.inf else each
            for each in charges
        ]
        try_again_at = _worthwhile_at(attempt, least, [], max(saves))
    return Refusal(NotYetWorthIt(job_ids(victims), moment), try_again_at, list(victims))


def _unsaved_equals(state: State, victims: _Victims) -> list[JobInfo]:
    return [
        victim
        for victim, cost in victims.items()
        if cost.reason in (PreemptionReason.STARVATION, PreemptionReason.FAIR_SHARE)
        and state.policy.fair_share.over_time
        and not saves_within_a_turn(victim, state.policy)
    ]


def _far_ahead_at(state: State, attempt: Attempt, victim: JobInfo) -> float:
    """Return when a victim's team is ahead even without that run, or else by half a day."""
    ahead_from = partial(state.quotas.fair_share.ahead_from, victim.team, attempt.job.team)
    if ahead_from(state.now - victim.started_at, state.now) <= state.now:
        return state.now
    return ahead_from(_LEAD_THAT_RISKS_WORK, state.now)


def _outwaited_at(state: State, attempt: Attempt, charges: list[_Charge]) -> float | None:
    """Return when the wait reaches the discounted losses as they were when it began.

    Otherwise a large job of a lower rank would stay safe just by running on without a save.
    """
    rules = state.policy.preemption
    if rules.patience is not None:
        return None
    since = attempt.waiting_since
    loss = sum(charge.loss.at(since) / charge.discount for charge in charges)
    wait = max(rules.first_patience, loss / size_of(attempt.flavor.gpus))
    return max(state.now, math.ceil(since + wait))


def _worthwhile_at(
    attempt: Attempt, charges: list[_Charge], saves: list[float], now: float
) -> float | None:
    size = size_of(attempt.flavor.gpus)
    # Between two of these moments, the wait and the losses both grow at a steady rate.
    changes = [at for each in charges for at in (each.discounted_from, each.disregarded_from)]
    moments = sorted({now, math.inf, *(at for at in (*saves, *changes) if at > now)})
    for start, end in itertools.pairwise(moments):
        deficit = -size * (start - attempt.waiting_since)
        gain_per_second = size
        for charge in charges:
            weight = charge.weight_at(start)
            deficit += weight * charge.loss.at(start)
            gain_per_second -= weight * charge.loss.rate
        if deficit <= _ROUNDING_TOLERANCE:
            return start
        if gain_per_second > 0 and (catches_up := start + deficit / gain_per_second) < end:
            return max(math.ceil(catches_up - _ROUNDING_TOLERANCE), math.floor(now) + 1)
    return None


def _charge(
    state: State, attempt: Attempt, victim: JobInfo, reason: PreemptionReason | None
) -> _Charge:
    rules = state.policy.preemption
    since = attempt.waiting_since
    # Only a guarantee is as quick to preempt a job again as it was the first time.
    by_guarantee = attempt.guarantor is not None and reason not in AMONG_EQUALS
    cap = grace_cap_of(attempt.job, state.policy)
    loss = loss_of(victim, cap, rules, counts_repeats=not by_guarantee)
    # A job that has had to start again gets longer each time, so that it finishes in the end.
    longest_wait = DAY + (redone_work(victim) if loss.rate else 0)

    if reason not in AMONG_EQUALS:
        if rules.patience is not None:
            return _Charge(loss, disregarded_from=since + rules.patience)
        discount = _DISCOUNT_FOR_A_GUARANTEE if by_guarantee else _DISCOUNT_FOR_A_TIER
        return _Charge(loss, 1, since + rules.first_patience, discount, since + longest_wait)
    without_since = without_gpus_since(state, attempt)
    match reason:
        case PreemptionReason.FAIR_SHARE if state.policy.fair_share.over_time:
            # All the jobs that would take its GPUs share its loss, or its size would shield it.
            takers = min(len(state.queue.class_of[attempt.job]), victim.gpus // attempt.job.gpus)
            discount = _DISCOUNT_FOR_FAIR_SHARE * max(1, takers)
            return _Charge(loss, 1, since + rules.max_overtake, discount, without_since + DAY)
        case PreemptionReason.STARVATION:
            return _Charge(loss, disregarded_from=without_since + longest_wait)
        case PreemptionReason.CONSOLIDATION:
            return _Charge(loss, tier_factor(max(attempt.job.tier - victim.tier, 0)))
        case PreemptionReason.HEAD_START_OVER:
            return _Charge(loss, weight=0)
    return _Charge(loss)


class PreemptionPolicy(NamedTuple):
    """A PreemptionPolicy says which victims are cheapest, and when to stop them.

    The default is Giveway's. The `priority` baseline has its own.
    """

    cost_curve: CostCurve = weighted_loss
    why_wait: Callable[[State, Attempt, _Victims], Refusal | None] = why_not_worthwhile
