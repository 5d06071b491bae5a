"""This module converts between a JobRecord and a row of the `jobs` table.

The record has one JobProgress. The table spreads that over seven columns, which are named as its
stored fields are. The time that a job has used has no column, as it follows from the job's runs.
Failed nominations are not stored.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from giveway._model.progress import JobProgress
from giveway._store.records import JobRecord, RunRecord

_COUNTS = ("attempts", "preemptions", "retries", "time_outs", "time_saved")
_PROGRESS_COLUMNS = (*_COUNTS, "saving", "waiting_since")


def job_to_row(job: JobRecord) -> dict[str, Any]:
    # A task has its sweep's environment, which is stored once.
    stored = replace(job, environment=None) if job.spec.sweep_id else job
    row: dict[str, Any] = msgspec.to_builtins(stored)
    # A JobProgress leaves out the fields that are at their defaults, but no column may be null.
    defaults: dict[str, Any] = dict.fromkeys(_COUNTS, 0) | {"saving": {}}
    progress = defaults | {"waiting_since": job.spec.submitted_at} | row.pop("progress")
    return row | {column: progress[column] for column in _PROGRESS_COLUMNS}


def job_from_row(row: Mapping[str, Any]) -> JobRecord:
    progress = {column: row[column] for column in _PROGRESS_COLUMNS}
    return msgspec.convert({**row, "progress": progress}, JobRecord)


def with_time_used(progress: JobProgress, runs: Iterable[RunRecord]) -> JobProgress:
    """Add the time used and run to a row's progress, by counting the job's runs again in order."""
    recounted = JobProgress()
    for run in runs:
        if run.ended_at is not None:
            recounted = recounted.after_stop(run.stop_reason, run.ended_at, run.duration)
    return replace(progress, time_used=recounted.time_used, time_run=recounted.time_run)
