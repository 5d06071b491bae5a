"""What stopping a job loses, and when that is worth it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from giveway._engine.entry import RUNNING, Exposure, JobInfo
from giveway._engine.order import AMONG_EQUALS, Bid
from giveway._engine.timers import earliest
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import ALL_MODELS, WHOLE, Binding
from giveway._policy.schema import Policy, Preemption

# Each penalty dwarfs every sum of those before it, so they act as further sort keys.
YOUNG_PENALTY = 1 << 120
_NO_RETURN_PENALTY = 1 << 150
LAST_RESORT_PENALTY = 1 << 180
BUDGET_PENALTY = 1 << 230

COST_CLASSES = {
    (False, True): _NO_RETURN_PENALTY,
    (False, False): LAST_RESORT_PENALTY,
    (True, True): BUDGET_PENALTY,
    (True, False): BUDGET_PENALTY,
}
"""By whether a victim is a last resort and whether it comes back: what its like cost less than."""

_TIER_STEP = 4
_TIER_BITS = 72
_HIGHEST_TIER_STEPS = 8
_TIER_WEIGHTS: list[int] = [_TIER_STEP**steps for steps in range(_HIGHEST_TIER_STEPS + 1)]
_LAST_RESORT = PreemptionReason.LAST_RESORT
_HITS_THAT_DOUBLE, _MOST_HIT_DOUBLINGS = 4, 24
_CPU_ONLY_COUNTS_AS = WHOLE // 10
_GRACE_IN_SAVES = 2  # It has a step to finish first, and saves vary.
_FIRST_PAUSE, _MOST_DOUBLINGS = 60.0, 6
_NOTHING_EXPOSED = Exposure(1, 0, 0, 0.0, 0.0, math.inf, -math.inf)


class Price(Struct, frozen=True, gc=False):
    """`ground` is None for a job that is only waited for. `load` counts against fair share."""

    cost: int
    ground: PreemptionReason | None
    safe_until: float | None = None
    load: float = 0.0
    despite_budget: str | None = None
    destination: Binding | None = None


def _size(entry: JobInfo) -> int:
    return entry.gpus or _CPU_ONLY_COUNTS_AS


def saves_in_time(entry: JobInfo, cap: float, rules: Preemption) -> bool:
    """Whether it can be counted on to save on notice, with a grace of `cap` at most."""
    saving = entry.saving
    if not entry.job.checkpointing.on_notice or (saving.at_notice and saving.failed_at_notice):
        return False
    return saving.took is None or saving.took <= grace_for(entry, cap, rules)


def _unsaved_work(entry: JobInfo, now: float, cap: float, rules: Preemption) -> float:
    job, ran = entry.job, now - entry.started_at
    if not job.comes_back:
        return ran
    if saves_in_time(entry, cap, rules):
        return 0.0
    if entry.saved_at is not None:
        return now - entry.saved_at
    progress = max(0.0, ran - (rules.restart_time if entry.attempts > 1 else 0))
    return progress % job.checkpointing.interval if job.checkpointing.interval else progress


def loss(entry: JobInfo, now: float, cap: float, rules: Preemption) -> float:
    """In thousandths of a GPU times seconds. A job that has not started loses nothing."""
    if entry.phase is not RUNNING or entry.spare:
        return 0.0
    return _size(entry) * (_unsaved_work(entry, now, cap, rules) + _overhead(entry, cap, rules))


def _overhead(entry: JobInfo, cap: float, rules: Preemption) -> float:
    """The seconds that it takes to save and to come back."""
    if (took := entry.saving.took) is None:
        saving = min(rules.save_time, rules.grace if entry.job.grace is None else entry.job.grace)
    else:
        saving = min(took, grace_for(entry, cap, rules))
    return saving + rules.restart_time + entry.job.return_delay


def _dearness(victim: JobInfo, policy: Policy) -> int:
    hits, steps = victim.preemptions, len(policy.tiers) - 1 - victim.tier
    weight = _TIER_WEIGHTS[steps if steps < _HIGHEST_TIER_STEPS else _HIGHEST_TIER_STEPS]
    if hits:
        weight *= (1 + hits) << min(hits // _HITS_THAT_DOUBLE, _MOST_HIT_DOUBLINGS)
    return weight


def price_of(bid: Bid, victim: JobInfo, why: PreemptionReason, now: float, policy: Policy) -> Price:
    # By GPUs, or the fewest and so the largest jobs would go, whatever they lost.
    cost = LAST_RESORT_PENALTY * _size(victim) if why is _LAST_RESORT else 0
    if victim.phase is not RUNNING:
        return Price(cost + 1, why)
    if victim.spare:
        return Price(2 + _NO_RETURN_PENALTY * (not victim.job.comes_back), why)
    rules, weight = policy.preemption, _dearness(victim, policy)
    cost += 2 + round(loss(victim, now, grace_cap_of(bid.entry, policy), rules) + 1) * weight
    if not victim.job.comes_back:
        cost += _NO_RETURN_PENALTY
    safe_until = victim.started_at + rules.min_runtime
    if now < safe_until and not bid.protected:
        was_waiting = why not in AMONG_EQUALS and bid.entry.waiting_since <= victim.started_at
        if not was_waiting:
            return Price(cost + YOUNG_PENALTY, why, safe_until)
    return Price(cost, why)


def exposure_of(entry: JobInfo, policy: Policy) -> Exposure:
    """No claimant gets a lower price from `price_of`. The entry keeps it until it changes."""
    if entry.phase is not RUNNING or entry.spare:
        return _NOTHING_EXPOSED
    job, rules, weight = entry.job, policy.preemption, _dearness(entry, policy)
    caps = [policy.grace_cap(tier) for tier in policy.tiers]
    fixed = 2 + int(_size(entry) * _overhead(entry, min(caps), rules) + 1) * weight
    since, lag, interval = entry.started_at, 0.0, math.inf
    if not job.comes_back:
        fixed += _NO_RETURN_PENALTY
    elif entry.saved_at is not None:
        since = entry.saved_at
    else:
        lag = rules.restart_time if entry.attempts > 1 else 0
        interval = job.checkpointing.interval or math.inf
    rate = _size(entry) if _loss_grows(entry, max(caps), rules) else 0
    safe_until = entry.started_at + rules.min_runtime
    entry.exposure = Exposure(fixed, weight, rate, since, lag, interval, safe_until)
    return entry.exposure


class Verdict(NamedTuple):
    pays: bool
    look_again: float | None = None
    at_the_latest: float | None = None


def weigh(bid: Bid, victims: Mapping[JobInfo, Price], now: float, policy: Policy) -> Verdict:
    """Whether the claimant's GPUs times its wait have reached what the victims would lose."""
    claimant = bid.entry
    if bid.protected or bid.overdue:
        return Verdict(pays=True)
    rules, cap = policy.preemption, grace_cap_of(claimant, policy)
    patience_ends = claimant.waiting_since + rules.patience
    served = _has_its_guarantee(bid)
    equals = [
        victim
        for victim, price in victims.items()
        if price.ground in AMONG_EQUALS or (served and victim.tier <= claimant.tier)
    ]
    counted = equals if now >= patience_ends else list(victims)
    size = bid.offer.gpus or _CPU_ONLY_COUNTS_AS
    owed = sum(loss(v, now, cap, rules) * _weight(bid, v, victims[v]) for v in counted)
    owed -= size * (now - claimant.waiting_since)
    if owed <= 1:
        return Verdict(pays=True)

    falling_behind = [v for v in counted if v.phase is RUNNING and _loss_grows(v, cap, rules)]
    gaining = size - sum(_size(v) * _weight(bid, v, victims[v]) for v in falling_behind)
    catches_up = math.ceil(now + owed / gaining) if gaining > 0 else None
    checkpoints = [_next_checkpoint(victim, now, cap, rules) for victim in falling_behind]
    if now >= patience_ends:
        return Verdict(False, earliest(catches_up, *checkpoints), catches_up)
    latest = catches_up if equals else earliest(catches_up, patience_ends)
    return Verdict(False, earliest(catches_up, patience_ends, *checkpoints), latest)


class Judge(NamedTuple):
    """How victims are chosen, and when they are stopped. A baseline has its own."""

    price_of: Callable[[Bid, JobInfo, PreemptionReason, float, Policy], Price] = price_of
    weigh: Callable[[Bid, Mapping[JobInfo, Price], float, Policy], Verdict] = weigh


def price_by_age(
    bid: Bid, victim: JobInfo, why: PreemptionReason, now: float, policy: Policy
) -> Price:
    """The lowest tier first, and in it the latest to start."""
    ran = round(now - victim.started_at) if victim.phase is RUNNING else 0
    lower_tiers = len(policy.tiers) - 1 - victim.tier
    cost = (1 + ran) * _size(victim) << _TIER_BITS * lower_tiers // len(policy.tiers)
    return Price(
        cost + LAST_RESORT_PENALTY * _size(victim) * (why is PreemptionReason.LAST_RESORT), why
    )


def _has_its_guarantee(bid: Bid) -> bool:
    """Whether a team is owed nothing for this job, which only fits a gap in its guarantee.

    That is so if a job too large for the guarantee, and of no lower tier, is running instead.
    """
    team, tiers = bid.entry.team, bid.entry.tier + 1
    if bid.guarantor is not team or ALL_MODELS not in team.guarantee:
        return False
    groups = (*team.guaranteed[:tiers], *team.borrowing[:tiers])
    used = team.protected + sum(group.gpus for group in groups)
    return used + bid.offer.gpus > team.guarantee[ALL_MODELS]


def _weight(bid: Bid, victim: JobInfo, price: Price) -> int:
    """Only a guarantee is as quick to hit a job again. A move counts more in a higher tier."""
    moved = price.ground is PreemptionReason.CONSOLIDATION
    steps = min(max(bid.entry.tier - victim.tier, 0), _HIGHEST_TIER_STEPS) if moved else 0
    again = 1 + victim.preemptions if moved or bid.guarantor is None else 1
    return _TIER_WEIGHTS[steps] * again


def _loss_grows(entry: JobInfo, cap: float, rules: Preemption) -> bool:
    return not (entry.job.comes_back and saves_in_time(entry, cap, rules))


def _next_checkpoint(entry: JobInfo, now: float, cap: float, rules: Preemption) -> float | None:
    """None also for a job that reports its checkpoints, since the report is an event."""
    interval = entry.job.checkpointing.interval
    if not interval or not entry.job.comes_back or entry.saved_at is not None:
        return None
    due = now + interval - _unsaved_work(entry, now, cap, rules)
    return max(math.ceil(due), math.floor(now) + 1)


def may_displace_from(entry: JobInfo) -> float:
    """A job that evicts for places that it then loses would otherwise empty the cluster."""
    if not entry.losses:
        return -math.inf
    return entry.lost_at + _FIRST_PAUSE * (1 << min(entry.losses - 1, _MOST_DOUBLINGS))


def grace_cap_of(claimant: JobInfo, policy: Policy) -> float:
    return policy.grace_cap(policy.tiers[claimant.tier])


def grace_for(victim: JobInfo, cap: float, rules: Preemption) -> float:
    if victim.job.grace is not None:
        return min(victim.job.grace, cap)
    took = victim.saving.took if victim.job.checkpointing.on_notice else None
    return min(max(rules.grace, _GRACE_IN_SAVES * (took or 0)), cap)


def limit_reached_at(entry: JobInfo, started_at: float) -> float | None:
    limit = entry.job.time_limit
    return None if limit is None else started_at + max(0, limit - entry.time_used)


def grace_at_limit(entry: JobInfo, rules: Preemption) -> float:
    return grace_for(entry, rules.longest_grace, rules)
