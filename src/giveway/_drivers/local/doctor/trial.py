"""This module tries each device as a job would, with the environment that a job is given."""

import asyncio
import os
from collections.abc import Collection

from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._drivers.local.doctor.gpus import MISMATCH_ADVICE, SEE_KERNEL_LOG
from giveway._drivers.local.host.machine import Machine, Slot
from giveway._drivers.local.host.occupancy import holds_unlisted_memory, taking_pids
from giveway._drivers.local.runs.environment import gpu_environment
from giveway._model.resources import UNPARTITIONED, Task
from giveway._policy.schema import OutsideRules
from giveway._protocol.units import count_of, show_memory
from giveway._sources.cuda.reader import CudaReading, cuda_process, cuda_uuid
from giveway._sources.nvml.reader import GpuReading, Nvml, NvmlReading

_AT_ONCE = 4
_REPORT_IT = "Start no jobs here, and send this output in a bug report."
_ADVICE_BY_ERROR = {
    "cannot be loaded": (
        "Install the driver's compute libraries. In a container, add 'compute' to "
        "NVIDIA_DRIVER_CAPABILITIES."
    ),
    "older than": "Upgrade the driver.",
    "STUB_LIBRARY": "Take CUDA's folder 'stubs' out of LD_LIBRARY_PATH.",
    "COMPAT_NOT_SUPPORTED": "Take CUDA's folder 'compat' out of LD_LIBRARY_PATH.",
    "DRIVER_MISMATCH": MISMATCH_ADVICE,
    "SYSTEM_NOT_READY": "Run: sudo systemctl start nvidia-fabricmanager",
    "NO_DEVICE": "Check that this user, or this container, may open /dev/nvidia*.",
    "DEVICE_UNAVAILABLE": "See the GPU's compute mode and its processes in 'nvidia-smi'.",
    "OUT_OF_MEMORY": "Find what holds its memory, with: sudo fuser -v /dev/nvidia*",
    "cuInit gave CUDA_ERROR_UNKNOWN": (
        "Run 'sudo modprobe nvidia_uvm'. After a suspend, run 'sudo rmmod nvidia_uvm' first."
    ),
}


class Trials:
    """Trials start short processes on the devices, and compare CUDA's account with NVML's."""

    def __init__(
        self, machine: Machine, nvml: Nvml, held: Collection[str], rules: OutsideRules
    ) -> None:
        """`held` has the UUIDs of the devices that a server has given to jobs."""
        self._machine = machine
        self._nvml = nvml
        self._held = held
        self._rules = rules
        self._places = asyncio.Semaphore(_AT_ONCE)
        self._nvml_lock = asyncio.Lock()
        self.cuda_version: str | None = None

    async def run(self, slots: list[Slot]) -> list[Check]:
        """Try each of these devices alone, and then all the whole GPUs as one job."""
        usable = [slot for slot in slots if slot.slice.size and not slot.fault]
        results = await asyncio.gather(*map(self._try_alone, usable))
        checks = [check for result in results for check in result]
        whole = [slot for slot in usable if slot.slice == UNPARTITIONED]
        if len(whole) > 1 and all(check.outcome is not Outcome.FAILED for check in checks):
            async with cuda_process(self._environment_for(whole)) as seen:
                checks.append(self._check_sight(whole, seen))
        return checks

    def _environment_for(self, slots: list[Slot]) -> dict[str, str]:
        task = Task(len(slots), slots[0].slice.size, slice=slots[0].slice)
        gpus = gpu_environment(self._machine, [slot.device for slot in slots], task)
        assert gpus is not None
        return {**gpus.defaults, **os.environ, **gpus.overrides}

    async def _try_alone(self, slot: Slot) -> list[Check]:
        number = self._machine.slots.index(slot)
        # To take memory on a device that is in use could make someone's work run out of it.
        user = self._user_of(slot)
        async with self._places, cuda_process(self._environment_for([slot]), use=not user) as seen:
            sight = self._check_sight([slot], seen)
            if sight.outcome is Outcome.FAILED:
                return [sight]
            if user:
                found = f"it is in use by {user}, so no memory was taken on it"
                return [sight, Check("processes", Outcome.SKIPPED, found, gpu=number)]
            async with self._nvml_lock:
                reading = await self._nvml.read()
            return [sight, _check_listing(number, slot, reading, seen.pid)]

    def _user_of(self, slot: Slot) -> str | None:
        """Say what uses a device, if anything more than a desktop does."""
        reading = slot.reading
        assert reading is not None
        if slot.device in self._held:
            return "a job"
        if pids := taking_pids(reading, [*reading.processes, *reading.graphics], self._rules):
            return f"pid {', '.join(map(str, pids))}"
        if holds_unlisted_memory(reading, self._rules):
            return "a process that is not listed"
        return None

    def _check_sight(self, slots: list[Slot], seen: CudaReading) -> Check:
        self.cuda_version = seen.version or self.cuda_version
        is_alone = len(slots) == 1
        number = self._machine.slots.index(slots[0]) if is_alone else None
        job = "a job given it" if is_alone else f"a job given all {len(slots)} whole GPUs"
        if seen.error:
            known = (advice for words, advice in _ADVICE_BY_ERROR.items() if words in seen.error)
            found = f"{job} would fail: {seen.error}"
            return Check("job", Outcome.FAILED, found, next(known, SEE_KERNEL_LOG), number)
        if sorted(seen.devices) == sorted(cuda_uuid(slot.device) for slot in slots):
            found = f"{job} sees {'it' if is_alone else 'them'}, and no other"
            return Check("job", Outcome.OK, found, gpu=number)
        names = {cuda_uuid(slot.device): f"GPU {n}" for n, slot in enumerate(self._machine.slots)}
        instead = ", ".join(names.get(uuid, "a device that NVML lacks") for uuid in seen.devices)
        return Check("job", Outcome.FAILED, f"{job} sees {instead or 'none'}", _REPORT_IT, number)


def _check_listing(number: int, slot: Slot, reading: NvmlReading, pid: int) -> Check:
    """Check that NVML shows a process that holds memory on a device, and says how much."""
    devices = [device for card in reading.cards for device in (card, *(card.slices or ()))]
    now = next((device for device in devices if device.uuid == slot.device), None)
    if now is None:
        found = f"it could not be read while in use ({reading.error or 'it is no longer listed'})"
        return Check("processes", Outcome.FAILED, found, SEE_KERNEL_LOG, number)
    if pid not in now.processes:
        cause, advice = _why_unlisted(slot.reading, now)
        found = f"{cause}, so outside use has no user's name, and shares are not watched"
        return Check("processes", Outcome.WARNING, found, advice, number)
    if not now.processes[pid]:
        found = "a process is listed without its memory, so shares are not watched"
        advice = "Have jobs that share it keep to GIVEWAY_GPU_SHARE themselves."
        return Check("processes", Outcome.WARNING, found, advice, number)
    found = f"a trial process is listed, with {show_memory(now.processes[pid])}"
    if others := len(now.processes) + len(now.graphics) - 1:
        found += f", beside {count_of(others, 'small one')}"
    return Check("processes", Outcome.OK, found, gpu=number)


def _why_unlisted(before: GpuReading | None, now: GpuReading) -> tuple[str, str]:
    advice = "In a container, start it with 'docker run --pid=host'. WSL 2 has no cure."
    if not now.lists_processes:
        return "NVML refuses to list processes", advice
    if before and now.processes.keys() - before.processes.keys():
        return "processes are listed by the ids of another PID namespace", advice
    return "a trial process was not listed", advice
