"""This module says how long a job may run, and how long it gets between notice and stop."""

import math

from giveway._engine.base.job_info import JobInfo
from giveway._policy.schema import Policy, Preemption

# A job has a step to finish before it saves, and saves vary.
_GRACE_IN_SAVES = 2
_LEAST_TIME_TO_STOP = 1
_MOST_TIME_TO_STOP = 30


def grace_cap_of(preemptor: JobInfo, policy: Policy) -> float:
    """Return the longest grace that a job allows its victims."""
    return policy.grace_cap(policy.tiers[preemptor.tier])


def grace_for(victim: JobInfo, cap: float, rules: Preemption) -> float:
    if victim.spec.grace is not None:
        return min(victim.spec.grace, cap)
    save_took = victim.progress.checkpoints.took
    if save_took and victim.spec.checkpointing.on_notice:
        return min(max(rules.grace, _GRACE_IN_SAVES * save_took), cap)
    return min(rules.grace, cap)


def full_grace_for(job: JobInfo, rules: Preemption) -> float:
    """Return a job's grace when no preemptor waits for it, as at its time limit."""
    return grace_for(job, rules.longest_grace, rules)


def time_to_clear(grace: float) -> float:
    """Return how long after its notice a job is gone, if it uses all of its grace."""
    return grace + min(max(grace / 4, _LEAST_TIME_TO_STOP), _MOST_TIME_TO_STOP)


def time_to_leave(job: JobInfo, rules: Preemption) -> float:
    """Return how long before a period a job needs its notice."""
    return time_to_clear(full_grace_for(job, rules)) + job.spec.time_to_exit


def longest_time_to_clear(rules: Preemption) -> float:
    """Return the same for any job. Its time to exit is taken to be no longer than a grace."""
    return time_to_clear(rules.longest_grace) + rules.longest_grace


def saves_in_time(job: JobInfo, cap: float, rules: Preemption) -> bool:
    """Say whether a job can be counted on to save on notice, with a grace of `cap` at most."""
    stats = job.progress.checkpoints
    if not job.spec.checkpointing.on_notice or (stats.at_notice and stats.failed_at_notice):
        return False
    return stats.took is None or stats.took <= grace_for(job, cap, rules)


def saves_all_its_work(job: JobInfo, rules: Preemption) -> bool:
    """Say whether a job would come back and lose nothing, if it got its full grace."""
    return job.loses_no_work and saves_in_time(job, rules.longest_grace, rules)


def time_limit_at(job: JobInfo, started_at: float) -> float | None:
    """Return when a run that starts at this moment reaches the job's time limit."""
    if job.spec.time_limit is None:
        return None
    return started_at + max(0, job.spec.time_limit - job.progress.time_used)


def gone_by(job: JobInfo, started_at: float, rules: Preemption) -> float:
    """Return the latest that such a run can end. Without a time limit, that is infinity."""
    limit_at = time_limit_at(job, started_at)
    return math.inf if limit_at is None else limit_at + full_grace_for(job, rules)
