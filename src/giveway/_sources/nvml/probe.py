"""The child process that talks to NVML. For each line of input, it prints one reading as JSON."""

import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")

_SWITCH = "switch"


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """Many cards and containers refuse some calls, and are none the worse for it."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _read_device(handle: Any) -> dict[str, object]:
    """A card, or a MIG slice."""
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    detail = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    coders = (pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization)
    coding = [(_optional(call, handle) or [0])[0] for call in coders]
    return {
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "name": _text(pynvml.nvmlDeviceGetName(handle)),
        "memory_mib": memory and memory.total >> 20,
        "memory_used_mib": memory and memory.used >> 20,
        "memory_reserved_mib": detail.reserved >> 20 if detail else 0,
        "utilisation": rates and rates.gpu,
        "busiest_unit": rates and max(rates.gpu, rates.memory, *coding),
        "processes": {p.pid: (p.usedGpuMemory or 0) >> 20 for p in processes or ()},
    }


def _read_slices(handle: Any) -> list[dict[str, object]]:
    places = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n) for n in places)
    return [_read_device(each) for each in found if each]


def _address(pci: Any) -> tuple[int, int, int]:
    return pci.domain, pci.bus, pci.device


def _nvlinks(handle: Any) -> list[object]:
    """For each live link, the address of the card at its far end, or that it is a switch."""
    ends: list[object] = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                ends.append(_SWITCH)
            elif pci := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                ends.append(_address(pci))
    return ends


@functools.cache
def _read_links(cards: tuple[tuple[int, str], ...]) -> dict[str, dict[str, tuple[int, int]]]:
    """Between each two cards, the count of NVLinks and the PCIe distance. These do not change."""
    handles = {uuid: pynvml.nvmlDeviceGetHandleByIndex(index) for index, uuid in cards}
    ends = {uuid: _nvlinks(handle) for uuid, handle in handles.items()}
    links: dict[str, dict[str, tuple[int, int]]] = {uuid: {} for uuid in handles}
    for one, other in itertools.combinations(handles, 2):
        direct = ends[one].count(_address(pynvml.nvmlDeviceGetPciInfo(handles[other])))
        switched = min(ends[one].count(_SWITCH), ends[other].count(_SWITCH))
        level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
        distance = pynvml.NVML_TOPOLOGY_SYSTEM if level is None else level
        links[one][other] = links[other][one] = (direct + switched, distance)
    return links


def _read_card(index: int) -> dict[str, object]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        return _read_device(handle) | {
            "pci": _address(pynvml.nvmlDeviceGetPciInfo(handle)),
            "slices": _read_slices(handle) if mig and mig[0] else None,
        }
    except pynvml.NVMLError as error:
        return {"fault": str(error)}


def _read() -> dict[str, object]:
    try:
        cards = [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return {"error": str(error)}
    try:
        links = _read_links(tuple((n, c["uuid"]) for n, c in enumerate(cards) if "uuid" in c))
    except pynvml.NVMLError:
        links = {}
    return {"cards": cards, "links": links}


def main() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        print(json.dumps({"error": str(error), "absent": absent}), flush=True)
        return
    for _ in sys.stdin:
        print(json.dumps(_read()), flush=True)


if __name__ == "__main__":
    main()
