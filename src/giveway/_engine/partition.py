"""This module places jobs in the plainest way, for the baselines."""

from collections import deque
from collections.abc import Iterable, Mapping

from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.resources import Resources, largest_first
from giveway._engine.placement.backtracking import Backtracking
from giveway._engine.placement.scenario import Scenario
from giveway._model.job import Job
from giveway._model.resources import Binding, Node, Placement, Request


class Partition:
    """A Partition is some nodes, with the jobs that wait for them in order of arrival."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._nodes: dict[str, Node] = {}
        self._models: dict[str, list[str]] = {}
        """The model of each device, by node."""
        self._free: dict[str, Resources] = {}
        self._gpus_free: dict[str, int] = {}
        self._empty_cluster = Cluster()
        self._fits_when_empty: dict[Request, bool] = {}
        self.waiting: dict[Request, deque[tuple[int, Job]]] = {}
        """The jobs with each request, each after the number of its arrival."""
        self.known_not_to_fit: set[Request] = set()
        for node in nodes:
            self.add_node(node)

    def add_node(self, node: Node) -> None:
        self._nodes[node.name] = node
        self._models[node.name] = [device.model for device in node.devices]
        self._free[node.name] = Resources.of(node)
        self._gpus_free[node.name] = sum(self._free[node.name].devices)

    def allocate(self, placement: Placement) -> None:
        for binding in placement:
            self._free[binding.node] = self._free[binding.node].sub(binding)
            self._gpus_free[binding.node] -= binding.task.gpus

    def release(self, placement: Placement) -> None:
        for binding in placement:
            self._free[binding.node] = self._free[binding.node].add(binding)
            self._gpus_free[binding.node] += binding.task.gpus
        self.known_not_to_fit.clear()

    def could_ever_run(self, request: Request) -> bool:
        if request not in self._fits_when_empty:
            empty = Partition(self._nodes.values())
            self._fits_when_empty[request] = empty.place(request) is not None
        return self._fits_when_empty[request]

    def place(self, request: Request) -> Placement | None:
        """Meet a required topology in the first domain that can. A preferred one is ignored."""
        label = request.topology.required if request.topology else None
        if not label:
            return self._place_among(self._gpus_free, request)
        domains: dict[str, dict[str, int]] = {}
        for name, node in self._nodes.items():
            if domain := dict(node.labels).get(label):
                domains.setdefault(domain, {})[name] = self._gpus_free[name]
        for gpus_free in domains.values():
            if placement := self._place_among(gpus_free, request):
                return placement
        return None

    def _place_among(self, gpus_free: Mapping[str, int], request: Request) -> Placement | None:
        """Give a lone task the fullest node that fits it, and a gang's tasks the emptiest."""
        tasks = largest_first(request)
        smallest = tasks[-1].gpus
        names = [name for name, gpus in gpus_free.items() if gpus >= smallest]
        if request.one_per_node and len(names) < len(tasks):
            return None
        names.sort(key=gpus_free.__getitem__, reverse=len(tasks) > 1)
        bindings: list[Binding] = []
        left: dict[str, Resources] = {}
        for task in tasks:
            for name in names:
                free = left.get(name) or self._free[name]
                models = self._models[name]
                devices = free.pick_devices(models, task, request.models or models)
                if devices is not None:
                    break
            else:
                return self._backtrack(gpus_free, request) if task != tasks[0] else None
            bindings.append(Binding(name, devices, task))
            if request.one_per_node:
                names.remove(name)
            else:
                left[name] = free.sub(bindings[-1])
        return tuple(bindings)

    def _backtrack(self, gpus_free: Mapping[str, int], request: Request) -> Placement | None:
        """A replay keeps each gang that the engine can place, so a baseline has to place it too."""
        if sum(gpus_free.values()) < request.gpus:
            return None
        cluster = self._empty_cluster
        for name in gpus_free:
            if name not in cluster.nodes:
                cluster.set_node(self._nodes[name])
        scenario = Scenario(cluster, request, frozenset(request.models or cluster.capacity))
        scenario.free = {cluster.nodes[name]: self._free[name] for name in gpus_free}
        found = any(Backtracking(scenario, list(scenario.free)).arrangements())
        return scenario.placement() if found else None
