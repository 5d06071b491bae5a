"""Jobs that use more of a shared card's memory than they were given. Nothing can stop them."""

from collections.abc import Iterator, Mapping

import psutil

from giveway._drivers.local.machine import Machine
from giveway._drivers.local.run import Run
from giveway._protocol.units import show_memory


def overdrafts(machine: Machine, runs: Mapping[str, Run]) -> Iterator[str]:
    for job_id, run in runs.items():
        for number in machine.slot_numbers(run.devices):
            slot = machine.slots[number]
            if slot.reading and run.part.share < slot.cut.size:
                used = sum(slot.reading.processes.get(pid, 0) for pid in _processes_of(run))
                allowed = machine.allowance(number, run.part.share)
                if used > allowed:
                    yield (
                        f"job {job_id} uses {show_memory(used)} of GPU {number}, and is allowed "
                        f"{show_memory(allowed)}. Jobs beside it may run out of memory."
                    )


def _processes_of(run: Run) -> list[int]:
    try:
        pid = run.supervisor_pid
        return [child.pid for child in psutil.Process(pid).children(recursive=True)] if pid else []
    except psutil.Error:
        return []
