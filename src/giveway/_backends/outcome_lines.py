"""This module tells which lines of a pod's log carry the outcome of a function."""

import re
from collections.abc import Sequence

# A waiting job's command outlasts an upgrade, so the worker's name must not change.
WORKER = ("python3", "-m", "giveway.jobs._pod_worker")


def mark_of(command: Sequence[str]) -> str | None:
    """Return the mark of the call that a job's command runs, if it runs one in this way."""
    return command[-1] if tuple(command[:-1]) == WORKER else None


def prefix_of(mark: str) -> bytes:
    return f"giveway-outcome:{mark}:".encode()


def pattern_of(mark: str) -> re.Pattern[bytes]:
    """Return what matches one such line. The function's last words may stand before it."""
    return re.compile(re.escape(prefix_of(mark)) + rb"([A-Za-z0-9+/=]*)\r?\n")
