"""This module reads where jobs run: their steps' nodes, and their GPUs on each node."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from giveway._slurm import cells
from giveway._slurm.gres import gpu_indexes
from giveway._slurm.hostlist import expand_hostlist

STEP_FIELDS = ("StepID", "StepName", "Nodes", "StartTime")

GpuIndexes = dict[str, tuple[int, ...]]
"""These are a job's GPUs on each of its nodes."""

_JOB_OR_NODES = re.compile(
    r"^JobId=([0-9]+) |^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)$", re.MULTILINE
)


class Step(NamedTuple):
    """A step is one srun of a job, or its batch script."""

    id: str
    """Such as `7.0`, `7_2.0` or `7.batch`."""
    job_id: str
    name: str
    nodelist: str
    start: float | None

    @property
    def nodes(self) -> list[str]:
        return expand_hostlist(self.nodelist)


def step_from(row: Sequence[str]) -> Step:
    step_id, name, nodelist, start = row
    job_id = step_id.partition(".")[0]
    return Step(step_id, job_id, name, cells.word(nodelist), cells.timestamp(start))


def gpu_indexes_in(details: str) -> dict[str, GpuIndexes]:
    """Return each job's GPUs, by raw id, from `scontrol --details show job`.

    scontrol prints names and comments as they are, so one with several lines can look like a job
    or a node. The real one is printed too, so whatever appears twice is left out.
    """
    jobs: dict[str, GpuIndexes] = {}
    mentions: Counter[str] = Counter()
    job_id = ""
    for next_id, nodelist, gres in _JOB_OR_NODES.findall(details):
        if next_id:
            job_id = next_id
            mentions[job_id] += 1
            continue
        placement = jobs.setdefault(job_id, {})
        try:
            found = dict.fromkeys(expand_hostlist(nodelist), gpu_indexes(gres))
        except ValueError:
            continue  # Slurm did not write this line.
        if not found.keys().isdisjoint(placement):
            mentions[job_id] += 1
        placement |= found
    return {job_id: placement for job_id, placement in jobs.items() if mentions[job_id] == 1}
