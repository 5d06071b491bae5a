"""This module reads saved squeue output, as a table, as JSON or as YAML."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.jobs import JOB_FIELDS, Job, job_from
from giveway._sources.files.columns import SECONDS, Column
from giveway._sources.files.documents import dig, read_documents
from giveway._sources.files.text_file import TextFile
from giveway._sources.slurm.documents import is_slurm_document
from giveway._sources.slurm.jobs_json import json_number, json_text
from giveway._sources.slurm.parsable import ParsableTable

SQUEUE_COMMAND = (
    "SLURM_TIME_FORMAT=%s squeue -a -O 'JobArrayID:0|,JobID:0|,UserName:0|,Account:0|,Partition:0|,"
    "QOS:0|,State:0|,PriorityLong:0|,SubmitTime:0|,EligibleTime:0|,StartTime:0|,TimeLimit:0|,"
    "NodeList:0|,tres-alloc:0|,tres-per-job:0|,tres-per-node:0|,tres-per-task:0|,NumTasks:0|,"
    "Reason:0'"
)
_HOW_TO_SAVE = f"Save it with: {SQUEUE_COMMAND}"
_HEADER = re.compile(r"(?im)^(?=.*JOBID).*(TRES_ALLOC|TRES_PER_|NODELIST\(REASON\))")
_TEXT_KEYS = {
    "USER": "user_name",
    "ACCOUNT": "account",
    "PARTITION": "partition",
    "QOS": "qos",
    "REASON": "state_reason",
    "NODELIST": "nodes",
    "TRES_PER_JOB": "tres_per_job",
    "TRES_PER_NODE": "tres_per_node",
    "TRES_PER_TASK": "tres_per_task",
}
_TIME_KEYS = {name: name.lower() for name in ("SUBMIT_TIME", "ELIGIBLE_TIME", "START_TIME")}
_NUMBER_KEYS = {"PRIORITY": "priority", "TASKS": "tasks", **_TIME_KEYS}
"""These map the headings of the table to the keys of the JSON."""
_NEEDED = ("JOBID", "STATE", "TRES_ALLOC", "NODELIST", "PARTITION", "REASON", "START_TIME")
_COLUMNS = {
    name: Column(name, SECONDS if name in _TIME_KEYS else {})
    for name in (*_NEEDED, *_TEXT_KEYS, *_NUMBER_KEYS, "TIME_LIMIT")
}
_STATE = re.compile("[A-Z_]{4,}")

_Cells = dict[str, str]
"""A job's cells by their headings, with its raw id under RAW_ID."""


class Queue(NamedTuple):
    """These are the jobs that a controller had at one moment."""

    jobs: list[Job]
    notes: list[str]


class _SqueueTable(ParsableTable):
    """This is squeue's table. If a column is missing, the advice is to save it again."""

    advice_on_dates = _HOW_TO_SAVE

    def _advice_on_missing_column(self, column: str) -> str:
        return _HOW_TO_SAVE

    def raw_id_position(self) -> int:
        """squeue gives both of a job's ids the same heading."""
        first = self.positions["JOBID"]
        return first + 1 if self._headings[first + 1 :][:1] == [self.heading("JOBID")] else first


def is_squeue(file: TextFile) -> bool:
    if is_slurm_document(file):
        return re.search(r'\b(job_state|last_backfill)"?:', file.head) is not None
    return any(_HEADER.match(line[:5000]) for line in file.head.split("\n", 50)[:50])


def read_queue(file: TextFile) -> Queue:
    notes: list[str] = []
    jobs = {}
    for line, cells in _json_rows(file) if is_slurm_document(file) else _table_rows(file, notes):
        cells["STATE"] = cells["STATE"].upper()
        row = [
            cells.get("RAW_ID" if field == "JobID" else heading, "")
            for field, heading in JOB_FIELDS.items()
        ]
        try:
            if not _STATE.fullmatch(cells["STATE"]):
                raise ValueError("its state is not written in full.")
            job = job_from(row)
            expand_hostlist(job.nodelist)
        except ValueError as error:
            file.fail(f"job {cells['JOBID'][:40]}: {error} {_HOW_TO_SAVE}", line)
        jobs[job.id] = job
    return Queue(list(jobs.values()), notes)


def _table_rows(file: TextFile, notes: list[str]) -> Iterator[tuple[int | None, _Cells]]:
    table = _SqueueTable(file, _COLUMNS, [[name] for name in _NEEDED])
    raw_id_at = table.raw_id_position()
    for row in table.rows():
        cells = {name: row.text(name) for name in _COLUMNS}
        for name in _TIME_KEYS:
            cells[name] = f"{row.timestamp(name):.0f}" if row.has(name) else ""
        yield row.line, cells | {"RAW_ID": row.cells[raw_id_at].strip()}
    if table.skipped.all():
        file.fail(f"some rows cannot be read: {table.skipped}. {_HOW_TO_SAVE}")
    if table.has_dates:
        notes.append(
            f"{file.name}: times with no zone are read as UTC. Save it with SLURM_TIME_FORMAT=%s."
        )


def _json_rows(file: TextFile) -> Iterator[tuple[int | None, _Cells]]:
    for _, document in read_documents(file, _HOW_TO_SAVE):
        jobs = dig(document, "jobs")
        if not isinstance(jobs, list):
            file.fail(f"it has no list of jobs. {_HOW_TO_SAVE}")
        for job in jobs:
            yield None, _json_cells(job)


def _json_cells(job: Any) -> _Cells:
    cells = {heading: json_text(job, key) for heading, key in _TEXT_KEYS.items()}
    cells |= {name: f"{json_number(job, key) or 0:.0f}" for name, key in _NUMBER_KEYS.items()}
    states = dig(job, "job_state")
    if isinstance(states, list):
        states = "COMPLETING" if "COMPLETING" in states else next(iter(states), "")
    minutes = json_number(job, "time_limit")
    return cells | {
        "JOBID": _json_id(job),
        "RAW_ID": json_text(job, "job_id"),
        "STATE": str(states or ""),
        "TIME_LIMIT": f"{minutes // 60:.0f}:{minutes % 60:.0f}:00" if minutes else "",
        "TRES_ALLOC": json_text(job, "tres_alloc_str") or json_text(job, "tres_req_str"),
    }


def _json_id(job: Any) -> str:
    """Return the id as the table has it."""
    if not (array_id := json_number(job, "array_job_id")):
        return json_text(job, "job_id")
    if tasks := json_text(job, "array_task_string"):
        return f"{array_id}_[{tasks}]"
    return f"{array_id}_{json_number(job, 'array_task_id') or 0}"
