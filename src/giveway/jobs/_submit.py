"""This module submits a command or a function as one job."""

from collections.abc import Callable, Mapping
from typing import Unpack

from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStatus
from giveway.jobs._call_jobs import prepare_call, remove_old_calls, spec_for_calls
from giveway.jobs._errors import JobError, as_job_errors
from giveway.jobs._job import Job
from giveway.jobs._options import Command, CommandOptions, spec_of, words_of
from giveway.jobs._scheduler import AWAY, Scheduler
from giveway.jobs._tracked_job import TrackedJob


def submit(command: Command | Callable[[], object], **options: Unpack[CommandOptions]) -> Job:
    """Queue a job, and return at once. The job goes on when this process has ended.

    `command` is a list of words, or a function that takes no arguments, whose value `Job.result`
    returns. On this machine the job runs in the current folder, with the current environment.

    The options are those of `giveway run`, as in `gpus=2, time_limit="2h", after=job`. A bad one
    raises JobError, and nothing is submitted.
    """
    with as_job_errors():
        scheduler = Scheduler(options)
        if callable(command):
            status = _submit_call(scheduler, command, options)
        else:
            status = scheduler.submit(spec_of(_words_of(command), options))
    return Job._of(TrackedJob(scheduler, status))


def _words_of(command: object) -> list[str]:
    try:
        return words_of(command)
    except ValueError as error:
        raise JobError(f"the command: {error}.") from None


def _submit_call(
    scheduler: Scheduler, function: Callable[[], object], options: Mapping[str, object]
) -> JobStatus:
    spec = spec_for_calls(scheduler, options)
    if spec.at_once:
        raise JobError("at_once is for a sweep or an Executor, and this is a single call.")
    spec, folder = prepare_call(scheduler, function, spec)
    try:
        status = scheduler.submit(spec)
    except UserError as error:
        if folder and not isinstance(error, AWAY):
            folder.remove()
        raise
    remove_old_calls(scheduler)
    return status
