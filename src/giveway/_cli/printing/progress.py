"""This module shows how far some long work has got, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from giveway._cli.printing.output import plain, remark

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_bar(*, or_lines: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes what is being done, and the fraction of it that is done.

    A terminal gets a bar, which is gone afterwards. Anything else gets nothing, or some lines.
    """
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
        yield _line_printer() if or_lines else lambda title, fraction: None
        return
    title_column = TextColumn("{task.description}", markup=False)
    columns = (title_column, BarColumn(), TaskProgressColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=1)
        yield lambda title, done: progress.update(bar, description=plain(title), completed=done)


def _line_printer() -> Callable[[str, float], None]:
    next_line_at = 0.0

    def print_line(title: str, fraction: float) -> None:
        nonlocal next_line_at
        if fraction >= 0.01 and time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            # Ctrl-C also ends a `tee` that reads this, and the work may have something to save.
            with contextlib.suppress(BrokenPipeError):
                remark(f"{plain(title)}: {fraction:.0%}")

    return print_line
