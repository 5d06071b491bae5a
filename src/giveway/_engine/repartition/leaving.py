"""This module says whose jobs may be asked to leave a card, so that it can be cut for another job.

It is the order of preemption, with one addition. No job of the one layout ever frees a device of
the other, so a stream of small jobs could keep an equal out for ever. Once that has waited for
`max_overtake`, it may displace the equals that came after it. Those cannot do the same to it.
"""

from collections.abc import Collection

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.rules.order import Attempt, may_preempt, reason_by_rank
from giveway._engine.rules.preemption_policy import why_not_worthwhile
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason


def jobs_on(state: State, node: NodeInfo, devices: Collection[int]) -> list[JobInfo]:
    """Return the jobs that hold these devices, or are nominated for them."""
    held = (*node.allocated_jobs.items(), *node.planned_jobs.items())
    found = (
        state.jobs.get(job.id, job) if job.is_internal else job
        for job, bindings in held
        if any(number in devices for binding in bindings for number in binding.devices)
    )
    return list(dict.fromkeys(found))


def never_leaves(job: JobInfo) -> bool:
    """Say whether a job is one that no drain stops."""
    return job.never_a_victim or not job.spec.preemptible


def ground_for_leaving(state: State, attempt: Attempt, job: JobInfo) -> PreemptionReason | None:
    policy = state.policy
    rules = policy.preemption
    if not policy.mig.preempt or job.phase is not Phase.RUNNING or never_leaves(job):
        return None
    if not attempt.protected and state.now < job.started_at + rules.min_runtime:
        return None
    if reason := reason_by_rank(attempt, job, policy):
        # A slice is too little to take a whole card, or node, out of another team's guarantee for.
        return None if reason is PreemptionReason.LAST_RESORT else reason
    is_an_equal = job.rank == attempt.rank and job.guarantor is attempt.guarantor
    is_overdue = state.now >= attempt.job.waiting_since + rules.max_overtake
    if is_an_equal and is_overdue and job.age > attempt.job.age:
        return PreemptionReason.STARVATION if may_preempt(attempt.job, job, policy) else None
    return None


def may_all_leave(state: State, attempt: Attempt, jobs: Collection[JobInfo]) -> bool:
    """Say whether the order and the disruption budgets allow that, and it is worth the loss."""
    budgets = DisruptionBudgets(state.disruption_budgets, state.stopping)
    costs = {}
    for job in jobs:
        ground = ground_for_leaving(state, attempt, job)
        if ground is None or budgets.exceeded(job):
            return False
        budgets.remove_job(job)
        costs[job] = VictimCost(0, ground)
    return not costs or why_not_worthwhile(state, attempt, costs) is None
