"""Printing. Standard output carries results; Giveway's own remarks go to standard error."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from giveway._protocol.errors import UserError


def remark(text: str) -> None:
    print(f"giveway: {text}", file=sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        remark(f"warning: {warning}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def protect_inputs(output: Path | None, inputs: Iterable[Path | str | None]) -> None:
    for each in filter(None, inputs) if output else ():
        with contextlib.suppress(OSError):
            if output and output.samefile(each):
                raise UserError(f"{output} is read, and would be overwritten. Name another file.")


def write_file(path: Path, text: str) -> None:
    with new_file(path) as file:
        print(text, end="", file=file)


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A spreadsheet would run a name that starts like a formula."""
    import csv

    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    # Quoted, so that a semicolon in a name starts no new cell where that is the separator.
    out = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    out.writerows([headers, *([as_text(cell) for cell in row] for row in rows)])


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], wrap: int = 0) -> None:
    """A header that ends in `>` is set right. Only the last `wrap` columns are ever wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for number, header in enumerate(headers):
        table.add_column(
            Text(header.removesuffix(">")),
            justify="right" if header.endswith(">") else "left",
            no_wrap=number < len(headers) - wrap,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(highlight=False)
    unbounded = console.options.update(width=10_000)
    natural = console.measure(table, options=unbounded).maximum
    # A table that does not fit is better left for the terminal to wrap than cut short.
    columns = table.columns[len(headers) - wrap :]
    slack = sum(max(0, max((len(str(c)) for c in col.cells), default=0) - 24) for col in columns)
    console.width = max(console.width, natural - slack) if console.is_terminal else natural
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def plain(cell: object) -> str:
    text = "-" if cell is None else str(cell)
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def ranges(numbers: Sequence[int]) -> str:
    """As in `0-3,6`."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


@contextlib.contextmanager
def new_file(path: Path | None) -> Iterator[TextIO | None]:
    """Opened first, so that a bad path costs no work. An older file stays until this is whole."""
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


def say(text: str, indent: str = "", hanging: str = "") -> None:
    import shutil
    import textwrap

    width = min(shutil.get_terminal_size((200, 0)).columns, 200)
    wrapper = textwrap.TextWrapper(width, indent, hanging or indent, break_on_hyphens=False)
    print(wrapper.fill(plain(text)))
