"""This module makes a call inside its job, and stores the outcome.

The job exits with 0 only if the function returned, so `retries` and `after` treat a call as they
treat a command.
"""

import os
import traceback
from collections.abc import Callable

from giveway.jobs._call_files import (
    Destination,
    summary_of,
    write_exception,
    write_failure,
    write_value,
)

_FAILED = 1


def make_call(load: Callable[[], Callable[[], object]], outcome: Destination) -> int:
    """Load a function and call it. Return the job's exit code."""
    try:
        function = load()
    except (Exception, SystemExit) as error:
        return _fail(outcome, f"its function could not be loaded ({summary_of(error)})", error)

    pid = os.getpid()
    try:
        value = function()
    except BaseException as error:
        if os.getpid() != pid:
            raise  # A child that the function forked is on its way out, and the call goes on.
        return _store_exception(outcome, error)

    try:
        write_value(outcome, value)
    except Exception as error:
        problem = "written" if isinstance(error, OSError) else "pickled"
        return _fail(outcome, f"what it returned cannot be {problem} ({summary_of(error)})", error)
    return 0


def _store_exception(outcome: Destination, error: BaseException) -> int:
    """Raising SystemExit or KeyboardInterrupt in the caller would end it, so these are failures."""
    if isinstance(error, SystemExit):
        write_failure(outcome, f"it called sys.exit({error.code!r})", error)
        if not error.code or (isinstance(error.code, int) and not error.code % 256):
            return _FAILED
        raise error  # It keeps its code, such as the one that `give_way` exits with.
    if not isinstance(error, Exception):
        return _fail(outcome, f"it was ended by {summary_of(error)}", error)
    traceback.print_exception(error)
    try:
        write_exception(outcome, error)
    except Exception as problem:
        clause = f"it raised {summary_of(error)}, which cannot be pickled ({summary_of(problem)})"
        write_failure(outcome, clause, error)
    return _FAILED


def _fail(outcome: Destination, clause: str, cause: BaseException) -> int:
    traceback.print_exception(cause)
    write_failure(outcome, clause, cause)
    return _FAILED
