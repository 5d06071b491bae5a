"""Jobs from a CSV file."""

from giveway._model.job import Checkpointing
from giveway._model.resources import LEVELS, Topology
from giveway._protocol.errors import suggest
from giveway._protocol.units import count_of
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.table import MIB, SECONDS, Column, Row, Table
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import (
    NEVER_STARTED,
    History,
    HistoryRecord,
    JobMetadata,
    RecordedRequest,
)

_NOBODY = "default"
_SPREADSHEET_DAYS = range(36526, 55000)
_COMPACT_DAYS = range(20000101, 20991232)
_MOST_REMEMBERED = _MOST_CHECKED = 10_000
_LONG_AFTER_1970 = 1e8
_CLOCK_CHANGE = 2 * 3600
_FAR_APART = 20

GPUS = "gpus gpu_count num_gpus num_gpu gpu_num n_gpus n_gpu no_of_gpus of_gpus number_of_gpus"
CPUS = Column("cpus cpu_count num_cpus num_cpu cpu_num n_cpus cpu cores vcpus", is_amount=True)
MEMORY = Column("memory mem ram", MIB)
_COLUMNS = {
    "job": Column("job job_id id job_name name"),
    "submit": Column(
        "submit submit_time submitted submitted_at submitted_time submit_date submission "
        "submission_time time_submit arrival arrival_time created created_at creation_time "
        "queued_at",
        SECONDS,
        day_in="submit_date submission_date date",
    ),
    "start": Column(
        "start start_time started started_at start_date time_start",
        SECONDS,
        day_in="start_date date",
    ),
    "end": Column(
        "end end_time ended ended_at end_date time_end finish finish_time finished finished_at "
        "completed_at completion_time",
        SECONDS,
        day_in="end_date finish_date date",
    ),
    "duration": Column("duration run_time elapsed elapsed_time elapsed_raw", SECONDS),
    "wait": Column("wait wait_time waited waiting_time", SECONDS),
    "gpus": Column(f"{GPUS} gpus_requested requested_gpus req_gpus alloc_gpus gpu", is_amount=True),
    "cpus": CPUS,
    "memory": MEMORY,
    "nodes": Column("node_count num_nodes node_num n_nodes nodes"),
    "gpu_model": Column("gpu_model gpu_type gpu_spec accelerator"),
    "team": Column("team team_name account project namespace group department vc"),
    "user": Column("user user_name user_id owner"),
    "tier": Column("tier"),
    "qos": Column("qos priority_class priority"),
    "partition": Column("partition queue"),
    "checkpoint": Column("checkpoint checkpoints checkpointing"),
    "topology_required": Column("topology_required"),
    "topology_preferred": Column("topology_preferred"),
}
_TOPOLOGY = ("topology_required", "topology_preferred")
_OF_NEED = ("gpus", "cpus", "memory", "nodes", "gpu_model", *_TOPOLOGY)
_OF_MARKS = ("team", "user", "tier", "qos", "partition", "checkpoint")


def read_csv_jobs(file: TextFile, dates: DateOrder | None) -> History:
    table = Table(file, _COLUMNS, [["submit"], ["duration", "end"], ["gpus"]], dates)
    if "duration" not in table.places and not {"start", "wait"} & table.places.keys():
        file.fail("an end tells how long a job ran only beside its start. Add start or duration.")
    return _Reader(table).read()


class _Reader:
    def __init__(self, table: Table) -> None:
        self._table, self._history = table, History(table.file.name, "CSV")
        self._history.skipped, self._history.is_excerpt = table.left_out, False
        self._checked_durations = self._odd_durations = 0
        self._has_starts = bool({"start", "wait"} & table.places.keys())
        self._of_need = [name for name in _OF_NEED if name in table.places]
        self._of_marks = [name for name in _OF_MARKS if name in table.places]
        self._needs: dict[tuple[str, ...], RecordedRequest] = {}
        self._marks: dict[tuple[str, ...], JobMetadata] = {}
        self._running: list[HistoryRecord] = []
        self._latest = 0.0

    def read(self) -> History:
        table, history = self._table, self._history
        names_are_unique = table.heading("job").lower() == "job"
        for row in table.rows():
            if record := self._record(row):
                if names_are_unique and (other := history.named(record.id)):
                    row.fail("job", f"'{other.id}' is also on line {other.line}. Rename one.")
                history.add(record)
        for record in self._running:
            record.duration = self._latest - (record.start or 0)
        if self._running:
            history.assumptions.append(
                f"With no end given, {count_of(len(self._running), 'job')} ran until the latest "
                "time in the file."
            )
        history.notes += table.unused_note() + self._doubts()
        return history.close(is_dated=table.has_dates, if_empty="Add a row for each.")

    def _record(self, row: Row) -> HistoryRecord | None:
        submit, start = row.moment("submit"), None
        if self._has_starts:
            start = self._start(row, submit)
            if start is None and not (row.has("duration") and row.seconds("duration")):
                self._history.skipped.add(NEVER_STARTED, row.line)
                return None
        name = row.text("job") or f"line-{row.line}"
        record = HistoryRecord(
            name, row.line, self._marks_of(row), self._need_of(row), submit, 0, start
        )
        if start is None or row.has("duration") or "end" not in self._table.places:
            record.duration = row.seconds("duration")
            if start is not None and self._checked_durations < _MOST_CHECKED and row.has("end"):
                self._check(record.duration, row.moment("end") - start)
        elif not row.has("end"):
            self._running.append(record)
        elif (end := row.moment("end")) >= start:
            record.duration = end - start
        else:
            row.fail("end", "the job ends before it starts. Mend one, or add a column 'duration'.")
        self._latest = max(self._latest, (start or submit) + record.duration)
        return record

    def _start(self, row: Row, submit: float) -> float | None:
        if not row.has("start"):
            return submit + row.seconds("wait") if row.has("wait") else None
        if submit > _LONG_AFTER_1970 and row.text("start").startswith(("1970-01-01", "0001-")):
            return None
        if (
            start := 0 if row.text("start") == "0" else row.moment("start")
        ) >= submit - _CLOCK_CHANGE:
            return start
        return (
            row.fail("start", "the job starts before it is submitted. Mend one.") if start else None
        )

    def _check(self, duration: float, span: float) -> None:
        if span >= 60:
            self._checked_durations += 1
            self._odd_durations += not span / _FAR_APART < duration < span * _FAR_APART

    def _need_of(self, row: Row) -> RecordedRequest:
        key = tuple(map(row.text, self._of_need))
        if need := self._needs.get(key):
            return need
        gpus, nodes = row.number("gpus"), row.text("nodes")
        if gpus > 1 and not gpus.is_integer():
            row.fail("gpus", f"{gpus:g} is neither whole nor a share below 1. Round it.")
        models = {model.strip() for model in row.text("gpu_model").split("|")} - {""}
        need = RecordedRequest(
            gpus,
            row.number("cpus", 0),
            row.mib("memory"),
            tuple(sorted(models)) if row.has("gpu_model") else (),
            int(nodes) if nodes.isdecimal() and len(nodes) < 9 else 0,
            _topology(row),
        )
        if len(self._needs) < _MOST_REMEMBERED:
            self._needs[key] = need
        return need

    def _marks_of(self, row: Row) -> JobMetadata:
        key = tuple(map(row.text, self._of_marks))
        if marks := self._marks.get(key):
            return marks
        team = row.text("team") or row.text("user") or _NOBODY
        habit = row.read("checkpoint", Checkpointing.parse) if row.text("checkpoint") else None
        classes = tuple(filter(None, (row.text("qos"), row.text("partition"))))
        marks = JobMetadata(team, row.text("user") or team, row.text("tier"), classes, habit)
        if len(self._marks) < _MOST_REMEMBERED:
            self._marks[key] = marks
        return marks

    def _doubts(self) -> list[str]:
        table, records, doubts = self._table, self._history.records, []
        if "submit" not in table.units and not table.has_dates:
            for days in (_SPREADSHEET_DAYS, _COMPACT_DAYS):
                if records and all(int(record.submit) in days for record in records):
                    table.file.fail(
                        "the times could be seconds, or dates that were written as days. Format "
                        "them as dates, or put the unit in the heading, as in 'submit (days)'."
                    )
        as_days = table.has_dates and all(record.duration < _FAR_APART for record in records)
        as_days &= any(record.duration % 1 for record in records)
        odd = as_days or 2 * self._odd_durations > self._checked_durations
        if odd and "duration" in table.places.keys() - table.units.keys():
            table.file.fail(
                "beside the other times, the durations do not look like seconds. Put the unit in "
                "the heading, as in 'duration (h)', 'duration (days)' or 'duration (s)'."
            )
        if self._has_starts and not self._history.has_starts:
            doubts.append("some jobs ran but have no start, so what really happened is not shown.")
        return doubts


def _topology(row: Row) -> Topology | None:
    """To prefer a level is to prefer each wider one next."""
    required, preferred = levels = [row.text(column).lower() for column in _TOPOLOGY]
    for column, level in zip(_TOPOLOGY, levels, strict=True):
        if level and level not in LEVELS:
            row.fail(column, f"there is no level '{row.text(column)}'. {suggest(level, LEVELS)}")
    if not required and not preferred:
        return None
    return Topology(required or None, LEVELS[LEVELS.index(preferred) :] if preferred else ())
