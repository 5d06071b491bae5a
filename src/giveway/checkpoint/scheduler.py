"""Hearing from the scheduler, and reporting to it. Outside Giveway there is nothing to hear."""

import contextlib
import os
import sys
import time

GAVE_WAY = 75
"""The exit code of a run that stopped on notice. It is not 0, or the run would look finished."""

_LOOK_EVERY = 0.01
_next_look = 0.0
_watching = False


def has_notice() -> bool:
    """Whether the job has been asked to save and stop. Cheap enough to call at every step."""
    global _next_look, _watching
    if (now := time.monotonic()) < _next_look:
        return False
    if not _watching:
        _watching = _touch("GIVEWAY_WATCHING_FILE")
    noticed = _notice_is_there()
    _next_look = 0.0 if noticed else now + _LOOK_EVERY
    return noticed


def give_way() -> None:
    """Say that all is saved, so that the GPUs go at once, and exit."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    _touch("GIVEWAY_SAVED_FILE")
    sys.exit(GAVE_WAY)


def report_routine_save() -> None:
    """After notice a report would have the job stopped, perhaps some steps past this save."""
    if not _notice_is_there():
        _touch("GIVEWAY_SAVED_FILE")


def _notice_is_there() -> bool:
    try:
        return os.stat(os.environ["GIVEWAY_NOTICE_FILE"]).st_size > 0
    except (KeyError, OSError):
        return False


def _touch(variable: str) -> bool:
    """Training goes on even if the scheduler cannot be told."""
    try:
        with open(os.environ[variable], "ab") as file:
            os.utime(file.fileno())
    except (KeyError, OSError):
        return False
    return True
