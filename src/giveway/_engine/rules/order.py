"""This module says who may preempt whom, by the same order that says who starts first.

Two orders would let jobs evict each other for ever. With one, each preemption makes the set of
running jobs strictly better in one fixed sense: it has more protected work; or else a better set
under some guarantee, the nearest first; or else more borrowers of a higher tier; or else more even
shares. So evictions come to an end.

A move or a resize stops no job for good, and lets one more run. equals.py has the exceptions, and
calendar.py says who has a right to booked GPUs, whatever the order.
"""

import math
from functools import lru_cache

from msgspec import Struct

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.base.rank import Rank
from giveway._engine.base.team import Team
from giveway._engine.placement.flavors import Flavor
from giveway._engine.quota.guarantees import covers
from giveway._engine.rules.grace import grace_cap_of, saves_in_time
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import WHOLE, Amounts, Request
from giveway._policy.schema import Policy, Victims

AMONG_EQUALS = (
    PreemptionReason.FAIR_SHARE,
    PreemptionReason.STARVATION,
    PreemptionReason.HEAD_START,
    PreemptionReason.HEAD_START_OVER,
    PreemptionReason.CONSOLIDATION,
)
"""The reasons for which a job is stopped though the preemptor does not outrank it."""


class Attempt(Struct, frozen=True):
    """An Attempt is a try at scheduling a waiting job on one flavor.

    A guarantee may be for one GPU model, so the rank that the job would have depends on the flavor.
    """

    job: JobInfo
    flavor: Flavor
    rank: Rank
    protected: bool = False
    starving: bool = False
    guarantor: Team | None = None
    """The nearest team whose guarantee would cover the job."""
    guarantee_left: Amounts = {}
    """What is left of that team's guarantee."""
    waiting_since: float = math.inf
    """`with_its_wait` sets this, only for an attempt that looks for victims."""
    within: tuple[Booking, ...] = ()
    """Set while it looks only at the GPUs that its team has booked."""


def may_stop(preemptor: JobInfo, victim: JobInfo, policy: Policy) -> bool:
    """Say whether `preemption.enabled` and `preemption.victims` let one job be stopped for another.

    A nominated job has not begun. A replica got its GPUs only because nobody else wanted them.
    """
    is_exempt = victim.phase is not RUNNING or victim.is_replica
    return is_exempt or may_stop_running(preemptor, victim, policy)


def may_stop_running(preemptor: JobInfo, victim: JobInfo, policy: Policy) -> bool:
    rules = policy.preemption
    if not rules.enabled:
        return False
    if rules.victims is Victims.ANY or victim.tier > preemptor.tier:
        return True
    saves_on_notice = saves_in_time(victim, grace_cap_of(preemptor, policy), rules)
    return victim.spec.comes_back and (saves_on_notice or bool(victim.spec.checkpointing.interval))


def may_preempt(
    preemptor: JobInfo, victim: JobInfo, policy: Policy, is_entitled: bool = False
) -> bool:
    """Say whether anything but the order keeps one job from preempting another.

    The preemptor `is_entitled` if it would be protected or guaranteed.
    """
    if victim.never_a_victim or not preemptor.spec.may_preempt or preemptor.is_replica:
        return False
    if not (victim.spec.preemptible or (is_entitled and victim.guarantor is None)):
        return False
    return may_stop(preemptor, victim, policy)


def reason_by_rank(attempt: Attempt, victim: JobInfo, policy: Policy) -> PreemptionReason | None:
    """Return the rule by which the attempt may preempt a job that it outranks, if there is one."""
    if not may_preempt(attempt.job, victim, policy, not attempt.rank.is_borrowing):
        return None
    if victim.is_replica:
        return PreemptionReason.ELASTIC
    if attempt.protected:
        if victim.guarantor is not None and victim.team is not attempt.job.team:
            return PreemptionReason.LAST_RESORT
        return PreemptionReason.PROTECTED
    if victim.is_shielded_from_equals(policy) and yields_within_team(attempt.job, victim):
        return None
    lower_tier = victim.tier > attempt.job.tier
    if attempt.guarantor is None:
        return PreemptionReason.TIER if victim.guarantor is None and lower_tier else None
    if victim.guarantor is None:
        return PreemptionReason.GUARANTEE
    if victim.guarantor is not attempt.guarantor:
        # Not even the team's own lower tiers give way from under a nearer guarantee: that
        # guarantee would let them take the place straight back.
        is_farther = victim.guarantor in attempt.guarantor.ancestors
        return PreemptionReason.GUARANTEE if is_farther else None
    if not lower_tier:
        return None
    if victim.team is attempt.job.team:
        return PreemptionReason.TIER
    # A sibling's job gives way only if the guarantee that they share is full.
    return None if covers(attempt.guarantee_left, attempt.flavor.usage) else PreemptionReason.TIER


def may_move(attempt: Attempt, job: JobInfo, policy: Policy) -> bool:
    """Say whether consolidation may move a job, which it never does for one that it outranks."""
    if not may_stop(attempt.job, job, policy):
        return False
    if attempt.protected:
        return True
    if job.guarantor is None:
        return attempt.guarantor is not None or job.tier >= attempt.job.tier
    own_higher_tier = job.team is attempt.job.team and job.tier < attempt.job.tier
    return attempt.guarantor is not None and not own_higher_tier


def yields_within_team(job: JobInfo, starving: JobInfo) -> bool:
    """Say whether a job is of a starving job's team, came later, and is of no higher tier."""
    return job.team is starving.team and job.age > starving.age and job.tier >= starving.tier


def is_smaller(job: JobInfo, than: JobInfo) -> bool:
    """Say whether a job could fill some gap that the other could not."""
    if job.gpus < than.gpus:
        return True
    gpus, cpu, memory = _largest_needs(job.request)
    other_gpus, other_cpu, other_memory = _largest_needs(than.request)
    return gpus < other_gpus or cpu < other_cpu or memory < other_memory


@lru_cache(maxsize=4096)
def _largest_needs(request: Request) -> tuple[int, int, int]:
    """Return the most GPUs, CPUs and memory that any one task needs."""
    return (
        max(task.gpus for task in request.tasks),
        max(task.cpu for task in request.tasks),
        max(task.memory for task in request.tasks),
    )


def cannot_undo_overtaking(job: JobInfo, policy: Policy) -> bool:
    """Say whether the policy would spare its overtakers. Then it counts as overtaken at once."""
    rules = policy.preemption
    return job.gpus > WHOLE and not (rules.enabled and rules.victims is Victims.ANY)


def overtook(job: JobInfo, waiting: JobInfo) -> bool:
    """Say whether a running job is one of those that were backfilled past a waiting one."""
    since = waiting.overtaken_since
    if since is None or job.phase is not RUNNING or job.started_at < since:
        return False
    came_after = job.started_at > waiting.waiting_since or job.age > waiting.age
    return came_after and is_smaller(job, waiting)
