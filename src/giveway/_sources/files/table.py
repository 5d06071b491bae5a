"""This module reads tables as people and spreadsheets save them.

It skips titles, remarks and totals. An error names the line and the column.
"""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

from msgspec import Struct

from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.units import (
    LONGEST_DURATION,
    MIN_UNIX_TIME,
    count_of,
    parse_duration,
    parse_memory,
)
from giveway._sources.files.columns import Column, match_columns, normalise_heading
from giveway._sources.files.header import (
    DECORATION,
    LINES_SEARCHED_FOR_HEADER,
    SEPARATORS,
    cut_into_columns,
    find_header,
)
from giveway._sources.files.notation import DateOrder, Notation
from giveway._sources.files.skipped_rows import ABOVE_HEADER, REMARK, TOTALS, SkippedRows
from giveway._sources.files.text_file import MAX_LINE_LENGTH, TextFile

T = TypeVar("T")

_MAX_CACHED = 20_000
_ROW_COUNT = re.compile(r"\(?([0-9]{1,9}) rows?(\)| affected\)| selected\.| in set.*)")
"""This matches the line with which psql, sqlcmd, SQL*Plus and MySQL end a table."""
_TOTAL = re.compile(r"(?i)(.* )?(sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt):?")
_STATISTIC = re.compile(r"(?i)(all|overall|average|avg|mean|median):?")
"""These begin a row of totals too, but may also be real names."""
_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown", "\\n"}
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}(:[0-9.]{2,9}){1,2}(\s?[AaPp][Mm])?")
_HAS_UNIT = re.compile(r"(?i)[0-9][-:]|[a-df-z]")
_MEANT_AS_DATE = re.compile(
    r"[0-9][-/]\w+[-/]|[0-9]\.[0-9]{1,2}\.[0-9]|^[A-Za-z]|[A-Za-z] [0-9]{4}\b"
)
_HOUR = 3600
_MAX_UNIX_TIME = 1e11
"""A time above this is in milliseconds."""
_COMPACT_DATE_DIGITS = 12
"""A number of this length may be a date, as 203001310900 is."""


class MissingColumnError(UserError):
    """A table lacks a column that its reader needs, so it may be another kind of file."""


class Row(Struct, gc=False):
    """A Row is one line of data. Each method takes the reader's own name for a column."""

    _table: "Table"
    line: int
    cells: list[str]

    def fail(self, column: str, problem: str) -> NoReturn:
        """Raise a UserError that names the file, the line and the column."""
        place = f"{self._table.file.name}, line {self.line}, column '{self._table.heading(column)}'"
        raise UserError(one_line(f"{place}: {problem}")) from None

    def text(self, column: str) -> str:
        """Return a cell's text, or "" if the table has no such column."""
        position = self._table.positions.get(column)
        return "" if position is None else self.cells[position].strip()

    def has(self, column: str) -> bool:
        """Return whether a cell holds a value, and not a blank such as N/A."""
        position = self._table.positions.get(column)
        return position is not None and self.cells[position].strip().lower() not in _BLANKS

    def read(self, column: str, parse: Callable[[str], T]) -> T:
        """Parse a cell that must not be empty, and give any ValueError its place."""
        text = self.text(column)
        if not text:
            self.fail(column, "it is empty. Fill it in.")
        try:
            return parse(text)
        except ValueError as error:
            self.fail(column, str(error))

    def number(self, column: str, default: float | None = None) -> float:
        if default is not None and not self.has(column):
            return default
        return self.read(column, self._table.notation.number)

    def seconds(self, column: str) -> float:
        """Return a duration, written as a number in the column's unit or as in 1h30m."""
        table = self._table
        text = self.cells[table.positions[column]].strip()
        seconds = self._in_seconds(column, text)
        if seconds > LONGEST_DURATION:
            self.fail(column, f"'{text}' is more than 100 years. Check its unit.")
        if text.isdecimal() or not _HAS_UNIT.search(text):
            table.bare_columns.add(column)
        return seconds

    def timestamp(self, column: str) -> float:
        """Return a time in seconds. It is written as a date, a Unix time or an offset."""
        table = self._table
        text = self.cells[table.positions[column]].strip()
        if column in table.date_positions and _TIME_OF_DAY.fullmatch(text):
            text = f"{self.cells[table.date_positions[column]].strip()} {text}"
        is_seconds = text.isdecimal() and len(text) < _COMPACT_DATE_DIGITS
        try:
            moment = None if is_seconds else table.notation.date(text)
        except ValueError as error:
            self.fail(column, str(error))
        if moment is not None:
            table.has_dates = True
        elif not is_seconds and _MEANT_AS_DATE.search(text):
            self.fail(column, f"'{text[:40]}' is not a real date. {table.advice_on_dates}")
        else:
            moment = self._in_seconds(column, text)
            if moment > _MAX_UNIX_TIME:
                moment /= 1000
                table.has_milliseconds = True
            if moment < MIN_UNIX_TIME:
                table.has_offsets = True
                if not _HAS_UNIT.search(text):
                    table.bare_columns.add(column)
        if table.has_offsets and table.has_dates:
            self.fail(column, "some times are dates and some are seconds. Write all in one way.")
        return moment

    def _in_seconds(self, column: str, text: str) -> float:
        unit = self._table.units.get(column, 1)
        if text.isdecimal() and len(text) < _COMPACT_DATE_DIGITS:
            return float(text) * unit
        # 1:30 is ambiguous, unless the heading says minutes or hours.
        if unit in (60, _HOUR) and (clock := re.fullmatch("([0-9]{1,9}):([0-5][0-9])", text)):
            return (int(clock[1]) + int(clock[2]) / 60) * unit
        if _HAS_UNIT.search(text):
            return self.read(column, parse_duration)
        return self.number(column) * unit

    def mib(self, column: str) -> float:
        """Return an amount of memory, or 0 for a blank. The cell or the heading has the unit."""
        if not self.has(column):
            return 0
        if self.text(column)[-1].isalpha():
            return self.read(column, self._parse_memory)
        amount = self.number(column)
        unit = self._table.units.get(column)
        if amount and not unit:
            self.fail(column, "the unit is not stated. Call the column memory_mib or memory_gib.")
        return amount * (unit or 1)

    def _parse_memory(self, text: str) -> int:
        if match := re.fullmatch(r"([0-9][0-9., ]*[0-9]) ?([A-Za-z]+)", text):
            text = f"{self._table.notation.number(match[1]):.10g}{match[2]}"
        return parse_memory(text)


class Table:
    """A Table is a delimited file whose header has been matched to the columns of a reader.

    The first of `columns` holds each row's name. `required` lists groups of columns, and the
    table must have at least one column of each group.
    """

    positions: dict[str, int]
    """Where each column is, if the table has it."""
    date_positions: dict[str, int]
    """Where the date is, for a column that may hold only the time of day."""
    units: dict[str, float]
    """The size of the unit that a column's heading names, if it names one."""
    has_dates: bool
    """Whether any time so far was written as a date."""
    has_offsets: bool
    """Whether any time so far was written as seconds from the start of the trace."""
    has_milliseconds: bool
    """Whether any time so far was so large that it was taken for milliseconds since 1970."""
    bare_columns: set[str]
    """The columns in which a duration or an offset so far was a number alone."""
    advice_on_dates = "Write it like 2030-01-31 09:00:00, with any zone as in +01:00."

    def __init__(
        self,
        file: TextFile,
        columns: Mapping[str, Column],
        required: Sequence[Sequence[str]],
        dates: DateOrder | None = None,
    ) -> None:
        self.file = file
        self._columns = columns
        self._required = required
        self.positions = {}
        self.date_positions = {}
        self.units = {}
        self.has_dates = False
        self.has_offsets = False
        self.has_milliseconds = False
        self.bare_columns = set()
        self.skipped = SkippedRows()
        # The limit is the whole process's, and by default far less than a line may be.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        header = find_header(file, columns, required, self._possible_splits)
        self._header_line, self._separator, self._headings, self._starts, self._is_drawn = header
        self._count_rows_above_header()
        self._locate_columns()
        self._check_required_columns()
        self.notation = Notation(self._numeric_cells, self._separator, dates)

    def heading(self, column: str) -> str:
        """Return what the file calls a column."""
        return self._headings[self.positions[column]] if column in self.positions else column

    def notes(self) -> list[str]:
        """Return a note that lists the unused columns, if there are any."""
        unused = self._headings_except({*self.positions.values(), *self.date_positions.values()})
        if not unused:
            return []
        return [f"{self.file.name}: these columns are not used: {', '.join(unused)}."]

    def cached(self, parse: Callable[[Row], T], columns: Sequence[str]) -> Callable[[Row], T]:
        """Return a function that parses only once all the rows that agree in these columns."""
        positions = [self.positions[name] for name in columns if name in self.positions]
        key_of = operator.itemgetter(*positions) if positions else len
        cache: dict[object, T] = {}

        def parse_once(row: Row) -> T:
            key = key_of(row.cells)
            value = cache.get(key)
            if value is None:
                value = parse(row)
                if len(cache) < _MAX_CACHED:
                    cache[key] = value
            return value

        return parse_once

    def rows(self) -> Iterator[Row]:
        """Yield the rows that hold data. Totals and remarks are counted in `skipped`."""
        rows_seen = 0
        for line, cells in self._split_lines():
            if not self._is_surely_data(cells):
                cells = [cell.strip() for cell in cells]
                text = "".join(cells)
                if not text or cells == self._headings or DECORATION.fullmatch(text):
                    continue
                if stated := _ROW_COUNT.fullmatch(text):
                    self._check_row_count(int(stated[1]), rows_seen, line)
                    rows_seen = 0
                    continue
                if reason := self._reason_to_skip(line, cells):
                    self.skipped.add(reason, line)
                    rows_seen += 1
                    continue
                self._check_width(line, cells)
            rows_seen += 1
            yield Row(self, line, cells)

    def _is_surely_data(self, cells: list[str]) -> bool:
        """Return whether a row is whole and begins as data does, as nearly all do.

        This only saves time. A row that fails it is looked at more closely.
        """
        if len(cells) != len(self._headings) or not cells[-1].strip():
            return False
        first = cells[0].strip()
        if not first or first == self._headings[0]:
            return False
        # Most ids end in a digit, which no word for a total and no drawn line does.
        return first[-1].isdecimal() or not (
            _TOTAL.fullmatch(first) or _STATISTIC.fullmatch(first) or DECORATION.fullmatch(first)
        )

    def _reason_to_skip(self, line: int, cells: list[str]) -> str | None:
        """Return why a row is not data, or None if it is. Fail if that is unclear."""
        filled = [cell for cell in cells if cell]
        first = filled[0]
        if _TOTAL.fullmatch(first) or _STATISTIC.fullmatch(first):
            # A real row has a value of its own in the first required column, such as a time.
            position = self.positions[self._required[0][0]]
            if position >= len(cells) or cells[position] in ("", first):
                return TOTALS
            if self._is_unlikely_name(first, cells.index(first)):
                self.file.fail("this looks like a row of totals. Remove or rename it.", line)
        is_alone = len(filled) == 1
        if is_alone and sum(map(first.count, SEPARATORS)) > 1:
            self.file.fail("the row has another separator than the header. Use only one.", line)
        if first.startswith("# ") or (is_alone and " " in first):
            return REMARK
        return None

    def _is_unlikely_name(self, word: str, position: int) -> bool:
        """Return True for "Total", and for a job called "Average". A team may be called "All"."""
        if _TOTAL.fullmatch(word):
            return " " not in word
        return not word.islower() and position == self.positions.get(next(iter(self._columns)))

    def _check_width(self, line: int, cells: list[str]) -> None:
        width = max(position for position, heading in enumerate(self._headings) if heading) + 1
        if len(cells) < width or any(cells[len(self._headings) :]):
            self.file.fail(
                f"the row has {count_of(len(cells), 'cell')}, and the header has {width}. "
                "Give each column one cell, and quote any that holds the separator.",
                line,
            )

    def _check_row_count(self, stated: int, seen: int, line: int) -> None:
        if seen < stated:
            self.file.fail(
                f"this says that the table has {stated:,} rows, but it has {seen:,}. Save all of "
                "it, or remove this line.",
                line,
            )

    def _lines_below_header(self) -> Iterator[str]:
        return itertools.islice(self.file.lines(), self._header_line, None)

    def _split_lines(self) -> Iterator[tuple[int, list[str]]]:
        """Return the number and the cells of each line below the header."""
        if self._starts:
            return self._split_at_fixed_widths()
        return self._split_at_separators()

    def _split_at_fixed_widths(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(self._lines_below_header(), start=self._header_line + 1):
            if _ROW_COUNT.fullmatch(line.strip()) or line.startswith("# "):
                yield number, [line.strip()]
            elif cells := cut_into_columns(line, self._starts):
                yield number, cells
            else:
                self.file.fail(
                    "the row does not line up with the dashes under the header. Save the table as "
                    "CSV, or remove the line if it is not a row.",
                    number,
                )

    def _split_at_separators(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            self._lines_below_header(),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_NONE if self._is_drawn else csv.QUOTE_MINIMAL,
        )
        try:
            for cells in reader:
                yield self._header_line + reader.line_num, cells
        except csv.Error as error:
            problem = "a cell is longer than 1 MiB" if "field limit" in str(error) else error
            self.file.fail(f"{problem}. Check the quotes.", self._header_line + reader.line_num)

    def _numeric_cells(self) -> Iterator[str]:
        """Yield every cell that should hold a number or a date."""
        positions = [
            position
            for name, position in self.positions.items()
            if self._columns[name].units or self._columns[name].is_amount
        ]
        positions += self.date_positions.values()
        for _, cells in self._split_lines():
            for position in positions:
                if position < len(cells):
                    yield cells[position].strip()

    def _possible_splits(self, line: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each separator that a header may use, with the headings that it would give."""
        for separator in SEPARATORS:
            yield separator, [cell.strip().strip('"').strip() for cell in line.split(separator)]

    def _count_rows_above_header(self) -> None:
        """Count the lines above the header that have enough cells to be data, and not a title."""
        above = itertools.islice(self.file.lines(), self._header_line - 1)
        for number, line in enumerate(above, start=1):
            filled = [cell for cell in line.split(self._separator) if cell.strip()]
            if len(filled) >= len(self._required) and not DECORATION.fullmatch(line):
                self.skipped.add(ABOVE_HEADER, number)

    def _locate_columns(self) -> None:
        headings = list(map(normalise_heading, self._headings))
        for name, (position, unit) in match_columns(self._columns, self._headings).items():
            self.positions[name] = position
            if unit:
                self.units[name] = unit
            date_headings = map(normalise_heading, self._columns[name].date_headings.split())
            date_heading = next((heading for heading in date_headings if heading in headings), None)
            if date_heading and headings.index(date_heading) != position:
                self.date_positions[name] = headings.index(date_heading)
            if headings.count(headings[position]) > 1 and not self._columns[name].may_repeat:
                self._on_duplicate_heading(self._headings[position])

    def _on_duplicate_heading(self, heading: str) -> None:
        self.file.fail(f"there are two columns '{heading}'. Remove one.", self._header_line)

    def _check_required_columns(self) -> None:
        for group in self._required:
            if not any(name in self.positions for name in group):
                advice = self._advice_on_missing_column(group[0])
                place = f"{self.file.name}, line {self._header_line}"
                raise MissingColumnError(one_line(f"{place}: no column '{group[0]}'. {advice}"))

    def _advice_on_missing_column(self, column: str) -> str:
        advice = f"The header needs {', '.join(map(' or '.join, self._required))}."
        if not self._headings:
            return (
                f"{advice} It must be in the first {LINES_SEARCHED_FOR_HEADER} lines, with commas, "
                "semicolons, tabs or | between its headings."
            )
        unmatched = self._headings_except(set(self.positions.values()))
        suggestion = suggest(column, unmatched)
        if suggestion.startswith("Did you mean "):
            nearest = suggestion.removeprefix("Did you mean ").removesuffix("?")
            return f"{advice} If {nearest} is that column, rename it."
        if unmatched:
            listed = ", ".join(unmatched)[:200]
            return f"{advice} If one of these is that column, rename it: {listed}."
        return advice

    def _headings_except(self, positions: set[int]) -> list[str]:
        return [
            heading
            for position, heading in enumerate(self._headings)
            if heading and position not in positions
        ]
