"""Slurm's parsable output. It quotes nothing, so a cell may hold the delimiter."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from giveway._sources.files.table import Row, Table

_MOST_SURPLUS = 400
_MOST_TRIES = 50_000
_TIME = r"Unknown|None|[0-9]+|[0-9]{4}-[0-9-]{5}T[0-9:]{8}|"
_SPAN = r"([0-9]+-)?[0-9]+(:[0-9]{2}){1,2}(\.[0-9]+)?|[A-Za-z_]*"
_PATTERNS = {
    "submit|eligible|start|end": _TIME,
    "elapsed|timelimit|suspended|cputime|(ave|min|total|user|system|resv|planned)cpu": _SPAN,
    "reserved|planned": _SPAN,
    "elapsedraw|[gu]id|n(cpus|nodes)|(alloc|req)(cpus|nodes)|priority": r"[0-9.]*[KM]?",
    "jobid|jobidraw": r"[0-9]+(_([0-9]+|\[[-0-9,:%.]+\]?))?(\+[0-9]+)?(\.[\w+]+)?",
    "state": r"[A-Z_]+( by [0-9]+)?",
    "(derived)?exitcode": r"([0-9]+:[0-9]+)?",
}
_FREE = "jobname|.*comment|workdir|submitline|constraints|extra|nodelist|flags|std(in|out|err)"
_LISTS = "partition|qosreq|licenses"


def _is_tres(text: str) -> bool:
    pairs = [pair.partition("=") for pair in text.split(",") if text]
    is_whole = all(re.fullmatch(r"[\w/:.+-]+", name) and amount for name, _, amount in pairs)
    return is_whole and len({name for name, _, _ in pairs}) == len(pairs)


class Parsable(Table):
    def _ways_to_split(self, line: str) -> Iterator[tuple[str, list[str]]]:
        yield from super()._ways_to_split(line)
        if gap := re.search(r"(?<=[A-Za-z])[^A-Za-z]+", line):
            yield gap[0], line.split(gap[0])

    def _on_twins(self, heading: str, line: int) -> None:
        """A field that is asked for twice has one value."""

    def rows(self) -> Iterator[Row]:
        for line, cells in self._split():
            if not cells[0] or cells[0] not in self._headings or cells[1] not in self._headings:
                yield Row(self, line, cells)
            elif cells != self._headings:
                self.file.fail("a second header has other columns. Export all alike.", line)

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        body = itertools.islice(self.file.lines(), self._header_line, None)
        for number, line in enumerate(body, start=self._header_line + 1):
            cells: list[str] | None = line.rstrip("\r\n").split(self._separator)
            if cells and (len(cells) != len(self._headings) or line.startswith('"')):
                cells = self._quoted(line) or self._regrouped(cells)
            if cells and any(cells):
                yield number, cells
            elif "JobID" in line and "Submit" in line:
                self.file.fail("a second header has other columns. Export all alike.", number)
            elif line.replace(self._separator, "").strip():
                self.left_out.add("its cells do not match the header", number)

    def _quoted(self, line: str) -> list[str] | None:
        """As a spreadsheet saves it again."""
        if '"' in line and len(self._separator) == 1:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=self._separator, strict=True))
                return cells if len(cells) == len(self._headings) else None
        return None

    @cached_property
    def _tests(self) -> list[Callable[[str], object]]:
        def test_for(heading: str) -> Callable[[str], object]:
            if "tres" in heading:
                return _is_tres
            if re.fullmatch(_FREE, heading):
                return lambda text: True
            if re.fullmatch(_LISTS, heading):
                return re.compile(r"([\w.:@-]+(,[\w.:@-]+)*)?").fullmatch
            pattern = next(
                (p for names, p in _PATTERNS.items() if re.fullmatch(names, heading)), ""
            )
            return re.compile(pattern).fullmatch if pattern else lambda t: self._separator not in t

        return [test_for(heading.lower()) for heading in self._headings]

    def _regrouped(self, pieces: list[str]) -> list[str] | None:
        """Joins pieces until each cell looks right for its column."""
        tests, join = self._tests, self._separator.join
        dead_ends: set[tuple[int, int]] = set()
        tries = itertools.count()

        def rest(column: int, at: int) -> list[str] | None:
            surplus = len(pieces) - at - (len(tests) - column)
            if column == len(tests) or (column, at) in dead_ends:
                return [] if column == len(tests) and not surplus else None
            widths = range(1, surplus + 2)
            if tests[column] is _is_tres:
                # All that it can take, or the next list would be read from its middle.
                pairs = itertools.takewhile(
                    lambda piece: "=" in piece, pieces[at : at + surplus + 1]
                )
                widths = (
                    range(max(1, len(list(pairs))), 0, -1) if self._separator == "," else widths
                )
            for width in widths:
                if next(tries) > _MOST_TRIES:
                    break
                cell = join(pieces[at : at + width])
                if tests[column](cell) and (more := rest(column + 1, at + width)) is not None:
                    return [cell, *more]
            dead_ends.add((column, at))
            return None

        return rest(0, 0) if 0 < len(pieces) - len(tests) <= _MOST_SURPLUS > len(tests) else None
