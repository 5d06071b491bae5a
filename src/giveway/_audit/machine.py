"""This machine as a fleet: its cards from NVML, and their holders from Giveway or the processes."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from giveway._audit.fleet import Fleet, Holder, Seat
from giveway._drivers.local.host.machine import Machine, Slot
from giveway._service.reports import Report
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._sources.telemetry.attribution import Attribution, SpanUsage
from giveway._sources.telemetry.series import MeasuredDevice, Telemetry

_READINGS, _PAUSE = 8, 0.25
_NOTEBOOKS = ("ipykernel", "jupyter")


async def read_cards() -> list[NvmlReading]:
    """Several, so that the pause between two batches is not taken for idleness."""
    nvml, readings = Nvml(), list[NvmlReading]()
    try:
        while len(readings) < _READINGS and (reading := await nvml.read()).cards:
            readings.append(reading)
            await asyncio.sleep(_PAUSE)
        return readings or [reading]
    finally:
        await nvml.aclose()


class ThisMachine:
    def __init__(self, readings: list[NvmlReading], status: Report | None) -> None:
        self._readings, self._status, self._now = readings, status, time.time()
        virtual = status["server"]["gpus"] if status and status["server"]["virtual"] else None
        self._machine = Machine(virtual, [])
        if virtual is None:
            self._machine.update(readings[-1])
        self._slots = [slot for slot in self._machine.slots if slot.slice.size]

    def is_in(self, telemetry: Telemetry) -> bool:
        return bool(
            {slot.device for slot in self._slots} & {t.device.card for t in telemetry.all_series()}
        )

    def fleet(self, telemetry: Telemetry | None) -> Fleet:
        gpus = Counter[str]()
        for slot in self._slots:
            gpus[slot.model] += slot.slice.size
        found = [*self._jobs(), *self._processes()]
        sharers = Counter(slot for _, slots in found for slot in slots)
        attribution = telemetry and Attribution(telemetry, (), {})
        for holder, slots in found:
            holder.seats = [
                Seat("", s.model, 1, s.slice.size // sharers[s], s.memory) for s in slots
            ]
            devices = [MeasuredDevice(slot.device) for slot in slots]
            holder.steps = (
                attribution.usage_of_devices(devices) if attribution else [self._step(slots)]
            )
            if any(sharers[slot] > 1 for slot in slots):
                holder.steps = [step and step._replace(is_exclusive=False) for step in holder.steps]
        server = self._status and self._status["server"]
        return Fleet(
            title=os.uname().nodename + " (virtual GPUs)" * self._machine.virtual,
            at=self._now,
            gpus=dict(gpus),
            holders=[holder for holder, slots in found if slots],
            spans=telemetry.spans if telemetry else [(self._now, self._now)],
            notes=telemetry.all_warnings() if telemetry else [],
            prices=(server["prices"], server["currency"]) if server else None,
        )

    def _slots_of(self, job_id: str | None) -> list[Slot]:
        """Those of a job of Giveway's, or with None, those of no such job."""
        gpus = self._status["gpus"] if self._status else []
        jobs = {gpu["uuid"] or f"virtual-{gpu['index']}": gpu["jobs"] for gpu in gpus}
        return [
            s
            for s in self._slots
            if (job_id in jobs.get(s.device, ()) if job_id else not jobs.get(s.device))
        ]

    def _jobs(self) -> Iterator[tuple[Holder, list[Slot]]]:
        for job in self._status["jobs"] if self._status else ():
            if job["state"] == "running":
                name = f"job {job['id']}" + (f" ({job['name']})" if job["name"] else "")
                holder = Holder(
                    id=name, team=job["team"], seats=[], steps=[], since=job["started_at"]
                )
                holder.idle_for = self._now - job["idle"]["since"] if job["idle"] else 0
                yield holder, self._slots_of(job["id"])

    def _processes(self) -> Iterator[tuple[Holder, list[Slot]]]:
        by_pid: dict[int, list[Slot]] = {}
        for slot in self._slots_of(None):
            for pid in slot.reading.processes if slot.reading else ():
                by_pid.setdefault(pid, []).append(slot)
        for pid, slots in by_pid.items():
            holder = Holder(id=f"process {pid}", team="unknown", seats=[], steps=[], since=0)
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                holder.id, holder.team = f"{holder.id} ({process.name()})", process.username()
                holder.since = process.create_time()
                holder.interactive = any(word in " ".join(process.cmdline()) for word in _NOTEBOOKS)
            yield holder, slots

    def _step(self, slots: list[Slot]) -> SpanUsage | None:
        own = {slot.device for slot in slots}
        seen = [
            c
            for r in self._readings
            for c in r.cards
            if c.uuid in own and c.busiest_unit is not None
        ]
        if not seen:
            return None
        cards = {
            MeasuredDevice(c.uuid): float(c.busiest_unit or 0)
            for c in sorted(seen, key=lambda c: c.busiest_unit or 0)
        }
        return SpanUsage(
            peak=max(cards.values()),
            is_complete=len(cards) == len(slots),
            is_exclusive=True,
            mean=sum(card.utilisation or 0 for card in seen) / len(seen),
            memory=max(card.memory_used_mib or 0 for card in seen) or None,
            samples=0,
            peak_by_device=cards,
        )
