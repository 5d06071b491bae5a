"""This module resolves a task's DeviceRequest into the slices and shares that would serve it.

For example, a request for 20 GiB becomes a quarter of an 80 GiB GPU, or a MIG slice of 2g.20gb.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from giveway._engine.cluster.resources import DeviceType
from giveway._model.resources import (
    UNPARTITIONED,
    WHOLE,
    Request,
    SharingMode,
    Slice,
    Task,
    share_holding,
)
from giveway._protocol.units import show_memory

Inventory = Mapping[DeviceType, int]
"""The fleet's types of device, each with the least memory that one of them is known to have."""

_MOST_VARIANTS = 64


def inventory_of(device_counts: Mapping[tuple[DeviceType, int], int]) -> Inventory:
    inventory: dict[DeviceType, int] = {}
    for (kind, memory), count in device_counts.items():
        if count and kind.slice.size:
            # A memory of 0 is unknown, and so is not the least.
            known = [amount for amount in (inventory.get(kind), memory) if amount]
            inventory[kind] = min(known, default=0)
    return inventory


def variants(request: Request, models: Collection[str], inventory: Inventory) -> list[Request]:
    """Return the request resolved in each way that these models allow, smallest first."""
    unresolved = list(dict.fromkeys(task for task in request.tasks if task.device_request))
    if not unresolved:
        return [request]
    choices = [list(dict.fromkeys(resolutions(task, models, inventory))) for task in unresolved]
    requests = []
    for choice in itertools.islice(itertools.product(*choices), _MOST_VARIANTS):
        resolved = dict(zip(unresolved, choice, strict=True))
        tasks = tuple(resolved.get(task, task) for task in request.tasks)
        requests.append(replace(request, tasks=tasks))
    return sorted(requests, key=lambda variant: variant.gpus)


def resolutions(task: Task, models: Collection[str], inventory: Inventory) -> Iterator[Task]:
    """Yield the task with each slice and share that would serve it: slices first, then a GPU."""
    wanted = task.device_request
    assert wanted is not None
    devices = [(kind.slice, memory) for kind, memory in inventory.items() if kind.model in models]

    for part, memory in sorted(devices, key=lambda device: (device[0].size, device[1])):
        if part != UNPARTITIONED and memory >= wanted.memory and _slice_serves(part, task):
            yield replace(task, share=part.size, slice=part)

    gpu_memory = min((memory for part, memory in devices if part == UNPARTITIONED), default=None)
    if gpu_memory is None or gpu_memory < wanted.memory:
        return
    if SharingMode.SHARE in wanted.modes:
        rounded_up = share_holding(wanted.memory, gpu_memory) if wanted.memory else 0
        yield replace(task, share=max(rounded_up, wanted.size, 1))
    elif SharingMode.WHOLE in wanted.modes:
        yield replace(task, share=WHOLE)


def _slice_serves(part: Slice, task: Task) -> bool:
    wanted = task.device_request
    assert wanted is not None
    if part.one_each and task.devices > 1:
        return False
    if part.resource and part.resource not in dict(task.extended):
        return False
    is_time_sliced = part.replicas != 1
    if is_time_sliced and SharingMode.REPLICA not in wanted.modes:
        return False
    if (part.profile or not is_time_sliced) and SharingMode.MIG not in wanted.modes:
        return False
    return wanted.is_met_by(part.size) and wanted.profile in ("", part.profile)


def falls_back_to_whole(request: Request) -> bool:
    """Say whether a resolved request gives a whole GPU to a task that a slice would have served."""
    return any(
        task.device_request
        and SharingMode.WHOLE in task.device_request.modes
        and task.slice == UNPARTITIONED
        for task in request.tasks
    )


def describe(inventory: Inventory) -> tuple[str, ...]:
    descriptions = []
    for kind, memory in sorted(inventory.items()):
        words = [
            kind.model or "unnamed GPUs",
            str(kind.slice),
            show_memory(memory) if memory else "",
        ]
        description = ", ".join(filter(None, words))
        if kind.slice.resource:
            description += f" as {kind.slice.resource}"
        descriptions.append(description)
    return tuple(descriptions)
