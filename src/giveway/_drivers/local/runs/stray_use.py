"""This module finds jobs that use a GPU which they were not given.

Without `enforce_limits`, any script can set CUDA_VISIBLE_DEVICES, so `giveway status` warns.
"""

import contextlib
from collections.abc import Iterator, Mapping

import psutil

from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.runs.run import SupervisedRun


def stray_use_warnings(machine: Machine, runs: Mapping[str, SupervisedRun]) -> Iterator[str]:
    for number, slot in enumerate(machine.slots):
        # A GPU with MIG on lists its slices' processes too.
        if slot.reading is None or slot.reading.slices is not None:
            continue
        ancestors = _ancestors_of(list(slot.reading.processes))
        if not ancestors:
            continue
        for job_id, run in runs.items():
            if slot.device not in run.devices and run.supervisor_pid in ancestors:
                yield (
                    f"job {job_id} uses GPU {number}, which it was not given. Its script or its "
                    "launcher's options may be replacing CUDA_VISIBLE_DEVICES."
                )


def _ancestors_of(pids: list[int]) -> set[int]:
    ancestors: set[int] = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error, ValueError):
            ancestors.update(parent.pid for parent in psutil.Process(pid).parents())
    return ancestors
