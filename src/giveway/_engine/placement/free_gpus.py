"""This module places a job on GPUs that are free."""

from collections.abc import Container, Iterable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from giveway._engine.base.reservation import Reservation
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeClass, NodeInfo, Preemptibility
from giveway._engine.cluster.resources import Resources
from giveway._engine.placement.affinity import InterPodAffinity, placing_order, try_domains
from giveway._engine.placement.packing import Packing
from giveway._engine.placement.topology import Region, regions_to_try
from giveway._model.resources import Placement, Request, Task

_CLASSES_COMPARED = 64
# A job for a whole node may come, though none has yet. So once no more than this many nodes of a
# class are empty, packing prefers any partly used node to them.
_FEW_EMPTY_NODES = 16


class PlacementRequest(NamedTuple):
    """A PlacementRequest is a job that is to be placed, with what it may and may not use."""

    request: Request
    models: frozenset[str]
    preemptibility: Preemptibility
    reservations: Container[Reservation]
    """Those that it has to honour."""
    free_instead: Mapping[NodeInfo, Resources] = MappingProxyType({})
    """What a scenario supposes to be free on some nodes, in place of what is."""


class Fit(NamedTuple):
    """A Fit is a placement on free GPUs, with how good it is."""

    missed_levels: int
    """How many of the job's preferred levels of topology it misses."""
    fragmentation: float
    placement: Placement


def place_on_free_gpus(cluster: Cluster, packing: Packing, wanted: PlacementRequest) -> Fit | None:
    request = wanted.request
    if (request, wanted.models) in cluster.known_not_to_fit:
        return None

    def place(region: Region, affinity: InterPodAffinity) -> Fit | None:
        return _Placer(cluster, packing, wanted, affinity, region).place_all()

    indexes = (cluster.planned_tasks, cluster.allocated_tasks)
    for missed_levels, region in regions_to_try(cluster, request, wanted.models, _gpus_free):
        if fit := try_domains(cluster, request, indexes, _gpus_free, partial(place, region)):
            return fit._replace(missed_levels=missed_levels)

    # For a plain request, this answer holds for every job until something comes free.
    depends_on_who_asks = wanted.free_instead or cluster.free.reserved_nodes
    if len(request.tasks) == 1 and not depends_on_who_asks and not request.has_pod_affinity:
        cluster.known_not_to_fit.add((request, wanted.models))
    return None


def _gpus_free(node: NodeInfo) -> int:
    return node.gpus_free


class _Placer:
    """A _Placer puts a job's tasks within one region, each in turn on the best node for it."""

    def __init__(
        self,
        cluster: Cluster,
        packing: Packing,
        wanted: PlacementRequest,
        affinity: InterPodAffinity,
        region: Region,
    ) -> None:
        self._cluster = cluster
        self._packing = packing
        self._wanted = wanted
        self._affinity = affinity
        self._region = region
        self._free_instead = {
            node: node.less_reservations(node.free, wanted.reservations)
            for node in cluster.free.reserved_nodes
        }
        """What is free on the nodes for which the cluster's index does not have the answer."""
        self._free_instead.update(wanted.free_instead)
        self._stale_in_index: set[NodeInfo] = set(wanted.free_instead)

    def place_all(self) -> Fit | None:
        request = self._wanted.request
        bindings = []
        total_fragmentation = 0.0
        for task in placing_order(request):
            node, fragmentation = self._best_node(task)
            if node is None:
                return None
            free = self._free_instead.pop(node, node.free)
            binding = node.binding_for(free, task, self._wanted.models)
            assert binding is not None
            bindings.append(binding)
            total_fragmentation += fragmentation
            self._stale_in_index.add(node)
            self._affinity.place_own_task(node, task)
            if not request.one_per_node:
                self._free_instead[node] = free.sub(binding)
        return Fit(0, total_fragmentation, tuple(bindings))

    def _best_node(self, task: Task) -> tuple[NodeInfo | None, float]:
        """Return the best node for a task, and the fragmentation that it causes there.

        Nodes are compared by these, in order:

        1. The task's own preferences.
        2. Not being one of the last empty nodes of its class.
        3. Fragmentation.
        4. How alike its jobs are to this one in preemptibility.
        """
        preemptibility = self._wanted.preemptibility
        fragmentation_on = self._packing.fragmentation(task, self._wanted.models, preemptibility)
        count_nodes_in = self._cluster.free.count_nodes_in
        best_node = None
        best_score = (0, False, 0.0, 0)
        best_fragmentation = 0.0
        compared = 0
        for node_class, nodes in self._classes_for(task):
            fragmentation = fragmentation_on[node_class]
            if fragmentation is None:
                continue
            scarce = node_class.empty and count_nodes_in(node_class) <= _FEW_EMPTY_NODES
            if best_node and best_score < (0, scarce, fragmentation):
                # It could not win even if it met every preference, so its nodes are not filtered.
                compared += 1
            elif preferred := self._most_preferred(nodes, task):
                node, penalty = preferred
                score = (penalty, scarce, fragmentation, _mismatch(node_class, preemptibility))
                if best_node is None or score < best_score:
                    best_node = node
                    best_score = score
                    best_fragmentation = fragmentation
                if not penalty:
                    compared += 1
            if compared == _CLASSES_COMPARED:
                break
        return best_node, best_fragmentation

    def _classes_for(self, task: Task) -> Iterator[tuple[NodeClass, Iterable[NodeInfo]]]:
        """Yield groups of interchangeable nodes that may have room for the task."""
        free_instead = self._free_instead
        stale = self._stale_in_index
        if self._region is not None and task.devices:
            for node in self._region:
                if node in free_instead:
                    yield node.class_with(free_instead[node]), (node,)
                elif node.node_class and node not in stale:
                    yield node.node_class, (node,)
            return
        for node, free in free_instead.items():
            yield node.class_with(free), (node,)
        for node_class, nodes in self._cluster.free.classes_for(task):
            yield node_class, (node for node in nodes if node not in stale) if stale else nodes

    def _most_preferred(self, nodes: Iterable[NodeInfo], task: Task) -> tuple[NodeInfo, int] | None:
        """Return the node that passes the filters with the least penalty, and that penalty."""
        best_node = None
        best_penalty = 0
        for node in nodes:
            if (
                node.node_filter.filter(task)
                or self._free_instead.get(node, node.free).insufficient(task)
                or self._affinity.filter(node, task)
            ):
                continue
            penalty = node.node_filter.penalty(task) + self._affinity.penalty(node, task)
            if not penalty:
                return node, 0
            if best_node is None or penalty < best_penalty:
                best_node = node
                best_penalty = penalty
        return (best_node, best_penalty) if best_node else None


def _mismatch(node_class: NodeClass, preemptibility: Preemptibility) -> int:
    """Score a node's jobs as neighbours. Less is better.

    Cheap jobs go together, so that their node is easy to clear. A costly job goes beside the
    hardest to preempt, where it is the least likely to become a victim.
    """
    if node_class.empty:
        return len(Preemptibility)
    if preemptibility is Preemptibility.CHEAP:
        return node_class.preemptibility
    return Preemptibility.NEVER - node_class.preemptibility
