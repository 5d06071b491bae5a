"""This module has the package's errors."""

import contextlib
from collections.abc import Iterator

from giveway._protocol.errors import UserError


class JobError(Exception):
    """Giveway could not do what was asked. The message says why."""

    __module__ = "giveway.jobs"  # A traceback then shows the name by which to catch it.


class JobFailed(JobError):
    """A function's job has ended, with no value to return and no exception to pass on."""

    __module__ = "giveway.jobs"


class RemoteTraceback(Exception):
    """This is set as the cause of a call's exception, so that Python prints where it was raised."""


@contextlib.contextmanager
def as_job_errors() -> Iterator[None]:
    """Turn a backend's error into the public one."""
    try:
        yield
    except UserError as error:
        raise JobError(str(error)) from None
