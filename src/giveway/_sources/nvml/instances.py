"""This module lists a GPU's MIG profiles and instances, for the child processes that call NVML.

A slice is a GPU instance, which has the memory, with a compute instance in it. A GPU instance can
also be shared by several smaller compute instances, each of which is then a slice.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

# Bindings that are newer than the driver ask for profiles that it has not heard of.
_NO_SUCH_PROFILE = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)


class Profile(NamedTuple):
    """This is one size of GPU instance, as NVML states it."""

    id: int
    name: str
    compute: int
    width: int
    starts: tuple[int, ...]
    memory: int
    most: int
    """How many such instances a GPU can have."""


class GpuInstance(NamedTuple):
    """This is a GPU instance that exists."""

    handle: Any
    id: int
    profile: Profile
    start: int


def _profile_infos(count: int, ask: Callable[[int], Any]) -> Iterator[Any]:
    """Yield the profiles that there are. All other calls take a profile's id, not its number."""
    for number in range(count):
        try:
            yield ask(number)
        except pynvml.NVMLError as error:
            if error.value not in _NO_SUCH_PROFILE:
                raise


def profiles_of(gpu: Any) -> list[Profile]:
    """Return a GPU's profiles. This takes root, and may find none while MIG is off."""
    profiles = []
    for info in _profile_infos(
        pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT,
        lambda number: pynvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, number),
    ):
        count = ctypes.c_uint()
        pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, info.id, None, ctypes.byref(count))
        room = (pynvml.c_nvmlGpuInstancePlacement_t * count.value)()
        pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, info.id, room, ctypes.byref(count))
        if placements := room[: count.value]:
            profile = Profile(
                id=info.id,
                name=info.name.removeprefix("MIG "),
                compute=info.sliceCount,
                width=placements[0].size,
                starts=tuple(placement.start for placement in placements),
                memory=info.memorySizeMB,
                most=info.instanceCount,
            )
            profiles.append(profile)
    return profiles


def _listed(call: Callable[..., Any], owner: Any, profile_id: int, room: Any) -> list[Any]:
    count = ctypes.c_uint(len(room))
    call(owner, profile_id, room, ctypes.byref(count))
    return list(room[: count.value])


def gpu_instances_of(gpu: Any, profiles: list[Profile]) -> list[GpuInstance]:
    instances = []
    for profile in profiles:
        room = (pynvml.c_nvmlGpuInstance_t * profile.most)()
        for handle in _listed(pynvml.nvmlDeviceGetGpuInstances, gpu, profile.id, room):
            info = pynvml.nvmlGpuInstanceGetInfo(handle)
            instances.append(GpuInstance(handle, info.id, profile, info.placement.start))
    return instances


def compute_profiles_of(instance: Any) -> list[Any]:
    """Return NVML's profiles for the compute instances of a GPU instance."""
    engines = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    infos = _profile_infos(
        pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT,
        lambda number: pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(
            instance, number, engines
        ),
    )
    return list(infos)


def compute_instances_of(instance: Any) -> list[tuple[int, Any]]:
    """Return the size and the handle of each compute instance in a GPU instance."""
    found = []
    for info in compute_profiles_of(instance):
        room = (pynvml.c_nvmlComputeInstance_t * info.instanceCount)()
        handles = _listed(pynvml.nvmlGpuInstanceGetComputeInstances, instance, info.id, room)
        found += [(info.sliceCount, handle) for handle in handles]
    return found
