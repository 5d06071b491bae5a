"""Jobs from sacct, as `--parsable2`, `--parsable` or `--json`."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from giveway._protocol.units import count_of
from giveway._sources.files.documents import dig, read_documents
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.table import LINES_SEARCHED_FOR_HEADER, SECONDS, Column, Row
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import (
    NEVER_STARTED,
    NO_GPU,
    History,
    HistoryRecord,
    JobMetadata,
    RecordedRequest,
)
from giveway._sources.slurm.parsable import Parsable
from giveway._sources.slurm.tres import Tres, parse_tres, tres_from_amounts

COMMAND = (
    "sacct -a -X -D -P -S now-30days -o JobID,User,Account,Partition,QOS,State,"
    "Submit,Eligible,Start,End,ElapsedRaw,Timelimit,ReqTRES,AllocTRES"
)
_HOW = f"Export it with: {COMMAND}"
_NO_GPUS = "Slurm records GPUs only if AccountingStorageTRES in slurm.conf has gres/gpu."
_STALE_AFTER = 86400
_NO_VALUE = 0xFFFFFFFE
_COLUMNS = {
    "JobID": Column("JobID JobIDRaw"),
    "AllocTRES": Column("AllocTRES"),
    "Elapsed": Column("ElapsedRaw Elapsed", SECONDS),
    **{name: Column(name, SECONDS) for name in ("Submit", "Eligible", "Start", "End")},
    **{
        name: Column(name)
        for name in (
            *("User", "Account", "Partition", "QOS", "State", "Cluster"),
            *("ReqTRES", "Timelimit", "TimelimitRaw"),
        )
    },
}
_REQUIRED = [["Submit"], ["JobID"], ["Start"], ["Elapsed", "End"], ["AllocTRES", "ReqTRES"]]


class _Entry(NamedTuple):
    """One record of a job that started. `elapsed` is None if only its start is known."""

    id: str
    line: int
    cluster: str
    marks: JobMetadata
    state: str
    submit: float
    eligible: float
    start: float
    elapsed: float | None
    has_ended: bool
    limit: float | None
    got: Tres


def is_sacct(file: TextFile) -> bool:
    lines = file.head.split("\n", LINES_SEARCHED_FOR_HEADER)[:-1] or [file.head]
    own = r"(?i)(alloc|req)tres|^(?!.*gpu)(?=.*jobid)(?=.*(exitcode|alloccpus|nodelist|state))"
    return any(re.search(own, line[:5000]) for line in lines)


def read_sacct(file: TextFile, dates: DateOrder | None) -> History:
    if re.search(r"(?m)^-{3,}( -{3,})+ *\r?$", file.head):
        file.fail(f"sacct cut its cells to a fixed width, for want of -P. {_HOW}")
    table = _Sacct(file, _COLUMNS, _REQUIRED, dates)
    history = History(file.name, "sacct")
    history.skipped = table.left_out
    entries = (_of_row(row, table, history) for row in table.rows())
    return _gathered(history, filter(None, entries), knows_eligible="Eligible" in table.places)


def read_sacct_json(file: TextFile) -> History:
    history = History(file.name, "sacct --json")
    documents = (document for _, document in read_documents(file, _HOW))
    jobs = itertools.chain.from_iterable(_jobs_in(each, file) for each in documents)
    entries = (_of_json(job, file, history) for job in jobs)
    return _gathered(history, filter(None, entries), knows_eligible=True)


class _Sacct(Parsable):
    def _mend_for_missing(self, column: str, others: list[str]) -> str:
        return _HOW


def _of_row(row: Row, table: Parsable, history: History) -> _Entry | None:
    name, state = row.text("JobID"), row.text("State").partition(" ")[0].upper()
    if "." in name:
        history.skipped.add("it is a step, which repeats its job's GPUs", row.line)
        return None
    tres = next((column for column in ("AllocTRES", "ReqTRES") if row.has(column)), None)
    got = row.read(tres, parse_tres) if tres else None
    was_given = tres == "AllocTRES" or "AllocTRES" not in table.places
    if not (got and got.gpus and was_given and row.has("Start")) or state == "PENDING":
        history.skipped.add(_why_left_out(got), row.line, _tasks_in(name.partition("[")[2]))
        return None
    start, has_ended = row.moment("Start"), row.has("End")
    elapsed = max(0, row.moment("End") - start) if has_ended else None
    # Only a spreadsheet writes it as 2:30, and in hours or in minutes.
    if row.text("Elapsed")[:1].isdecimal() and not (
        has_ended and row.text("Elapsed").count(":") == 1
    ):
        elapsed = _span(row, "Elapsed")
    has_ended = has_ended if "End" in table.places else state != "RUNNING"
    limit = None
    if not has_ended and row.text("TimelimitRaw").isdecimal():
        limit = row.number("TimelimitRaw") * 60
    elif not has_ended and row.text("Timelimit")[:1].isdecimal():
        limit = _span(row, "Timelimit")
    submit = row.moment("Submit")
    eligible = row.moment("Eligible") if row.has("Eligible") else submit
    marks = _marks(*map(row.text, ("Account", "User", "QOS", "Partition")))
    times = (submit, eligible, start, elapsed, has_ended, limit)
    return _Entry(name, row.line, row.text("Cluster"), marks, state, *times, got)


def _why_left_out(asked: Tres | None) -> str:
    if asked and not asked.gpus:
        return "it had shards of a GPU, whose size is not known" if asked.has_shards else NO_GPU
    return NEVER_STARTED


def _tasks_in(ranges: str) -> int:
    """Of an array's tasks that wait, as in `5-99%10`."""
    spans = re.findall(r"(?:^|,)([0-9]{1,9})(?:-([0-9]{1,9}))?(?::([1-9][0-9]{0,8}))?", ranges)
    return sum(len(range(int(a), int(b or a) + 1, int(step or 1))) for a, b, step in spans) or 1


def _span(row: Row, column: str) -> float:
    short = re.fullmatch("([0-9]{1,9}):([0-9]{2})", row.text(column))
    return int(short[1]) * 60 + int(short[2]) if short else row.seconds(column)


def _marks(account: str, user: str, qos: str, partition: str) -> JobMetadata:
    team = account or user or "default"
    return JobMetadata(team, user or team, classes=tuple(filter(None, (qos, partition))))


def _jobs_in(document: Any, file: TextFile) -> list[Any]:
    if dig(document, "job_id"):
        return [document]
    if not isinstance(jobs := dig(document, "jobs"), list):
        file.fail(f"it has no list of jobs. {_HOW}")
    return jobs


def _figure(raw: Any) -> float | None:
    """Plain until Slurm 22.05, and then wrapped."""
    if isinstance(raw, dict):
        raw = raw.get("number") if raw.get("set") and not raw.get("infinite") else None
    return raw if isinstance(raw, int | float) and 0 <= raw < _NO_VALUE else None


def _resources(raw: Any) -> Tres:
    amounts = {}
    for each in raw if isinstance(raw, list) else ():
        name = "/".join(str(part) for key in ("type", "name") if (part := dig(each, key)))
        amounts[name] = _figure(dig(each, "count")) or 0
    return tres_from_amounts(amounts)


def _of_json(job: Any, file: TextFile, history: History) -> _Entry | None:
    def text(*keys: str) -> str:
        return str(dig(job, *keys) or "")

    name, task = text("job_id"), _figure(dig(job, "array", "task_id"))
    if task is not None and (array := _figure(dig(job, "array", "job_id"))):
        name = f"{array}_{task}"
    elif (whole := _figure(dig(job, "het", "job_id"))) and name:
        name = f"{whole}+{_figure(dig(job, 'het', 'job_offset')) or 0}"
    submit, eligible, start, end, elapsed, limit = (
        _figure(dig(job, "time", key))
        for key in ("submission", "eligible", "start", "end", "elapsed", "limit")
    )
    if not name or submit is None:
        file.fail(f"job {name or 'with no job_id'} has no time.submission, as sacct's do. {_HOW}")
    got, asked = (_resources(dig(job, "tres", key)) for key in ("allocated", "requested"))
    states = dig(job, "state", "current")
    state = str(states[0] if states and isinstance(states, list) else states)
    if not (got.gpus and start) or state == "PENDING":
        why = _why_left_out(got if got.gpus else asked)
        history.skipped.add(why, f"job {name}", _tasks_in(text("array", "task")))
        return None
    if elapsed is None and end:
        elapsed = max(0, end - start)
    marks = _marks(*map(text, ("account", "user", "qos", "partition")))
    times = (submit, eligible or submit, start, elapsed, bool(end), limit * 60 if limit else None)
    return _Entry(name, 0, text("cluster"), marks, state, *times, got)


def _gathered(history: History, entries: Iterator[_Entry], *, knows_eligible: bool) -> History:
    clusters: dict[str, int] = {}
    running, latest, requeues, parts, held = [], 0.0, 0, 0, 0
    for entry in entries:
        got = entry.got
        need = RecordedRequest(got.gpus, got.cpus, got.memory, got.models, got.nodes)
        arrival = max(entry.submit, min(entry.eligible, entry.start))
        record = HistoryRecord(entry.id, entry.line, entry.marks, need, arrival, entry.elapsed or 0)
        record.start, record.preemptions = entry.start, int(entry.state == "PREEMPTED")
        if clusters.setdefault(entry.cluster, len(clusters)):
            record.id = f"{entry.cluster}/{entry.id}"
        history.add(record, may_repeat=True)
        running += [] if entry.has_ended else [(record, entry)]
        latest = max(latest, entry.start + record.duration)
        requeues += entry.state in ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")
        parts, held = parts + ("+" in entry.id), held + (arrival > entry.submit)
        history.knows_preemptions |= bool(entry.state)
    _settle(history, [(r, e) for r, e in running if history.named(r.id) is r], latest)
    say = history.assumptions.append
    if held:
        say(
            f"A hold, a dependency or an array's throttle is no wait, so {count_of(held, 'job')} "
            "arrived on becoming eligible."
        )
    if not knows_eligible:
        say("With no column Eligible, time spent on a hold or a dependency counts as a real wait.")
    if requeues:
        say(
            f"{count_of(requeues, 'run')} ended in a requeue, a preemption or a failed node. Each "
            "run is replayed as a job of its own, so the work that they lost is replayed too."
        )
    if parts:
        say("The components of a heterogeneous job are replayed apart.")
    say(
        "A job may use any node with the GPU model that it had. Partitions, reservations, "
        "features and limits per user are not replayed."
    )
    if len(clusters) > 1:
        history.notes.append("the jobs are of several clusters, and are replayed as of one.")
    return history.close(is_dated=True, if_empty=_NO_GPUS)


def _settle(history: History, running: list[tuple[HistoryRecord, _Entry]], latest: float) -> None:
    """A record that Slurm never closed would otherwise hold its GPUs for years."""
    stale, cut = [], 0.0
    for record, entry in running:
        record.duration = latest - entry.start if entry.elapsed is None else entry.elapsed
        if entry.limit and record.duration > entry.limit + _STALE_AFTER:
            stale.append(record.id)
            cut += (record.duration - entry.limit) * record.request.gpus / 3600
            record.duration = entry.limit
    if still := len(running) - len(stale):
        history.assumptions.append(
            f"{count_of(still, 'job')} still ran at the export, and counted as ending then."
        )
    if stale:
        history.notes.append(
            f"{count_of(len(stale), 'record')}, such as job {stale[0]}, 'ran' on for days past the "
            f"time limit. Cutting each to its limit removed {cut:,.0f} GPU-hours. "
            "'sacctmgr show runawayjobs' mends them."
        )
