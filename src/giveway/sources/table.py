"""CSV files whose cells know their place, so that every error can name it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from giveway.protocol.errors import UserError, suggest
from giveway.protocol.text import decode_text

_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 20
_LARGEST_NUMBER = 1e13
_WORDS_FOR_A_SUM = ("total", "totals", "grand total", "sum")
_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Row:
    def __init__(self, path: Path, line: int, cells: dict[str, str]) -> None:
        self.path, self.line, self._cells = path, line, cells

    def fail(self, column: str, problem: str) -> NoReturn:
        one_line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in problem)
        raise UserError(f"{self.path}, line {self.line}, column '{column}': {one_line}")

    def text(self, column: str) -> str:
        return self._cells.get(column, "")

    def number(self, column: str, default: float | None = None) -> float:
        text = self.text(column)
        if not text:
            return self.fail(column, "it is empty. Fill it in.") if default is None else default
        number = float(text) if _PLAIN_NUMBER.fullmatch(text) else math.nan
        if not 0 <= number <= _LARGEST_NUMBER:
            self.fail(
                column,
                f"'{text[:40]}' is not a number from 0 to 10^13. Write digits alone, "
                "with a point for decimals and no unit or thousands separator.",
            )
        return number


class Table:
    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str]) -> None:
        self.path = path
        try:
            text = decode_text(path.read_bytes())
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}. Name a CSV file to read.") from None
        if "\0" in text:
            raise UserError(f"{path}: this is not a text file. Unpack it, or save it as CSV.")
        self._lines = io.StringIO(text, newline="").readlines()
        self._header_at, self._separator, self._columns = self._find_header(required)
        known = [*required, *optional]
        for column in known:
            if self._columns.count(column) > 1:
                self._fail(self._header_at + 1, f"there are two columns '{column}'. Remove one.")
        self.ignored = [column for column in self._columns if column and column not in known]

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise UserError(f"{self.path}, line {line}: {problem}")

    def _find_header(self, required: Sequence[str]) -> tuple[int, str, list[str]]:
        """The first line with most of the required columns. Titles may stand above it."""
        best: tuple[int, str, list[str]] = (0, ",", [])
        most = 0
        for at, line in enumerate(self._lines[:_LINES_SEARCHED_FOR_HEADER]):
            for separator in _SEPARATORS:
                cells = (cell.strip().strip('"').strip() for cell in line.split(separator))
                columns = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
                if (found := len(set(required) & set(columns))) > most:
                    best, most = (at, separator, columns), found
        for column in required:
            if column not in best[2]:
                others = [other for other in best[2] if other and other not in required]
                near = suggest(column, others)
                hint = f" Rename the column, if {near[13:-1]} is it." if "mean" in near else ""
                needed = ", ".join(required)
                self._fail(best[0] + 1, f"no column '{column}'. The header needs {needed}.{hint}")
        return best

    def rows(self) -> Iterator[Row]:
        body = self._lines[self._header_at + 1 :]
        reader = csv.reader(body, delimiter=self._separator, skipinitialspace=True, strict=True)
        width = max(at for at, column in enumerate(self._columns) if column) + 1
        try:
            for raw in reader:
                line = self._header_at + 1 + reader.line_num
                cells = [cell.strip() for cell in raw]
                if not any(cells):
                    continue
                if cells[0].lower().rstrip(":") in _WORDS_FOR_A_SUM:
                    self._fail(line, "this looks like a row of totals. Remove or rename it.")
                if len(cells) < width or any(cells[len(self._columns) :]):
                    self._fail(
                        line,
                        f"the row has {len(cells)} cells, and the header has {width}. "
                        "Give each column one cell, and quote any that holds the separator.",
                    )
                yield Row(self.path, line, dict(zip(self._columns, cells, strict=False)))
        except csv.Error as error:
            self._fail(self._header_at + 1 + reader.line_num, f"{error}. Check the quotes.")
