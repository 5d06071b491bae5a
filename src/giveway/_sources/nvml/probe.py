"""This is the child process that calls NVML.

For each line of its input, it prints one line of JSON in the shape of `reader.NvmlReading`.
"""

import functools
import itertools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from giveway._sources.nvml.instances import GpuInstance, Profile, gpu_instances_of, profiles_of

T = TypeVar("T")

_SWITCH = "switch"
_UNNAMED = "unnamed GPU"
_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# These have no memory of their own, and use the machine's.
_INTEGRATED = re.compile(r"\b(GB10|Thor|Orin)\b")
_PART_OF_AN_INSTANCE = re.compile(r"\d+c\.")

_Links = dict[str, dict[str, tuple[int, int]]]


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """Make a call that healthy GPUs and containers may refuse, and return None if they do."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _FAULTS:
            raise
        return None


def _read_name(handle: Any) -> str:
    try:
        name = _optional(pynvml.nvmlDeviceGetName, handle) or ""
    except UnicodeDecodeError as error:  # Some drivers for WSL 2 give such names.
        name = error.object.decode(errors="ignore")
    return " ".join("".join(filter(str.isprintable, name)).split()) or _UNNAMED


def _pci_address(pci: Any) -> tuple[int, int, int] | None:
    return (pci.domain, pci.bus, pci.device) if pci else None


def _video_utilisation(handle: Any) -> int:
    """Return the utilisation of the video encoder or the decoder, whichever is higher."""
    highest = 0
    for call in (pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization):
        if answer := _optional(call, handle):
            utilisation, _sampling_period = answer
            highest = max(highest, utilisation)
    return highest


def _memory_by_pid(processes: list[Any] | None) -> dict[int, int]:
    # Processes of another PID namespace can all be listed under one id.
    memory = Counter[int]()
    for process in processes or ():
        memory[process.pid] += (process.usedGpuMemory or 0) >> 20
    return memory


def _read_processes(handle: Any) -> dict[str, Any]:
    compute = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    mps_clients = _optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
    graphics = _memory_by_pid(_optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle))
    processes = {**_memory_by_pid(mps_clients), **_memory_by_pid(compute)}
    return {
        "lists_processes": compute is not None,
        "processes": processes,
        "graphics": {pid: memory for pid, memory in graphics.items() if pid not in processes},
    }


def _read_memory(handle: Any) -> dict[str, Any]:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if not (memory and memory.total):
        return {}
    memory_v2 = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return {
        "memory_mib": memory.total >> 20,
        "memory_used_mib": memory.used >> 20,
        "memory_reserved_mib": memory_v2.reserved >> 20 if memory_v2 else 0,
    }


def _read_device(handle: Any) -> dict[str, Any]:
    """Read what a GPU and a MIG instance have in common."""
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    video = _video_utilisation(handle)
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": _read_name(handle),
        "utilisation": rates.gpu if rates else None,
        "busiest_unit": max(rates.gpu, rates.memory, video) if rates else None,
        **_read_memory(handle),
        **_read_processes(handle),
    }


def _read_mig_instance(handle: Any, index: int, owners: list[GpuInstance]) -> dict[str, Any]:
    instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
    gpu_instance = _optional(pynvml.nvmlDeviceGetGpuInstanceId, instance)
    compute_instance = _optional(pynvml.nvmlDeviceGetComputeInstanceId, instance)
    device = _read_device(instance)
    _, _, profile = device["name"].rpartition("MIG ")
    if owner := next((each for each in owners if each.id == gpu_instance), None):
        # The instance's own profile has the name that it was asked for by, suffix and all.
        part = _PART_OF_AN_INSTANCE.match(profile)
        profile = (part[0] if part else "") + owner.profile.name
        device["start"] = owner.start
    return device | {"instance": f"{gpu_instance}/{compute_instance}", "profile": profile}


@functools.cache
def _read_profiles(index: int, uuid: str, is_mig_on: bool) -> list[Profile]:
    """These do not change while a GPU keeps its mode, so they are read once for each."""
    return profiles_of(pynvml.nvmlDeviceGetHandleByIndex(index))


def _read_mig(handle: Any, index: int, uuid: str) -> dict[str, Any]:
    modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if modes is None:
        return {}
    is_on, will_be_on = map(bool, modes)
    profiles: list[Profile] = []
    owners: list[GpuInstance] = []
    is_refused = False
    try:
        profiles = _read_profiles(index, uuid, is_on)
        owners = gpu_instances_of(handle, profiles) if is_on else []
    except pynvml.NVMLError as error:
        if error.value in _FAULTS:
            raise
        is_refused = error.value == pynvml.NVML_ERROR_NO_PERMISSION
    mig: dict[str, Any] = {
        "refuses_partitioning": is_refused,
        "has_pending_mode": is_on != will_be_on,
        "profiles": [(p.name, p.compute, p.width, p.starts, p.memory) for p in profiles],
    }
    if is_on:
        count = _optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
        # One that is another container's, or has just been deleted, does not fail the GPU.
        slices = (_optional(_read_mig_instance, handle, number, owners) for number in range(count))
        mig["slices"] = [each for each in slices if each]
    return mig


def _read_gpu(index: int) -> dict[str, Any]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        gpu: dict[str, Any] = _read_device(handle) | {
            "pci": _pci_address(_optional(pynvml.nvmlDeviceGetPciInfo, handle)),
            "is_exclusive": mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            "is_prohibited": mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
        }
        gpu |= _read_mig(handle, index, gpu["uuid"])
    except pynvml.NVMLError as error:
        return {"fault": str(error)}
    except UnicodeDecodeError:
        return {"fault": "its UUID is not text"}
    if _INTEGRATED.search(gpu["name"]):
        gpu["is_integrated"] = True
        gpu["memory_mib"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        gpu["memory_used_mib"] = sum(gpu["processes"].values()) + sum(gpu["graphics"].values())
    return gpu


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
        address = _pci_address(_optional(pynvml.nvmlDeviceGetPciInfo, handles[other]))
        direct = peers[one].count(address)
        switched = min(peers[one].count(_SWITCH), peers[other].count(_SWITCH))
        level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
        distance = pynvml.NVML_TOPOLOGY_SYSTEM if level is None else level
        links[one][other] = links[other][one] = (direct + switched, distance)
    return links


def _read_machine() -> dict[str, object]:
    try:
        gpus = [_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver = _optional(pynvml.nvmlSystemGetDriverVersion)
    except pynvml.NVMLError as error:
        return {"error": str(error)}
    healthy = tuple((index, gpu["uuid"]) for index, gpu in enumerate(gpus) if "uuid" in gpu)
    try:
        links = _read_links(healthy)
    except pynvml.NVMLError:
        links = {}
    return {"cards": gpus, "links": links, "driver": driver}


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
