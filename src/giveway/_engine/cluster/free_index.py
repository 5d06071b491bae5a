"""This module indexes the nodes by what is free on them, so that placement need not scan them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from giveway._engine.cluster.node_info import DeviceType, FreeDevices, NodeClass, NodeInfo
from giveway._model.resources import WHOLE, Request, Slice, Task

Nodes = dict[NodeInfo, None]
"""A set of nodes that keeps its order, as every set that a decision depends on must."""


class FreeIndex:
    """The FreeIndex groups nodes by class, and sums what is free.

    A node is removed before any change to its accounts, and added again afterwards.
    """

    def __init__(self) -> None:
        self.gpus = 0
        """The thousandths of a GPU that a job could start on at once."""
        self.gpus_as_planned = 0
        """Those that will be free once every stopping job has gone."""
        self.reserved_nodes: Nodes = {}
        """The nodes that have a reservation. They are in no class."""
        self.vacating_nodes: Nodes = {}
        """The nodes on which a stopping job holds something that is promised to nobody."""
        self._gpus_by_type: dict[tuple[str, Slice], int] = {}
        # Both lists are indexed by a node's count of whole free devices.
        self._node_counts: list[int] = []
        self._classes: list[dict[NodeClass, Nodes]] = []

    def make_room_for(self, devices: int) -> None:
        """Prepare for a node with so many devices."""
        while len(self._classes) <= devices:
            self._classes.append({})
            self._node_counts.append(0)

    def add(self, node: NodeInfo) -> None:
        node.free = node.free_as_allocated.min(node.free_as_planned)
        node_class = node.class_with(node.free)
        node.whole_devices_free, node.gpus_free, node.gpus_free_by_type = _sums_of(node_class)
        node.gpus_free_as_planned = node.gpus_free
        if node.free_as_planned != node.free:
            devices = node.open_devices(node.free_as_planned)
            node.gpus_free_as_planned = sum([amount for _, amount in devices])
            self.vacating_nodes[node] = None

        for kind, amount in node.gpus_free_by_type:
            self._gpus_by_type[kind] = self._gpus_by_type.get(kind, 0) + amount
        self.gpus += node.gpus_free
        self.gpus_as_planned += node.gpus_free_as_planned
        self._node_counts[node.whole_devices_free] += 1

        if node.reservations:
            node.node_class = None
            self.reserved_nodes[node] = None
        else:
            node.node_class = node_class
            self._classes[node.whole_devices_free].setdefault(node_class, {})[node] = None

    def remove(self, node: NodeInfo) -> None:
        self.vacating_nodes.pop(node, None)

        for kind, amount in node.gpus_free_by_type:
            self._gpus_by_type[kind] -= amount
        self.gpus -= node.gpus_free
        self.gpus_as_planned -= node.gpus_free_as_planned
        self._node_counts[node.whole_devices_free] -= 1

        if node.node_class is None:
            del self.reserved_nodes[node]
        else:
            classes = self._classes[node.whole_devices_free]
            del classes[node.node_class][node]
            if not classes[node.node_class]:
                del classes[node.node_class]

    def classes_for(self, task: Task) -> Iterator[tuple[NodeClass, Nodes]]:
        """Yield the classes that may have room for the task, fullest first, with their nodes."""
        whole_devices = task.devices if task.share == WHOLE else 0
        share = task.share if task.devices else 0
        cpu = task.cpu
        for classes in self._classes[whole_devices:]:
            for node_class, nodes in classes.items():
                if node_class.most_free_on_a_device >= share and (node_class.cpu >= cpu or not cpu):
                    yield node_class, nodes

    def classes_emptiest_first(self) -> Iterator[tuple[NodeClass, Nodes]]:
        for classes in reversed(self._classes):
            yield from classes.items()

    def count_nodes_in(self, node_class: NodeClass) -> int:
        whole_devices, _, _ = _sums_of(node_class)
        return len(self._classes[whole_devices].get(node_class, ()))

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


@lru_cache(maxsize=1 << 14)
def _sums_of(node_class: NodeClass) -> tuple[int, int, FreeDevices]:
    """Return what is free on such a node: whole devices, GPUs in all, and GPUs by type."""
    by_type: Counter[DeviceType] = Counter()
    for kind, amount in node_class.devices:
        by_type[kind] += amount
    whole_devices = sum(amount == WHOLE for _, amount in node_class.devices)
    return whole_devices, by_type.total(), tuple(by_type.items())
