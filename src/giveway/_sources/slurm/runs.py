"""This module reads saved sacct output as runs, like those that a live cluster gives.

The rows are parsed as they are for a replay. A run has their nodes and names besides.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from giveway._protocol.units import count_of
from giveway._slurm.cells import word
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.runs import Run
from giveway._slurm.tres import Tres
from giveway._sources.files.columns import Column
from giveway._sources.files.skipped_rows import SkippedRows
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import END_UNKNOWN, NEVER_STARTED, NO_GPU, STEP
from giveway._sources.slurm.allocations import IF_NO_GPUS, RUNAWAY_AFTER, Allocation
from giveway._sources.slurm.documents import is_slurm_document
from giveway._sources.slurm.jobs import COLUMNS, REQUIRED, RowParser, SacctTable
from giveway._sources.slurm.jobs_json import json_jobs, json_number, json_text, parse_json_job

_DETAILS = {
    "JobIDRaw": "job_id",
    "User": "user",
    "Account": "account",
    "Partition": "partition",
    "QOS": "qos",
    "NodeList": "nodes",
    "JobName": "name",
}
"""These are the columns that a run takes as they are, each with its key in JSON."""
_COLUMNS = COLUMNS | {name: Column(name) for name in _DETAILS}
_NO_ELAPSED = "it has not ended, and does not say for how long it has run"
_HOLD_NO_GPUS = (NEVER_STARTED, NO_GPU, STEP)


class Accounts(NamedTuple):
    """These are the runs that held GPUs, each once."""

    runs: list[Run]
    notes: list[str]
    has_local_times: bool = False
    """Whether its times were written with no zone, and so may be hours out."""
    gaps: tuple[str, ...] = ()
    """Why runs may be missing, in whole sentences."""


def read_runs(file: TextFile) -> Accounts:
    if is_slurm_document(file):
        skipped = SkippedRows()
        runs = list(_json_runs(file, skipped))
        has_local_times = False
    else:
        table = SacctTable(file, _COLUMNS, REQUIRED)
        skipped = table.skipped
        runs = list(_table_runs(table))
        has_local_times = table.has_dates
    if not runs and any(group.reason == NO_GPU for group in skipped.all()):
        file.fail(f"no job in it had a GPU. {IF_NO_GPUS}")
    if not runs and any(group.reason != NEVER_STARTED for group in skipped.all()):
        file.fail(f"none of its rows can be counted: {skipped}.")
    accounts = accounts_of(runs)
    if has_local_times:
        accounts.notes.append(
            f"{file.name}: times with no zone are read as UTC. Save it with SLURM_TIME_FORMAT=%s."
        )
    gaps = tuple(
        f"{file.name}: {count_of(group.count, 'row')}, the first at {group.first}, cannot be "
        f"counted, because {group.reason}."
        for group in skipped.all()
        if group.reason not in _HOLD_NO_GPUS
    )
    return accounts._replace(has_local_times=has_local_times, gaps=gaps)


def accounts_of(records: Iterable[Run]) -> Accounts:
    """Keep the latest record of each run with GPUs, and close those that Slurm never closed."""
    runs: dict[tuple[str, float], Run] = {}
    runaways = []
    for run in records:
        if run.start is None or not run.tres.gpus or run.state == "PENDING":
            continue
        limit = run.time_limit
        if limit and run.end is None and run.elapsed > limit + RUNAWAY_AFTER:
            runaways.append(run.id)
            run = run._replace(end=run.start + limit, elapsed=limit)
        key = (run.id, run.start or 0)
        runs[key] = max(runs.get(key, run), run, key=lambda each: (each.elapsed, bool(each.end)))
    notes = []
    if runaways:
        notes.append(
            f"Slurm shows {count_of(len(runaways), 'job')}, such as job {runaways[0]}, as running "
            "for days past the time limit. Each is cut to its limit. 'sacctmgr show runawayjobs' "
            "fixes such records."
        )
    return Accounts(list(runs.values()), notes)


def period_of(run: Run) -> tuple[float, float]:
    """Return when a run had its GPUs. If it has not ended, this is up to when it was read."""
    start = run.start or 0
    return start, run.end or start + run.elapsed


def _table_runs(table: SacctTable) -> Iterator[Run]:
    parser = RowParser(table)
    for row in table.rows():
        allocation = parser.parse(row)
        if allocation is None:
            continue
        if allocation.elapsed is None:
            table.skipped.add(END_UNKNOWN if allocation.has_ended else _NO_ELAPSED, row.line)
            continue
        if row.has("NodeList"):
            row.read("NodeList", expand_hostlist)
        end = row.timestamp("End") if row.has("End") else None
        yield _run_of(allocation, end, *map(row.text, _DETAILS))


def _json_runs(file: TextFile, skipped: SkippedRows) -> Iterator[Run]:
    for job in json_jobs(file):
        allocation = parse_json_job(job, file, skipped)
        if allocation is None:
            continue
        if allocation.elapsed is None:
            skipped.add(_NO_ELAPSED, f"job {allocation.id}")
            continue
        details = (json_text(job, key) for key in _DETAILS.values())
        run = _run_of(allocation, json_number(job, "time", "end"), *details)
        try:
            expand_hostlist(run.nodelist)
        except ValueError as error:
            file.fail(f"job {run.id}: {error}")
        yield run


def _run_of(allocation: Allocation, end: float | None, *details: str) -> Run:
    raw_id, user, account, partition, qos, nodelist, name = details
    request = allocation.request
    elapsed = allocation.elapsed or 0
    return Run(
        id=allocation.id,
        raw_id=raw_id or allocation.id,
        user=user,
        account=account,
        partition=partition,
        qos=qos,
        state=allocation.state,
        submit=allocation.submit,
        eligible=allocation.eligible,
        start=allocation.start,
        # A job keeps its GPUs while it is suspended, which its elapsed time leaves out.
        end=(end or allocation.start + elapsed) if allocation.has_ended else None,
        elapsed=elapsed,
        time_limit=allocation.time_limit,
        tres=Tres(int(request.gpus), request.models, 0, 0, 0, has_shards=False),
        nodelist=word(nodelist),
        exit_code=0,
        signal=0,
        name=name,
        comment="",
        work_dir="",
    )
