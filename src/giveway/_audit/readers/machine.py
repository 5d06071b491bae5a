"""This module builds a Fleet from this machine's GPUs, and the jobs and processes on them."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from giveway._audit.fleet import Allocation, Fleet, RunningJob, ServerPrices
from giveway._audit.readers.telemetry_doubts import doubts_about_telemetry
from giveway._drivers.local.host.machine import Machine, Slot
from giveway._drivers.local.host.occupancy import BUSY_FROM, taking_pids
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._policy.schema import OutsideRules
from giveway._service.reports import Report
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._sources.telemetry.attribution import Attribution, SpanUsage
from giveway._sources.telemetry.series import MeasuredDevice, Telemetry

_SAMPLE_COUNT = 8
_SAMPLE_INTERVAL = 0.25
_NOTEBOOK_WORDS = ("ipykernel", "jupyter")
_VIRTUAL = Doubt(
    DoubtKind.VIRTUAL_GPUS,
    [Figure.USE, Figure.WASTE],
    "These GPUs are virtual, so their use cannot be measured. To see what an audit finds, run "
    "'giveway examples', and then: giveway audit giveway-examples/audit/*",
)


async def sample_gpus() -> list[NvmlReading]:
    """Read NVML several times, so that a pause between two batches is not taken for idleness.

    If it finds no GPU, return that one reading, which says why.
    """
    nvml = Nvml()
    readings: list[NvmlReading] = []
    try:
        for _ in range(_SAMPLE_COUNT):
            reading = await nvml.read()
            if not reading.cards:
                return readings or [reading]
            readings.append(reading)
            await asyncio.sleep(_SAMPLE_INTERVAL)
        return readings
    finally:
        await nvml.aclose()


class ThisMachine:
    """This is the machine that runs the audit, as NVML and any Giveway server on it see it."""

    def __init__(self, readings: list[NvmlReading], status: Report | None) -> None:
        self._readings = readings
        self._status = status
        self._now = time.time()
        if status and status["server"]["virtual"]:
            self._machine = Machine(status["server"]["gpus"], [])
        else:
            self._machine = Machine(None, [])
            self._machine.update(readings[-1])
        self._slots = [slot for slot in self._machine.slots if slot.slice.size]
        # The ids of the server's jobs on each device.
        self._job_ids: dict[str, list[str]] = {}
        if status:
            for gpu in status["gpus"]:
                self._job_ids[gpu["uuid"] or f"virtual-{gpu['index']}"] = gpu["jobs"]

    def appears_in(self, telemetry: Telemetry) -> bool:
        measured = {series.device.card for series in telemetry.all_series()}
        return any(slot.device in measured for slot in self._slots)

    def fleet(self, telemetry: Telemetry | None) -> Fleet:
        """Return the machine's fleet. Without telemetry, its use is that of the NVML readings."""
        gpus = Counter[str]()
        for slot in self._slots:
            gpus[slot.model] += slot.slice.size
        title = os.uname().nodename
        if self._machine.virtual:
            title += " (virtual GPUs)"
        prices = None
        if self._status:
            server = self._status["server"]
            prices = ServerPrices(server["prices"], server["currency"])
        spans = [] if self._machine.virtual else [(self._now, self._now)]
        return Fleet(
            title=title,
            at=self._now,
            gpus=dict(gpus),
            running=self._running_jobs(telemetry),
            spans=telemetry.spans if telemetry else spans,
            notes=telemetry.all_warnings() if telemetry else [],
            doubts=[_VIRTUAL] if self._machine.virtual else list(doubts_about_telemetry(telemetry)),
            prices=prices,
        )

    def _running_jobs(self, telemetry: Telemetry | None) -> list[RunningJob]:
        candidates = [*self._server_jobs(), *self._other_processes()]
        slots_by_job = {job: slots for job, slots in candidates if slots}
        jobs_per_slot = Counter(slot for slots in slots_by_job.values() for slot in slots)
        attribution = Attribution(telemetry, (), {}) if telemetry else None
        for job, slots in slots_by_job.items():
            for slot in slots:
                share = slot.slice.size // jobs_per_slot[slot]
                job.allocations.append(Allocation(slot.model, 1, share, slot.memory))
            if attribution:
                devices = [MeasuredDevice(slot.device) for slot in slots]
                job.usage = attribution.usage_of_devices(devices)
            else:
                job.usage = [self._usage_in_readings(slots)]
            if any(jobs_per_slot[slot] > 1 for slot in slots):
                job.usage = [_as_shared(usage) for usage in job.usage]
        return list(slots_by_job)

    def _server_jobs(self) -> Iterator[tuple[RunningJob, list[Slot]]]:
        if not self._status:
            return
        for row in self._status["jobs"]:
            if row["state"] != "running":
                continue
            job = RunningJob(id=f"job {row['id']}", team=row["team"], started_at=row["started_at"])
            if row["name"]:
                job.id += f" ({row['name']})"
            if row["idle"]:
                job.idle_for = self._now - row["idle"]["since"]
            slots = [
                slot for slot in self._slots if row["id"] in self._job_ids.get(slot.device, ())
            ]
            yield job, slots

    def _other_processes(self) -> Iterator[tuple[RunningJob, list[Slot]]]:
        """Yield the processes that take a device where the server has no job."""
        slots_by_pid: dict[int, list[Slot]] = {}
        for slot in self._slots:
            if slot.reading and not self._job_ids.get(slot.device):
                reading = slot.reading
                is_busy = (reading.utilisation or 0) >= BUSY_FROM
                pids = [*reading.processes, *reading.graphics]
                for pid in taking_pids(reading, pids, OutsideRules(), is_busy=is_busy):
                    slots_by_pid.setdefault(pid, []).append(slot)
        for pid, slots in slots_by_pid.items():
            yield _job_of_process(pid), slots

    def _usage_in_readings(self, slots: list[Slot]) -> SpanUsage | None:
        uuids = {slot.device for slot in slots}
        samples = []
        peaks: dict[MeasuredDevice, float] = {}
        for reading in self._readings:
            for gpu in reading.cards:
                if gpu.uuid in uuids and gpu.busiest_unit is not None:
                    samples.append(gpu)
                    device = MeasuredDevice(gpu.uuid)
                    peaks[device] = max(float(gpu.busiest_unit), peaks.get(device, 0.0))
        if not samples:
            return None
        return SpanUsage(
            peak=max(peaks.values()),
            is_complete=len(peaks) == len(slots),
            is_exclusive=True,
            mean=sum(gpu.utilisation or 0 for gpu in samples) / len(samples),
            memory=max(gpu.memory_used_mib or 0 for gpu in samples) or None,
            samples=0,
            peak_by_device=peaks,
        )


def _job_of_process(pid: int) -> RunningJob:
    job = RunningJob(id=f"process {pid}", team="unknown", started_at=0)
    # It may have ended, or be in another PID namespace.
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        name = process.name()
        job.team = process.username()
        job.id += f" ({name})"
        job.started_at = process.create_time()
        command = " ".join(process.cmdline())
        job.interactive = any(word in command for word in _NOTEBOOK_WORDS)
    return job


def _as_shared(usage: SpanUsage | None) -> SpanUsage | None:
    return usage._replace(is_exclusive=False) if usage else None
