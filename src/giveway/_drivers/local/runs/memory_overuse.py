"""This module finds jobs that use more of a shared GPU's memory than they were given.

Nothing can enforce a share, so `giveway status` warns of them.
"""

from collections.abc import Iterator, Mapping

import psutil

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.run import SupervisedRun
from giveway._protocol.units import show_memory


def memory_overuse_warnings(machine: Machine, runs: Mapping[str, SupervisedRun]) -> Iterator[str]:
    for job_id, run in runs.items():
        for number in machine.slot_numbers(run.devices):
            slot = machine.slots[number]
            if slot.reading is None or not slot.memory or run.task.share >= slot.slice.size:
                continue
            memory_by_pid = slot.reading.processes | slot.reading.graphics
            used = sum(memory_by_pid.get(pid, 0) for pid in _pids_of(run))
            allowed = machine.memory_allowance(number, run.task.share)
            if used > allowed:
                yield (
                    f"job {job_id} uses {show_memory(used)} of GPU {number}, and is allowed "
                    f"{show_memory(allowed)}. Other jobs on that GPU may run out of memory."
                )


def _pids_of(run: SupervisedRun) -> list[int]:
    supervisor = run.supervisor_pid
    if not supervisor:
        return []
    try:
        return [child.pid for child in psutil.Process(supervisor).children(recursive=True)]
    except psutil.Error:
        return []
