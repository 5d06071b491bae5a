"""Saying what went wrong."""

import contextlib
import sys


class CheckpointError(Exception):
    """A checkpoint could not be saved or read. Those before it are as they were."""


def warn(text: str) -> None:
    # Its log may be on the disk that is full.
    with contextlib.suppress(OSError):
        # In one write, so that other ranks' lines cannot land inside it.
        print(f"giveway: {text}\n", end="", file=sys.stderr, flush=True)


def os_error_beneath(error: BaseException | None) -> OSError | None:
    """PyTorch reports a full disk as a bad position in a file, with the real error beneath."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def cause_of(error: BaseException) -> str:
    if not isinstance(error, CheckpointError):
        error = os_error_beneath(error) or error
    return str(error).strip().rstrip(".") or type(error).__name__
