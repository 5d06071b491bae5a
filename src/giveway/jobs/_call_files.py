"""This module writes and reads a call and its outcome.

Each file is two pickles. The first is a dict of plain values, which always loads. The second is the
user's object, which may not. A job can wait through an upgrade, so the dicts' keys must stay.
"""

import io
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from giveway.jobs._call_folder import CallFolder, open_private, write_private
from giveway.jobs._call_lines import pack_call, unpack
from giveway.jobs._code_pickler import CodePickler
from giveway.jobs._errors import JobError, JobFailed, RemoteTraceback

Destination = Callable[[], AbstractContextManager[BinaryIO]]
"""A Destination opens a file, whose content is kept only if all of it has been written."""

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_call(function: Callable[[], object], prefix: str) -> CallFolder:
    """Store a function in a new folder, with what its job needs to import the same modules."""
    header = {"path": list(sys.path), "argv": list(sys.argv)}
    try:
        folder = CallFolder.create(prefix)
    except OSError as error:
        raise JobError(
            f"cannot make a folder for the call: {error}. XDG_STATE_HOME says where it goes."
        ) from None
    try:
        _write_call(partial(write_private, folder.call), header, function)
    except BaseException as error:
        folder.remove()
        if isinstance(error, OSError):
            raise JobError(f"cannot write the call to {folder.path.parent}: {error}") from error
        raise
    return folder


def packed_call(function: Callable[[], object]) -> str:
    """Return a function as text, for a job that has neither this machine's files nor its Python."""
    content = io.BytesIO()
    _write_call(lambda: nullcontext(content), {"python": _PYTHON}, function)
    return pack_call(content.getvalue())


def load_packed_call(text: str) -> Callable[[], object]:
    file = unpack(text)
    if (wanted := pickle.load(file)["python"]) != _PYTHON:
        # Another version would load the function's code, and then crash on it.
        raise JobError(f"it was sent from Python {wanted}, and the image has {_PYTHON}")
    function: Callable[[], object] = pickle.load(file)
    return function


def _write_call(
    destination: Destination, header: Mapping[str, object], function: Callable[[], object]
) -> None:
    try:
        _write(destination, header, function)
    except (JobError, OSError):
        raise
    except Exception as error:
        raise JobError(
            "the function, one of its arguments or a variable that it uses cannot be pickled "
            f"({summary_of(error)}). Create that object inside the function."
        ) from error


def read_call(folder: CallFolder) -> Callable[[], object]:
    """Load a function, and give this process the import path and the arguments of its caller's."""
    with open_private(folder.call) as file:
        header = pickle.load(file)
        sys.path[:] = header["path"]
        sys.argv[:] = header["argv"]
        function: Callable[[], object] = pickle.load(file)
    return function


def write_value(destination: Destination, value: object) -> None:
    _write(destination, {"kind": "returned"}, value)


def write_exception(destination: Destination, error: Exception) -> None:
    header = {"kind": "raised", "text": summary_of(error), "traceback": _traceback_of(error)}
    _write(destination, header, error)


def write_failure(destination: Destination, clause: str, cause: BaseException) -> None:
    """Store why a call has no result, in a clause such as "it called sys.exit(3)"."""
    _write(destination, {"kind": "failed", "text": clause, "traceback": _traceback_of(cause)}, None)


class Outcome(NamedTuple):
    """An Outcome is what a call returned, or else the exception that its caller is to get."""

    value: Any = None
    error: Exception | None = None


def read_outcome(path: Path, job_id: str) -> Outcome | None:
    """Load an attempt's outcome. None means that it left none."""
    try:
        file = open_private(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise JobError(f"cannot read the result of job {job_id} at {path}: {error}") from None
    return load_outcome(file, job_id, str(path))


def load_outcome(file: BinaryIO, job_id: str, source: str) -> Outcome:
    with file:
        header = {"kind": "damaged"}
        try:
            header = pickle.load(file)
            content = pickle.load(file)
        except (Exception, SystemExit) as error:  # Loading imports modules, which may do anything.
            if header["kind"] != "raised":
                raise JobFailed(
                    f"the result of job {job_id} cannot be loaded from {source} "
                    f"({summary_of(error)})."
                ) from error
            content = JobFailed(
                f"job {job_id} raised {header['text']}, which cannot be unpickled "
                f"({summary_of(error)})."
            )
    if header["kind"] == "returned":
        return Outcome(value=content)
    if header["kind"] == "failed":
        content = JobFailed(f"job {job_id} has no result: {header['text']}.")
    content.__cause__ = RemoteTraceback(f"in job {job_id}\n{header['traceback'].rstrip()}")
    return Outcome(error=content)


def summary_of(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    described = traceback.TracebackException(type(error), error, None)
    message = str(described).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _write(destination: Destination, header: Mapping[str, object], content: object) -> None:
    with destination() as file:
        pickle.dump(header, file)
        CodePickler(file).dump(content)
