"""This module reads a history from sacct, as a table with or without `-P`, as JSON or as YAML.

Each format is first read into Allocations, and one builder makes the history from those.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from giveway._model.doubts import GAIN_AND_SIZING, SIZING, Doubt, DoubtKind
from giveway._protocol.errors import UserError
from giveway._protocol.units import LONGEST_DURATION, count_of
from giveway._slurm.tres import Tres, parse_tres, tres_from_amounts
from giveway._sources.files.documents import dig, list_at, read_documents
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.skipped_rows import SkippedRows
from giveway._sources.files.table import LINES_SEARCHED_FOR_HEADER, SECONDS, Column, Row
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import (
    END_UNKNOWN,
    FINAL_STATE,
    NEVER_STARTED,
    NO_GPU,
    ONLY_SHARDS,
    STEP,
    History,
    HistoryRecord,
    JobMetadata,
    RecordedRequest,
)
from giveway._sources.slurm.parsable import ParsableTable

SACCT_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o JobID,JobIDRaw,User,Account,Partition,"
    "QOS,State,Submit,Eligible,Start,End,ElapsedRaw,Timelimit,ReqTRES,AllocTRES,NodeList"
)
_HOW_TO_EXPORT = f"Export it with: {SACCT_COMMAND}"
_HOW_TO_DATE = "Export it again with SLURM_TIME_FORMAT=standard."
IF_NO_GPUS = "Slurm records GPUs only if AccountingStorageTRES in slurm.conf has gres/gpu."
RUNAWAY_AFTER = 86400
"""A job that seems to run this long past its time limit is a record that Slurm never closed."""
_RUNAWAYS = Doubt(
    DoubtKind.ENDS_UNKNOWN,
    SIZING,
    "Much work was cut from jobs that seem to run far past their time limits, so the replay cannot "
    "show that any GPU is spare. Fix their records, or remove their rows.",
)
_SEVERAL_CLUSTERS = Doubt(
    DoubtKind.OTHER_FLEET,
    GAIN_AND_SIZING,
    "The jobs ran on several clusters, so a gain or a saving may come from joining those, and not "
    "from the policy. Export one cluster, with sacct's -M.",
)
_NO_VALUE = 0xFFFFFFFE
"""Slurm's NO_VAL, which stands for a number that is not set."""
_MINUTES_AND_SECONDS = re.compile("([0-9]{1,9}):([0-9]{2})")
_TIME_LIMIT = re.compile("([0-9]{1,4}-)?[0-9]{1,4}(:[0-5][0-9]){2}|[0-9]{1,4}:[0-5][0-9]")
_MAX_DIGITS_OF_MINUTES = 7
"""A longer number is one of Slurm's codes for no limit."""
_FRACTION = re.compile("[0-9]+[.,][0-9]+")
_INTERRUPTED_STATES = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")
_SACCT_HEADER = re.compile(
    r"(?i)(alloc|req)tres|^(?!.*gpu)(?=.*jobid)(?=.*(exitcode|alloccpus|nodelist|state))"
)
COLUMNS = {
    "JobID": Column("JobID JobIDRaw"),
    "AllocTRES": Column("AllocTRES"),
    "Elapsed": Column("ElapsedRaw Elapsed", SECONDS),
    **{name: Column(name, SECONDS) for name in ("Submit", "Eligible", "Start", "End")},
    **{name: Column(name) for name in ("User", "Account", "Partition", "QOS", "State", "Cluster")},
    **{name: Column(name) for name in ("ReqTRES", "Timelimit", "TimelimitRaw")},
}
REQUIRED = [["Submit"], ["JobID"], ["Start"], ["Elapsed", "End"], ["AllocTRES", "ReqTRES"]]


class Allocation(Struct, gc=False):
    """An allocation is one run of a job with GPUs. A requeued job has several."""

    id: str
    line: int
    cluster: str
    metadata: JobMetadata
    state: str
    submit: float
    eligible: float
    start: float
    elapsed: float | None
    """None if only its start is known."""
    has_ended: bool
    time_limit: float | None
    request: RecordedRequest


class SacctTable(ParsableTable):
    """This is sacct's table. If a column is missing, the advice is to export it again."""

    advice_on_cut_cells = f"sacct was run without -P, so it cut this short. {_HOW_TO_EXPORT}"
    advice_on_dates = _HOW_TO_DATE

    def _advice_on_missing_column(self, column: str) -> str:
        return _HOW_TO_EXPORT


def is_sacct(file: TextFile) -> bool:
    lines = file.head.split("\n", LINES_SEARCHED_FOR_HEADER)[:-1] or [file.head]
    return any(_SACCT_HEADER.search(line[:5000]) for line in lines)


def read_sacct(file: TextFile, dates: DateOrder | None) -> History:
    table = SacctTable(file, COLUMNS, REQUIRED, dates)
    history = History(file.name, "sacct")
    history.skipped = table.skipped
    parser = RowParser(table)
    allocations = filter(None, map(parser.parse, table.rows()))
    _build(history, allocations, has_eligible="Eligible" in table.positions)
    if lines := parser.lines_with_bad_limits:
        history.notes.append(
            f"Timelimit is not as sacct writes it for {count_of(len(lines), 'job')}, the first on "
            f"line {lines[0]}. Such a job is replayed with no time limit."
        )
    return history


def read_sacct_json(file: TextFile) -> History:
    history = History(file.name, "sacct --json")
    allocations = (parse_json_job(job, file, history.skipped) for job in json_jobs(file))
    return _build(history, filter(None, allocations), has_eligible=True)


class _Grant(NamedTuple):
    """This is what a row's state and resources say. Many rows have the same."""

    state: str
    request: RecordedRequest | None
    """None if it was not allocated any GPU."""
    reason_to_skip: str


class RowParser:
    """This turns the rows of one table into allocations."""

    def __init__(self, table: ParsableTable) -> None:
        self._table = table
        self.lines_with_bad_limits: list[int] = []
        self._has_ends = "End" in table.positions
        self._grant_of = table.cached(self._parse_grant, ("State", "AllocTRES", "ReqTRES"))
        self._time_limit_of = table.cached(_parse_time_limit, ("Timelimit", "TimelimitRaw"))
        self._owner_of = table.cached(
            _parse_owner, ("Cluster", "Account", "User", "QOS", "Partition")
        )

    def parse(self, row: Row) -> Allocation | None:
        """Return a row's allocation, or count the row as skipped."""
        table = self._table
        job_id = row.text("JobID")
        if "." in job_id:
            table.skipped.add(STEP, row.line)
            return None
        state, request, reason_to_skip = self._grant_of(row)
        if request is None or not row.has("Start"):
            tasks = _count_array_tasks(job_id.partition("[")[2])
            table.skipped.add(reason_to_skip, row.line, tasks)
            return None

        submit = row.timestamp("Submit")
        eligible = row.timestamp("Eligible") if row.has("Eligible") else submit
        start = row.timestamp("Start")
        if table.has_offsets and not row.text("Start").isdecimal():
            row.fail("Start", f"'{row.text('Start')[:40]}' has no day. {_HOW_TO_DATE}")
        has_end = self._has_ends and row.has("End")
        elapsed = _parse_elapsed(row, start, has_end=has_end)
        has_ended = has_end if self._has_ends else state != "RUNNING"
        time_limit = self._time_limit_of(row)
        if time_limit is None:
            self.lines_with_bad_limits.append(row.line)
        cluster, metadata = self._owner_of(row)
        return Allocation(
            job_id,
            row.line,
            cluster,
            metadata,
            state,
            submit,
            eligible,
            start,
            elapsed,
            has_ended,
            time_limit or None,
            request,
        )

    def _parse_grant(self, row: Row) -> _Grant:
        state = row.text("State").partition(" ")[0].upper()
        tres = None
        was_allocated = row.has("AllocTRES")
        if was_allocated:
            tres = row.read("AllocTRES", parse_tres)
        elif row.has("ReqTRES"):
            tres = row.read("ReqTRES", parse_tres)
            was_allocated = "AllocTRES" not in self._table.positions
        if tres and tres.gpus and was_allocated and state != "PENDING":
            return _Grant(state, _request_of(tres), NEVER_STARTED)
        return _Grant(state, None, _reason_to_skip(tres))


def _parse_owner(row: Row) -> tuple[str, JobMetadata]:
    """Return a job's cluster, and whose job it is."""
    names = map(row.text, ("Account", "User", "QOS", "Partition"))
    return row.text("Cluster"), _metadata(*names)


def _request_of(tres: Tres) -> RecordedRequest:
    return RecordedRequest(tres.gpus, tres.cpus, tres.memory, tres.models, tres.nodes)


def _parse_elapsed(row: Row, start: float, *, has_end: bool) -> float | None:
    text = row.text("Elapsed")
    if text.isdecimal():
        return row.seconds("Elapsed")
    # A spreadsheet may write 2:30, in hours or minutes, or 0.1042, in days. The end is surer.
    is_fraction = _FRACTION.fullmatch(text)
    if text[:1].isdecimal() and not (has_end and (is_fraction or text.count(":") == 1)):
        elapsed = _parse_duration(row, "Elapsed")
        if is_fraction and elapsed % 1:
            row.fail("Elapsed", f"'{text[:40]}' could be days or seconds. {_HOW_TO_EXPORT}")
        return elapsed
    return max(0, row.timestamp("End") - start) if has_end else None


def _parse_time_limit(row: Row) -> float | None:
    """Return None if a spreadsheet has changed it, and 0 for a word or a blank.

    The words are UNLIMITED, and Partition_Limit, whose length sacct does not give.
    """
    minutes = row.text("TimelimitRaw")
    if minutes.isdecimal() and len(minutes) <= _MAX_DIGITS_OF_MINUTES:
        return int(minutes) * 60
    text = row.text("Timelimit")
    if _TIME_LIMIT.fullmatch(text):
        return _parse_duration(row, "Timelimit")
    return None if text[:1].isdecimal() else 0


def _parse_duration(row: Row, column: str) -> float:
    """Parse a duration as Slurm writes it, where 2:30 is minutes and seconds."""
    short = _MINUTES_AND_SECONDS.fullmatch(row.text(column))
    return int(short[1]) * 60 + int(short[2]) if short else row.seconds(column)


def _reason_to_skip(tres: Tres | None) -> str:
    if tres is None or tres.gpus:
        return NEVER_STARTED
    return ONLY_SHARDS if tres.has_shards else NO_GPU


def _count_array_tasks(ranges: str) -> int:
    """Return how many pending tasks one row of an array stands for, as in `5-99%10`."""
    spans = re.findall(r"(?:^|,)([0-9]{1,9})(?:-([0-9]{1,9}))?(?::([1-9][0-9]{0,8}))?", ranges)
    counts = (
        len(range(int(first), int(last or first) + 1, int(step or 1)))
        for first, last, step in spans
    )
    return sum(counts) or 1


def _metadata(account: str, user: str, qos: str, partition: str) -> JobMetadata:
    team = account or user or "default"
    return JobMetadata(team, user or team, classes=tuple(filter(None, (qos, partition))))


def json_jobs(file: TextFile) -> Iterator[Any]:
    for _, document in read_documents(file, _HOW_TO_EXPORT):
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
            f"JSON. {_HOW_TO_EXPORT}"
        )

    tres = _json_tres(job, "allocated")
    start = json_number(job, "time", "start")
    states = dig(job, "state", "current")
    state = str(states[0] if states and isinstance(states, list) else states)
    if not (tres.gpus and start) or state == "PENDING":
        reason = _reason_to_skip(tres if tres.gpus else _json_tres(job, "requested"))
        skipped.add(reason, f"job {job_id}", _count_array_tasks(json_text(job, "array", "task")))
        return None

    end = json_number(job, "time", "end")
    elapsed = json_number(job, "time", "elapsed")
    if elapsed is None and end:
        elapsed = max(0, end - start)
    limit_in_minutes = json_number(job, "time", "limit")
    metadata = _metadata(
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
        request=_request_of(tres),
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


def _build(history: History, allocations: Iterable[Allocation], *, has_eligible: bool) -> History:
    """Add a record for each allocation, and say what had to be assumed."""
    clusters: dict[str, int] = {}
    unfinished: list[tuple[HistoryRecord, Allocation]] = []
    latest = 0.0
    held = 0
    interrupted = 0
    has_heterogeneous_jobs = False
    for run in allocations:
        if run.elapsed is None and (run.has_ended or FINAL_STATE.match(run.state)):
            history.skipped.add(END_UNKNOWN, run.line or f"job {run.id}")
            continue
        arrival = run.submit
        if run.eligible > arrival and run.start > arrival:
            arrival = min(run.eligible, run.start)
            held += 1
        record = HistoryRecord(
            run.id, run.line, run.metadata, run.request, arrival, run.elapsed or 0, run.start
        )
        if record.duration > LONGEST_DURATION:
            raise UserError(
                f"{history.source}: job {run.id} ran for more than 100 years. Remove it."
            )
        record.time_limit = run.time_limit
        if run.state == "PREEMPTED":
            record.preemptions = 1
        if clusters.setdefault(run.cluster, len(clusters)) > 0:
            # Only the first cluster's jobs keep their bare ids.
            record.id = f"{run.cluster}/{run.id}"
        history.add(record, may_repeat=True)

        if run.start + record.duration > latest:
            latest = run.start + record.duration
        if not run.has_ended:
            unfinished.append((record, run))
        if run.state in _INTERRUPTED_STATES:
            interrupted += 1
        if "+" in run.id:
            has_heterogeneous_jobs = True
        if run.state:
            history.knows_preemptions = True

    _end_unfinished(history, unfinished, latest)
    history.extend_limits_to_durations()
    history.assumptions += _assumptions(
        held=held,
        interrupted=interrupted,
        has_eligible=has_eligible,
        has_heterogeneous_jobs=has_heterogeneous_jobs,
    )
    if len(clusters) > 1:
        history.notes.append("the jobs come from several clusters, and are replayed on one.")
        history.doubts.append(_SEVERAL_CLUSTERS)
    return history.finish(is_dated=True, advice_if_empty=IF_NO_GPUS)


def _assumptions(
    *, held: int, interrupted: int, has_eligible: bool, has_heterogeneous_jobs: bool
) -> Iterator[str]:
    if held:
        yield (
            "Time spent on a hold, a dependency or an array's throttle does not count as waiting. "
            f"For {count_of(held, 'job')}, the replay uses the eligible time as the arrival."
        )
    if not has_eligible:
        yield "With no column Eligible, time spent on a hold or a dependency counts as a real wait."
    if interrupted:
        yield (
            f"{count_of(interrupted, 'run')} ended in a requeue, a preemption or a failed node. "
            "Each run is replayed as a job of its own, so the work that they lost is replayed too."
        )
    if has_heterogeneous_jobs:
        yield "The components of a heterogeneous job are replayed as separate jobs."
    yield (
        "A job may use any node with the GPU model that it had. Partitions, reservations, "
        "features and limits per user are not replayed."
    )


def _end_unfinished(
    history: History, unfinished: list[tuple[HistoryRecord, Allocation]], latest: float
) -> None:
    """End the jobs that were still running at `latest`, the last time in the export.

    A record that Slurm never closed would hold its GPUs for years, so it ends at its time limit.
    """
    running = 0
    runaways = []
    gpu_hours_cut = 0.0
    for record, run in unfinished:
        if history.get(record.id) is not record:
            continue  # An overlapping export has a longer record of the same run.
        record.duration = latest - run.start if run.elapsed is None else run.elapsed
        if run.time_limit and record.duration > run.time_limit + RUNAWAY_AFTER:
            runaways.append(record.id)
            gpu_hours_cut += (record.duration - run.time_limit) * record.request.gpus / 3600
            record.duration = run.time_limit
        else:
            running += 1
    if running:
        history.assumptions.append(
            f"Jobs that were still running at the export ({running:,}) are taken to end then."
        )
    if runaways:
        history.notes.append(
            f"Slurm shows {count_of(len(runaways), 'job')}, such as job {runaways[0]}, as running "
            f"for days past the time limit. Cutting each to its limit removed {gpu_hours_cut:,.0f} "
            "GPU-hours. 'sacctmgr show runawayjobs' fixes such records."
        )
        history.doubt_if_much(gpu_hours_cut * 3600, _RUNAWAYS)
