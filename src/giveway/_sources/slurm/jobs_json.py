"""This module reads a history from sacct's JSON or YAML."""

from collections.abc import Iterator
from typing import Any

from giveway._slurm.tres import Tres, tres_from_amounts
from giveway._sources.files.documents import dig, list_at, read_documents
from giveway._sources.files.skipped_rows import SkippedRows
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import (
    History,
)
from giveway._sources.slurm.allocations import (
    HOW_TO_EXPORT,
    SACCT_COMMAND,
    Allocation,
    build_history,
    count_array_tasks,
    metadata_of,
    request_of,
    why_skipped,
)

_NO_VALUE = 0xFFFFFFFE
"""Slurm's NO_VAL, which stands for a number that is not set."""


def read_sacct_json(file: TextFile) -> History:
    history = History(file.name, "sacct --json")
    allocations = (parse_json_job(job, file, history.skipped) for job in json_jobs(file))
    return build_history(history, filter(None, allocations), has_eligible=True)


def json_jobs(file: TextFile) -> Iterator[Any]:
    for _, document in read_documents(file, HOW_TO_EXPORT):
        jobs = [document] if dig(document, "job_id") else dig(document, "jobs")
        if not isinstance(jobs, list):
            file.fail(
                "it has no list of jobs. JSON and YAML are read only from sacct and kubectl, "
                f"so save other jobs as CSV. For Slurm: {SACCT_COMMAND}"
            )
        yield from jobs


def parse_json_job(job: Any, file: TextFile, skipped: SkippedRows) -> Allocation | None:
    """Return a job's allocation, or count the job as skipped."""
    job_id = _json_job_id(job)
    submit = json_number(job, "time", "submission")
    if not job_id or submit is None:
        file.fail(
            f"job {job_id or 'with no job_id'} has no time.submission, so this is not sacct's "
            f"JSON. {HOW_TO_EXPORT}"
        )

    tres = _json_tres(job, "allocated")
    start = json_number(job, "time", "start")
    states = dig(job, "state", "current")
    state = str(states[0] if states and isinstance(states, list) else states)
    if not (tres.gpus and start) or state == "PENDING":
        reason = why_skipped(tres if tres.gpus else _json_tres(job, "requested"))
        skipped.add(reason, f"job {job_id}", count_array_tasks(json_text(job, "array", "task")))
        return None

    end = json_number(job, "time", "end")
    elapsed = json_number(job, "time", "elapsed")
    if elapsed is None and end:
        elapsed = max(0, end - start)
    limit_in_minutes = json_number(job, "time", "limit")
    metadata = metadata_of(
        account=json_text(job, "account"),
        user=json_text(job, "user"),
        qos=json_text(job, "qos"),
        partition=json_text(job, "partition"),
    )
    return Allocation(
        id=job_id,
        line=0,
        cluster=json_text(job, "cluster"),
        metadata=metadata,
        state=state,
        submit=submit,
        eligible=json_number(job, "time", "eligible") or submit,
        start=start,
        elapsed=elapsed,
        has_ended=bool(end),
        time_limit=limit_in_minutes * 60 if limit_in_minutes else None,
        request=request_of(tres),
    )


def _json_job_id(job: Any) -> str:
    """Return the id as the table has it: 7_2 in an array, and 7+2 in a heterogeneous job."""
    array_id = json_number(job, "array", "job_id")
    task_id = json_number(job, "array", "task_id")
    if array_id and task_id is not None:
        return f"{array_id}_{task_id}"
    job_id = json_text(job, "job_id")
    leader_id = json_number(job, "het", "job_id")
    if leader_id and job_id:
        return f"{leader_id}+{json_number(job, 'het', 'job_offset') or 0}"
    return job_id


def json_text(raw: Any, *keys: str) -> str:
    return str(dig(raw, *keys) or "")


def json_number(raw: Any, *keys: str) -> float | None:
    """Return a number, or None if it is not set. Slurm after 22.05 wraps each in an object."""
    value = dig(raw, *keys)
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return value if isinstance(value, int | float) and 0 <= value < _NO_VALUE else None


def _json_tres(job: Any, key: str) -> Tres:
    amounts = {}
    for resource in list_at(job, "tres", key):
        parts = (dig(resource, "type"), dig(resource, "name"))
        amounts["/".join(map(str, filter(None, parts)))] = json_number(resource, "count") or 0
    return tres_from_amounts(amounts)
