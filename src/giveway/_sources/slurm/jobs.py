"""This module reads a history from sacct's table, with or without `-P`."""

import re
from typing import NamedTuple

from giveway._protocol.units import count_of
from giveway._slurm.tres import parse_tres
from giveway._sources.files.columns import SECONDS, Column
from giveway._sources.files.header import LINES_SEARCHED_FOR_HEADER
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.table import Row
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import (
    NEVER_STARTED,
    STEP,
    History,
    JobMetadata,
    RecordedRequest,
)
from giveway._sources.slurm.allocations import (
    HOW_TO_EXPORT,
    Allocation,
    build_history,
    count_array_tasks,
    metadata_of,
    request_of,
    why_skipped,
)
from giveway._sources.slurm.parsable import ParsableTable

_HOW_TO_DATE = "Export it again with SLURM_TIME_FORMAT=standard."
_MINUTES_AND_SECONDS = re.compile("([0-9]{1,9}):([0-9]{2})")
_TIME_LIMIT = re.compile("([0-9]{1,4}-)?[0-9]{1,4}(:[0-5][0-9]){2}|[0-9]{1,4}:[0-5][0-9]")
_MAX_DIGITS_OF_MINUTES = 7
"""A longer number is one of Slurm's codes for no limit."""
_FRACTION = re.compile("[0-9]+[.,][0-9]+")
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


class SacctTable(ParsableTable):
    """This is sacct's table. If a column is missing, the advice is to export it again."""

    advice_on_cut_cells = f"sacct was run without -P, so it cut this short. {HOW_TO_EXPORT}"
    advice_on_dates = _HOW_TO_DATE

    def _advice_on_missing_column(self, column: str) -> str:
        return HOW_TO_EXPORT


def is_sacct(file: TextFile) -> bool:
    lines = file.head.split("\n", LINES_SEARCHED_FOR_HEADER)[:-1] or [file.head]
    return any(_SACCT_HEADER.search(line[:5000]) for line in lines)


def read_sacct(file: TextFile, dates: DateOrder | None) -> History:
    table = SacctTable(file, COLUMNS, REQUIRED, dates)
    history = History(file.name, "sacct")
    history.skipped = table.skipped
    parser = RowParser(table)
    allocations = filter(None, map(parser.parse, table.rows()))
    build_history(history, allocations, has_eligible="Eligible" in table.positions)
    if lines := parser.lines_with_bad_limits:
        history.notes.append(
            f"Timelimit is not as sacct writes it for {count_of(len(lines), 'job')}, the first on "
            f"line {lines[0]}. Such a job is replayed with no time limit."
        )
    return history


class _StateAndResources(NamedTuple):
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
        self._resources_of = table.cached(self._parse_resources, ("State", "AllocTRES", "ReqTRES"))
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
        state, request, reason_to_skip = self._resources_of(row)
        if request is None or not row.has("Start"):
            tasks = count_array_tasks(job_id.partition("[")[2])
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

    def _parse_resources(self, row: Row) -> _StateAndResources:
        state = row.text("State").partition(" ")[0].upper()
        tres = None
        was_allocated = row.has("AllocTRES")
        if was_allocated:
            tres = row.read("AllocTRES", parse_tres)
        elif row.has("ReqTRES"):
            tres = row.read("ReqTRES", parse_tres)
            was_allocated = "AllocTRES" not in self._table.positions
        if tres and tres.gpus and was_allocated and state != "PENDING":
            return _StateAndResources(state, request_of(tres), NEVER_STARTED)
        return _StateAndResources(state, None, why_skipped(tres))


def _parse_owner(row: Row) -> tuple[str, JobMetadata]:
    """Return a job's cluster, and whose job it is."""
    names = map(row.text, ("Account", "User", "QOS", "Partition"))
    return row.text("Cluster"), metadata_of(*names)


def _parse_elapsed(row: Row, start: float, *, has_end: bool) -> float | None:
    text = row.text("Elapsed")
    if text.isdecimal():
        return row.seconds("Elapsed")
    # A spreadsheet may write 2:30, in hours or minutes, or 0.1042, in days. The end is surer.
    is_fraction = _FRACTION.fullmatch(text)
    if text[:1].isdecimal() and not (has_end and (is_fraction or text.count(":") == 1)):
        elapsed = _parse_duration(row, "Elapsed")
        if is_fraction and elapsed % 1:
            row.fail("Elapsed", f"'{text[:40]}' could be days or seconds. {HOW_TO_EXPORT}")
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
