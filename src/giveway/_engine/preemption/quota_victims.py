"""This module chooses victims for a job that a limit stops, wherever in the cluster they run."""

import itertools
from collections.abc import Iterator

from giveway._engine.base.job_info import JobInfo
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._engine.rules.cost import MIN_RUNTIME_PENALTY


def evict_until_within_quota(scenario: PreemptionScenario) -> bool:
    """Evict jobs until no limit or lending limit stops the preemptor. Say whether that worked."""
    shortfall = scenario.quota.shortfall()
    if not shortfall:
        return True
    for job in _cheapest_per_gpu(scenario, shortfall):
        if not scenario.may_evict(job):
            continue
        before = scenario.checkpoint()
        scenario.evict(job)
        remaining = scenario.quota.shortfall()
        if not remaining:
            return True
        if remaining < shortfall:
            shortfall = remaining
        else:
            scenario.rollback(before)  # It does not count against the limit that is in the way.
    return False


def _cheapest_per_gpu(scenario: PreemptionScenario, gpus_wanted: int) -> Iterator[JobInfo]:
    """Yield the candidates a batch at a time, as a few will do. Any with a penalty comes last."""
    jobs = itertools.chain(*map(reversed, scenario.candidates.pools))
    penalised: list[tuple[int, int, JobInfo]] = []
    while batch := list(itertools.islice(jobs, scenario.limits.jobs_compared)):
        plain: list[tuple[int, int, JobInfo]] = []
        for job in batch:
            cost = scenario.cost_of(job) if job.gpus else None
            if cost is None:
                continue
            ranked = (cost.cost // min(job.gpus, gpus_wanted), -job.age.serial, job)
            if cost.cost < MIN_RUNTIME_PENALTY:
                plain.append(ranked)
            else:
                penalised.append(ranked)
        yield from (job for _, _, job in sorted(plain))
    yield from (job for _, _, job in sorted(penalised))
