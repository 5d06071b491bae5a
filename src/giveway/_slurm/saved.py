"""This module reads tables that were saved from squeue, sinfo and sacct.

They have a header, and `|` between their cells. Only the last column may hold that character.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from giveway._protocol.errors import UserError
from giveway._slurm.jobs import JOB_FIELDS, Job, job_from
from giveway._slurm.nodes import NODE_FIELDS, Node, merged, node_from
from giveway._slurm.runs import RUN_FIELDS, Run, run_from

T = TypeVar("T")


def _format(fields: str) -> str:
    return "'" + ":0|,".join(fields.split()) + ":0'"


SQUEUE_COMMAND = "SLURM_TIME_FORMAT=%s squeue -a -O " + _format(
    "JobArrayID UserName Account Partition QOS State SubmitTime EligibleTime StartTime TimeLimit "
    "NodeList tres-alloc tres-per-job tres-per-node tres-per-task NumTasks PriorityLong Reason"
)
SINFO_COMMAND = "SLURM_TIME_FORMAT=%s sinfo -a -N -O " + _format(" ".join(NODE_FIELDS))
SACCT_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o JobID,JobIDRaw,User,Account,"
    "Partition,QOS,State,Submit,Eligible,Start,End,ElapsedRaw,Timelimit,ReqTRES,AllocTRES,NodeList"
)


def read_jobs(lines: Iterable[str], source: str) -> list[Job]:
    required = ["JOBID", "STATE", "TRES_ALLOC"]
    return list(_read(lines, source, JOB_FIELDS.values(), required, job_from, SQUEUE_COMMAND))


def read_nodes(lines: Iterable[str], source: str) -> list[Node]:
    required = ["NODELIST", "STATECOMPLETE", "GRES", "GRES_USED"]
    return merged(_read(lines, source, NODE_FIELDS.values(), required, node_from, SINFO_COMMAND))


def read_runs(lines: Iterable[str], source: str) -> list[Run]:
    required = ["JobID", "State", "Start", "End", "AllocTRES"]
    runs = _read(lines, source, RUN_FIELDS, required, run_from, SACCT_COMMAND)
    # Without -X, a job's steps follow it, and repeat its GPUs.
    return [run for run in runs if "." not in run.id]


def _read(
    lines: Iterable[str],
    source: str,
    columns: Iterable[str],
    required: Sequence[str],
    make: Callable[[Sequence[str]], T],
    command: str,
) -> Iterator[T]:
    advice = f"Save it with: {command}"
    numbered = ((number, line.strip()) for number, line in enumerate(lines, start=1))
    rows = ((number, line) for number, line in numbered if line and not line.startswith("#"))
    _, first_line = next(rows, (0, ""))
    header = [name.strip().upper() for name in first_line.split("|")]
    for name in required:
        if name.upper() not in header:
            raise UserError(f"{source}: its first line has no column {name}. {advice}")
    positions = [header.index(c.upper()) if c and c.upper() in header else None for c in columns]
    for number, line in rows:
        if line == first_line:
            continue  # Several exports were joined.
        cells = line.split("|", len(header) - 1)
        try:
            if len(cells) < len(header):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}.")
            yield make(["" if at is None else cells[at].strip() for at in positions])
        except ValueError as error:
            raise UserError(f"{source}, line {number}: {error} {advice}") from None
