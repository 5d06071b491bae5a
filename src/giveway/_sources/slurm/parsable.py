"""This module reads the tables that Slurm prints with `--parsable` or `--parsable2`.

Slurm quotes nothing, so a cell may hold the delimiter. A row with too many pieces is put together
again by what each column's values look like, and so is one that a line break in a cell has split.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from giveway._sources.files.header import DECORATION, SEPARATORS
from giveway._sources.files.table import Row, Table

_MAX_EXTRA_PIECES = 400
_MAX_COLUMNS = 399
_MAX_TRIES = 50_000
_MAX_LINES_IN_A_ROW = 50
_CUT_PARTITION_LIMIT = "Partition+"
"""Partition_Limit does not fit in the default width of Timelimit, and is clear enough even so."""
_SECOND_HEADER = "a second header has other columns. Export every part with the same options."

_TIME = r"Unknown|None|[0-9]+|[0-9]{4}-[0-9-]{5}T[0-9:]{8}|"
_DURATION = r"([0-9]+-)?[0-9]+(:[0-9]{2}){1,2}(\.[0-9]+)?|[A-Za-z_]*"
_VALUES_BY_HEADING = {
    "submit|eligible|start|end": _TIME,
    "elapsed|timelimit|suspended|cputime|(ave|min|total|user|system|resv|planned)cpu": _DURATION,
    "reserved|planned": _DURATION,
    "elapsedraw|[gu]id|n(cpus|nodes)|(alloc|req)(cpus|nodes)|priority": r"[0-9.]*[KM]?",
    "jobid|jobidraw": r"[0-9]+(_([0-9]+|\[[-0-9,:%.]+\]?))?(\+[0-9]+)?(\.[\w+]+)?",
    "state": r"[A-Z_]+( by [0-9]+)?",
    "(derived)?exitcode": r"([0-9]+:[0-9]+)?",
    "partition|qosreq|licenses": r"([\w.:@-]+(,[\w.:@-]+)*)?",
}
_FREE_TEXT_HEADINGS = (
    "jobname|.*comment|workdir|submitline|constraints|extra|nodelist|flags|std(in|out|err)"
)

_CellTest = Callable[[str], object]
"""It returns something true if the text could be one cell of its column."""


class ParsableTable(Table):
    """This is a table with any delimiter and no quoting, as Slurm's commands print it."""

    advice_on_cut_cells = "it was printed without -P, so it is cut short."

    def rows(self) -> Iterator[Row]:
        headings = self._headings
        names = set(filter(None, headings))
        lines = self._fixed_width_lines() if self._starts else self._split_lines()
        for line, cells in lines:
            if cells[0] not in names or cells[1] not in headings:
                yield Row(self, line, cells)
            elif cells != headings:
                self.file.fail(_SECOND_HEADER, line)

    def _possible_splits(self, line: str) -> Iterator[tuple[str, list[str]]]:
        # With --delimiter, it is whatever follows the first heading. One such as |# is tried
        # before the usual separator in it, at which the headings would seem right too.
        gap = re.search(r"(?<=[A-Za-z])[^A-Za-z]+", line)
        if gap and '"' not in gap[0] and (gap[0].strip() or gap[0][0]) not in SEPARATORS:
            yield gap[0], line.split(gap[0])
        yield from super()._possible_splits(line)
        # One with letters shows only between two headings that are known.
        known = " ".join(column.headings for column in self._columns.values()).split()
        between = re.split("|".join(sorted(known, key=len, reverse=True)), line)[1:-1]
        if delimiter := min(between, key=len, default=""):
            yield delimiter, line.split(delimiter)

    def _on_duplicate_heading(self, heading: str) -> None:
        """Allow it: a field that was asked for twice has the same value both times."""

    def _fixed_width_lines(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that were printed without -P, unless a cell that is needed was cut."""
        for number, cells in self._split_lines():
            if len(cells) != len(self._headings):
                self._skip_line(number, cells[0])
            elif any(cells) and not DECORATION.fullmatch("".join(cells)):
                for name, position in self.positions.items():
                    cell = cells[position]
                    # Enough is left of a state, and of the id of a step or of pending tasks.
                    is_enough = name == "State" or (name == "JobID" and re.search(r"[.[]", cell))
                    if cell.endswith("+") and not (is_enough or cell == _CUT_PARTITION_LIMIT):
                        Row(self, number, cells).fail(name, self.advice_on_cut_cells)
                yield number, cells

    def _split_at_separators(self) -> Iterator[tuple[int, list[str]]]:
        separator = self._separator
        width = len(self._headings)
        # These are the lines since the last whole row, which may be one row between them.
        fragments: list[tuple[int, str]] = []
        cells: list[str] = []
        for number, line in enumerate(self._lines_below_header(), start=self._header_line + 1):
            cells = line.rstrip("\r\n").split(separator)
            if len(cells) != width or line[0] == '"':
                cells = self._split_quoted(line) or self._regroup(cells) or []
            if cells:
                while fragments:
                    self._skip_line(*fragments.pop(0))
                if any(cells):
                    yield number, cells
                continue
            if fragments or not line.isspace():
                fragments.append((number, line))
            if fragments and separator in line and (cells := self._join(fragments)):
                yield fragments[0][0], cells
                fragments.clear()
            elif len(fragments) > _MAX_LINES_IN_A_ROW:
                self._skip_line(*fragments.pop(0))
        for number, line in fragments:
            self._skip_line(number, line)
        if cells and not line.endswith(("\n", "\r")):
            self._check_last_cell(cells[-1], number)

    def _check_last_cell(self, cell: str, number: int) -> None:
        """Refuse a file that ends inside a list of resources, whose last one is always `node`."""
        is_tres = "tres" in self._headings[-1].lower()
        if is_tres and cell.strip() and "node=" not in cell and "node=" in self.file.head:
            self.file.fail("the file ends in the middle of this row. Copy it again.", number)

    def _join(self, fragments: list[tuple[int, str]]) -> list[str]:
        """Return the cells of lines that make one row, or none."""
        pieces = "".join(line for _, line in fragments).rstrip("\r\n").split(self._separator)
        cells = self._regroup(pieces) or []
        broken = [
            heading for heading, cell in zip(self._headings, cells, strict=False) if "\n" in cell
        ]
        is_free_text = all(re.fullmatch(_FREE_TEXT_HEADINGS, heading.lower()) for heading in broken)
        return cells if is_free_text else []

    def _skip_line(self, number: int, line: str) -> None:
        if "JobID" in line and "Submit" in line:
            self.file.fail(_SECOND_HEADER, number)
        if line.replace(self._separator, "").strip() and not DECORATION.fullmatch(line):
            self.skipped.add("its cells do not match the header", number)

    def _split_quoted(self, line: str) -> list[str] | None:
        """Split a line that a spreadsheet has saved again, with quotes."""
        if '"' in line and len(self._separator) == 1:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=self._separator, strict=True))
                return cells if len(cells) == len(self._headings) else None
        return None

    def _regroup(self, pieces: list[str]) -> list[str] | None:
        """Join neighbouring pieces until each cell looks right for its column, by backtracking."""
        tests = self._cell_tests
        if not 0 <= len(pieces) - len(tests) <= _MAX_EXTRA_PIECES or len(tests) > _MAX_COLUMNS:
            return None
        dead_ends: set[tuple[int, int]] = set()
        tries = itertools.count()

        def cells_from(column: int, start: int) -> list[str] | None:
            extra = (len(pieces) - start) - (len(tests) - column)
            if column == len(tests):
                return None if extra else []
            if (column, start) in dead_ends:
                return None
            widths = range(1, extra + 2)
            if tests[column] is _is_tres and self._separator == ",":
                # Try the longest list first, or the next one would be read from its middle.
                available = pieces[start : start + extra + 1]
                pairs = list(itertools.takewhile(lambda piece: "=" in piece, available))
                widths = range(max(1, len(pairs)), 0, -1)
            for width in widths:
                if next(tries) > _MAX_TRIES:
                    break
                cell = self._separator.join(pieces[start : start + width])
                if tests[column](cell):
                    rest = cells_from(column + 1, start + width)
                    if rest is not None:
                        return [cell, *rest]
            dead_ends.add((column, start))
            return None

        return cells_from(0, 0)

    @cached_property
    def _cell_tests(self) -> list[_CellTest]:
        return [self._cell_test_for(heading.lower()) for heading in self._headings]

    def _cell_test_for(self, heading: str) -> _CellTest:
        if "tres" in heading:
            return _is_tres
        if re.fullmatch(_FREE_TEXT_HEADINGS, heading):
            return lambda text: True
        for headings, values in _VALUES_BY_HEADING.items():
            if re.fullmatch(headings, heading):
                return re.compile(values).fullmatch
        return lambda text: self._separator not in text


def _is_tres(text: str) -> bool:
    """Return whether this is one list of NAME=AMOUNT, which names no resource twice."""
    pairs = [pair.partition("=") for pair in text.split(",") if text]
    is_valid = all(re.fullmatch(r"[\w/:.+-]+", name) and amount for name, _, amount in pairs)
    return is_valid and len({name for name, _, _ in pairs}) == len(pairs)
