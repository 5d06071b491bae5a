"""This module says with which code a command exits that has waited for a job."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from giveway._protocol.status import JobStatus

# These are the codes that shells give.
NOT_EXECUTABLE = 126
NOT_FOUND = 127

_EXIT_CODES = {"cancelled": 130, "timed-out": 124, "preempted": 75, "reclaimed": 75}
_UNKNOWN_EXIT_CODE = 125


def exit_code_of(job: JobStatus) -> int:
    """Return an ended job's own exit code, or one that says why it has none."""
    if job["exit_code"] is None:
        return _EXIT_CODES.get(job["state"], _UNKNOWN_EXIT_CODE)
    return job["exit_code"]
