"""This module orders the waiting jobs, as priority/multifactor does."""

import math
from bisect import insort

from giveway._engine.slurm.defaults import MAX_AGE, PRIORITY_PERIOD
from giveway._engine.slurm.fair_tree import FairTree
from giveway._engine.slurm.jobs import SlurmJob
from giveway._policy import slurm
from giveway._policy.schema import Policy


class Queue:
    """A Queue holds the jobs that are eligible to start, by priority and then by submission."""

    def __init__(self, policy: Policy) -> None:
        self.fair_tree = FairTree(policy)
        self.jobs: list[SlurmJob] = []
        self.next_calculation = -math.inf
        self._has_new_users = False
        highest = slurm.qos_priority(policy, policy.tiers[0])
        self._weight_of_qos = slurm.QOS_WEIGHT_PER_TIER * len(policy.tiers) / highest

    def add(self, job: SlurmJob, now: float) -> None:
        self._has_new_users |= self.fair_tree.enrol(job.spec)
        job.priority = self._priority(job, now)
        insort(self.jobs, job, key=_place_in_line)

    def update(self, now: float) -> bool:
        """Catch up with Slurm's latest calculation, and return whether the order has changed."""
        is_due = now >= self.next_calculation
        if len(self.jobs) < 2 or not (is_due or self._has_new_users):
            return False
        self.fair_tree.sample(now)
        self.next_calculation = self.fair_tree.sampled_at + PRIORITY_PERIOD
        self.fair_tree.rank()
        self._has_new_users = False
        for job in self.jobs:
            job.priority = self._priority(job, max(job.eligible_at, self.fair_tree.sampled_at))
        before, self.jobs = self.jobs, sorted(self.jobs, key=_place_in_line)
        return self.jobs != before

    def _priority(self, job: SlurmJob, now: float) -> int:
        return int(
            self._weight_of_qos * job.qos_priority
            + slurm.FAIR_SHARE_WEIGHT * self.fair_tree.factor(job.spec)
            + slurm.AGE_WEIGHT * min(1, (now - job.eligible_at) / MAX_AGE)
        )


def _place_in_line(job: SlurmJob) -> tuple[int, float, int]:
    return -job.priority, job.submitted_at, job.number
