"""This module has the package's error, and the helpers that describe and print problems."""

import contextlib
import sys


class CheckpointError(Exception):
    """A checkpoint could not be saved or read. Earlier checkpoints are unharmed."""


def warn(text: str) -> None:
    # The job's log may be on the disk that is full.
    with contextlib.suppress(OSError):
        # The line is one write, so that other ranks' lines cannot land inside it.
        print(f"giveway: {text}\n", end="", file=sys.stderr, flush=True)


def warn_of_inexact_resume(rank: int, cause: str) -> None:
    if rank == 0:
        warn(f"if this run resumes, it may not end exactly as one left alone: {cause}.")


def underlying_os_error(error: BaseException | None) -> OSError | None:
    """Return the first OSError in an exception's chain of causes.

    PyTorch reports a full disk as a bad position in a file, with the real error as its context.
    """
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def describe_cause(error: BaseException) -> str:
    if not isinstance(error, CheckpointError):
        error = underlying_os_error(error) or error
    return str(error).strip().rstrip(".") or type(error).__name__
