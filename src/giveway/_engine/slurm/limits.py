"""This module holds jobs to the limits of their accounts, users and QOS, as acct_policy.c does.

Slurm checks the limits before it preempts, so a job that is at one preempts nobody.
"""

import itertools

from giveway._engine.base.limit import Limit
from giveway._engine.slurm.jobs import SlurmJob
from giveway._model.job import Job
from giveway._model.resources import ALL_MODELS, JOBS, Amounts, add_amounts
from giveway._policy import slurm
from giveway._policy.schema import Policy, Tier


class Limits:
    """Limits knows what each job counts against, and what the running jobs have used of that."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._caps = {tier.name: slurm.protected_cap(policy, tier) for tier in policy.tiers}
        self._limits: dict[tuple[str, ...], Limit] = {}
        self._of_job: dict[SlurmJob, tuple[list[Limit], Amounts]] = {}
        """The limits and the charge of each job that has a limit."""

    def tier_for(self, job: Job) -> Tier | None:
        """Return the job's tier, or the next lower one if Slurm would refuse it that QOS."""
        for tier in itertools.dropwhile(lambda tier: tier.name != job.tier, self._policy.tiers):
            cap = self._caps[tier.name]
            is_too_large = cap is not None and job.request.gpus > cap
            if slurm.may_use_qos(self._policy, job.team, tier) and not is_too_large:
                return tier
        return None

    def admit(self, job: SlurmJob) -> bool:
        """Take note of a new job, unless it is larger than one of its limits."""
        policy, team, user = self._policy, job.spec.team, job.spec.user
        stated: dict[tuple[str, ...], Amounts] = {
            ("account", name): policy.team(name).all_limits() for name in policy.ancestors(team)
        }
        if user:
            stated["user", team, user] = policy.user(user).all_limits()
        if (cap := self._caps[job.qos]) is not None:
            stated["qos", team, job.qos] = {ALL_MODELS: cap}
        limits = [
            self._limits.setdefault(key, Limit(key[-1], most))
            for key, most in stated.items()
            if most
        ]
        if limits:
            charge = _charge_of(job.spec)
            if any(limit.too_small_for(charge) for limit in limits):
                return False
            self._of_job[job] = limits, charge
        return True

    def allow(self, job: SlurmJob) -> bool:
        if job not in self._of_job:
            return True
        limits, charge = self._of_job[job]
        return all(
            limit.allocated.get(resource, 0) + charge.get(resource, 0) <= most
            for limit in limits
            for resource, most in limit.most.items()
        )

    def count(self, job: SlurmJob, change: int) -> None:
        """Note that a job has started, with a change of 1, or has ended, with -1."""
        limits, charge = self._of_job.get(job, ([], {}))
        for limit in limits:
            add_amounts(limit.allocated, charge, change)

    def forget(self, job: SlurmJob) -> None:
        self._of_job.pop(job, None)


def _charge_of(job: Job) -> Amounts:
    """Slurm holds a job to a limit on a GPU model only if the job asks for that model."""
    request = job.request
    by_model = {request.models[0]: request.gpus} if len(request.models) == 1 else {}
    return {ALL_MODELS: request.gpus, JOBS: 1, **by_model, **request.cpus_and_memory}
