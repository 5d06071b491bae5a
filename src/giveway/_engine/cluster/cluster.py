"""This module keeps the account of the whole fleet."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import Reservation
from giveway._engine.cluster.affinity_index import AffinityIndex
from giveway._engine.cluster.free_index import FreeIndex
from giveway._engine.cluster.identities import as_claimed, in_known_order, links_in_order
from giveway._engine.cluster.node_info import NodeInfo, preemptibility_of
from giveway._engine.cluster.resources import DeviceType, Resources
from giveway._model.resources import (
    ALL_MODELS,
    Amounts,
    Binding,
    DeviceState,
    Node,
    Placement,
    Request,
    add_amounts,
)


class Cluster:
    """The Cluster holds every node, and which jobs are planned and allocated on each."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeInfo] = {}
        """By name."""
        self.by_serial: dict[int, NodeInfo] = {}
        self.free = FreeIndex()
        """The same nodes, by what is free on them."""
        self.planned_tasks = AffinityIndex()
        """The planned tasks that have constraints, by their labels."""
        self.allocated_tasks = AffinityIndex()
        """The same for the allocated tasks."""
        self.capacity: Amounts = {ALL_MODELS: 0}
        """The thousandths of a GPU that the fleet has, by model and in all."""
        self.open_capacity: Amounts = {}
        """The capacity without the devices that are drained or have failed."""
        self.device_counts: Counter[tuple[DeviceType, int]] = Counter()
        """How many devices there are, by type and memory."""
        self.known_not_to_fit: set[tuple[Request, frozenset[str]]] = set()
        """The requests that have failed to fit on these models since anything last came free."""
        self.changes = 0
        """It grows whenever a job enters the plan or leaves it."""
        self._domains: dict[str, dict[str, list[NodeInfo]]] = {}
        """A cache of `domains`."""
        self._unused_serials: list[int] = []

    # Nodes.

    def set_node(self, spec: Node) -> None:
        self._domains.clear()
        self.known_not_to_fit.clear()
        node = self.nodes.get(spec.name)
        if node is None:
            serial = self._unused_serials.pop() if self._unused_serials else len(self.nodes)
            node = self.nodes[spec.name] = self.by_serial[serial] = NodeInfo(spec, serial)
        else:
            self._count_devices(node, -1)
            self.free.remove(node)
            jobs = [*node.planned_jobs.values(), *node.allocated_jobs.values()]
            jobs += node.reservations.values()
            held = {number for bindings in jobs for each in bindings for number in each.devices}
            devices = in_known_order(node.spec.devices, spec.devices, held)
            node.set_spec(replace(spec, devices=devices, links=links_in_order(spec, devices)))
        self._count_devices(node, +1)
        self.free.add(node)

    def remove_node(self, name: str) -> None:
        self._domains.clear()
        node = self.nodes.pop(name)
        del self.by_serial[node.serial]
        self._unused_serials.append(node.serial)
        assert not node.allocated_jobs, f"{name} still has jobs"
        self._count_devices(node, -1)
        self.free.remove(node)

    def _count_devices(self, node: NodeInfo, change: int) -> None:
        for device in node.spec.devices:
            self.device_counts[DeviceType(device.model, device.slice), device.memory] += change
            amounts = {ALL_MODELS: device.slice.size, device.model: device.slice.size}
            add_amounts(self.capacity, amounts, change)
            if device.state is DeviceState.OPEN:
                add_amounts(self.open_capacity, amounts, change)

    def domains(self, label: str) -> dict[str, list[NodeInfo]]:
        """Return the nodes that have a label, by its value."""
        if label not in self._domains:
            by_value = self._domains[label] = {}
            for node in self.nodes.values():
                if label in node.labels:
                    by_value.setdefault(node.labels[label], []).append(node)
        return self._domains[label]

    # Jobs and reservations.

    def count_planned(self, job: JobInfo, change: int) -> None:
        """Enter a job in the planned account of its nodes with +1, or take it out with -1."""
        if change < 0:
            self.known_not_to_fit.clear()
        self.changes += 1
        preemptibility = preemptibility_of(job.spec, job.protected or job.external)
        for binding in job.placement:
            node = self.nodes[binding.node]
            _list_binding(node.planned_jobs, job, binding, change)
            if job in node.allocated_jobs:
                node.stopping_tasks -= change
            node.free_as_planned = node.free_as_planned.add(binding, -change)
            if binding.devices:
                node.tasks_by_preemptibility[preemptibility] += change
            if binding.task.constraints:
                self.planned_tasks.count(node, binding.task.constraints, change)
            self.free.refile(node)

    def count_allocated(self, job: JobInfo, change: int) -> None:
        """Do the same in the allocated account."""
        if change < 0:
            self.known_not_to_fit.clear()
        for binding in job.placement:
            node = self.nodes[binding.node]
            _list_binding(node.allocated_jobs, job, binding, change)
            node.free_as_allocated = node.free_as_allocated.add(binding, -change)
            if binding.task.constraints:
                self.allocated_tasks.count(node, binding.task.constraints, change)
            if job not in node.planned_jobs:
                node.stopping_tasks += change
            elif not node.stopping_tasks:
                continue  # It has its place in the plan, so what is free stays the same.
            self.free.refile(node)

    def count_reservation(self, reservation: Reservation, change: int) -> None:
        for binding in reservation.placement:
            node = self.nodes[binding.node]
            _list_binding(node.reservations, reservation, binding, change)
            self.free.refile(node)

    # Questions about a placement.

    def usage_of(self, placement: Placement) -> Amounts:
        """Return what a placement is charged as, by model and in all."""
        usage = {ALL_MODELS: 0}
        for binding in placement:
            devices = self.nodes[binding.node].spec.devices
            usage[ALL_MODELS] += binding.task.gpus
            for number, share in binding.shares_by_device():
                model = devices[number].model
                usage[model] = usage.get(model, 0) + share
        return usage

    def has_room_for(self, placement: Placement, *, as_allocated: bool) -> bool:
        """Say whether it fits in one of the two accounts, even on devices that are not open."""
        left: dict[NodeInfo, Resources] = {}
        for binding in placement:
            node = self.nodes[binding.node]
            free = left.get(node, node.free_as_allocated if as_allocated else node.free_as_planned)
            if not free.can_hold(binding):
                return False
            if len(placement) > 1:
                left[node] = free.sub(binding)
        return True

    def is_open(self, placement: Placement) -> bool:
        """Say whether all of its devices take new work."""
        for binding in placement:
            node = self.nodes[binding.node]
            if not all(map(node.open_types.__getitem__, binding.devices)):
                return False
            if binding.task.claims and not node.still_offers(binding):
                return False
        return True

    def with_device_numbers(
        self, placement: Placement, tie_break: Callable[[str, int], int] | None, *, stopping: bool
    ) -> Placement:
        """Find a running job's devices by their ids, or guess if its driver knows only its nodes.

        Among devices that are equally likely, those for which `tie_break` gives the least go first.
        """
        bindings = []
        taken: dict[NodeInfo, set[int]] = {}
        for binding in placement:
            if binding.claimed or binding.task.claims:
                node = self.nodes[binding.node]
                binding = as_claimed(binding, node.spec.devices, node.numbers)
            if binding.task.devices and not binding.devices:
                node = self.nodes[binding.node]
                used = taken.setdefault(node, set())
                devices = _likeliest_devices(node, binding, used, tie_break, stopping)
                binding = replace(binding, devices=devices)
                used.update(devices)
            bindings.append(binding)
        return tuple(bindings)


def _list_binding(
    held: dict[Any, list[Binding]], by: object, binding: Binding, change: int
) -> None:
    if change > 0:
        held.setdefault(by, []).append(binding)
    else:
        held.pop(by, None)


def _likeliest_devices(
    node: NodeInfo,
    binding: Binding,
    taken: set[int],
    tie_break: Callable[[str, int], int] | None,
    stopping: bool,
) -> tuple[int, ...]:
    """Choose the devices that disturb nominated jobs the least."""
    task = binding.task
    models = node.models_for(task)

    def unlikeliness(device: int) -> tuple[bool, int, int, bool, int]:
        # A stopping job is most likely a victim, so its devices are those promised to another.
        free_as_planned = node.free_as_planned.devices[device]
        return (
            device in taken,
            -node.free_as_allocated.devices[device],
            free_as_planned if stopping else -free_as_planned,
            not models[device],
            tie_break(binding.node, device) if tie_break else 0,
        )

    alike = [n for n, device in enumerate(node.spec.devices) if device.slice == task.slice]
    return tuple(sorted(sorted(alike, key=unlikeliness)[: task.devices]))
