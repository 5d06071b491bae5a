"""This module works out what it costs to preempt a job. The search takes the cheapest victims.

A cost is the GPU time that the victim would lose, weighted by its tier and by how often it has
been preempted. To that, penalties are added for what should be avoided at any price in lost work.

A cost is one integer, and not a tuple, because the search adds costs up and divides them among
nodes and GPUs. Each penalty dwarfs any sum of those below it, so they still act as sort keys.
"""

import math

from msgspec import Struct

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.quota.candidate_index import CostCoefficients
from giveway._engine.rules.grace import grace_cap_of, grace_for, saves_in_time
from giveway._engine.rules.order import AMONG_EQUALS, Attempt
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import WHOLE, Binding
from giveway._policy.schema import Policy, Preemption

MIN_RUNTIME_PENALTY = 1 << 120
"""For a victim that has not yet run for `min_runtime`."""
NO_RETURN_PENALTY = 1 << 150
"""For a victim that would not come back."""
LAST_RESORT_PENALTY = 1 << 180
"""For each thousandth of a GPU that a protected job takes from another team's guarantee."""
DISRUPTION_BUDGET_PENALTY = 1 << 230
"""For a victim that a disruption budget forbids."""

CPU_ONLY_COUNTS_AS = WHOLE // 10
"""A job with no GPUs counts as this many thousandths of one."""

# A job that is only nominated, and so has nothing to lose, is cheaper than any that runs.
_COST_IF_NOMINATED = 1
_LEAST_COST_IF_RUNNING = 2

_FACTOR_PER_TIER = 4
_MOST_TIER_STEPS = 8
_TIER_FACTORS: list[int] = [_FACTOR_PER_TIER**steps for steps in range(_MOST_TIER_STEPS + 1)]
_PREEMPTIONS_THAT_DOUBLE = 4
_MOST_DOUBLINGS = 24

_LAST_RESORT = PreemptionReason.LAST_RESORT  # Naming an enum's member is slow before Python 3.12.


class VictimCost(Struct, frozen=True, gc=False):
    """A VictimCost says what preempting one job would cost, and on what terms it is allowed."""

    cost: int
    reason: PreemptionReason | None
    """None for a job that a reservation only waits for."""
    min_runtime_ends: float | None = None
    """Set if the job may not be preempted before then."""
    share_lost: float = 0.0
    """For FAIR_SHARE, the weighted use that the job's team would lose."""
    despite_budget: str | None = None
    """The disruption budget that evicting it breaks."""
    destination: Binding | None = None
    """For CONSOLIDATION, where it will start again."""


def size_of(job: JobInfo) -> int:
    return job.gpus or CPU_ONLY_COUNTS_AS


def tier_factor(steps: int) -> int:
    """Return how much more a job counts for being so many tiers higher."""
    return _TIER_FACTORS[steps if steps < _MOST_TIER_STEPS else _MOST_TIER_STEPS]


# What a job would lose. `cap` is the longest grace that the preemptor allows.


def lost_gpu_time(job: JobInfo, now: float, cap: float, rules: Preemption) -> float:
    """Return it in thousandths of a GPU times seconds. A job that has not started loses none."""
    if job.phase is not RUNNING or job.is_replica:
        return 0.0
    return size_of(job) * (unsaved_work(job, now, cap, rules) + _restart_overhead(job, cap, rules))


def unsaved_work(job: JobInfo, now: float, cap: float, rules: Preemption) -> float:
    """Return the seconds of work that the job would have to do again."""
    ran = now - job.started_at
    if not job.spec.comes_back:
        return ran
    if saves_in_time(job, cap, rules):
        return 0.0
    if job.saved_at is not None:
        return now - job.saved_at
    worked = max(0.0, ran - _start_up_time(job, rules))
    interval = job.spec.checkpointing.interval
    return worked % interval if interval else worked


def loses_more_with_time(job: JobInfo, cap: float, rules: Preemption) -> bool:
    return not (job.spec.comes_back and saves_in_time(job, cap, rules))


def _start_up_time(job: JobInfo, rules: Preemption) -> float:
    return rules.restart_time if job.progress.attempts > 1 else 0


def _restart_overhead(job: JobInfo, cap: float, rules: Preemption) -> float:
    """Return the seconds that the job takes to save and to come back."""
    save_took = job.progress.checkpoints.took
    if save_took is None:
        grace = rules.grace if job.spec.grace is None else job.spec.grace
        saving = min(rules.save_time, grace)
    else:
        saving = min(save_took, grace_for(job, cap, rules))
    return saving + rules.restart_time + job.spec.return_delay


# What that costs.


def _weight_of(victim: JobInfo, policy: Policy) -> int:
    """Return what each unit of a victim's lost GPU time costs."""
    weight = tier_factor(len(policy.tiers) - 1 - victim.tier)
    if preemptions := victim.progress.preemptions:
        doublings = min(preemptions // _PREEMPTIONS_THAT_DOUBLE, _MOST_DOUBLINGS)
        weight *= (1 + preemptions) << doublings
    return weight


def victim_cost(
    attempt: Attempt, victim: JobInfo, reason: PreemptionReason, now: float, policy: Policy
) -> VictimCost:
    """Return the cost of a victim. `cost_coefficients` must never give more than this does."""
    # The penalty is by GPUs, or the fewest and so the largest jobs would go, whatever they lost.
    cost = LAST_RESORT_PENALTY * size_of(victim) if reason is _LAST_RESORT else 0
    if victim.phase is not RUNNING:
        return VictimCost(cost + _COST_IF_NOMINATED, reason)
    cost += _LEAST_COST_IF_RUNNING
    if not victim.spec.comes_back:
        cost += NO_RETURN_PENALTY
    if victim.is_replica:
        return VictimCost(cost, reason)

    rules = policy.preemption
    lost = lost_gpu_time(victim, now, grace_cap_of(attempt.job, policy), rules)
    cost += round(lost + 1) * _weight_of(victim, policy)

    min_runtime_ends = victim.started_at + rules.min_runtime
    if now < min_runtime_ends and not attempt.protected:
        # A job has no min_runtime against a better one that was waiting when it started.
        jumped_the_queue = (
            reason not in AMONG_EQUALS and attempt.job.waiting_since <= victim.started_at
        )
        if not jumped_the_queue:
            return VictimCost(cost + MIN_RUNTIME_PENALTY, reason, min_runtime_ends)
    return VictimCost(cost, reason)


NOTHING_TO_LOSE = CostCoefficients(
    fixed=_COST_IF_NOMINATED,
    weight=0,
    rate=0,
    since=0.0,
    lag=0.0,
    interval=math.inf,
    min_runtime_ends=-math.inf,
)
"""The coefficients of a job that is only nominated, or is a replica."""


def cost_coefficients(job: JobInfo, policy: Policy) -> CostCoefficients:
    """Return a lower bound on a running job's `victim_cost`, for any preemptor and any moment."""
    rules = policy.preemption
    weight = _weight_of(job, policy)
    caps = [policy.grace_cap(tier) for tier in policy.tiers]
    overhead = size_of(job) * _restart_overhead(job, min(caps), rules)
    fixed = _LEAST_COST_IF_RUNNING + int(overhead + 1) * weight
    since = job.started_at
    lag = 0.0
    interval = math.inf
    if not job.spec.comes_back:
        fixed += NO_RETURN_PENALTY
    elif job.saved_at is not None:
        since = job.saved_at
    else:
        lag = _start_up_time(job, rules)
        interval = job.spec.checkpointing.interval or math.inf
    rate = size_of(job) if loses_more_with_time(job, max(caps), rules) else 0
    min_runtime_ends = job.started_at + rules.min_runtime
    return CostCoefficients(fixed, weight, rate, since, lag, interval, min_runtime_ends)
