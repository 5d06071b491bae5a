"""This module ties devices' identities to the indexes by which the engine knows them."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from giveway._model.claims import ClaimedDevice, DeviceOffer, DeviceSize, Resolution
from giveway._model.resources import (
    UNPARTITIONED,
    WHOLE,
    Binding,
    Device,
    DeviceState,
    Links,
    Node,
    Slice,
    Task,
)

_NO_DEVICE = Slice(0)


class Part(NamedTuple):
    """A Part is what a claim takes of one of a node's devices, with the slice that this is."""

    size: DeviceSize
    of: Slice


def part_taken(device: Device, taken: DeviceOffer | ClaimedDevice) -> Part:
    is_exclusive = taken.share == device.slice.size
    return Part(DeviceSize(taken.share, is_exclusive, taken.profile), device.slice)


def in_known_order(
    known: Sequence[Device], devices: Sequence[Device], held: Container[int]
) -> tuple[Device, ...]:
    """Return a node's new devices, each at the index that it had, since jobs hold them by that.

    One that has vanished counts as failed. If it has an identity and is not `held`, it is known to
    be of no concern to any job, and leaves an empty place for the next new device.
    """
    if not any(device.id for device in (*known, *devices)):
        is_cut_anew = any(old.slice != new.slice for old, new in zip(known, devices, strict=False))
        if is_cut_anew and not any(number in held for number in range(len(devices), len(known))):
            return tuple(devices)  # Its cards have another layout, with fewer slices.
        failed = (replace(device, state=DeviceState.FAILED) for device in known[len(devices) :])
        return (*devices, *failed)

    by_id = {device.id: device for device in devices if device.id}
    unnamed = [device for device in reversed(devices) if not device.id]
    places: list[Device] = []
    for number, old in enumerate(known):
        if old.id in by_id:
            places.append(by_id.pop(old.id))
        elif unnamed and not old.id and old.slice.size:
            places.append(unnamed.pop())
        elif number in held:
            places.append(replace(old, state=DeviceState.FAILED))
        else:
            places.append(Device(old.model, DeviceState.FAILED, slice=_NO_DEVICE))
    new = [*unnamed, *reversed(by_id.values())]
    filled = [new.pop() if new and not each.slice.size else each for each in places]
    return (*filled, *reversed(new))


def links_in_order(node: Node, devices: Sequence[Device]) -> Links:
    """Return a node's links as they are between its devices in another order."""
    stated = {device.id: number for number, device in enumerate(node.devices) if device.id}
    if not (stated and node.links):
        return node.links
    numbers = [stated.get(device.id) for device in devices]
    return tuple(
        tuple(0 if one is None or other is None else node.links[one][other] for other in numbers)
        for one in numbers
    )


def with_claimed(
    binding: Binding, claimed: tuple[ClaimedDevice, ...], numbers: Mapping[str, int]
) -> Binding:
    """Return a binding that has these devices. `numbers` has the node's GPUs by id."""
    shares: Counter[int] = Counter()
    for each in claimed:
        if each.gpu in numbers:
            shares[numbers[each.gpu]] += each.share
    if not shares:
        return replace(binding, claimed=claimed)
    devices, amounts = zip(*sorted(shares.items()), strict=True)
    is_even = set(amounts) == {binding.task.share}
    return Binding(binding.node, devices, binding.task, claimed, () if is_even else amounts)


def as_claimed(binding: Binding, devices: Sequence[Device], numbers: Mapping[str, int]) -> Binding:
    """Return a running task's binding, with the size and indexes that its claimed devices give.

    A GPU that the node does not list counts for nothing. Claims that the devices do not answer are
    dropped, since it could not be placed again by them.
    """
    task = binding.task
    parts = {
        each: part_taken(devices[numbers[each.gpu]], each)
        for each in binding.claimed
        if each.gpu in numbers
    }
    if (task.claims and task.claims.gpu_count) or any(each.gpu for each in binding.claimed):
        task = sized(task, [parts[each] for each in binding.claimed if each in parts])
        binding = replace(binding, devices=(), shares=())
    if task.claims:
        resolved = []
        for choices in task.claims.requests:
            for index, choice in enumerate(choices):
                if own := [each for each in binding.claimed if each.choice == choice.name]:
                    resolved.append(resolution_of(index, (parts[c] for c in own if c in parts)))
                    break
        are_all_met = len(resolved) == len(task.claims.requests)
        claims = replace(task.claims, resolved=tuple(resolved)) if are_all_met else None
        task = replace(task, claims=claims)
    return with_claimed(replace(binding, task=task), binding.claimed, numbers)


def resolution_of(choice: int, parts: Iterable[Part]) -> Resolution:
    return Resolution(choice, tuple(sorted(part.size for part in parts)))


def sized(task: Task, parts: Sequence[Part]) -> Task:
    """Return a task whose size is that of these parts."""
    profiles = sorted(part.size.profile for part in parts if part.size.profile)
    task = replace(task, claimed_slices=tuple(profiles), gpus_in_all=0)
    if not parts:
        return replace(task, devices=0, share=WHOLE, slice=UNPARTITIONED)
    smallest = min(parts)
    task = replace(task, share=smallest.size.share, slice=smallest.of)
    if len(parts) == 1 or (len(set(parts)) == 1 and smallest.size.is_exclusive):
        return replace(task, devices=len(parts))
    return replace(task, devices=1, gpus_in_all=sum(part.size.share for part in parts))
