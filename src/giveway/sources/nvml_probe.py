"""The child process that talks to NVML. For each line of input, it prints one reading as JSON."""

import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")


def _optional(call: Callable[[Any], T], handle: Any) -> T | None:
    """Many cards and containers refuse some calls, and are none the worse for it."""
    try:
        return call(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _read_card(index: int) -> dict[str, object]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return {
            "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
            "name": _text(pynvml.nvmlDeviceGetName(handle)),
            "pci": [pci.domain, pci.bus, pci.device],
            "memory_mib": memory and memory.total >> 20,
            "memory_used_mib": memory and memory.used >> 20,
            "utilisation": rates and rates.gpu,
            "mig": bool(mig and mig[0]),
            "pids": None if processes is None else [process.pid for process in processes],
        }
    except pynvml.NVMLError as error:
        return {"fault": str(error)}


def _read() -> dict[str, object]:
    try:
        return {"cards": [_read_card(index) for index in range(pynvml.nvmlDeviceGetCount())]}
    except pynvml.NVMLError as error:
        return {"error": str(error)}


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
