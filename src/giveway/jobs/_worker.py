"""This is the program that a function's job runs. It makes the call, and stores the outcome.

It exits with 0 only if the function returned, so `retries` and `after` treat a call as they treat
a command.
"""

import os
import sys
import traceback
from pathlib import Path

from giveway.jobs._call_files import (
    read_call,
    summary_of,
    write_exception,
    write_failure,
    write_value,
)
from giveway.jobs._call_folder import CallFolder

_FAILED = 1


def main() -> int:
    folder = CallFolder(Path(sys.argv[1]))
    job_id = os.environ["GIVEWAY_JOB_ID"]
    attempt = int(os.environ["GIVEWAY_ATTEMPT"])
    outcome = folder.outcome(job_id, attempt)
    if not folder.call.exists():
        # An executor removes a call once it has returned. A rerun must not cost that result.
        earlier = folder.outcome(job_id, attempt - 1)
        if earlier.exists():
            os.link(earlier, outcome)
            print("giveway: this call has returned before, and keeps its result.", file=sys.stderr)
            return 0
        sys.exit(f"giveway: {folder.call} has been removed. Submit the call again from Python.")

    try:
        function = read_call(folder)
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


def _store_exception(outcome: Path, error: BaseException) -> int:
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


def _fail(outcome: Path, clause: str, cause: BaseException) -> int:
    traceback.print_exception(cause)
    write_failure(outcome, clause, cause)
    return _FAILED


if __name__ == "__main__":
    sys.exit(main())
