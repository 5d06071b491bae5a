"""This module places a job on GPUs that are free, each task in turn on the best node for it."""

import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from giveway._engine.cluster.node_info import CHEAP, NEVER, NodeClass, NodeInfo, Preemptibility
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import placing_order
from giveway._engine.placement.backtracking import Backtracking, greedy_may_have_erred
from giveway._engine.placement.packing import Packing
from giveway._engine.placement.scenario import Scenario
from giveway._engine.placement.topology import Region, regions_to_try
from giveway._model.resources import Placement, Task

_CLASSES_COMPARED = 64
# A job for a whole node may come, though none has yet. So once no more than this many nodes of a
# class are empty, packing prefers any partly used node to them.
_FEW_EMPTY_NODES = 16
_ANYWHERE: Iterable[tuple[int, Region]] = ((0, None),)

_Left = dict[NodeInfo, Resources]
"""What is free on the nodes for which the cluster's index does not have the answer."""


class Fit(NamedTuple):
    """A Fit is a placement on free GPUs, with how good it is."""

    missed_levels: int
    """How many of the job's preferred levels of topology it misses."""
    fragmentation: float
    placement: Placement


def place_on_free_gpus(
    scenario: Scenario, packing: Packing, preemptibility: Preemptibility
) -> Fit | None:
    cluster = scenario.cluster
    request = scenario.request
    if (request, scenario.models) in cluster.known_not_to_fit:
        return None
    unindexed = {}
    if cluster.free.reserved_nodes or scenario.free:
        nodes = (*cluster.free.reserved_nodes, *scenario.free)
        unindexed = {node: scenario.free_on(node) for node in nodes}
    if request.topology is None and not scenario.on_tasks and len(request.tasks) == 1:
        regions = _ANYWHERE
    else:
        regions = regions_to_try(cluster, request, scenario.models)

    stuck = []
    for missed_levels, region in regions:
        scenario.region = region
        if fit := _place_greedily(scenario, packing, preemptibility, dict(unindexed)):
            return Fit(missed_levels, *fit)
        if greedy_may_have_erred(scenario):
            stuck.append((missed_levels, region))
        scenario.rollback()

    fullest_first = sorted(cluster.nodes.values(), key=attrgetter("gpus_free")) if stuck else ()
    for missed_levels, region in stuck:
        scenario.region = region
        if any(Backtracking(scenario, fullest_first).arrangements()):
            return Fit(missed_levels, math.inf, scenario.placement())

    # For a plain request, this answer holds for every job until something comes free.
    if len(request.tasks) == 1 and not unindexed and not request.has_pod_affinity:
        cluster.known_not_to_fit.add((request, scenario.models))
    return None


def _place_greedily(
    scenario: Scenario, packing: Packing, preemptibility: Preemptibility, left: _Left
) -> tuple[float, Placement] | None:
    bindings = []
    total = 0.0
    for task in placing_order(scenario.request):
        node, fragmentation = _best_node(scenario, packing, task, preemptibility, left)
        if node is None:
            return None
        free = left.pop(node, node.free)
        binding = node.binding_for(free, task, scenario.models)
        assert binding is not None
        bindings.append(binding)
        total += fragmentation
        if len(bindings) < len(scenario.request.tasks):
            scenario.place(node, task)
            if not scenario.request.one_per_node:
                left[node] = free.sub(binding)
    return total, tuple(bindings)


def _best_node(
    scenario: Scenario,
    packing: Packing,
    task: Task,
    preemptibility: Preemptibility,
    left: _Left,
) -> tuple[NodeInfo | None, float]:
    """Return the best node for a task, and the fragmentation that it causes there.

    Nodes are compared by these, in order:

    1. The task's own preferences.
    2. Not being one of the last empty nodes of its class.
    3. Fragmentation.
    4. How alike its jobs are to this one in preemptibility.
    """
    fragmentation_on = packing.fragmentation(task, scenario.models, preemptibility)
    index = scenario.cluster.free
    best_node = None
    best_score = (0, False, 0.0, 0)
    compared = 0
    for node_class, nodes in _classes_for(scenario, task, left):
        fragmentation = fragmentation_on[node_class]
        if fragmentation is None:
            continue
        scarce = node_class.empty and index.count_nodes_in(node_class) <= _FEW_EMPTY_NODES
        if best_node and best_score < (0, scarce, fragmentation):
            # It could not win even if it met every preference, so its nodes are not filtered.
            compared += 1
        elif preferred := _most_preferred(scenario, nodes, task, left):
            node, penalty = preferred
            score = (penalty, scarce, fragmentation, _mismatch(node_class, preemptibility))
            if best_node is None or score < best_score:
                best_node = node
                best_score = score
            if not penalty:
                compared += 1
        if compared == _CLASSES_COMPARED:
            break
    return best_node, best_score[2]


def _classes_for(
    scenario: Scenario, task: Task, left: _Left
) -> Iterator[tuple[NodeClass, Iterable[NodeInfo]]]:
    """Yield groups of interchangeable nodes that may have room for the task."""
    if scenario.region is not None and task.devices:
        for node in scenario.region:
            yield node.class_with(left.get(node, node.free)), (node,)
        return
    for node, free in left.items():
        yield node.class_with(free), (node,)
    for node_class, nodes in scenario.cluster.free.classes_for(task):
        yield node_class, (node for node in nodes if node not in left) if left else nodes


def _most_preferred(
    scenario: Scenario, nodes: Iterable[NodeInfo], task: Task, left: _Left
) -> tuple[NodeInfo, int] | None:
    """Return the node that passes the filters with the least penalty, and that penalty."""
    best = None
    for node in nodes:
        if not (scenario.may_use(node, task) and scenario.suits(node, task)):
            continue
        # A node's class tells only of its devices, CPUs and memory.
        if task.extended and left.get(node, node.free).insufficient(task):
            continue
        penalty = scenario.score(node, task)
        if not penalty:
            return node, 0
        if best is None or penalty < best[1]:
            best = node, penalty
    return best


def _mismatch(node_class: NodeClass, preemptibility: Preemptibility) -> int:
    """Score a node's jobs as neighbours. Less is better.

    Cheap jobs go together, so that their node is easy to clear. A costly job goes beside the
    hardest to preempt, where it is the least likely to become a victim.
    """
    if node_class.empty:
        return NEVER + 1
    if preemptibility is CHEAP:
        return node_class.preemptibility
    return NEVER - node_class.preemptibility
