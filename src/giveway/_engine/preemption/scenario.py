"""This module adds to a scenario what a search for victims needs: who may go, and at what cost."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.cluster.affinity_index import AffinityIndex
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.constraint import Constraint
from giveway._engine.placement.scenario import Scenario
from giveway._engine.preemption.candidates import Candidates
from giveway._engine.rules.calendar import devices_open_to, is_shielded_from
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.disruption_budgets import DisruptionBudgets
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.reservations import reservations_against
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Task

# A job that could be preempted only for one of these reasons is moved instead, if it can be.
_BETTER_MOVED = (
    PreemptionReason.LAST_RESORT,
    PreemptionReason.FAIR_SHARE,
    PreemptionReason.STARVATION,
    PreemptionReason.HEAD_START,
)
_CONSOLIDATION = PreemptionReason.CONSOLIDATION

_Costs = dict[JobInfo, VictimCost | None]


class _FairShares(Constraint):
    """_FairShares keeps a team from losing more than its lead over the preemptor's team."""

    watches = "jobs"

    def __init__(self, costs: _Costs, share_to_lose: Callable[[Team], float]) -> None:
        self._costs = costs
        self._share_to_lose = share_to_lose
        self._lost: defaultdict[Team, float] = defaultdict(float)

    def _share_of(self, job: JobInfo) -> float:
        cost = self._costs[job]
        return cost.share_lost if cost else 0.0

    def remove_job(self, job: JobInfo, times: int = 1, *, moves: bool = False) -> None:
        self._lost[job.team] += times * self._share_of(job)

    def spares(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        if not (share := self._share_of(job)):
            return False
        share += sum(self._share_of(other) for other in along_with if other.team is job.team)
        return share + self._lost[job.team] > self._share_to_lose(job.team)


class PreemptionScenario(Scenario):
    """A PreemptionScenario starts from the planned accounts, and knows what each victim costs."""

    def __init__(
        self, state: State, attempt: Attempt, candidates: Candidates, budgets: Mapping[str, int]
    ) -> None:
        """`budgets` says how many disruptions each allows. One that it lacks binds nobody."""
        flavor = attempt.flavor
        reservations = reservations_against(state, attempt)
        devices = devices_open_to(
            state, attempt.job, attempt.protected, preempts=True, within=attempt.within
        )
        super().__init__(state.cluster, flavor.request, flavor.models, reservations, devices)
        self._state = state
        self.attempt = attempt
        self.candidates = candidates
        self.jobs_by_row = state.quotas.candidates.jobs
        self.costs: _Costs = {}

        self.limits = state.limits_on(attempt.job, flavor)
        self.budgets = DisruptionBudgets(budgets, state.stopping)
        self.on_jobs = (self.budgets, self.limits)
        if candidates.equals:
            self.require(_FairShares(self.costs, candidates.equals.share_to_lose))

        # A move frees no quota, and could bring a job next to a preemptor that minds.
        may_move_jobs = not (self.on_tasks or self.limits.shortfall())
        self.consolidation = candidates.consolidation if may_move_jobs else None

    def _neighbours(self) -> Sequence[AffinityIndex]:
        return (self.cluster.planned_tasks,)

    def _free_at_first(self, node: NodeInfo) -> Resources:
        return node.free_as_planned

    def cost_of(self, job: JobInfo) -> VictimCost | None:
        """Return what it costs to preempt or move a job, or None if neither is allowed."""
        if job in self.costs:
            return self.costs[job]
        if self.devices and is_shielded_from(self._state, job, self.attempt.job):
            self.costs[job] = None
            return None
        is_needed = self.on_tasks and any(rule.spares(job) for rule in self.on_tasks)
        cost = None if is_needed else self.candidates.cost_of(job)
        if self.consolidation and (cost is None or cost.reason in _BETTER_MOVED):
            cost = self.consolidation.cost_of(job) or cost
        self.costs[job] = cost
        return cost

    def may_evict(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        """Say whether the order, disruption budgets and fair share allow one more victim."""
        if self.cost_of(job) is None:
            return False
        return not any(rule.spares(job, along_with) for rule in self.on_jobs)

    def victim_costs(self) -> dict[JobInfo, VictimCost]:
        return {job: cost for job in self.victims if (cost := self.costs[job])}

    def find_destinations(self, node: NodeInfo, task: Task, victims: Sequence[JobInfo]) -> bool:
        """Find a place for each of these victims that is to be moved, and say whether all have one.

        A job that has none gets the cost of a plain preemption from then on, if that is allowed.
        """
        to_move = [
            job for job in victims if (cost := self.costs[job]) and cost.reason is _CONSOLIDATION
        ]
        if not (to_move and self.consolidation):
            return True
        start = self.checkpoint()
        self.place(node, task)
        for victim in victims:
            self.evict(victim)
        taken = (self.cluster.nodes[binding.node] for binding in self.destinations.values())
        free = {}
        for each in (*self.tasks_on, *taken):
            left = self.free_on(each)
            for binding in self.bindings(each, left, self.tasks_on.get(each, ())):
                left = left.sub(binding)
            if self.devices:
                left = self.devices.less_closed(each, left, -1)  # A moved job may be let use them.
            free[each] = left.min(each.free)
        self.rollback(start)

        found = {}
        for job in sorted(to_move, key=lambda job: -job.gpus):
            destination = self.consolidation.destination_of(job, free)
            if destination is None:
                self.costs[job] = self.candidates.cost_of(job)
                return False
            found[job] = destination
            new_node = self.cluster.nodes[destination.node]
            free[new_node] = free.get(new_node, new_node.free).sub(destination)
        self.destinations.update(found)
        return True
