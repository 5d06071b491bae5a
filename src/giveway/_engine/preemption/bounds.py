"""This module gives lower bounds on what a node would cost, so that a search can pass most by.

A bound may count on a job that cannot go, or put a cost too low. It must never do the reverse, or
the search would miss the best victims. The plain twin in the tests checks that. Its one known
exception is in breaking a tie between equal costs, on a node that is over-committed.
"""

from collections.abc import Container, Mapping

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.quota.candidate_index import CostCoefficients, VictimPool
from giveway._engine.rules.cost import (
    LAST_RESORT_PENALTY,
    MIN_RUNTIME_PENALTY,
    NOTHING_TO_LOSE,
    cost_coefficients,
)
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.resources import WHOLE

NodeBound = tuple[int, int, int, int, NodeInfo]
"""A NodeBound holds the least that each field of a node's NodeCandidate could be, and the node.

It is a bare tuple, because a search makes and compares very many.
"""


class LowerBounds:
    """LowerBounds estimate what each job would cost one attempt, far faster than its VictimCost."""

    def __init__(
        self,
        state: State,
        attempt: Attempt,
        outranked: Container[VictimPool],
        equals: Mapping[VictimPool, int],
        largest_movable: int | None,
    ) -> None:
        """`equals` holds the most GPUs that may be taken from each pool of the attempt's rank."""
        self._now = state.now
        self._policy = state.policy
        self._index = state.quotas.candidates
        self._attempt = attempt
        self._outranked = outranked
        self._equals = equals
        self._largest_movable = -1 if largest_movable is None else largest_movable
        self._waiting_since = attempt.job.waiting_since

    def costs_on(self, node: NodeInfo, tasks_left: int) -> dict[JobInfo, int]:
        """Return the least cost of each job on the node that might be a victim.

        This is the engine's hottest loop, so it calls nothing that it can do without.
        """
        now = self._now
        pool_of = self._index.pool_of
        costs = {}
        for job in node.planned_jobs:
            if job not in pool_of:
                continue
            pool = pool_of[job]
            outranked = pool in self._outranked
            movable = job.gpus <= self._largest_movable and job.spec.checkpointing.on_notice
            if not (outranked or movable or job.gpus <= self._equals.get(pool, -1)):
                continue

            terms = self._index.cost_coefficients.get(job) or self._coefficients_of(job)
            cost = terms.fixed
            if terms.rate and (worked := now - terms.since - terms.lag) > 0:
                cost += int(terms.rate * (worked % terms.interval)) * terms.weight

            if self._attempt.protected:
                if job.guarantor and not movable and job.team is not self._attempt.job.team:
                    cost += LAST_RESORT_PENALTY * job.gpus
            elif now < terms.min_runtime_ends:
                jumped_the_queue = outranked and self._waiting_since <= job.started_at
                if not jumped_the_queue:
                    cost += MIN_RUNTIME_PENALTY

            # A gang's cost is spread over as many of its nodes as the preemptor could use.
            if tasks_left > 1:
                cost = cost // min(len(job.placement), tasks_left) or 1
            costs[job] = cost
        return costs

    def _coefficients_of(self, job: JobInfo) -> CostCoefficients:
        if job.phase is not RUNNING or job.is_replica:
            return NOTHING_TO_LOSE
        terms = cost_coefficients(job, self._policy)
        self._index.cost_coefficients[job] = terms
        return terms


def bound_for_node(
    node: NodeInfo, gpus_needed: int, gpus_free: int, costs: dict[JobInfo, int]
) -> NodeBound | None:
    """Bound a node's cost as if only GPUs mattered, and a job could be preempted in part.

    Return None if the jobs in `costs` would not free enough, even together.
    """
    shortfall = gpus_needed - gpus_free
    if len(costs) == 1:
        [(job, cost)] = costs.items()
        if node.gpus_of(job) < shortfall:
            return None
        return cost, gpus_needed, -job.age.serial, node.serial, node

    costs_per_gpu = []
    available = 0
    newest = 0
    for job, cost in costs.items():
        size = job.gpus if len(job.placement) == 1 else node.gpus_of(job)
        if size:
            costs_per_gpu.append((cost * WHOLE // size, size))
            available += size
        if job.age.serial > newest:
            newest = job.age.serial
    if available < shortfall:
        return None

    total = 0
    costs_per_gpu.sort()
    for cost_per_gpu, size in costs_per_gpu:
        if shortfall <= 0:
            break
        taken = size if size < shortfall else shortfall
        total += cost_per_gpu * taken // WHOLE
        shortfall -= size
    return max(total, min(costs.values())), gpus_needed, -newest, node.serial, node
