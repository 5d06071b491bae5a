"""This module moves small jobs to other nodes, so that a larger job's GPUs come together.

A move is a preemption whose victim loses no work, and has another place reserved for it.
"""

from collections.abc import Callable, Mapping

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.cluster.node_info import NodeInfo, preemptibility_of
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.free_gpus import place_on_free_gpus
from giveway._engine.placement.scenario import Scenario
from giveway._engine.rules.calendar import devices_open_to
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.grace import grace_cap_of, saves_in_time
from giveway._engine.rules.order import Attempt, may_move
from giveway._engine.rules.reservations import reservations_against_a_move
from giveway._engine.state import State
from giveway._model.resources import Binding


class Consolidation:
    """A Consolidation says which jobs could be moved out of one attempt's way, and where to."""

    def __init__(
        self, state: State, attempt: Attempt, cost: Callable[[JobInfo], VictimCost]
    ) -> None:
        self._state = state
        self._attempt = attempt
        self._cost = cost
        request = attempt.flavor.request
        constraints = request.tasks[0].constraints
        needs_certain_nodes = (
            request.models
            or request.tasks[0].claims
            or (request.topology and request.topology.required)
            or (constraints and constraints.nodes.selectors)
            or devices_open_to(state, attempt.job, attempt.protected, preempts=True)
        )
        self.largest_movable = state.cluster.free.gpus
        """The size of the largest job that could be moved."""
        if not needs_certain_nodes:
            # Moving a job as large as its own tasks is pointless: it could go there itself.
            largest_task = max(task.gpus for task in request.tasks)
            self.largest_movable = min(self.largest_movable, largest_task - 1)

    @staticmethod
    def is_possible(state: State, attempt: Attempt) -> bool:
        rules = state.policy.preemption
        allowed = rules.enabled and rules.consolidate and attempt.job.spec.may_preempt
        return allowed and state.cluster.free.gpus > 0 and attempt.flavor.gpus > 0

    def cost_of(self, job: JobInfo) -> VictimCost | None:
        """Return the cost of moving a job, or None if it cannot be moved."""
        state = self._state
        if not (0 < job.gpus <= self.largest_movable and _is_movable(job)):
            return None
        if not may_move(self._attempt, job, state.policy):
            return None
        grace_cap = grace_cap_of(self._attempt.job, state.policy)
        if not saves_in_time(job, grace_cap, state.policy.preemption):
            return None
        if not state.cluster.free.might_fit(job.request, job.gpus):
            return None
        return self._cost(job)

    def destination_of(self, job: JobInfo, free: Mapping[NodeInfo, Resources]) -> Binding | None:
        """Find the job another place on the same GPU model, so that no quota changes.

        `free` is what the preemptor and other moved jobs leave, on the nodes that they use.
        """
        state = self._state
        limits = state.limits_for(job, job.usage)
        limits.remove_job(job)
        if limits.obstacle():
            return None  # Its team's limit has been lowered, so it could not start again.
        reservations = reservations_against_a_move(state, self._attempt.job)
        devices = devices_open_to(state, job, job.protected, preempts=True)
        scenario = Scenario(state.cluster, job.request, job.models, reservations, devices)
        for node, amounts in free.items():
            scenario.free[node] = scenario.less_what_is_set_aside(node, amounts)
        preemptibility = preemptibility_of(job.spec, job.protected)
        fit = place_on_free_gpus(scenario, state.packing, preemptibility)
        if fit and state.cluster.usage_of(fit.placement) == job.usage:
            return fit.placement[0]
        return None


def _is_movable(job: JobInfo) -> bool:
    """Say whether a job is of a kind that could start on another node, and lose nothing by it."""
    if not (job.loses_no_work and job.spec.movable and job.spec.preemptible):
        return False
    if job.phase is not RUNNING or job.never_a_victim or len(job.placement) > 1:
        return False
    if job.is_replica or job.spec.max_devices:
        return False
    constraints = job.placement[0].task.constraints
    if constraints is None:
        return True
    return not (constraints.affinity or constraints.anti_affinity or constraints.spread)
