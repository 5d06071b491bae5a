"""This module supposes that some jobs have gone and one has come, while nothing real is changed.

Every what-if is a Scenario: on the empty fleet, on free GPUs, for a move, and with victims.

    start = scenario.checkpoint()
    scenario.evict(job)
    scenario.place(node, task)
    scenario.rollback(start)
"""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import Any

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import Reservation
from giveway._engine.cluster.affinity_index import AffinityIndex
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import DeviceModels, DeviceTypes, Resources
from giveway._engine.placement.affinity import InterPodAffinity
from giveway._engine.placement.constraint import Constraint, NodeSelectors
from giveway._engine.placement.device_filter import DeviceFilter
from giveway._engine.placement.topology import Region
from giveway._model.resources import Binding, Placement, Request, Task

_MOST_WAYS_TO_SHARE = 64


class Scenario:
    """A Scenario holds its differences from the cluster. It starts from the GPUs that are free."""

    region: Region = None
    on_nodes: tuple[Constraint, ...] = (NodeSelectors(),)
    on_tasks: tuple[Constraint, ...] = ()
    on_jobs: tuple[Constraint, ...] = ()
    """The constraints, by what they watch, so that each is asked only what it could answer."""
    reaches_other_nodes = False

    def __init__(
        self,
        cluster: Cluster,
        request: Request,
        models: frozenset[str],
        reservations: Container[Reservation] = (),
        devices: DeviceFilter | None = None,
    ) -> None:
        """The request may use only these models and devices, and none that is reserved."""
        self.cluster = cluster
        self.request = request
        self.models = models
        self.reservations = reservations
        self.devices = devices
        if devices:
            self.require(devices)
        self.victims: dict[JobInfo, None] = {}
        self.destinations: dict[JobInfo, Binding] = {}
        """Where a job starts again if it is evicted. Such a victim is only moved."""
        self.placed: list[tuple[NodeInfo, Task]] = []
        """The request's tasks that have a node, in an order in which each passed the filters."""
        self.tasks_on: dict[NodeInfo, list[Task]] = {}
        """The same by node. They are not taken from `free`, as their devices are chosen last."""
        self.free: dict[NodeInfo, Resources] = {}
        """What would be free on each node that has been looked at."""
        # These are plain functions, since a bound method would make a cycle of references.
        self._undo: list[tuple[Callable[..., None], Any, Any]] = []
        for task in request.tasks:
            if task.constraints and (neighbours := self._neighbours()):
                affinity = InterPodAffinity(cluster, request, neighbours)
                if affinity.applies:
                    self.require(affinity)
                break

    def require(self, constraint: Constraint) -> None:
        self.reaches_other_nodes |= constraint.reaches_other_nodes
        if constraint.watches == "nodes":
            self.on_nodes += (constraint,)
        elif constraint.watches == "tasks":
            self.on_tasks += (constraint,)
        else:
            self.on_jobs += (constraint,)

    # What it starts from.

    def _neighbours(self) -> Sequence[AffinityIndex]:
        return self.cluster.planned_tasks, self.cluster.allocated_tasks

    def _free_at_first(self, node: NodeInfo) -> Resources:
        return node.free

    def _models_on(self, node: NodeInfo, task: Task) -> DeviceModels:
        return node.models_for(task)

    def _types_on(self, node: NodeInfo) -> DeviceTypes:
        return node.open_types

    # Changes.

    def checkpoint(self) -> int:
        return len(self._undo)

    def rollback(self, checkpoint: int = 0) -> None:
        while len(self._undo) > checkpoint:
            undo, first, second = self._undo.pop()
            undo(self, first, second)

    def evict(self, job: JobInfo, times: int = 1) -> None:
        """Suppose that a job has gone. With -1, it is back."""
        self._count_victim(job, times)
        self._undo.append((Scenario._count_victim, job, -times))

    def place(self, node: NodeInfo, task: Task) -> None:
        self.placed.append((node, task))
        self.tasks_on.setdefault(node, []).append(task)
        for constraint in self.on_tasks:
            constraint.add_task(node, task)
        self._undo.append((Scenario._unplace, node, task))

    def shift(self, node: NodeInfo, unused: NodeInfo) -> None:
        """Move one node's tasks to another. No constraint may be watching tasks."""
        self._shift(node, unused)
        self._undo.append((Scenario._shift, unused, node))

    def _count_victim(self, job: JobInfo, times: int) -> None:
        if times > 0:
            self.victims[job] = None
        else:
            del self.victims[job]
        for binding in job.placement:
            node = self.cluster.nodes[binding.node]
            self.free[node] = self.free_on(node).add(binding, times)
        self._count_tasks_of([job], -times)
        if destination := self.destinations.get(job):
            node = self.cluster.nodes[destination.node]
            self.free[node] = self.free_on(node).add(destination, -times)
        for constraint in self.on_jobs:
            constraint.remove_job(job, times, moves=destination is not None)

    def _count_tasks_of(self, jobs: Iterable[JobInfo], times: int) -> None:
        for constraint in self.on_tasks:
            for job in jobs:
                for binding in job.placement:
                    constraint.add_task(self.cluster.nodes[binding.node], binding.task, times)

    def _unplace(self, node: NodeInfo, task: Task) -> None:
        self.placed.pop()
        self.tasks_on[node].pop()
        if not self.tasks_on[node]:
            del self.tasks_on[node]
        for constraint in self.on_tasks:
            constraint.add_task(node, task, -1)

    def _shift(self, node: NodeInfo, unused: NodeInfo) -> None:
        self.tasks_on[unused] = self.tasks_on.pop(node)

    # Questions.

    def nodes_of(self, job: JobInfo) -> Iterator[NodeInfo]:
        return (self.cluster.nodes[binding.node] for binding in job.placement)

    def free_on(self, node: NodeInfo) -> Resources:
        free = self.free.get(node)
        if free is None:
            free = self._free_at_first(node)
            if node.reservations or self.devices:
                free = self.less_what_is_set_aside(node, free)
            self.free[node] = free
        return free

    def less_what_is_set_aside(self, node: NodeInfo, free: Resources) -> Resources:
        free = node.less_reservations(free, self.reservations)
        return self.devices.less_closed(node, free) if self.devices else free

    def may_use(self, node: NodeInfo, task: Task) -> bool:
        """Say whether the task could run on the node, if enough jobs left it."""
        if self.request.one_per_node and node in self.tasks_on:
            return False
        if task.devices and self.region is not None and node not in self.region:
            return False
        return _passes(self.on_nodes, node, task)

    def suits(self, node: NodeInfo, task: Task, gone: Iterable[JobInfo] = ()) -> bool:
        """Say whether the tasks around the node allow this one, once the `gone` jobs have left."""
        if not self.on_tasks:
            return True
        self._count_tasks_of(gone, -1)
        passes = _passes(self.on_tasks, node, task)
        self._count_tasks_of(gone, +1)
        return passes

    def still_suits(self) -> bool:
        """Say whether each task would pass the filters, were they all placed again."""
        objections = 0
        for constraint in self.on_tasks:
            for node, task in self.placed:
                constraint.add_task(node, task, -1)
            for node, task in self.placed:
                objections += constraint.filter(node, task) is not None
                constraint.add_task(node, task)
        return not objections

    def view_of(self, node: NodeInfo, tasks: Iterable[Task]) -> Hashable:
        """Return all that tells the node from another which these tasks may use too."""
        if node.spec.offers and any(task.claims for task in tasks):
            return node
        free = self.free_on(node)
        models = [tuple(self._models_on(node, task)) for task in tasks]
        views = [constraint.view_of(node) for constraint in self.on_tasks]
        return free.devices, free.cpu, free.memory, *free.extended.items(), *models, *views

    def score(self, node: NodeInfo, task: Task) -> int | None:
        """Return the task's penalty on a node of the region, or None if it may not run there."""
        if node in self.tasks_on and self.request.one_per_node:
            return None
        penalty = 0
        for constraint in self.on_nodes + self.on_tasks:
            if constraint.filter(node, task):
                return None
            if task.constraints:
                penalty += constraint.score(node, task)
        return penalty

    def fits(self, node: NodeInfo, free: Resources, tasks: Sequence[Task]) -> bool:
        """Say whether `free` holds all of these tasks at once."""
        if len(tasks) > 1 or tasks[0].claims:
            return bool(self._pack(node, free, tasks))
        [task] = tasks
        return free.pick_devices(self._models_on(node, task), task, self.models) is not None

    def _pack(self, node: NodeInfo, free: Resources, tasks: Sequence[Task]) -> list[Binding]:
        """Choose devices for several tasks, or return none. Shares are tried in many ways."""
        if any(task.claims for task in tasks):
            return node.bindings_with_claims(free, tasks, self.models, any_of=self._types_on(node))
        ways: list[tuple[Resources, list[Binding]]] = [(free, [])]
        are_equal = len(set(tasks)) == 1 and tasks[0].devices == 1
        is_simple = are_equal or all(task.share == task.slice.size for task in tasks)
        most = 1 if is_simple else _MOST_WAYS_TO_SHARE
        for task in tasks:
            models = self._models_on(node, task)
            following = {}
            for left, bindings in ways:
                usable = [
                    device
                    for device, amount in enumerate(left.devices)
                    if amount >= task.share and models[device] in self.models
                ]
                choices = () if left.insufficient(task) else combinations(usable, task.devices)
                for devices in islice(choices, most):
                    binding = Binding(node.spec.name, devices, task)
                    after = left.sub(binding)
                    following[tuple(sorted(after.devices))] = after, [*bindings, binding]
            # Those that fill some devices the most come first.
            ways = [following[key] for key in sorted(following)[:most]]
        return ways[0][1] if ways else []

    def accepts(
        self, node: NodeInfo, tasks: Sequence[Task], free: Resources, gone: Iterable[JobInfo] = ()
    ) -> bool:
        """Say whether the node takes the last of these tasks, once the `gone` jobs leave `free`."""
        return self.fits(node, free, tasks) and self.suits(node, tasks[-1], gone)

    def bindings(self, node: NodeInfo, free: Resources, tasks: Sequence[Task]) -> list[Binding]:
        """Choose devices for tasks that fit on one node, preferring those that are already free."""
        bindings = []
        left = free
        for task in tasks:
            binding = node.binding_for(left, task, self.models, node.free_as_allocated)
            if binding is None:
                return self._pack(node, free, tasks)
            bindings.append(binding)
            left = left.sub(binding)
        return bindings

    def placement(self) -> Placement:
        by_node = {
            node: self.bindings(node, self.free_on(node), tasks)
            for node, tasks in self.tasks_on.items()
        }
        if self.on_tasks:  # Only in this order need they pass the filters.
            return tuple(by_node[node].pop(0) for node, _ in self.placed)
        return tuple(chain(*by_node.values()))


def _passes(constraints: Iterable[Constraint], node: NodeInfo, task: Task) -> bool:
    for constraint in constraints:  # noqa: SIM110 - a generator would double the cost of this.
        if constraint.filter(node, task):
            return False
    return True
