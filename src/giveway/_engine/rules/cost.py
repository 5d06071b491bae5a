"""This module works out what it costs to preempt a job. The search takes the cheapest victims.

A cost is the GPU-seconds that the victim would lose, weighted by its tier. To that, penalties are
added for what should be avoided at any price in lost work. Costs are whole numbers that a float
holds exactly, so that the index of victims gets the same sums as the search does.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.base.loss import Loss
from giveway._engine.rules.grace import grace_for, saves_in_time
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import WHOLE, Binding
from giveway._policy.schema import Policy, Preemption, VictimOrder

MOST_COST_OF_A_LOSS = 1 << 40
MIN_RUNTIME_PENALTY = 1 << 44
"""For a victim that has not yet run for `min_runtime`."""
NO_RETURN_PENALTY = 1 << 45
"""For a victim that would not come back."""
DISRUPTION_BUDGET_PENALTY = 1 << 80
"""For a victim that a disruption budget forbids."""

# For each GPU that a protected job takes from another team's guarantee.
_LAST_RESORT_SECONDS = 1800
_LAST_RESORT_PENALTY = 1 << 47

_CPU_ONLY_COUNTS_AS = WHOLE // 10
_FACTOR_PER_TIER = 4
_MOST_TIER_STEPS = 8
_PREEMPTIONS_THAT_DOUBLE = 4
_MOST_PREEMPTIONS_COUNTED = 100
_WEIGHT_OF_REDONE_WORK = 8
_LEAST_COST_OF_WAITING = 1000
_LONGEST_WAIT = 365 * 86400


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


def size_of(gpus: int) -> float:
    """Return thousandths of a GPU as GPUs. A job with none counts as a tenth of one."""
    return (gpus or _CPU_ONLY_COUNTS_AS) / WHOLE


def tier_factor(steps: int) -> int:
    """Return how much more a job counts for being so many tiers higher."""
    return int(_FACTOR_PER_TIER ** min(steps, _MOST_TIER_STEPS))


def loss_of(job: JobInfo, cap: float, rules: Preemption, *, counts_repeats: bool = True) -> Loss:
    """Return what a job would lose, if it got a grace of `cap` at most."""
    if job.phase is not RUNNING or job.is_replica:
        return Loss(0.0)
    size = size_of(job.gpus)
    seconds = _restart_overhead(job, cap, rules)
    if counts_repeats and (preemptions := min(job.progress.preemptions, _MOST_PREEMPTIONS_COUNTED)):
        # Each interruption is worse than the last. No other rule looks at how many there were.
        seconds *= (1 + preemptions) * 2 ** (preemptions / _PREEMPTIONS_THAT_DOUBLE)
    if not job.spec.comes_back:
        return Loss(size * seconds, size, job.started_at)
    if job.spec.yields_to_guarantees or saves_in_time(job, cap, rules):
        return Loss(size * seconds)
    if job.saved_at is not None:
        return Loss(size * seconds, size, job.saved_at)
    seconds += _WEIGHT_OF_REDONE_WORK * redone_work(job)
    start_up = rules.restart_time if job.progress.attempts > 1 else 0
    interval = job.spec.checkpointing.interval or math.inf
    return Loss(size * seconds, size, job.started_at + start_up, interval)


def redone_work(job: JobInfo) -> float:
    """Return the seconds that a job's earlier runs took, if they are all taken to be lost."""
    progress = job.progress
    interval = job.spec.checkpointing.interval or math.inf
    has_saved = job.saved_at is not None or progress.checkpoints.at is not None
    if has_saved or not progress.preemptions or progress.time_run > interval * progress.preemptions:
        return 0.0
    return progress.time_run


def _restart_overhead(job: JobInfo, cap: float, rules: Preemption) -> float:
    """Return the seconds that the job takes to save and to come back."""
    save_took = job.progress.checkpoints.took
    if save_took is None:
        grace = rules.grace if job.spec.grace is None else job.spec.grace
        saving = min(rules.save_time, grace)
    else:
        saving = min(save_took, grace_for(job, cap, rules))
    return saving + rules.restart_time + job.spec.return_delay


def weighted_loss(job: JobInfo, cap: float, policy: Policy) -> Loss:
    """This is the default CostCurve."""
    loss = loss_of(job, cap, policy.preemption)
    factor = tier_factor(len(policy.tiers) - 1 - job.tier)
    # The 1 makes any job that runs cost more than one that is only nominated.
    fixed = factor * loss.fixed + (1 if job.phase is RUNNING else 0)
    return Loss(fixed, factor * loss.rate, loss.since, loss.interval)


def last_resort_cost(job: JobInfo, policy: Policy) -> int:
    """Return what it adds to a job's cost that another team's guarantee covers it."""
    if policy.preemption.victim_order is VictimOrder.BORROWERS_FIRST:
        return round(_LAST_RESORT_PENALTY * size_of(job.gpus))
    factor = tier_factor(len(policy.tiers) - 1 - job.tier)
    return round(_LAST_RESORT_SECONDS * factor * size_of(job.gpus))


def cost_of_waiting(seconds: Any) -> Any:
    """Return what a reservation is charged for a job that ends so soon, or for an array of them."""
    return _LEAST_COST_OF_WAITING + np.floor(np.minimum(np.maximum(seconds, 0), _LONGEST_WAIT))
