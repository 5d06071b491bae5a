"""Tables as people and spreadsheets save them. A cell knows its place, so an error can name it."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.units import parse_duration, parse_memory
from giveway._sources.files.notation import DateOrder, Notation
from giveway._sources.files.skipped_rows import SkippedRows
from giveway._sources.files.text_file import TextFile

T = TypeVar("T")

LINES_SEARCHED_FOR_HEADER = 50
_LONGEST_HEADER = 20_000
_SEPARATORS = ",;\t|"
_A_SUM = re.compile(r"(?i)(.* )?(sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt):?")
_NOTHING = {"", "-", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown", "\\n"}
_LATEST_SECOND = 1e11
_EPOCH_AT_LEAST = 1e8
_COMPACT_DATE_DIGITS = 12
_CLOCK = re.compile(r"[0-9]{1,2}(:[0-9.]{2,9}){1,2}(\s?[AaPp][Mm])?")
_HOUR = 3600


def _units(by_names: Mapping[str, float]) -> dict[str, float]:
    return {name: size for names, size in by_names.items() for name in names.split()}


SECONDS = _units(
    {
        "ms millis milliseconds": 0.001,
        "s sec secs seconds utc epoch unix hhmmss dhhmmss": 1,
        "m min mins minutes mmss": 60,
        "h hr hrs hour hours hhmm": _HOUR,
        "d day days": 86400,
    }
)
MIB = _units({"bytes": 2**-20, "mb mib": 1, "gb gib": 1024, "tb tib": 2**20})


class Column(NamedTuple):
    """`names` are the headings that it goes by, best first. One of `units` may follow."""

    names: str
    units: Mapping[str, float] = {}
    is_amount: bool = False
    day_in: str = ""
    """The headings of a column that has the day, if this one has only the time of day."""


class Row:
    __slots__ = ("_cells", "_table", "line")

    def __init__(self, table: "Table", line: int, cells: list[str]) -> None:
        self._table, self.line, self._cells = table, line, cells

    def fail(self, column: str, problem: str) -> NoReturn:
        place = f"{self._table.file.name}, line {self.line}, column '{self._table.heading(column)}'"
        raise UserError(one_line(f"{place}: {problem}")) from None

    def text(self, column: str) -> str:
        at = self._table.places.get(column)
        return "" if at is None else self._cells[at].strip()

    def has(self, column: str) -> bool:
        return self.text(column).lower() not in _NOTHING

    def read(self, column: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.text(column) or self.fail(column, "it is empty. Fill it in."))
        except ValueError as error:
            self.fail(column, str(error))

    def number(self, column: str, default: float | None = None) -> float:
        if default is not None and not self.has(column):
            return default
        return self.read(column, self._table.notation.number)

    def seconds(self, column: str) -> float:
        text, unit = self.text(column), self._table.units.get(column)
        if unit in (60, _HOUR) and (clock := re.fullmatch("([0-9]{1,9}):([0-5][0-9])", text)):
            return (int(clock[1]) + int(clock[2]) / 60) * (unit or 1)
        if not text.isdecimal() and re.search(r"[0-9][-:]|[a-df-z]", text.lower()):
            return self.read(column, parse_duration)
        return self.number(column) * (unit or 1)

    def moment(self, column: str) -> float:
        table, text = self._table, self.text(column)
        if (day := table.day_places.get(column)) is not None and _CLOCK.fullmatch(text):
            self._cells[table.places[column]] = text = f"{self._cells[day].strip()} {text}"
        is_seconds = text.isdecimal() and len(text) < _COMPACT_DATE_DIGITS
        moment = None if is_seconds else self.read(column, table.notation.date)
        if moment is not None:
            table.has_dates = True
        elif re.search(r"[0-9][-/][0-9]+[-/]|^[A-Za-z]", text):
            self.fail(column, f"'{text[:40]}' is not a time. Write it like 2030-01-31 09:00:00.")
        else:
            moment = self.seconds(column)
            moment /= 1000 if moment > _LATEST_SECOND else 1
            table.has_offsets |= moment < _EPOCH_AT_LEAST
        if table.has_dates and table.has_offsets:
            self.fail(column, "some times are dates and some are seconds. Write all in one way.")
        return moment

    def mib(self, column: str) -> float:
        if not self.has(column):
            return 0
        if self.text(column)[-1].isalpha():
            return self.read(column, lambda text: parse_memory(text.replace(",", ".")))
        amount, unit = self.number(column), self._table.units.get(column)
        if amount and not unit:
            self.fail(column, "the unit is not stated. Call the column memory_mib or memory_gib.")
        return amount * (unit or 1)


class Table:
    """Of each group in `required`, one column has to be there."""

    def __init__(
        self,
        file: TextFile,
        columns: Mapping[str, Column],
        required: Sequence[Sequence[str]],
        dates: DateOrder | None = None,
    ) -> None:
        self.file, self._columns, self._required = file, columns, required
        self.places: dict[str, int] = {}
        self.day_places: dict[str, int] = {}
        self.units: dict[str, float] = {}
        self.left_out = SkippedRows()
        self.has_dates = self.has_offsets = False
        self._header_line, self._separator, self._headings = self._find_header()
        self.notation = Notation(self._amounts, self._separator, dates)

    def heading(self, column: str) -> str:
        return self._headings[self.places[column]] if column in self.places else column

    def unused_note(self) -> list[str]:
        used = {*self.places.values(), *self.day_places.values()}
        unused = ", ".join(
            name for at, name in enumerate(self._headings) if name and at not in used
        )
        return [f"{self.file.name}: these columns are not used: {unused}."] if unused else []

    def rows(self) -> Iterator[Row]:
        headings = self._headings
        width = max(at for at, heading in enumerate(headings) if heading) + 1
        for line, cells in self._split():
            row, first = Row(self, line, cells), cells[0].strip() if cells else ""
            is_plain = (
                first and len(cells) == len(headings) and cells[-1].strip() and first != headings[0]
            )
            if is_plain and not _A_SUM.fullmatch(first):
                yield row
            elif self._is_data(line, [cell.strip() for cell in cells]):
                if len(cells) < width or "".join(cells[len(headings) :]).strip():
                    self.file.fail(
                        f"the row has {len(cells)} cells, and the header has {width}. "
                        "Give each column one cell, and quote any that holds the separator.",
                        line,
                    )
                yield row

    def _is_data(self, line: int, cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell]
        if not filled or cells == self._headings:
            return False
        at = self.places[self._required[0][0]]
        lacks_a_value = cells[at : at + 1] in ([], [""], filled[:1])
        is_sum = _A_SUM.fullmatch(filled[0])
        if is_sum and lacks_a_value:
            self.left_out.add("it is a row of totals", line)
        elif is_sum and " " not in filled[0]:
            self.file.fail("this looks like a row of totals. Remove or rename it.", line)
        elif len(filled) == 1 and len(re.findall(f"[{_SEPARATORS}]", filled[0])) > 1:
            self.file.fail("the row has another separator than the header. Use one.", line)
        elif filled[0].startswith("# ") or (len(filled) == 1 and " " in filled[0]):
            self.left_out.add("it is a remark", line)
        else:
            return True
        return False

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        body = itertools.islice(self.file.lines(), self._header_line, None)
        reader = csv.reader(body, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield self._header_line + reader.line_num, cells
        except csv.Error as error:
            self.file.fail(f"{error}. Check the quotes.", self._header_line + reader.line_num)

    def _amounts(self) -> Iterator[str]:
        columns = self._columns
        places = [at for n, at in self.places.items() if columns[n].units or columns[n].is_amount]
        places += self.day_places.values()
        return (cells[at].strip() for _, cells in self._split() for at in places if at < len(cells))

    def _ways_to_split(self, line: str) -> Iterator[tuple[str, list[str]]]:
        for separator in _SEPARATORS:
            yield separator, [cell.strip().strip('"').strip() for cell in line.split(separator)]

    def _find_header(self) -> tuple[int, str, list[str]]:
        """The first line with most of the columns. Titles may stand above it."""
        best: tuple[int, str, list[str]] = (1, ",", [])
        most = (0, 0)
        lines = itertools.islice(self.file.lines(), LINES_SEARCHED_FOR_HEADER)
        for number, line in enumerate(lines, start=1):
            for separator, headings in self._ways_to_split(line[:_LONGEST_HEADER].strip("\r\n")):
                found = self._match(headings)
                needed = sum(any(name in found for name in group) for group in self._required)
                if (needed, len(found)) > most and most[0] < len(self._required):
                    best, most = (number, separator, headings), (needed, len(found))
                    if len(line) > _LONGEST_HEADER:
                        said = f"the header is longer than {_LONGEST_HEADER:,} characters."
                        self.file.fail(f"{said} Export fewer columns.", number)
                    if separator in _SEPARATORS and '"' in line:
                        quoted = csv.reader([line], delimiter=separator, skipinitialspace=True)
                        best = (number, separator, [cell.strip() for cell in next(quoted)])
        number, separator, headings = best
        bare = list(map(_bare, headings))
        for above, line in enumerate(itertools.islice(self.file.lines(), number - 1), start=1):
            if sum(bool(cell.strip()) for cell in line.split(separator)) >= len(self._required):
                self.left_out.add("it is above the header", above)
        for name, (at, unit) in self._match(headings).items():
            self.places[name] = at
            self.units |= {name: unit} if unit else {}
            days = (
                bare.index(h) for h in map(_bare, self._columns[name].day_in.split()) if h in bare
            )
            if (day := next(days, at)) != at:
                self.day_places[name] = day
            if bare.count(_bare(headings[at])) > 1:
                self._on_twins(headings[at], number)
        for group in self._required:
            if not any(name in self.places for name in group):
                others = [
                    h for at, h in enumerate(headings) if h and at not in self.places.values()
                ]
                mend = self._mend_for_missing(group[0], others)
                self.file.fail(f"no column '{group[0]}'. {mend}", number)
        return best

    def _on_twins(self, heading: str, line: int) -> None:
        self.file.fail(f"there are two columns '{heading}'. Remove one.", line)

    def _mend_for_missing(self, column: str, others: list[str]) -> str:
        near = suggest(column, others)
        hint = f" Rename the column, if {near[13:-1]} is it." if "mean" in near else ""
        hint = hint or (
            f" Rename one of these if it is that: {', '.join(others)[:200]}." * bool(others)
        )
        return f"The header needs {', '.join(map(' or '.join, self._required))}.{hint}"

    def _match(self, headings: list[str]) -> dict[str, tuple[int, float | None]]:
        first_at = {_bare(heading): at for at, heading in reversed(list(enumerate(headings)))}
        found = {}
        for name, column in self._columns.items():
            endings: dict[str, float | None] = {"": None, **column.units}
            endings |= {f"in{unit}": size for unit, size in column.units.items()}
            for stem in map(_bare, column.names.split()):
                fits = (
                    (first_at[stem + ending], unit)
                    for ending, unit in endings.items()
                    if stem + ending in first_at
                )
                if fit := min(fits, default=None):
                    found[name] = fit
                    break
        return found


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
