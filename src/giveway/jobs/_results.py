"""This module says what came of a function's job, from how it ended and from what it stored."""

from giveway._protocol.status import JobStatus
from giveway.jobs._call_files import Outcome, read_outcome
from giveway.jobs._call_folder import CallFolder
from giveway.jobs._errors import JobError, JobFailed


def folder_of(job: JobStatus) -> CallFolder:
    """Return the folder of a job's call. Raise JobError if this user has none to read."""
    command = job.get("command")
    if command is None:
        raise JobError(f"job {job['id']} is {job['user']}'s, and only they can read its result.")
    folder = CallFolder.of_command(command)
    if folder is None:
        raise JobError(
            f"job {job['id']} runs a command, so it has no result. wait() returns its exit code."
        )
    return folder


def outcome_of(job: JobStatus) -> Outcome:
    """Return the outcome of a function's job that has ended."""
    job_id = job["id"]
    folder = folder_of(job)
    # What a function raises while it is being stopped matters less than why it was stopped.
    if job["exit_code"] is not None and "signal" not in (job["reason"] or {}):
        outcome = read_outcome(folder.outcome(job_id, job["attempts"]), job_id)
        if outcome:
            return outcome
        if not folder.path.exists():
            return Outcome(error=JobFailed(f"job {job_id} has no result: {folder.path} is gone."))
    advice = f" 'giveway logs {job_id}' shows its output." if job["attempts"] else ""
    return Outcome(error=JobFailed(f"job {job_id} has no result: {_ending_of(job)}.{advice}"))


def _ending_of(job: JobStatus) -> str:
    reason = job["reason"]
    if reason and (reason["kind"] != "exited" or "signal" in reason or job["exit_code"]):
        return reason["text"].rstrip(".")
    return "its process exited before the function returned"
