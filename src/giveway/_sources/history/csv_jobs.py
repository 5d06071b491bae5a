"""This module reads a history from a CSV file, with one job in each row."""

import math
import re

from giveway._model.doubts import GAIN_AND_SIZING, SIZING, Doubt, DoubtKind
from giveway._model.job import Checkpointing
from giveway._model.resources import LEVELS, Topology
from giveway._model.use import Stretch, excerpt
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted
from giveway._protocol.units import LONGEST_DURATION, MIN_UNIX_TIME, count_of, show_duration
from giveway._sources.files.columns import MIB, SECONDS, Column
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.table import Row, Table
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.stated_use import parse_use
from giveway._sources.records import (
    END_UNKNOWN,
    FINAL_STATE,
    NEVER_STARTED,
    History,
    HistoryRecord,
    JobMetadata,
    MeasuredUse,
    RecordedRequest,
)

_DEFAULT_TEAM = "default"
_ZERO_DATES = ("1970-01-01", "0001-")
_CLOCK_CHANGE = 2 * 3600
"""A job may seem to start this long before its submission, when the clocks go back."""
_NO_LIMIT = ("unlimited", "infinite", "partition_limit")
_TIMED_OUT = re.compile("(?i)timed?.?out")
_TIME_TO_STOP = 600
"""A job that really ran at most this long past its time limit is taken to have been stopped."""
_ROUNDING_OF_USE = 60
"""A job's stated use may last this much longer than the job."""
_YES_OR_NO = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}

# Dates that could be taken for seconds: a spreadsheet's days since 1900, and 20300131.
_SPREADSHEET_DAYS = range(36526, 55000)
_COMPACT_DAYS = range(20000101, 20991232)
# To catch durations that are not in seconds, the first rows' are compared with end less start.
_MAX_DURATIONS_CHECKED = 10_000
_MISMATCH_FACTOR = 20
_MAX_DURATION_IN_DAYS = 20

_ENDS_GUESSED = Doubt(
    DoubtKind.ENDS_UNKNOWN,
    GAIN_AND_SIZING,
    "Much of the work is in jobs that have no end, and would have run for longer than any that "
    "has one. Fill in their ends, or give them the state 'running' if they still are.",
)
_STARTS_MISSING = Doubt(
    DoubtKind.JOBS_MISSING,
    SIZING,
    "Much of the work is in jobs that have a duration but no start, and is left out. So the "
    "replay cannot show that any GPU is spare. Fill in their starts.",
)

GPU_HEADINGS = (
    "gpus gpu_count num_gpus num_gpu gpu_num n_gpus n_gpu no_of_gpus of_gpus number_of_gpus"
)
CPUS = Column("cpus cpu_count num_cpus num_cpu cpu_num n_cpus cpu cores vcpus", is_amount=True)
MEMORY = Column("memory mem ram", MIB)
GPU_MEMORY = Column("gpu_memory", MIB)
_COLUMNS = {
    "job": Column("job job_id id job_name name"),
    "submit": Column(
        "submit submit_time submitted submitted_at submitted_time submit_date submission "
        "submission_time time_submit arrival arrival_time created created_at creation_time "
        "queued_at",
        SECONDS,
        date_headings="submit_date submission_date date",
    ),
    "start": Column(
        "start start_time started started_at start_date time_start",
        SECONDS,
        date_headings="start_date date",
    ),
    "end": Column(
        "end end_time ended ended_at end_date time_end finish finish_time finished finished_at "
        "completed_at completion_time",
        SECONDS,
        date_headings="end_date finish_date date",
    ),
    "duration": Column("duration run_time elapsed elapsed_time elapsed_raw", SECONDS),
    "wait": Column("wait wait_time waited waiting_time", SECONDS),
    "time_limit": Column("time_limit", SECONDS),
    "deadline": Column("deadline deadline_time", SECONDS, date_headings="deadline_date"),
    "escalate": Column("escalate escalate_to"),
    "gpus": Column(
        f"{GPU_HEADINGS} gpus_requested requested_gpus req_gpus alloc_gpus gpu", is_amount=True
    ),
    "cpus": CPUS,
    "memory": MEMORY,
    "nodes": Column("node_count num_nodes node_num n_nodes nodes"),
    "gpu_model": Column("gpu_model gpu_type gpu_spec accelerator"),
    "team": Column("team team_name account project namespace group department vc"),
    "user": Column("user user_name user_id owner"),
    "state": Column("state status job_state job_status", may_repeat=True),
    "tier": Column("tier"),
    "qos": Column("qos priority_class priority"),
    "partition": Column("partition queue"),
    "checkpoint": Column("checkpoint checkpoints checkpointing"),
    "peak_use": Column("peak_use peak_gpu_use"),
    "gpu_memory": GPU_MEMORY,
    "serving": Column("serving"),
    "topology_required": Column("topology_required"),
    "topology_preferred": Column("topology_preferred"),
}
_REQUIRED = [["submit"], ["duration", "end"], ["gpus"]]
_TIME_COLUMNS = ("submit", "start", "end", "duration", "wait", "time_limit", "deadline")
_CALENDAR_COLUMNS = ("time_limit", "deadline", "escalate")
_TOPOLOGY_COLUMNS = ("topology_required", "topology_preferred")
_REQUEST_COLUMNS = ("gpus", "cpus", "memory", "nodes", "gpu_model", *_TOPOLOGY_COLUMNS)
_METADATA_COLUMNS = ("team", "user", "tier", "qos", "partition", "checkpoint", "serving")


class _JobTable(Table):
    """This is a table of jobs, whose GPUs are counted for the whole job."""

    def _advice_on_missing_column(self, column: str) -> str:
        for heading in self._headings:
            if column == "gpus" and re.search(r"(?i)gpus?[\W_]*(per[\W_]*|/)\w", heading):
                return (
                    f"Add one with the GPUs of the whole job, of which {quoted(heading)} is a part."
                )
        return super()._advice_on_missing_column(column)


def read_csv_jobs(file: TextFile, dates: DateOrder | None) -> History:
    return _CsvReader(_JobTable(file, _COLUMNS, _REQUIRED, dates)).read()


class _CsvReader:
    """This turns the rows of one table into a history."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._history = History(table.file.name, "CSV")
        self._history.skipped = table.skipped
        self._history.is_excerpt = False
        self._has_starts = "start" in table.positions or "wait" in table.positions
        self._has_durations = "duration" in table.positions
        self._has_ends = "end" in table.positions
        self._has_calendar = not table.positions.keys().isdisjoint(_CALENDAR_COLUMNS)
        self._has_use = not table.positions.keys().isdisjoint(("peak_use", "gpu_memory"))
        self._stated_use: list[tuple[HistoryRecord, list[Stretch], bool]] = []
        """Each comes with whether its job was reclaimed, and waits until its duration is known."""
        self._lines_with_bad_memory: list[int] = []
        self._request_of = table.cached(_parse_request, _REQUEST_COLUMNS)
        self._metadata_of = table.cached(_parse_metadata, _METADATA_COLUMNS)
        self._durations_checked = 0
        self._durations_mismatched = 0
        self._unfinished: list[HistoryRecord] = []
        self._lines_of_running_jobs: set[int] = set()

    def read(self) -> History:
        table = self._table
        history = self._history
        if not self._has_durations and not self._has_starts:
            table.file.fail(
                "an end time does not say how long a job ran. Add a column 'start' or 'duration'."
            )

        # Under any other heading, such as "name", several jobs may have the same value.
        ids_are_unique = table.heading("job").lower() == "job"
        for row in table.rows():
            if record := self._parse_row(row):
                job_id = record.id
                history.add(record)
                if ids_are_unique and record.id != job_id and (other := history.get(job_id)):
                    row.fail("job", f"'{other.id}' is also on line {other.line}. Rename one.")

        self._end_unfinished()
        self._check_times_are_seconds()
        self._check_durations_are_seconds()
        self._add_use()
        history.notes += table.notes()
        self._note_guessed_units()
        if self._has_starts:
            self._leave_out_unstarted()
        return history.finish(is_dated=table.has_dates, advice_if_empty="Add a row for each.")

    def _parse_row(self, row: Row) -> HistoryRecord | None:
        """Return a row's job, or count the row as skipped."""
        submit = row.timestamp("submit")
        start = None
        if self._has_starts:
            start = _parse_start(row, submit)
            if start is None and not (row.has("duration") and row.seconds("duration")):
                self._history.skipped.add(NEVER_STARTED, row.line)
                return None

        job_id = row.text("job") or f"line-{row.line}"
        metadata = self._metadata_of(row)
        request = self._request_of(row)
        record = HistoryRecord(job_id, row.line, metadata, request, submit, 0, start)

        if start is None or not self._has_ends or row.has("duration"):
            record.duration = row.seconds("duration")
            wants_check = self._has_ends and self._durations_checked < _MAX_DURATIONS_CHECKED
            if wants_check and start is not None and _has_end(row, start):
                self._compare_duration(record.duration, row.timestamp("end") - start)
        elif _has_end(row, start):
            record.duration = row.timestamp("end") - start
            if record.duration < 0:
                row.fail(
                    "end", "the job ends before it starts. Correct one, or add a column 'duration'."
                )
            if record.duration > LONGEST_DURATION:
                row.fail(
                    "end", "the job runs for more than 100 years. Correct it, or leave it empty."
                )
        elif FINAL_STATE.match(row.text("state")):
            self._history.skipped.add(END_UNKNOWN, row.line)
            return None
        else:
            self._unfinished.append(record)
            if row.text("state").lower() in ("running", "run", "r", "active"):
                self._lines_of_running_jobs.add(row.line)
        if self._has_calendar:
            _parse_calendar(row, record)
        if self._has_use:
            self._parse_use(row, record)
        return record

    def _parse_use(self, row: Row, record: HistoryRecord) -> None:
        try:
            record.gpu_memory = row.mib("gpu_memory")
        except UserError:
            # Other tools' exports have such a column, and most replays have no need of it.
            self._lines_with_bad_memory.append(row.line)
        if row.has("peak_use"):
            was_reclaimed = row.text("state").lower() == "reclaimed"
            self._stated_use.append((record, row.read("peak_use", parse_use), was_reclaimed))

    def _add_use(self) -> None:
        for record, stretches, was_reclaimed in self._stated_use:
            edges = (edge for each in stretches for edge in each[:2] if edge < math.inf)
            if (stated := max(edges, default=0)) > record.duration + _ROUNDING_OF_USE:
                self._table.file.fail(
                    f"'{self._table.heading('peak_use')}' covers {show_duration(stated)}, and the "
                    f"job runs for {show_duration(record.duration)}. Correct one of them.",
                    record.line,
                )
            record.use = MeasuredUse.of(
                excerpt(stretches, 0, record.duration, to=0),
                reclaims=int(was_reclaimed),
                ends_in_reclaim=was_reclaimed,
            )
        if lines := self._lines_with_bad_memory:
            self._history.notes.append(note_on_bad_memory(self._table, lines))

    def _compare_duration(self, duration: float, start_to_end: float) -> None:
        if start_to_end >= 60:
            self._durations_checked += 1
            if not start_to_end / _MISMATCH_FACTOR < duration < start_to_end * _MISMATCH_FACTOR:
                self._durations_mismatched += 1

    def _end_unfinished(self) -> None:
        if not self._unfinished:
            return
        records = self._history.records
        latest = max((record.start or record.submit) + record.duration for record in records)
        longest = max(record.duration for record in records)
        unlikely_work = 0.0
        for record in self._unfinished:
            record.duration = latest - (record.start or 0)
            record.extend_limit_to_duration()
            if record.line not in self._lines_of_running_jobs:
                unlikely_work += max(0, record.duration - longest) * record.request.gpus
        self._history.doubt_if_much(unlikely_work, _ENDS_GUESSED)
        self._history.assumptions.append(
            f"Jobs with no end ({len(self._unfinished):,}) are taken to run until the latest "
            "time in the file."
        )

    def _leave_out_unstarted(self) -> None:
        """Drop the jobs that have a duration but no start, unless they are most of the file."""
        history = self._history
        unstarted = [record for record in history.records if record.start is None]
        if len(unstarted) > len(history.records) / 2:
            history.notes.append("most jobs have no start, so what really happened is not shown.")
        elif unstarted:
            history.records = [record for record in history.records if record.start is not None]
            history.skipped.add(NEVER_STARTED, unstarted[0].line, len(unstarted))
            work = sum(record.request.gpus * record.duration for record in unstarted)
            history.doubt_if_much(work, _STARTS_MISSING)
            history.notes.append(
                f"left out {count_of(len(unstarted), 'job')} with a duration but no start, the "
                f"first on line {unstarted[0].line}. Fill in the starts to have them replayed."
            )

    def _note_guessed_units(self) -> None:
        """Say so if bare numbers were read as seconds, beside dates or times in another unit."""
        table = self._table
        if table.has_milliseconds:
            self._history.assumptions.append("Times are taken to be milliseconds since 1970.")
        units = {table.units[name] for name in _TIME_COLUMNS if name in table.units}
        guessed = table.bare_columns.difference(table.units)
        if self._durations_checked:
            guessed -= {"duration"}  # They agree with the starts and the ends.
        has_other_unit = table.has_milliseconds or bool(units - {1})
        if guessed and (has_other_unit or table.has_dates):
            why = (
                "other times in the file are in another unit"
                if has_other_unit
                else "no unit is stated"
            )
            headings = [table.heading(name) for name in _TIME_COLUMNS if name in guessed]
            problem = (
                f"numbers under {' and '.join(map(quoted, headings))} are read as seconds, "
                f"though {why}. Put the unit in the heading, "
                f"as in '{headings[0]} (s)', '{headings[0]} (min)' or '{headings[0]} (ms)'."
            )
            self._history.notes.append(f"the {problem}")
            # Seconds beside dates are the documented format, so the note is enough for those.
            if has_other_unit:
                doubt = Doubt(DoubtKind.UNIT_UNKNOWN, GAIN_AND_SIZING, f"The {problem}")
                self._history.doubts.append(doubt)

    def _check_times_are_seconds(self) -> None:
        records = self._history.records
        if not records or "submit" in self._table.units or self._table.has_dates:
            return
        for days in (_SPREADSHEET_DAYS, _COMPACT_DAYS):
            if all(int(record.submit) in days for record in records):
                self._table.file.fail(
                    "the times could be seconds, or dates that were written as days. Format "
                    "them as dates, or put the unit in the heading, as in 'submit (days)'."
                )

    def _check_durations_are_seconds(self) -> None:
        table = self._table
        records = self._history.records
        if "duration" not in table.positions or "duration" in table.units:
            return
        look_like_days = (
            table.has_dates
            and all(record.duration < _MAX_DURATION_IN_DAYS for record in records)
            and any(record.duration % 1 for record in records)
        )
        if look_like_days or self._durations_mismatched > self._durations_checked / 2:
            table.file.fail(
                "given the other times, the durations do not look like seconds. Put the unit in "
                "the heading, as in 'duration (h)', 'duration (days)' or 'duration (s)'."
            )


def note_on_bad_memory(table: Table, lines: list[int]) -> str:
    return (
        f"{table.file.name}: '{table.heading('gpu_memory')}' is not used in "
        f"{count_of(len(lines), 'row')}, the first on line {lines[0]}. Write it like 20G, or call "
        "the column gpu_memory_gib."
    )


def _parse_request(row: Row) -> RecordedRequest:
    gpus = row.number("gpus")
    if gpus > 1 and not gpus.is_integer():
        row.fail("gpus", f"{gpus:g} is neither whole nor a share below 1. Round it.")
    models = {model.strip() for model in row.text("gpu_model").split("|")} - {""}
    # A column "nodes" may hold their names, and not a count.
    nodes = row.text("nodes")
    return RecordedRequest(
        gpus=gpus,
        cpus=row.number("cpus", default=0),
        memory=row.mib("memory"),
        models=tuple(sorted(models)) if row.has("gpu_model") else (),
        nodes=int(nodes) if nodes.isdecimal() and len(nodes) < 9 else 0,
        topology=_parse_topology(row),
    )


def _parse_metadata(row: Row) -> JobMetadata:
    team = row.text("team") or row.text("user") or _DEFAULT_TEAM
    checkpointing = None
    if row.text("checkpoint"):
        checkpointing = row.read("checkpoint", Checkpointing.parse)
    return JobMetadata(
        team=team,
        user=row.text("user") or team,
        tier=row.text("tier"),
        classes=tuple(filter(None, (row.text("qos"), row.text("partition")))),
        checkpointing=checkpointing,
        serving=row.has("serving") and row.read("serving", _parse_yes_or_no),
    )


def _parse_yes_or_no(text: str) -> bool:
    if text.lower() not in _YES_OR_NO:
        raise ValueError(f"{quoted(text)} is neither yes nor no. Write one of those.")
    return _YES_OR_NO[text.lower()]


def _parse_calendar(row: Row, record: HistoryRecord) -> None:
    """Fill in a record's time limit, its deadline, and the tier that it escalates to."""
    if row.has("time_limit") and row.text("time_limit").lower() not in _NO_LIMIT:
        record.time_limit = row.seconds("time_limit") or None  # Slurm writes 0 for no limit.
        really_ran = record.start is not None and record.work_past_limit <= _TIME_TO_STOP
        if really_ran or _TIMED_OUT.match(row.text("state")):
            record.extend_limit_to_duration()
    if row.has("deadline"):
        record.deadline = row.timestamp("deadline")
        if record.time_limit is None:
            row.fail("deadline", "a deadline needs a time limit. Give the job a 'time_limit'.")
        if record.deadline < record.submit:
            row.fail(
                "deadline",
                "it is before the job is submitted. Write it on the clock of 'submit', and not as "
                "a length of time.",
            )
    if row.has("escalate"):
        record.escalate_to = row.text("escalate")
        if record.deadline is None:
            row.fail("escalate", "a job escalates only for a deadline. Give it a 'deadline'.")


def _parse_start(row: Row, submit: float) -> float | None:
    """Return when a job started, or None if it did not. Some exports write a zero for that."""
    if not row.has("start"):
        return submit + row.seconds("wait") if row.has("wait") else None
    text = row.text("start")
    if submit > MIN_UNIX_TIME and text.startswith(_ZERO_DATES):
        return None
    start = 0 if text == "0" else row.timestamp("start")
    if start >= submit - _CLOCK_CHANGE:
        return start
    if start:
        row.fail("start", "the job starts before it is submitted. Correct one of the times.")
    return None


def _has_end(row: Row, start: float) -> bool:
    """Return whether a job has ended. Some exports write a zero while it runs."""
    text = row.text("end")
    is_zero = start > MIN_UNIX_TIME and (text == "0" or text.startswith(_ZERO_DATES))
    return row.has("end") and not is_zero


def _parse_topology(row: Row) -> Topology | None:
    required = _parse_level(row, "topology_required")
    preferred = _parse_level(row, "topology_preferred")
    if not required and not preferred:
        return None
    # A job that prefers one level prefers each wider one next.
    return Topology(required or None, LEVELS[LEVELS.index(preferred) :] if preferred else ())


def _parse_level(row: Row, column: str) -> str:
    level = row.text(column).lower()
    if level and level not in LEVELS:
        row.fail(column, f"there is no level '{row.text(column)}'. {suggest(level, LEVELS)}")
    return level
