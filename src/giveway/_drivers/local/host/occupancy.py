"""This module tells work that takes a GPU from the small processes that any desktop has."""

import contextlib
import re
from collections.abc import Collection

import psutil

from giveway._policy.schema import OutsideRules
from giveway._sources.nvml.reader import GpuReading

BUSY_FROM = 50
"""The utilisation, in per cent, that a desktop alone seldom reaches."""

_DESKTOP_MIB = 4096
"""A desktop with its browser and editors holds less than this."""
# Linux can keep its file cache in the memory of these GPUs, and that is reported as in use.
_COHERENT = re.compile(r"\bG[HB]\d+\b")
_MPS_SERVER = "nvidia-cuda-mps"


def taking_pids(
    reading: GpuReading,
    outsiders: Collection[int],
    rules: OutsideRules,
    *,
    is_vacant: bool = True,
    is_busy: bool = False,
) -> list[int]:
    """Return those of the outside processes that take a device, or none if all are too small.

    `is_vacant` says that no job holds the device, and `is_busy` that it is at work all the same.
    """
    # Where NVML does not say what a compute process holds, it may hold all that is in use.
    at_most = _memory_in_use(reading) if is_vacant else 0
    compute = {pid: mib or at_most for pid, mib in reading.processes.items() if pid in outsiders}
    graphics = {pid: mib for pid, mib in reading.graphics.items() if pid in outsiders}
    if rules.compute_only:
        graphics = {}

    taking = _largest(compute, rules.ignore_below)
    taking += _largest(graphics, max(rules.ignore_below, _DESKTOP_MIB))
    if not taking and reading.is_exclusive:
        taking = [pid for pid in compute if not _is_mps_server(pid)]
    if not taking and is_busy and (small := compute | graphics):
        taking = [max(small, key=small.__getitem__)]
    return taking


def holds_unlisted_memory(reading: GpuReading, rules: OutsideRules) -> bool:
    """Say whether processes that NVML does not list, as in other containers, fill a device."""
    if reading.memory_used_mib is None or _COHERENT.search(reading.name):
        return False
    listed = sum(reading.processes.values()) + sum(reading.graphics.values())
    return _memory_in_use(reading) - listed >= max(rules.ignore_below, _DESKTOP_MIB)


def _memory_in_use(reading: GpuReading) -> int:
    """Return the MiB that processes hold. If that is unknown, it is taken to be much."""
    if reading.memory_used_mib is None:
        return _DESKTOP_MIB
    return max(0, reading.memory_used_mib - reading.memory_reserved_mib)


def _largest(memory_by_pid: dict[int, int], threshold: int) -> list[int]:
    """If the processes reach the threshold together, return those that do alone, or the largest."""
    if not memory_by_pid or sum(memory_by_pid.values()) < threshold:
        return []
    large = [pid for pid, memory in memory_by_pid.items() if memory >= threshold]
    return large or [max(memory_by_pid, key=memory_by_pid.__getitem__)]


def _is_mps_server(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name().startswith(_MPS_SERVER)
    return False
