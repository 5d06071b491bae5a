"""This module scores nodes so that a job goes where it leaves the most room for later jobs.

It tracks which shapes of task have been arriving. A node's *value* is how well it could serve more
of them. Each shape adds to the value in two ways, both weighted by how common the shape is: by the
GPUs that one such task could choose from, and by the copies of it that would fit.

Placing a task lowers a node's value, and that drop is the placement's *fragmentation*. The least
is best. So a 1-GPU job goes to a node that is partly used, which keeps an empty node free for an
8-GPU job.
"""

from functools import lru_cache

from giveway._engine.base.cache import Cache
from giveway._engine.cluster.node_info import FreeDevices, NodeClass, Preemptibility
from giveway._engine.cluster.resources import Resources
from giveway._model.resources import WHOLE, Request, Slice, Task

_SHAPES_SCORED = 64
_MOST_ARRIVALS_BETWEEN_REFRESHES = 256
_DECAY_AT_REFRESH = 0.9
_FORGOTTEN_BELOW = 0.05
_PENALTY_OF_A_FREE_DEVICE = 0.025
_MOST_SCORES_CACHED = 500_000


_Shape = tuple[Task, tuple[str, ...]]
"""The size of a task, with the GPU models that its job accepts."""

_Contribution = tuple[int, int, int, float, float]
"""What one shape adds to the value of some free devices, if CPUs and memory allow it.

It holds the shape's CPUs, its memory, the copies that the devices could take, the value of the
choice of GPUs, and the value of each copy. It is a bare tuple for speed.
"""


class Packing:
    """Packing learns the mix of arriving tasks, and scores node classes against it."""

    def __init__(self) -> None:
        self._seen: dict[_Shape, float] = {}
        """How often each shape has arrived, with older arrivals counting for less."""
        self._mix: list[tuple[_Shape, float]] = []
        """The commonest of `_seen`. It holds still between refreshes, so that scores can too."""
        self._arrivals = 0
        self._refresh_at = 1
        self._forget_scores()

    def __copy__(self) -> "Packing":
        """Copy what has been learned, without the caches, so that another thread may use it."""
        other = Packing()
        vars(other).update(vars(self))
        other._seen = dict(self._seen)
        other._forget_scores()
        return other

    def observe(self, request: Request) -> None:
        """Learn from a job that has arrived."""
        for task in request.tasks:
            if task.gpus:
                shape = (task.shape(), request.models)
                self._seen[shape] = self._seen.get(shape, 0) + 1
        self._arrivals += 1
        if self._arrivals >= self._refresh_at:
            self._refresh_mix()

    def _refresh_mix(self) -> None:
        self._refresh_at += min(self._arrivals, _MOST_ARRIVALS_BETWEEN_REFRESHES)
        self._mix = sorted(self._seen.items(), key=lambda item: -item[1])[:_SHAPES_SCORED]
        self._seen = {
            shape: count * _DECAY_AT_REFRESH
            for shape, count in self._seen.items()
            if count > _FORGOTTEN_BELOW
        }
        self._forget_scores()

    def fragmentation(
        self, task: Task, models: frozenset[str], preemptibility: Preemptibility
    ) -> dict[NodeClass, float | None]:
        """Return the score of placing the task on any node class: None where it does not fit."""
        if self._scores_cached > _MOST_SCORES_CACHED:
            self._forget_scores()
        return self._scores[task.shape() if task.constraints else task, models, preemptibility]

    def _forget_scores(self) -> None:
        self._scores_cached = 0
        arrivals = sum(count for _, count in self._mix)
        self._free_device_penalty = _PENALTY_OF_A_FREE_DEVICE * arrivals
        self._scores = Cache(self._scores_for)
        self._contributions = Cache(self._contributions_to)
        self._values = Cache(self._value_of)
        self._values_if_cleared = Cache(self._value_to_whole_node_jobs)

    def _scores_for(
        self, key: tuple[Task, frozenset[str], Preemptibility]
    ) -> dict[NodeClass, float | None]:
        task, models, preemptibility = key
        devices_only = Task(task.devices, task.share, slice=task.slice)

        def score(node: NodeClass) -> float | None:
            self._scores_cached += 1
            cpu_left = node.cpu - task.cpu
            memory_left = node.memory - task.memory
            if (task.cpu and cpu_left < 0) or (task.memory and memory_left < 0):
                return None
            devices_left = _devices_left(node.devices, devices_only, models)
            if devices_left is None:
                return None
            drop = self._values[node.devices, node.cpu, node.memory]
            drop -= self._values[devices_left, cpu_left, memory_left]
            if task.devices:
                # An emptier node may be needed by larger jobs than have come yet.
                drop += self._free_device_penalty * sum(free == WHOLE for _, free in node.devices)
                # A task that is harder to preempt than its neighbours makes it harder to clear.
                if preemptibility > node.preemptibility:
                    hardening = (preemptibility - node.preemptibility) / Preemptibility.NEVER
                    drop += hardening * self._values_if_cleared[node.size]
            return round(drop, 6)

        return Cache(score)

    def _contributions_to(self, devices: FreeDevices) -> list[_Contribution]:
        contributions = []
        most_free = max((free for _, free in devices), default=0)
        for (task, models), count in self._mix:
            if task.share > most_free:
                continue
            choice, copies = _room_for(devices, task.devices, task.share, task.slice, models)
            if copies:
                contributions.append((task.cpu, task.memory, copies, count * choice, count))
        return contributions

    def _value_of(self, key: tuple[FreeDevices, int, int]) -> float:
        devices, cpu_free, memory_free = key
        value = 0.0
        for cpu, memory, copies, value_of_choice, value_of_copy in self._contributions[devices]:
            if cpu and cpu * copies > cpu_free:
                copies = cpu_free // cpu
            if memory and memory * copies > memory_free:
                copies = memory_free // memory
            if copies > 0:
                value += value_of_choice + value_of_copy * copies
        return value

    def _value_to_whole_node_jobs(self, size: int) -> float:
        """Return the value that a node keeps for jobs that need all of it, while it can be cleared.

        Such a shape counts twice, as everywhere: one choice of GPUs, and one copy.
        """
        return sum(2 * count for (task, _), count in self._mix if task.gpus == size > WHOLE)


@lru_cache(maxsize=1 << 16)
def _devices_left(devices: FreeDevices, task: Task, wanted: frozenset[str]) -> FreeDevices | None:
    """Return what is free once the task has been placed, or None if it does not fit."""
    models = [kind.model if kind.slice == task.slice else None for kind, _ in devices]
    resources = Resources(tuple(free for _, free in devices), cpu=0, memory=0)
    picked = resources.pick_devices(models, task, wanted)
    if picked is None:
        return None
    left = [
        (kind, free - task.share if number in picked else free)
        for number, (kind, free) in enumerate(devices)
    ]
    return tuple(sorted((kind, free) for kind, free in left if free))


@lru_cache(maxsize=1 << 17)
def _room_for(
    devices: FreeDevices, count: int, share: int, part: Slice, models: tuple[str, ...]
) -> tuple[float, int]:
    """Return the GPUs that a task could choose from, in sizes of the task, and how many fit."""
    usable = [
        free
        for (model, device_slice), free in devices
        if free >= share and device_slice == part and (not models or model in models)
    ]
    if len(usable) < count:
        return 0, 0
    return sum(usable) / (count * share), sum(free // share for free in usable) // count
