"""This is the child process that gives one GPU a layout through NVML.

It changes only what differs from that layout, so it can take over from one that was killed at any
point. Its arguments are a lock file, the GPU's UUID and the layout as JSON. Before each call it
prints a `partitioning.Progress`, and it prints one more at its end.
"""

import ctypes
import fcntl
import json
import os
import re
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from giveway._sources.nvml.instances import (
    GpuInstance,
    Profile,
    compute_instances_of,
    compute_profiles_of,
    gpu_instances_of,
    profiles_of,
)

_SLICE_NAME = re.compile(r"(?:(\d+)c\.)?(.*)")
# A program such as nvidia-smi holds a GPU for a moment, and so does a job that has just ended.
_TRIES_WHILE_IN_USE = 5
_RETRY_EVERY = 0.4
_CAUSES = {
    pynvml.NVML_ERROR_NO_PERMISSION: "that takes root, and in a container CAP_SYS_ADMIN",
    pynvml.NVML_ERROR_IN_USE: (
        "another program is using it, perhaps a monitor such as DCGM or nvtop"
    ),
    pynvml.NVML_ERROR_RESET_REQUIRED: (
        "it needs a reset that NVML cannot make, as in a virtual machine. Set the mode with "
        "'nvidia-smi -mig', and reboot"
    ),
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: "it has no room for that",
}


class _Failure(Exception):
    """The layout cannot be made. The message is a clause that says why."""


class _Wanted(NamedTuple):
    """This is a GPU instance that the layout has."""

    profile: Profile
    start: int
    parts: tuple[int, ...]
    """The sizes of its compute instances."""


def _say(**progress: object) -> None:
    print(json.dumps(progress), flush=True)


@contextmanager
def _step(action: str) -> Iterator[None]:
    """Announce a call, so that one which hangs can be named, and put its error into words."""
    _say(action=action)
    try:
        yield
    except pynvml.NVMLError as error:
        raise _Failure(f"NVML could not {action}: {_CAUSES.get(error.value, error)}") from None


def _open(uuid: str) -> Any:
    with _step("open it"):
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _set_mode(gpu: Any, uuid: str, mode: int) -> Any:
    """Return the GPU's handle, which is a new one, since NVML may have reset the GPU."""
    with _step("read its mode"):
        current, pending = pynvml.nvmlDeviceGetMigMode(gpu)
    if current == pending == mode:
        return gpu
    with _step(f"turn MIG {'on' if mode else 'off'}"):
        # The bindings return this status, and do not raise it.
        status = pynvml.nvmlDeviceSetMigMode(gpu, mode)
        for _ in range(_TRIES_WHILE_IN_USE - 1):
            if status == pynvml.NVML_ERROR_IN_USE:
                time.sleep(_RETRY_EVERY)
                status = pynvml.nvmlDeviceSetMigMode(gpu, mode)
        if status != pynvml.NVML_SUCCESS:
            # The next reset would otherwise change the mode, long after this has been given up.
            pynvml.nvmlDeviceSetMigMode(gpu, current)
            raise pynvml.NVMLError(status)
        pynvml.nvmlShutdown()
    gpu = _open(uuid)
    with _step("read its mode"):
        if pynvml.nvmlDeviceGetMigMode(gpu)[0] != mode:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_RESET_REQUIRED)
    return gpu


def _wanted_of(layout: Sequence[tuple[str, int]], profiles: list[Profile]) -> list[_Wanted]:
    """Check a layout against the GPU's own profiles. Slices with one start share an instance."""
    by_name = {profile.name: profile for profile in profiles}
    parts: dict[tuple[Profile, int], list[int]] = {}
    for name, start in layout:
        size, instance_name = _SLICE_NAME.findall(name)[0]
        profile = by_name.get(instance_name)
        if profile is None:
            raise _Failure(f"it has no profile {name}, but only {', '.join(by_name) or 'none'}")
        if start not in profile.starts:
            raise _Failure(f"a {name} cannot begin at its memory slice {start}")
        parts.setdefault((profile, start), []).append(int(size or profile.compute))
    return [_Wanted(*place, tuple(sorted(sizes, reverse=True))) for place, sizes in parts.items()]


def _remove_parts(instance: GpuInstance, but: Sequence[int]) -> None:
    to_keep = Counter(but)
    for size, handle in compute_instances_of(instance.handle):
        to_keep[size] -= 1
        if to_keep[size] < 0:
            pynvml.nvmlComputeInstanceDestroy(handle)


def _add_parts(handle: Any, sizes: Sequence[int]) -> None:
    """Without a compute instance, CUDA sees nothing of a GPU instance."""
    # One size can have two profiles. The one with more cores is taken, or else the plain one.
    ids: dict[int, int] = {}
    for info in sorted(compute_profiles_of(handle), key=lambda info: -info.multiprocessorCount):
        ids.setdefault(info.sliceCount, info.id)
    missing = Counter(sizes) - Counter(size for size, _ in compute_instances_of(handle))
    for size in missing.elements():
        if size not in ids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        pynvml.nvmlGpuInstanceCreateComputeInstance(handle, ids[size])


def _cut(gpu: Any, layout: Sequence[tuple[str, int]]) -> None:
    with _step("list its slices"):
        profiles = profiles_of(gpu)
        present = {(each.profile, each.start): each for each in gpu_instances_of(gpu, profiles)}
    wanted = _wanted_of(layout, profiles)
    parts = {(each.profile, each.start): each.parts for each in wanted}

    for place, instance in present.items():
        with _step(f"remove a {instance.profile.name}"):
            _remove_parts(instance, but=parts.get(place, ()))
            if place not in parts:
                pynvml.nvmlGpuInstanceDestroy(instance.handle)
    for profile, start, sizes in wanted:
        with _step(f"make a {profile.name}"):
            if (profile, start) in present:
                handle = present[profile, start].handle
            else:
                placement = pynvml.c_nvmlGpuInstancePlacement_t(start, profile.width)
                # The bindings pass this on as it is, and NVML takes a pointer.
                handle = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                    gpu, profile.id, ctypes.byref(placement)
                )
            _add_parts(handle, sizes)


def _make(uuid: str, layout: Sequence[tuple[str, int]] | None) -> None:
    gpu = _open(uuid)
    if layout is not None:
        _cut(_set_mode(gpu, uuid, pynvml.NVML_DEVICE_MIG_ENABLE), layout)
        return
    with _step("read its mode"):
        is_on, _pending = pynvml.nvmlDeviceGetMigMode(gpu)
    if is_on:
        _cut(gpu, ())
        pynvml.nvmlShutdown()  # This lets go of the instances' handles.
        gpu = _open(uuid)
    _set_mode(gpu, uuid, pynvml.NVML_DEVICE_MIG_DISABLE)


def _exit_with_the_server() -> None:
    """Nothing is ever written to this pipe, so it becomes readable only when its writer dies."""
    select.select([sys.stdin], [], [])
    os._exit(1)


def main() -> None:
    lock_path, uuid, layout = sys.argv[1:]
    threading.Thread(target=_exit_with_the_server, daemon=True).start()
    with open(lock_path, "w", encoding="ascii") as lock:
        # One that was killed inside the driver lives on, and may yet complete its call.
        _say(action="finish an earlier call")
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            _make(uuid, json.loads(layout))
        except _Failure as failure:
            _say(has_ended=True, problem=str(failure))
        else:
            _say(has_ended=True)


if __name__ == "__main__":
    main()
