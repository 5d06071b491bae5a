"""This module says what came of a function's job, from how it ended and from what it stored."""

from giveway._backends.outcome_lines import mark_of
from giveway._protocol.status import JobStatus
from giveway.jobs._call_files import Outcome, load_outcome, read_outcome
from giveway.jobs._call_folder import CallFolder
from giveway.jobs._call_lines import outcome_in
from giveway.jobs._errors import JobError, JobFailed
from giveway.jobs._scheduler import Scheduler


def place_of_outcome(job: JobStatus) -> CallFolder | str:
    """Return a call's folder, or the mark of its lines. Raise JobError if there is neither."""
    command = job.get("command")
    if command is None:
        raise JobError(f"job {job['id']} is {job['user']}'s, and only they can read its result.")
    place = CallFolder.of_command(command) or mark_of(command)
    if place is None:
        raise JobError(
            f"job {job['id']} runs a command, so it has no result. wait() returns its exit code."
        )
    return place


def outcome_of(job: JobStatus, scheduler: Scheduler) -> Outcome:
    """Return the outcome of a function's job that has ended."""
    job_id = job["id"]
    place = place_of_outcome(job)
    # What a function raises while it is being stopped matters less than why it was stopped.
    if job["exit_code"] is not None and "signal" not in (job["reason"] or {}):
        if isinstance(place, CallFolder):
            outcome = _outcome_in_folder(job, place)
        else:
            outcome = _outcome_in_log(job, place, scheduler)
        if outcome:
            return outcome
    advice = f" 'giveway logs {job_id}' shows its output." if job["attempts"] else ""
    return Outcome(error=JobFailed(f"job {job_id} has no result: {_ending_of(job)}.{advice}"))


def _outcome_in_folder(job: JobStatus, folder: CallFolder) -> Outcome | None:
    outcome = read_outcome(folder.outcome(job["id"], job["attempts"]), job["id"])
    if outcome is None and not folder.path.exists():
        return Outcome(error=JobFailed(f"job {job['id']} has no result: {folder.path} is gone."))
    return outcome


def _outcome_in_log(job: JobStatus, mark: str, scheduler: Scheduler) -> Outcome | None:
    scheduler.look_up(job["id"], for_output=True)  # The backend may know only an earlier pod.
    reader = scheduler.backend.open_output(job["id"], job["attempts"], with_outcome=True)
    if file := outcome_in(b"".join(data for _, data in reader.read()), mark):
        return load_outcome(file, job["id"], "its log")
    if reader.was_removed():
        return Outcome(error=JobFailed(f"job {job['id']} has no result: its pod's log is gone."))
    return None


def _ending_of(job: JobStatus) -> str:
    reason = job["reason"]
    if reason and (reason["kind"] != "exited" or "signal" in reason or job["exit_code"]):
        return reason["text"].rstrip(".")
    return "its process exited before the function returned"
