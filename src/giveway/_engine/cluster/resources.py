"""This module does the arithmetic of fitting tasks on one node."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from giveway._model.resources import WHOLE, Binding, Node, Request, Slice, Task

DeviceModels = Sequence[str | None]
"""The model of each of a node's devices, or None for one that the task in hand cannot use."""


class DeviceType(NamedTuple):
    """A DeviceType is a GPU model, and how much of such a GPU the device is."""

    model: str
    slice: Slice


DeviceTypes = Sequence[DeviceType | None]
"""The type of each of a node's devices, or None for one that takes no new work."""


class Resources(Struct, frozen=True, gc=False):
    """Resources are what is free on one node.

    An amount is negative where external jobs, or reservations, have over-committed it.
    """

    devices: tuple[int, ...]
    """The thousandths of a GPU that are free on each device."""
    cpu: int
    memory: int
    extended: Mapping[str, int] = MappingProxyType({})

    @classmethod
    def of(cls, node: Node) -> Resources:
        """Return what is free on the node when it is empty."""
        sizes = tuple(device.slice.size for device in node.devices)
        return cls(sizes, node.cpu, node.memory, dict(node.extended))

    def add(self, binding: Binding, times: int = 1) -> Resources:
        """Return what is free once the binding has been released."""
        task = binding.task
        devices = self.devices
        if binding.shares:
            for device, share in binding.shares_by_device():
                devices = _added_to(devices, (device,), times * share)
        else:
            devices = _added_to(devices, binding.devices, times * task.share)
        extended = self.extended
        if task.extended or binding.claimed:
            extended = dict(extended)
            consumed = (each.consumes for each in binding.claimed) if binding.claimed else ()
            for name, amount in itertools.chain(task.extended, *consumed):
                extended[name] = extended.get(name, 0) + times * amount
        cpu = self.cpu + times * task.cpu
        return Resources(devices, cpu, self.memory + times * task.memory, extended)

    def sub(self, binding: Binding) -> Resources:
        """Return what is free once the binding has been made."""
        return self.add(binding, -1)

    def min(self, other: Resources) -> Resources:
        """Return what is free in both."""
        pairs = zip(self.devices, other.devices, strict=True)
        devices = tuple([own if own < theirs else theirs for own, theirs in pairs])
        extended = {
            name: min(free, other.extended.get(name, 0)) for name, free in self.extended.items()
        }
        return Resources(
            devices, min(self.cpu, other.cpu), min(self.memory, other.memory), extended
        )

    def insufficient(self, task: Task) -> str | None:
        """Name a resource, other than devices, of which there is too little for the task."""
        if task.cpu and task.cpu > self.cpu:
            return "cpu"
        if task.memory and task.memory > self.memory:
            return "memory"
        for name, amount in task.extended:
            if amount > self.extended.get(name, 0):
                return name
        return None

    def can_hold(self, binding: Binding) -> bool:
        if binding.claimed:
            left = self.sub(binding)
            amounts = [left.devices[device] for device in binding.devices]
            amounts += [
                left.extended[name] for each in binding.claimed for name, _ in each.consumes
            ]
            return min(amounts, default=0) >= 0 and not self.insufficient(binding.task)
        for device in binding.devices:
            if self.devices[device] < binding.task.share:
                return False
        return not self.insufficient(binding.task)

    def pick_devices(
        self,
        models: DeviceModels,
        task: Task,
        wanted: Container[str],
        free_sooner: Resources | None = None,
    ) -> tuple[int, ...] | None:
        """Choose devices of the wanted models for the task, or return None if it does not fit.

        Those that are also free in `free_sooner` come first, and then the fullest.
        """
        share = task.share
        if (share == WHOLE and self.devices.count(WHOLE) < task.devices) or self.insufficient(task):
            return None
        first_will_do = share == WHOLE and free_sooner is None
        usable = []
        for device, free in enumerate(self.devices):
            if free >= share and models[device] in wanted:
                usable.append(device)
                if first_will_do and len(usable) == task.devices:
                    return tuple(usable)
        if len(usable) < task.devices:
            return None
        if share < WHOLE:
            usable.sort(key=self.devices.__getitem__)
        if free_sooner is not None:
            usable.sort(key=lambda device: free_sooner.devices[device] < share)
        return tuple(sorted(usable[: task.devices]))


@lru_cache(maxsize=4096)
def _added_to(free: tuple[int, ...], devices: tuple[int, ...], amount: int) -> tuple[int, ...]:
    amounts = list(free)
    for device in devices:
        amounts[device] += amount
    return tuple(amounts)


def largest_first(request: Request) -> list[Task]:
    return sorted(request.tasks, key=lambda task: (task.gpus, task.cpu, task.memory), reverse=True)
