"""This module parses single cells of Slurm's tables. Each function raises ValueError."""

import os
import re
from datetime import datetime
from functools import lru_cache

from giveway._protocol.quoting import quoted

_UNSET = frozenset(["", "(null)", "N/A", "n/a", "None", "NONE", "none", "None assigned", "Unknown"])
_NO_DURATION = _UNSET | {"UNLIMITED", "INFINITE", "NOT_SET", "INVALID", "Partition_Limit"}
_DURATION = re.compile(r"(?:(?:([0-9]{1,6})-)?([0-9]{1,6}):)?([0-9]{1,6}):([0-9]{2})")
_TASK_RANGE = re.compile(r"[\[,]([0-9]{1,9})(?:-([0-9]{1,9}))?(?::([1-9][0-9]{0,8}))?")


def word(cell: str) -> str:
    """Return a cell that Slurm fills in, or "" for any of its words for nothing."""
    return "" if cell in _UNSET else cell


def text(cell: str) -> str:
    """Return a cell that a user fills in, who may well call something `none`."""
    return "" if cell == "(null)" else cell


def number(cell: str) -> int:
    if cell.isdecimal():
        return int(cell)
    if cell in _UNSET:
        return 0
    raise ValueError(f"{quoted(cell)} is not a number.")


def timestamp(cell: str) -> float | None:
    """Parse seconds since 1970, or Slurm's standard form, which is in local time."""
    if cell.isdecimal():
        return float(cell) or None
    if cell in _NO_DURATION:
        return None
    try:
        return datetime.fromisoformat(cell).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{quoted(cell)} is not a time.") from None


@lru_cache(maxsize=1024)
def duration(cell: str) -> float | None:
    """Return the seconds in `[[DAYS-]HOURS:]MINUTES:SECONDS`, or None for no limit."""
    if cell in _NO_DURATION:
        return None
    match = _DURATION.fullmatch(cell)
    if not match:
        raise ValueError(f"{quoted(cell)} is not a duration.")
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60.0 + seconds


@lru_cache(maxsize=1024)
def exit_code_and_signal(cell: str) -> tuple[int, int]:
    """Parse `CODE:SIGNAL`, or the status from wait(2) that an older squeue prints."""
    code, colon, signal = cell.partition(":")
    if colon:
        return number(code), number(signal)
    status = 0 if cell.startswith("-") else number(cell) & 0xFFFF
    if os.WIFSIGNALED(status):
        return 0, os.WTERMSIG(status)
    return os.WEXITSTATUS(status), 0


def task_ranges(job_id: str) -> list[range]:
    """Return the tasks in the id of an array's pending part, such as `7_[1,5-99:2%10]`."""
    return [
        range(int(first), int(last or first) + 1, int(step or 1))
        for first, last, step in _TASK_RANGE.findall(job_id)
    ]
