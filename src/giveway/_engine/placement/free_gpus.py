"""This module places a job on GPUs that are free, each task in turn on the best node for it."""

import math
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct

from giveway._engine.cluster.node_info import CHEAP, NEVER, NodeClass, NodeInfo, Preemptibility
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import placing_order
from giveway._engine.placement.backtracking import Backtracking, greedy_may_have_erred
from giveway._engine.placement.packing import Packing
from giveway._engine.placement.scenario import Scenario
from giveway._engine.placement.topology import regions_to_try
from giveway._model.resources import Placement, Task

_CLASSES_COMPARED = 64
# A job for a whole node may come, though none has yet. So once no more than this many nodes of a
# class are empty, packing prefers any partly used node to them.
_FEW_EMPTY_NODES = 16

_Left = dict[NodeInfo, Resources]
"""What is free on the nodes for which the cluster's index does not have the answer."""


class Fit(Struct, frozen=True, gc=False):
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
    if cluster.free.reserved_nodes or scenario.free or scenario.devices:
        partly_closed = scenario.devices.partly_closed if scenario.devices else ()
        nodes = (*cluster.free.reserved_nodes, *scenario.free, *partly_closed)
        unindexed = {node: scenario.free_on(node) for node in nodes}

    # Most jobs are one task that may go anywhere, which takes no regions and no backtracking.
    if len(request.tasks) == 1 and request.topology is None:
        fit = _place_greedily(scenario, packing, preemptibility, unindexed, 0)
    else:
        fit = _place_in_regions(scenario, packing, preemptibility, unindexed)
    if fit is None and len(request.tasks) == 1:
        if unindexed or scenario.devices or request.has_pod_affinity:
            return None
        # This answer holds for every job until something comes free.
        cluster.known_not_to_fit.add((request, scenario.models))
    return fit


def _place_in_regions(
    scenario: Scenario, packing: Packing, preemptibility: Preemptibility, unindexed: _Left
) -> Fit | None:
    cluster = scenario.cluster
    stuck = []
    for missed, region in regions_to_try(cluster, scenario.request, scenario.models):
        scenario.region = region
        if fit := _place_greedily(scenario, packing, preemptibility, dict(unindexed), missed):
            return fit
        if greedy_may_have_erred(scenario):
            stuck.append((missed, region))
        scenario.rollback()

    fullest_first = sorted(cluster.nodes.values(), key=attrgetter("gpus_free")) if stuck else ()
    for missed, region in stuck:
        scenario.region = region
        if any(Backtracking(scenario, fullest_first).arrangements()):
            return Fit(missed, math.inf, scenario.placement())
    return None


def _place_greedily(
    scenario: Scenario, packing: Packing, preemptibility: Preemptibility, left: _Left, missed: int
) -> Fit | None:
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
    return Fit(missed, total, tuple(bindings))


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
    is_indexed = not left and scenario.region is None
    classes = index.classes_for(task) if is_indexed else _classes_for(scenario, task, left)
    for node_class, nodes in classes:
        fragmentation = fragmentation_on[node_class]
        if fragmentation is None:
            continue
        scarce = node_class.empty and index.count_nodes_in(node_class) <= _FEW_EMPTY_NODES
        if best_node and best_score < (0, scarce, fragmentation):
            # It could not win even if it met every preference, so its nodes are not filtered.
            compared += 1
        else:
            for node in nodes:
                # A node's class tells only of its devices, CPUs and memory.
                if task.extended and left.get(node, node.free).insufficient(task):
                    continue
                if (penalty := scenario.score(node, task)) is None:
                    continue
                if task.claims and not scenario.fits(node, left.get(node, node.free), [task]):
                    continue
                score = (penalty, scarce, fragmentation, _mismatch(node_class, preemptibility))
                if best_node is None or score < best_score:
                    best_node = node
                    best_score = score
                if not penalty:
                    compared += 1
                    break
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
