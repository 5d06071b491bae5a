"""This module finds the cheapest nodes for a preemptor's tasks, by branch and bound.

A node is known in up to three degrees of precision, each more costly than the last:

    bounded      From LowerBounds alone.
    estimated    From its jobs' true costs, as if a job could be preempted in part.
    evaluated    With its victims chosen.

A node moves on to the next degree only while it could still be the best.
"""

import itertools
from collections.abc import Container, Iterator
from functools import partial

from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.preemption.bounds import bound_for_node
from giveway._engine.preemption.node_candidates import (
    CandidateHeap,
    NodeCandidate,
    estimate_node,
    evaluate_node,
)
from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._engine.rules.cost import (
    DISRUPTION_BUDGET_PENALTY,
    LAST_RESORT_PENALTY,
    NO_RETURN_PENALTY,
)
from giveway._model.resources import Task

_NEVER_GOOD = 0
"""Nodes that come with this are always looked at, since they never end a batch."""


class NodeSelection:
    """A NodeSelection places copies of one task in a scenario, with the victims that they need."""

    def __init__(
        self, scenario: PreemptionScenario, task: Task, copies: int, tasks_left: int
    ) -> None:
        """`tasks_left` counts all of the preemptor's tasks that have no node yet."""
        self._scenario = scenario
        self._task = task
        self._copies_left = copies
        self._tasks_left = tasks_left
        self._heap = CandidateHeap(partial(estimate_node, scenario, task, tasks_left))
        self._seen: set[NodeInfo] = set()
        self._unseen = _likeliest_nodes(scenario, task, copies, self._seen)

    def run(self) -> bool:
        """Place every copy, and say whether that could be done."""
        while self._copies_left:
            best = self._heap.pop()
            if best is None:
                if not self._add_more_nodes():
                    return False
            elif confirmed := self._confirm(best):
                self._take(confirmed)
        return True

    def _confirm(self, best: NodeCandidate) -> NodeCandidate | None:
        """Choose the victims on the node that looks best. Return None if it is not after all."""
        scenario = self._scenario
        node = best.node
        # Earlier picks may have used the node up, or the share that a victim's team can lose.
        is_current = best.victims is not None and not (scenario.tasks_on or scenario.consolidation)
        exact = best if is_current else self._evaluate(node)
        if exact is None:
            return None
        may_have_got_worse = best.victims is None or exact.cost > best.cost
        if may_have_got_worse and self._heap.has_better_than(exact):
            self._heap.add(exact)
            return None
        if not scenario.find_destinations(node, self._task, exact.victims or ()):
            self._heap.add(self._evaluate(node))
            return None
        return exact

    def _take(self, chosen: NodeCandidate) -> None:
        scenario = self._scenario
        victims = chosen.victims or ()
        for victim in victims:
            scenario.evict(victim)
        scenario.place(chosen.node, self._task)
        self._copies_left -= 1
        self._tasks_left -= 1
        if self._copies_left:
            # A victim that is a gang has freed its other nodes too.
            freed = itertools.chain(*map(scenario.nodes_of, victims))
            for node in dict.fromkeys([chosen.node, *freed]):
                self._heap.add(self._evaluate(node))

    def _add_more_nodes(self) -> bool:
        """Put a batch of unseen nodes in the heap. Return False if there were none.

        In a small cluster the batch is every node. In a large one it is cut short, but only once
        it has *good* nodes: ones whose victims bear no penalty that a later node could avoid. For
        example, if the first thousand jobs are all within `min_runtime`, it looks on past them.
        """
        scenario = self._scenario
        seen = self._seen
        tasks_left = self._tasks_left
        gpus = self._task.gpus
        lower_bounds = scenario.candidates.lower_bounds
        compared = scenario.jobs_compared
        enough_compared = len(compared) + scenario.limits.jobs_compared
        seen_before = len(seen)
        # One spare is wanted, in case a node fails when its victims are chosen.
        good_nodes_wanted = self._copies_left + 1
        for node, good_below in self._unseen:
            # 1. Pass over a node that has been seen, or that the task may not use.
            if node in seen:
                continue
            seen.add(node)
            if not scenario.may_use(node, self._task):
                continue
            scenario.nodes_tried += 1

            # 2. Bound it, if it needs victims. Bounds know nothing of what the scenario changed.
            bound = None
            if lower_bounds and node.gpus_free_as_planned < gpus and node not in scenario.free:
                compared.update(node.planned_jobs)
                if costs := lower_bounds.costs_on(node, tasks_left):
                    bound = bound_for_node(node, gpus, node.gpus_free_as_planned, costs)
                if bound is None:
                    continue

            # 3. Put it in the heap. It takes an estimate to tell whether it is good.
            good_below //= tasks_left
            if bound and (not good_nodes_wanted or bound[0] >= good_below):
                self._heap.add_bound(bound)
            elif estimate := estimate_node(scenario, self._task, tasks_left, node):
                self._heap.add(estimate)
                could_be_good = good_nodes_wanted and 0 < estimate.cost < good_below
                if could_be_good and not self._has_shielded_job(node):
                    good_nodes_wanted -= 1
            else:
                continue

            # 4. Stop when there is enough to choose from.
            if not good_nodes_wanted and len(compared) >= enough_compared:
                break
        return len(seen) > seen_before

    def _has_shielded_job(self, node: NodeInfo) -> bool:
        costs = map(self._scenario.costs.get, node.planned_jobs)
        return any(cost and cost.min_runtime_ends is not None for cost in costs)

    def _evaluate(self, node: NodeInfo) -> NodeCandidate | None:
        scenario = self._scenario
        if not scenario.may_use(node, self._task):
            return None
        scenario.nodes_tried += 1
        return evaluate_node(scenario, self._task, self._tasks_left, node)


def _likeliest_nodes(
    scenario: PreemptionScenario, task: Task, copies: int, seen: Container[NodeInfo]
) -> Iterator[tuple[NodeInfo, int]]:
    """Return nodes in the order in which they are likely to be cheap. A node may come again.

    Each comes with the cost below which it is good. That is the next penalty up from those that
    its kind of victim has to bear.
    """
    if scenario.region is not None and task.devices:
        return zip(scenario.region, itertools.repeat(_NEVER_GOOD))
    with_room = zip(_nodes_with_room(scenario, task, copies), itertools.repeat(_NEVER_GOOD))
    return itertools.chain(with_room, _nodes_of_candidates(scenario, seen))


def _nodes_with_room(scenario: PreemptionScenario, task: Task, copies: int) -> Iterator[NodeInfo]:
    """Yield the nodes that may need no victim, or only moves."""
    free = scenario.cluster.free
    yield from list(scenario.free)
    yield from free.vacating_nodes
    yield from free.reserved_nodes
    for _, nodes in free.classes_for(task):
        usable = (node for node in nodes if _takes_as_it_is(scenario, node, task))
        yield from itertools.islice(usable, copies)
    if scenario.consolidation:
        yield from scenario.consolidation.nodes()


def _takes_as_it_is(scenario: PreemptionScenario, node: NodeInfo, task: Task) -> bool:
    """Say whether a node that has the devices free would take the task, with no victim."""
    if not scenario.may_use(node, task):
        return False
    if task.constraints is None:
        return True
    return not node.free.insufficient(task) and scenario.suits(node, task)


def _nodes_of_candidates(
    scenario: PreemptionScenario, seen: Container[NodeInfo]
) -> Iterator[tuple[NodeInfo, int]]:
    """Yield the nodes that candidates run on. Those of jobs that bear a penalty come last."""
    nodes = scenario.cluster.nodes
    own_team = scenario.preemptor.team
    would_not_return = []
    last_resorts = []
    # The latest to start have the least to lose.
    for job in itertools.chain(*map(reversed, scenario.candidates.pools)):
        placement = job.placement
        if len(placement) == 1 and nodes[placement[0].node] in seen:
            continue
        if job.guarantor is not None and job.team is not own_team:
            last_resorts.append(job)
        elif not job.spec.comes_back:
            would_not_return.append(job)
        else:
            for binding in placement:
                yield nodes[binding.node], NO_RETURN_PENALTY
    for job in would_not_return:
        yield from zip(scenario.nodes_of(job), itertools.repeat(LAST_RESORT_PENALTY))
    for job in last_resorts:
        yield from zip(scenario.nodes_of(job), itertools.repeat(DISRUPTION_BUDGET_PENALTY))
