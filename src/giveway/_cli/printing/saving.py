"""Saying how a job has been seen to save."""

from giveway._cli.printing.follower import JobReport
from giveway._protocol.units import show_duration

_AT_NOTICE = {
    "saved": "It saved at its last notice.",
    "unreported": "At its last notice it reported no save, so Giveway takes its word.",
    "unhandled": "It claims to save on notice, and did not: it had no handler for the signal.",
    "unsaved": "It claims to save on notice, and did not: it was stopped with no save reported.",
}


def remark_on_saving(job: JobReport) -> str:
    """For the end of a line of `status`."""
    at_notice = job.get("at_notice")
    if at_notice == "unreported":
        return "; reported no save on notice"
    return "; did not save on notice" if at_notice in ("unhandled", "unsaved") else ""


def print_saving(job: JobReport, now: float) -> None:
    if job.get("saved_at") is not None:
        seconds = job["save_seconds"]
        took = "" if seconds is None else f", and took {show_duration(max(seconds, 0.1))}"
        print(f"Its last checkpoint was {show_duration(now - job['saved_at'])} ago{took}.")
    if said := _AT_NOTICE.get(job.get("at_notice", "")):
        print(said)
