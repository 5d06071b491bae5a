"""These are the ways that commands print: lines, tables, JSON, CSV and files.

Standard output carries results. Giveway's own remarks go to standard error.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import spreadsheet_cell

if TYPE_CHECKING:
    from pathlib import Path

_MAX_LINE_WIDTH = 200
_MIN_WRAPPED_COLUMN_WIDTH = 24
_UNBOUNDED_WIDTH = 10_000


def plain(value: object) -> str:
    """Return a value as text that a terminal only shows, and does not act on."""
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def ranges(numbers: Sequence[int]) -> str:
    """Return numbers in the form `0-3,6`."""
    spans: list[tuple[int, int]] = []
    for number in numbers:
        first = number
        if spans and number - 1 == spans[-1][1]:
            first, _ = spans.pop()
        spans.append((first, number))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def remark(text: str) -> None:
    print(f"giveway: {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    remark(f"warning: {text}")


def print_wrapped(text: str, indent: str = "", hanging: str = "") -> None:
    """Print a paragraph. Its first line starts with `indent`, and the others with `hanging`."""
    import shutil
    import textwrap

    width = _MAX_LINE_WIDTH
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, width)
    wrapper = textwrap.TextWrapper(width, indent, hanging or indent, break_on_hyphens=False)
    print(wrapper.fill(plain(text)))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    import csv

    # Text is quoted, so that a semicolon in a name starts no new cell where that is the separator.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(headers)
    writer.writerows(map(spreadsheet_cell, row) for row in rows)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, wrap_last: bool = False
) -> None:
    """Print a table. A column whose header ends in `>` is aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(
            Text(header.removesuffix(">")),
            justify="right" if header.endswith(">") else "left",
            no_wrap=True,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))

    console = Console(highlight=False)
    last_column = table.columns[-1]
    last_column.no_wrap = not wrap_last
    width = console.measure(table, options=console.options.update(width=_UNBOUNDED_WIDTH)).maximum
    if console.is_terminal:
        if wrap_last:
            longest = max((len(str(cell)) for cell in last_column.cells), default=0)
            width -= max(0, longest - _MIN_WRAPPED_COLUMN_WIDTH)
        # A table that still does not fit is better left for the terminal to wrap than cut short.
        width = max(width, console.width)
    console.width = width
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def protect_inputs(output: Path | None, inputs: Iterable[Path | str | None]) -> None:
    """Refuse to write to a file that the command also reads."""
    if output is None:
        return
    for path in inputs:
        with contextlib.suppress(OSError):
            if path and output.samefile(path):
                raise UserError(f"{output} is read, and would be overwritten. Name another file.")


def write_file(path: Path, text: str) -> None:
    with new_file(path) as file:
        print(text, end="", file=file)


@contextlib.contextmanager
def new_file(path: Path | None) -> Iterator[TextIO | None]:
    """Open a file to write, if there is a path. An older file stays until the new one is whole.

    Open it before the work, so that a bad path wastes none.
    """
    if path is None:
        yield None
        return
    in_place = path.is_symlink() or (path.exists() and not path.is_file())
    target = path if in_place else path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with target.open("w", newline="", encoding="utf-8", errors="replace") as file:
            yield file
        if not in_place:
            target.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Name another file.") from None
    finally:
        if not in_place:
            with contextlib.suppress(OSError):
                target.unlink()
