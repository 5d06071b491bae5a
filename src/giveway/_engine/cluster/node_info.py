"""This module keeps the account of one node: who is on it, and what is left."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from enum import IntEnum
from functools import lru_cache

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.reservation import Reservation
from giveway._engine.cluster.claims import ClaimSearch
from giveway._engine.cluster.identities import with_claimed
from giveway._engine.cluster.links import best_connected
from giveway._engine.cluster.node_filter import NodeFilter
from giveway._engine.cluster.resources import DeviceModels, DeviceType, DeviceTypes, Resources
from giveway._model.job import Job
from giveway._model.resources import WHOLE, Binding, DeviceState, Node, Slice, Task

_MOST_CLASSES_CACHED = 2048


FreeDevices = tuple[tuple[DeviceType, int], ...]
"""Devices, or types of device, each with the thousandths of a GPU that are free on it."""


class Preemptibility(IntEnum):
    """Preemptibility says how hard it would be to get a job off its node."""

    CHEAP = 0
    """It loses no work."""
    COSTLY = 1
    NEVER = 2
    """It may not be preempted, or it would not come back."""


# Before Python 3.12, naming a member of an enum takes as long as a call.
CHEAP, COSTLY, NEVER = Preemptibility


def preemptibility_of(job: Job, protected: bool) -> Preemptibility:
    if protected or not job.preemptible or not job.comes_back:
        return NEVER
    return CHEAP if job.checkpointing.on_notice or job.replica_of else COSTLY


class NodeClass(Struct, frozen=True, cache_hash=True, gc=False):
    """A NodeClass is all that packing sees of a node, so it scores only one node of each class."""

    devices: FreeDevices
    """The open devices that have something free."""
    cpu: int
    memory: int
    size: int
    """The thousandths of a GPU that the node has in all."""
    preemptibility: Preemptibility
    """That of the job on it that is the hardest to preempt."""
    empty: bool

    # These sum up `devices`.
    most_free_on_a_device: int
    whole_devices: int
    gpus: int
    gpus_by_type: FreeDevices


@lru_cache(maxsize=1 << 14)
def _node_class(
    devices: FreeDevices, cpu: int, memory: int, size: int, hardest: Preemptibility, empty: bool
) -> NodeClass:
    """Equal classes are mostly one object, which a dict finds without comparing their fields."""
    by_type: Counter[DeviceType] = Counter()
    for kind, amount in devices:
        by_type[kind] += amount
    amounts = [amount for _, amount in devices]
    sums = (max(amounts, default=0), amounts.count(WHOLE), sum(amounts), tuple(by_type.items()))
    return NodeClass(devices, cpu, memory, size, hardest, empty, *sums)


class NodeInfo:
    """A NodeInfo is a node with its accounts. Only Cluster and its FreeIndex change one."""

    def __init__(self, spec: Node, serial: int) -> None:
        self.serial = serial
        """A small number that no other node has. It indexes arrays, and breaks ties."""
        self.planned_jobs: dict[JobInfo, list[Binding]] = {}
        """The jobs that will be here once all decisions have been carried out."""
        self.allocated_jobs: dict[JobInfo, list[Binding]] = {}
        """The jobs that are here now."""
        self.stopping_tasks = 0
        """How many tasks are allocated here and not planned."""
        self.reservations: dict[Reservation, list[Binding]] = {}
        """What is set aside here for starving jobs."""
        self.vacated_at: dict[int, float] = {}
        """When a job last left each device."""
        self.tasks_by_preemptibility = [0] * len(Preemptibility)
        """How many planned tasks with GPUs are CHEAP, COSTLY and NEVER."""

        # FreeIndex works these out, and files the node under them.
        self.node_class: NodeClass
        self.gpus_free = 0
        """The thousandths of a GPU that a job could start on at once."""
        self.gpus_free_as_planned = 0
        """Those that will be free once every stopping job has gone."""

        self.set_spec(spec)

    def set_spec(self, spec: Node) -> None:
        self.spec = spec
        self.node_filter = NodeFilter(spec)
        self.labels = self.node_filter.labels
        self.taints = sum(not taint.only_discourages for taint in spec.taints)
        self.is_in_service = not (
            spec.unschedulable or any(each.is_an_outage for each in spec.taints)
        )
        """Whether it takes new work at all, from jobs with no special tolerations."""
        self.models = frozenset(device.model for device in spec.devices)
        self.open_types = tuple(
            DeviceType(device.model, device.slice) if device.state is DeviceState.OPEN else None
            for device in spec.devices
        )
        """The type of each device, or None for one that takes no new work."""
        self.numbers = {device.id: n for n, device in enumerate(spec.devices) if device.id}
        """The index of each device that has an identity."""
        self.capacity = Resources.of(spec)
        """What is free on it when it is empty."""
        self.size = sum(self.capacity.devices)
        """Its GPUs, in thousandths."""
        self.free_as_planned = self._capacity_less(self.planned_jobs)
        """What the planned jobs leave."""
        self.free_as_allocated = self._capacity_less(self.allocated_jobs)
        """What the allocated jobs leave."""
        self.free = self.free_as_allocated.min(self.free_as_planned)
        """What a job could take and start on at once: free now, and promised to nobody."""
        self._models_by_slice: dict[Slice, DeviceModels] = {}
        self._classes = _class_cache_for(self.open_types, self.capacity.devices)

    def _capacity_less(self, jobs: dict[JobInfo, list[Binding]]) -> Resources:
        free = self.capacity
        for bindings in jobs.values():
            for binding in bindings:
                free = free.sub(binding)
        return free

    def without_jobs(self, free: Resources, jobs: Iterable[JobInfo]) -> Resources:
        """Return what would be free if these planned jobs left."""
        for job in jobs:
            for binding in self.planned_jobs[job]:
                free = free.add(binding)
        return free

    def with_job(self, free: Resources, job: JobInfo) -> Resources:
        """Undo `without_jobs` for one job."""
        for binding in self.planned_jobs[job]:
            free = free.sub(binding)
        return free

    def less_reservations(self, free: Resources, honoured: Container[Reservation]) -> Resources:
        """Return what is left of `free` for a job that has to honour these reservations."""
        for reservation, bindings in self.reservations.items():
            if reservation in honoured:
                for binding in bindings:
                    free = free.sub(binding)
        return free

    def gpus_of(self, job: JobInfo) -> int:
        """Return how much of a planned job is on this node."""
        if len(job.placement) == 1:
            return job.gpus
        return sum([binding.task.gpus for binding in self.planned_jobs[job]])

    def models_for(self, task: Task) -> DeviceModels:
        """Return the model of each device that is open and is the slice that the task needs."""
        models = self._models_by_slice.get(task.slice)
        if models is None:
            models = self._models_by_slice[task.slice] = models_among(self.open_types, task)
        return models

    def binding_for(
        self,
        free: Resources,
        task: Task,
        wanted: frozenset[str],
        free_sooner: Resources | None = None,
    ) -> Binding | None:
        """Choose the best devices for a task, or return None if it does not fit."""
        if task.claims:
            return next(iter(self.bindings_with_claims(free, [task], wanted, free_sooner)), None)
        return self._plain_binding(free, task, wanted, free_sooner)

    def bindings_with_claims(
        self,
        free: Resources,
        tasks: Sequence[Task],
        wanted: frozenset[str],
        free_sooner: Resources | None = None,
        *,
        any_of: DeviceTypes | None = None,
    ) -> list[Binding]:
        """Choose devices for tasks of which some have claims, or return none.

        With `any_of`, the devices count as having those types, and the first choice found will do.
        """
        bindings = []
        for task in tasks:
            binding: Binding | None = Binding(self.spec.name, (), task)
            if task.claims and task.claims.gpu_count:
                binding = None if free.insufficient(task) else binding
            elif any_of is None:
                binding = self._plain_binding(free, task, wanted, free_sooner)
            else:
                devices = free.pick_devices(models_among(any_of, task), task, wanted)
                binding = None if devices is None else Binding(self.spec.name, devices, task)
            if binding is None:
                return []
            bindings.append(binding)
            if len(tasks) > 1:
                free = free.sub(binding)
        types = self.open_types if any_of is None else any_of
        search = ClaimSearch(self.spec, self.numbers, types, free, wanted, free_sooner)
        claimed = search.devices_for(tasks, best=any_of is None)
        if claimed is None:
            return []
        return [with_claimed(*pair, self.numbers) for pair in zip(bindings, claimed, strict=True)]

    def still_offers(self, binding: Binding) -> bool:
        """Say whether the devices that were chosen for a task's claims would serve them now."""
        claims = binding.task.claims
        offered = {
            (choice.name, offer.device, offer.share, offer.consumes)
            for choice in (claims.choices if claims else ())
            for offer in self.spec.offers.get(choice.key, ())
        }
        chosen = {(each.choice, each.device, each.share, each.consumes) for each in binding.claimed}
        of_all = (
            {choice.name for choice in claims.choices if choice.count is None} if claims else ()
        )
        return chosen <= offered and all(each in chosen for each in offered if each[0] in of_all)

    def _plain_binding(
        self, free: Resources, task: Task, wanted: frozenset[str], free_sooner: Resources | None
    ) -> Binding | None:
        """Choose devices as Resources.pick_devices does, and the best connected among equals."""
        models = self.models_for(task)
        devices = free.pick_devices(models, task, wanted, free_sooner)
        if devices is None:
            return None
        if devices and self.spec.links:

            def score(device: int) -> tuple[int, bool]:
                busy_now = free_sooner is not None and free_sooner.devices[device] < task.share
                return free.devices[device], busy_now

            # Links decide only among devices that are otherwise as good as those picked.
            picked = set(map(score, devices))
            if len(picked) == 1 or task.share == WHOLE:
                as_good = [
                    device
                    for device, model in enumerate(models)
                    if model in wanted and score(device) in picked
                ]
                devices = best_connected(self.spec.links, as_good, task.devices)
        return Binding(self.spec.name, devices, task)

    def open_devices(self, free: Resources) -> list[tuple[DeviceType, int]]:
        """Return the type of each open device that has something free, and how much."""
        pairs = zip(self.open_types, free.devices, strict=True)
        return [(kind, amount) for kind, amount in pairs if amount > 0 and kind is not None]

    def class_with(self, free: Resources) -> NodeClass:
        """Return the class that the node would be in with these resources free."""
        if self.tasks_by_preemptibility[NEVER]:
            hardest = NEVER
        elif self.tasks_by_preemptibility[COSTLY]:
            hardest = COSTLY
        else:
            hardest = CHEAP
        key = (free.devices, free.cpu, free.memory, hardest)
        node_class = self._classes.get(key)
        if node_class is None:
            if len(self._classes) > _MOST_CLASSES_CACHED:
                self._classes.clear()
            devices = tuple(sorted(self.open_devices(free)))
            empty = self.size > 0 and free.devices == self.capacity.devices
            node_class = _node_class(devices, free.cpu, free.memory, self.size, hardest, empty)
            self._classes[key] = node_class
        return node_class


def models_among(types: DeviceTypes, task: Task) -> DeviceModels:
    """Return the model of each device that has a type, and is the slice that the task needs."""
    return tuple(kind.model if kind and kind.slice == task.slice else None for kind in types)


@lru_cache(maxsize=64)
def _class_cache_for(
    open_types: tuple[DeviceType | None, ...], sizes: tuple[int, ...]
) -> dict[tuple[object, ...], NodeClass]:
    """Return a cache that all nodes with the same devices share."""
    return {}
