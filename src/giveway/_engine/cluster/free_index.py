"""This module indexes the nodes by what is free on them, so that placement need not scan them."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from giveway._engine.cluster.node_info import NodeClass, NodeInfo
from giveway._model.resources import WHOLE, Request, Slice, Task

Nodes = dict[NodeInfo, None]
"""A set of nodes that keeps its order, as every set that a decision depends on must."""


class FreeIndex:
    """The FreeIndex groups nodes by class, and sums what is free."""

    def __init__(self) -> None:
        self.gpus = 0
        """The thousandths of a GPU that a job could start on at once."""
        self.gpus_as_planned = 0
        """Those that will be free once every stopping job has gone."""
        self.gpus_by_node = array("d")
        """The same for each node, by its serial. A node that has gone has minus infinity."""
        self.reserved_nodes: Nodes = {}
        """Those with a reservation. No class lists them, as what is free depends on who asks."""
        self.vacating_nodes: Nodes = {}
        """The nodes on which a stopping job holds something that is promised to nobody."""
        self._gpus_by_type: dict[tuple[str, Slice], int] = defaultdict(int)
        # Both lists are indexed by a node's count of whole free devices.
        self._node_counts: list[int] = []
        self._classes: list[dict[NodeClass, Nodes]] = []

    def add(self, node: NodeInfo) -> None:
        if node.serial == len(self.gpus_by_node):
            self.gpus_by_node.append(0)
        while len(self._classes) <= len(node.spec.devices):
            self._classes.append({})
            self._node_counts.append(0)
        self._file(node)

    def remove(self, node: NodeInfo) -> None:
        self.gpus_by_node[node.serial] = -math.inf
        self._unfile(node)

    def refile(self, node: NodeInfo) -> None:
        """Call this after any change to a node's accounts. It goes to the back of its class."""
        self._unfile(node)
        self._file(node)

    def _file(self, node: NodeInfo) -> None:
        node.free = node.free_as_planned
        if node.stopping_tasks:
            node.free = node.free.min(node.free_as_allocated)
        node_class = node.node_class = node.class_with(node.free)
        node.gpus_free = node.gpus_free_as_planned = node_class.gpus
        if node.free != node.free_as_planned:
            devices = node.open_devices(node.free_as_planned)
            node.gpus_free_as_planned = sum(amount for _, amount in devices)
            self.vacating_nodes[node] = None
        self.gpus_by_node[node.serial] = node.gpus_free_as_planned
        self._count(node, +1)
        if node.reservations:
            self.reserved_nodes[node] = None
        else:
            self._classes[node_class.whole_devices].setdefault(node_class, {})[node] = None

    def _unfile(self, node: NodeInfo) -> None:
        self.vacating_nodes.pop(node, None)
        self._count(node, -1)
        if node in self.reserved_nodes:
            del self.reserved_nodes[node]
        else:
            classes = self._classes[node.node_class.whole_devices]
            del classes[node.node_class][node]
            if not classes[node.node_class]:
                del classes[node.node_class]

    def _count(self, node: NodeInfo, change: int) -> None:
        self.gpus += change * node.gpus_free
        self.gpus_as_planned += change * node.gpus_free_as_planned
        self._node_counts[node.node_class.whole_devices] += change
        for kind, amount in node.node_class.gpus_by_type:
            self._gpus_by_type[kind] += change * amount

    def classes_for(self, task: Task) -> Iterator[tuple[NodeClass, Nodes]]:
        """Yield the classes that may have room for the task, fullest first, with their nodes."""
        whole_devices = task.devices if task.share == WHOLE else 0
        share = task.share if task.devices else 0
        cpu = task.cpu
        for classes in filter(None, self._classes[whole_devices:]):
            for node_class, nodes in classes.items():
                if node_class.most_free_on_a_device >= share and (node_class.cpu >= cpu or not cpu):
                    yield node_class, nodes

    def count_nodes_in(self, node_class: NodeClass) -> int:
        return len(self._classes[node_class.whole_devices].get(node_class, ()))

    def gpus_of(self, models: Iterable[str], slices: Iterable[Slice]) -> int:
        return sum(self._gpus_by_type.get(kind, 0) for kind in itertools.product(models, slices))

    def might_fit(self, request: Request, gpus: int) -> bool:
        """Make a quick test, which every request that fits the free GPUs passes."""
        if gpus > self.gpus:
            return False
        nodes, whole_devices = _least_needs(request)
        return sum(self._node_counts[whole_devices:]) >= nodes


@lru_cache(maxsize=1 << 14)
def _least_needs(request: Request) -> tuple[int, int]:
    """Return the fewest nodes that a request needs, and the fewest whole devices on each."""
    nodes = len(request.tasks) if request.one_per_node else 1
    return nodes, min(task.devices if task.share == WHOLE else 0 for task in request.tasks)
