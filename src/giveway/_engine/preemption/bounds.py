"""This module gives lower bounds on what jobs and nodes would cost, from the index of victims.

A bound may count on a job that cannot go, or put a cost too low. It must never do the reverse, or
the search would miss the best victims. The plain twin in the tests checks that.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.base.rank import BEST_BORROWING_RANK
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.quota.candidate_index import Columns
from giveway._engine.rules import cost
from giveway._engine.rules.equals import Equals, saves_within_a_turn
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._policy.schema import MAX_TIERS

NodeKey = tuple[float, float, int]
"""A node's cost, its free GPUs and its serial. The least is the best, so a tight fit wins a tie."""

_NODES_READ_AT_ONCE = 24


class LeastCosts(NamedTuple):
    """LeastCosts hold the least that each of some rows' jobs would cost."""

    by_row: Any
    first_ready_at: float | None = None
    """When the first of them that `min_runtime` shields stops being so."""


@dataclass
class Bounds:
    """Bounds hold the rows of the jobs that might be victims. Many searches need no costs."""

    rows: Any
    columns: Columns
    find_costs: Callable[[], LeastCosts]
    _costs: LeastCosts | None = None

    @property
    def costs(self) -> LeastCosts:
        self._costs = self._costs or self.find_costs()
        return self._costs

    def cheapest_nodes(
        self, cluster: Cluster, gpus: int, tasks_left: int, nodes_needed: int
    ) -> Iterator[NodeKey]:
        """Yield in order the nodes that could be cleared, unless they are too few.

        A node is bounded as if only GPUs mattered, and a job could be preempted in part.
        """
        free = np.array(cluster.free.gpus_by_node)
        count = len(free)
        shortfall = gpus - free
        with_room = (shortfall <= 0).nonzero()[0]
        may_need_no_victim = len(with_room) >= nodes_needed
        if may_need_no_victim:
            yield from _in_order(np.zeros_like(with_room), free[with_room], with_room)

        nodes = self.columns.node[self.rows]
        useful = np.minimum(self.columns.gpus_here[self.rows], shortfall[nodes])
        useful = np.maximum(useful, 1)
        spare = np.bincount(nodes, useful, count) - shortfall
        serials = (spare >= 0).nonzero()[0]
        if len(serials) < nodes_needed:
            return
        if may_need_no_victim:
            serials = serials[shortfall[serials] > 0]
        costs = self.costs.by_row
        if tasks_left > 1:
            # A gang's cost is spread over as many of its nodes as the preemptor could use.
            costs = np.maximum(costs // np.minimum(self.columns.nodes[self.rows], tasks_left), 1)
        per_gpu = costs / useful
        least = np.zeros(count)
        least[nodes] = per_gpu
        most = least.copy()
        np.minimum.at(least, nodes, per_gpu)
        np.maximum.at(most, nodes, per_gpu)

        # Either the cheapest GPUs all go, or all go but the dearest that can be spared.
        all_but_spare = np.bincount(nodes, costs, count)[serials] - spare[serials] * most[serials]
        shortfall = shortfall[serials]
        bounds = np.rint(np.maximum(shortfall * least[serials], all_but_spare)) * (shortfall > 0)
        yield from _in_order(bounds, free[serials], serials)


def _in_order(bounds: Any, free: Any, serials: Any) -> Iterator[NodeKey]:
    order = np.lexsort((free, bounds))
    for start in range(0, len(order), _NODES_READ_AT_ONCE):
        some = order[start : start + _NODES_READ_AT_ONCE]
        yield from zip(*[each[some].tolist() for each in (bounds, free, serials)], strict=True)


def bounds_on_victims(
    state: State, attempt: Attempt, top_tier: int, equals: Equals | None, largest_movable: int
) -> Bounds | None:
    """Bound the jobs that an attempt may move, or preempt from `top_tier` down. None if too few."""
    job = attempt.job
    every = _columns(state)
    wanted = outranked = _outranked(every, attempt)
    if top_tier:
        outranked &= every.tier >= top_tier
    if equals:
        wanted = wanted | _equals_among(state, every, equals)
        reach = state.cluster.free.gpus_as_planned + every.gpus_here @ wanted
        if reach < attempt.flavor.gpus:
            return None
    movable = False
    if largest_movable:
        least_rank = attempt.rank.number if attempt.rank.is_borrowing else 0
        movable = (every.gpus <= largest_movable) & every.saves & (every.rank >= least_rank)
        free = state.cluster.free
        if free.gpus < min([task.gpus for task in attempt.flavor.request.tasks]):
            # Moves alone would need more room elsewhere than there is.
            has_others_to_go = np.zeros(len(free.gpus_by_node), bool)
            has_others_to_go[every.node[wanted]] = True
            has_others_to_go[[node.serial for node in free.vacating_nodes]] = True
            movable &= has_others_to_go[every.node]
        wanted = wanted | movable
    rows = wanted.nonzero()[0]
    if not (len(rows) or state.cluster.free.vacating_nodes):
        return None

    def find_costs() -> LeastCosts:
        unsaved = np.maximum(state.now - every.since[rows], 0) % every.interval[rows]
        losses = np.floor(every.fixed[rows] + every.rate[rows] * unsaved)
        no_return = every.no_return_cost[rows]
        if top_tier:
            no_return *= every.tier[rows] == top_tier
        costs = np.minimum(losses, cost.MOST_COST_OF_A_LOSS) + no_return + 1
        if attempt.protected:
            is_last_resort = (every.team != job.team.number) & np.logical_not(movable)
            return LeastCosts(costs + every.last_resort_cost[rows] * is_last_resort[rows])

        started_at = every.started_at[rows]
        min_runtime = state.policy.preemption.min_runtime
        since: Any = (state.starving_at(job) or math.inf) if attempt.starving else math.inf
        since = np.where(outranked[rows], min(since, attempt.waiting_since), since)
        shielded = ((started_at + min_runtime > state.now) & (started_at < since)).nonzero()[0]
        if not len(shielded):
            return LeastCosts(costs)
        costs[shielded] += cost.MIN_RUNTIME_PENALTY
        return LeastCosts(costs, min(started_at[shielded].tolist()) + min_runtime)

    return Bounds(rows, every, find_costs)


def _outranked(every: Columns, attempt: Attempt) -> Any:
    outranked = every.rank > attempt.rank.number
    if attempt.guarantor is None:
        return outranked
    root = attempt.job.team.root
    # In a tree, it goes by whose guarantee covers each job, of which a rank tells too little.
    in_tree = every.rank >= 0 if root.children else outranked
    return (every.rank >= BEST_BORROWING_RANK.number) | (in_tree & (every.root == root.number))


def _equals_among(state: State, every: Columns, equals: Equals) -> Any:
    job = equals.attempt.job
    is_equal = every.rank == equals.attempt.rank.number
    largest = np.zeros(len(state.quotas.teams)) - 1
    for team, gpus in equals.takeable.items():
        largest[team.number] = gpus
    wanted = is_equal & (every.gpus <= largest[every.team])
    if equals.teams_ahead:
        is_ahead = np.zeros(len(largest), bool)
        is_ahead[[team.number for team in equals.teams_ahead]] = True
        yields = every.gpus > (equals.largest_spared or -1)
        yields |= every.saves_within_a_turn & equals.takes_turns
        wanted |= is_equal & is_ahead[every.team] & yields
    for other in equals.head_starts_over:
        wanted |= (every.serial == other.age.serial) & (every.rank > 0)
    if equals.may_preempt_overtakers or equals.has_head_start:
        is_teammate = _teammates(every, job)
        if equals.may_preempt_overtakers:
            yields = is_teammate | is_equal if equals.teams_ahead is None else is_teammate
            wanted |= yields & (every.started_at >= job.overtaken_since)
        if equals.has_head_start:
            wanted |= (is_equal | is_teammate) & every.saves & (every.gpus < job.gpus)
    return wanted


def _teammates(every: Columns, job: JobInfo) -> Any:
    return (every.team == job.team.number) & (every.tier >= job.tier) & (every.rank >= 0)


def bounds_on_waiting(state: State, attempt: Attempt) -> Bounds:
    """Bound the jobs that a starving one could preempt, or wait for."""
    job = attempt.job
    every = _columns(state)
    outranked = _outranked(every, attempt)
    rows = (outranked | (every.rank >= attempt.rank.number) | _teammates(every, job)).nonzero()[0]
    may_go = outranked[rows] | (every.started_at[rows] >= job.overtaken_since)
    waits = cost.cost_of_waiting(every.gone_by[rows] - state.now)
    return Bounds(rows, every, lambda: LeastCosts(np.where(may_go, 1, waits)))


def bounds_on_nodes(state: State, names: Iterable[str]) -> Bounds:
    """Bound all the jobs on some nodes, at no cost to speak of."""
    every = _columns(state)
    is_there = np.isin(every.node, [state.cluster.nodes[name].serial for name in names])
    rows = (is_there & (every.rank >= 0)).nonzero()[0]
    return Bounds(rows, every, lambda: LeastCosts(np.ones(len(rows))))


def _columns(state: State) -> Columns:
    return state.quotas.candidates.columns(partial(_rows_of, state))


def _rows_of(state: State, job: JobInfo) -> Iterator[Columns]:
    policy = state.policy
    # Only a job that has reported how long it takes to save costs more under a short grace.
    caps = [math.inf]
    if job.progress.checkpoints.took is not None:
        caps = [policy.grace_cap(tier) for tier in policy.tiers]
    curves = [state.cost_curve(job, cap, policy) for cap in caps]
    slowest = min(curves, key=lambda curve: curve.rate)
    is_running = job.phase is RUNNING and not job.is_replica
    gone = gone_by(job, job.started_at, policy.preemption) if is_running else math.inf
    is_guaranteed = job.guarantor is not None and not job.is_replica
    gpus_on: dict[str, int] = {}
    for binding in job.placement:
        gpus_on[binding.node] = gpus_on.get(binding.node, 0) + binding.task.gpus
    for name, gpus_here in gpus_on.items():
        yield Columns(
            rank=job.rank.number,
            tier=MAX_TIERS if job.is_replica else job.tier,
            team=job.team.number,
            root=job.team.root.number,
            node=state.cluster.nodes[name].serial,
            gpus_here=gpus_here,
            gpus=job.gpus,
            nodes=len(job.placement),
            serial=job.age.serial,
            started_at=job.started_at if is_running else -math.inf,
            gone_by=gone,
            saves=job.loses_no_work and is_running and not job.never_a_victim,
            saves_within_a_turn=saves_within_a_turn(job, policy),
            no_return_cost=cost.NO_RETURN_PENALTY * (is_running and not job.spec.comes_back),
            last_resort_cost=cost.last_resort_cost(job, policy) if is_guaranteed else 0,
            fixed=min(curve.fixed for curve in curves),
            rate=slowest.rate,
            since=slowest.since,
            interval=slowest.interval,
        )
