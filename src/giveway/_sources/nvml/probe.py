"""This is the child process that calls NVML.

For each line of its input, it prints one line of JSON in the shape of `reader.NvmlReading`.
"""

import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")

_SWITCH = "switch"

_Links = dict[str, dict[str, tuple[int, int]]]


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """Make a call that healthy GPUs and containers may refuse, and return None if they do."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _pci_address(pci: Any) -> tuple[int, int, int]:
    return pci.domain, pci.bus, pci.device


def _video_utilisation(handle: Any) -> int:
    """Return the utilisation of the video encoder or the decoder, whichever is higher."""
    highest = 0
    for call in (pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization):
        if answer := _optional(call, handle):
            utilisation, _sampling_period = answer
            highest = max(highest, utilisation)
    return highest


def _read_device(handle: Any) -> dict[str, object]:
    """Read what a GPU and a MIG instance have in common."""
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    memory_v2 = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    video = _video_utilisation(handle)
    return {
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "name": _text(pynvml.nvmlDeviceGetName(handle)),
        "memory_mib": memory.total >> 20 if memory else None,
        "memory_used_mib": memory.used >> 20 if memory else None,
        "memory_reserved_mib": memory_v2.reserved >> 20 if memory_v2 else 0,
        "utilisation": rates.gpu if rates else None,
        "busiest_unit": max(rates.gpu, rates.memory, video) if rates else None,
        "processes": {process.pid: (process.usedGpuMemory or 0) >> 20 for process in processes},
    }


def _read_mig_instances(handle: Any) -> list[dict[str, object]] | None:
    """Read a GPU's MIG instances, or return None if MIG is off."""
    is_enabled, _pending = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (False, False)
    if not is_enabled:
        return None
    instances = []
    for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if instance := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            instances.append(_read_device(instance))
    return instances


def _read_gpu(index: int) -> dict[str, object]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return _read_device(handle) | {
            "pci": _pci_address(pynvml.nvmlDeviceGetPciInfo(handle)),
            "slices": _read_mig_instances(handle),
        }
    except pynvml.NVMLError as error:
        return {"fault": str(error)}


def _nvlink_peers(handle: Any) -> list[object]:
    """Return what is at the far end of each live NVLink: a GPU's address, or _SWITCH."""
    peers: list[object] = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                peers.append(_SWITCH)
            elif pci := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                peers.append(_pci_address(pci))
    return peers


@functools.cache
def _read_links(gpus: tuple[tuple[int, str], ...]) -> _Links:
    """Count the NVLinks and the PCIe distance between each two GPUs, given by index and UUID.

    These do not change, so they are read once.
    """
    handles = {uuid: pynvml.nvmlDeviceGetHandleByIndex(index) for index, uuid in gpus}
    peers = {uuid: _nvlink_peers(handle) for uuid, handle in handles.items()}
    links: _Links = {uuid: {} for uuid in handles}
    for one, other in itertools.combinations(handles, 2):
        direct = peers[one].count(_pci_address(pynvml.nvmlDeviceGetPciInfo(handles[other])))
        switched = min(peers[one].count(_SWITCH), peers[other].count(_SWITCH))
        level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
        distance = pynvml.NVML_TOPOLOGY_SYSTEM if level is None else level
        links[one][other] = links[other][one] = (direct + switched, distance)
    return links


def _read_machine() -> dict[str, object]:
    try:
        gpus = [_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return {"error": str(error)}
    healthy = tuple((index, gpu["uuid"]) for index, gpu in enumerate(gpus) if "uuid" in gpu)
    try:
        links = _read_links(healthy)
    except pynvml.NVMLError:
        links = {}
    return {"cards": gpus, "links": links}


def main() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        print(json.dumps({"error": str(error), "absent": absent}), flush=True)
        return
    for _ in sys.stdin:
        print(json.dumps(_read_machine()), flush=True)


if __name__ == "__main__":
    main()
