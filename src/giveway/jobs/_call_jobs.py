"""This module makes the job for a call, and removes the files of calls that are long over."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from giveway._backends.job_spec import JobSpec
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStatus
from giveway.jobs._call_files import packed_call, write_call
from giveway.jobs._call_folder import CallFolder
from giveway.jobs._call_lines import VARIABLE, new_command
from giveway.jobs._errors import JobError
from giveway.jobs._options import spec_of
from giveway.jobs._scheduler import Scheduler, remark

_KEPT_FOR = 30 * 86400
_CLEAN_UP_EVERY = 3600
_LONGEST_NAME = 100
_SUBMITTED_WITHIN = 1.0

_next_clean_up = 0.0


def spec_for_calls(scheduler: Scheduler, options: Mapping[str, object]) -> JobSpec:
    """Return all of a call's job but its command."""
    spec = spec_of([], options)
    if spec.array or spec.each:
        raise JobError("array and each are for a command. For a function, use Executor.map.")
    if scheduler.is_local:
        return spec
    if (spec.nodes or 1) > 1:
        where = "on one node" if scheduler.shares_files else "in one pod"
        raise JobError(f"a function runs {where}. For several nodes, submit a command.")
    return spec._replace(nodes=1)


def prepare_call(
    scheduler: Scheduler, function: Callable[[], object], spec: JobSpec
) -> tuple[JobSpec, CallFolder | None]:
    """Return the job that makes a call, and the folder in which the call is stored, if it is."""
    spec = spec._replace(name=spec.name or name_of(function))
    if scheduler.shares_files:
        folder = write_call(function, scheduler.call_prefix)
        return spec._replace(command=folder.command), folder
    env = {**(spec.env or {}), VARIABLE: packed_call(function)}
    return spec._replace(command=new_command(), env=env), None


def without_past_deadline(spec: JobSpec) -> JobSpec:
    """A missed deadline stops nothing, so a call that was held back until then is still made."""
    if spec.deadline is None or spec.deadline > time.time() + _SUBMITTED_WITHIN:
        return spec
    remark(f"warning: the deadline has passed, so the call of {spec.name} runs without one.")
    return spec._replace(deadline=None, escalate=None)


def name_of(function: object) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))[:_LONGEST_NAME]
    return name if name and name.isprintable() else None


def job_that_runs(scheduler: Scheduler, command: Sequence[str]) -> JobStatus | None:
    """Return a call's job, if there is one. No two calls have the same command."""
    jobs = scheduler.backend.status(all_jobs=True)["jobs"]
    return next((job for job in jobs if job.get("command") == list(command)), None)


def _folders_with_jobs(scheduler: Scheduler) -> set[Path]:
    """Return the folders of the calls that the scheduler has a record of, ended or not."""
    jobs = scheduler.backend.status(all_jobs=True)["jobs"]
    folders = (CallFolder.of_command(job.get("command") or []) for job in jobs)
    return {folder.path for folder in folders if folder}


def remove_old_calls(scheduler: Scheduler) -> None:
    """Remove the old folders whose jobs the scheduler has forgotten, at most once an hour.

    Age alone will not do, since a job may wait for months. Nor will the lack of a job, since
    another process may be holding a call back.
    """
    global _next_clean_up
    if time.monotonic() < _next_clean_up or not scheduler.shares_files:
        return
    _next_clean_up = time.monotonic() + _CLEAN_UP_EVERY
    with contextlib.suppress(UserError, OSError):  # It is no reason to fail a submission.
        old = CallFolder.older_than(_KEPT_FOR, scheduler.call_prefix)
        in_use = _folders_with_jobs(scheduler) if old else set()
        for folder in old:
            if folder.path not in in_use:
                folder.remove()
