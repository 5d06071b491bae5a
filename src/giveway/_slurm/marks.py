"""This module reads and writes the words that Giveway keeps at the end of a job's Comment.

A job's owner and an Operator may both change that field from any login node, so Slurm's own
authentication says who may snooze a job. The rest of the comment stays as it is.
"""

import re
from datetime import UTC, datetime
from typing import NamedTuple

_SNOOZE = "giveway-snooze"
_RECLAIM = "giveway-reclaim"
_DATE = "%Y-%m-%dT%H:%M:%SZ"
_LATEST = 253_402_300_799
"""This is the last second that has a year of four digits."""


class Reclaim(NamedTuple):
    """This says that a server has warned the owner, and may stop the job from this time on."""

    at: float
    server: str


def snoozed_until(comment: str) -> float:
    """Return 0 if the comment has no snooze."""
    return _moment(_value(comment, _SNOOZE))


def with_snooze(comment: str, until: float | None) -> str:
    return _with(comment, _SNOOZE, _date(until) if until else "")


def reclaim_in(comment: str) -> Reclaim | None:
    date, _, server = _value(comment, _RECLAIM).partition("/")
    at = _moment(date)
    return Reclaim(at, server) if at and server else None


def with_reclaim(comment: str, reclaim: Reclaim | None) -> str:
    return _with(comment, _RECLAIM, f"{_date(reclaim.at)}/{reclaim.server}" if reclaim else "")


def comment_command(job_id: str, comment: str) -> list[str]:
    """Return the command that replaces a job's comment. An array's task is named as `7_2`."""
    return ["scontrol", "update", f"JobId={job_id}", f"Comment={comment}"]


def _pattern(name: str) -> str:
    return rf"(?:^| ){name}=(\S*)"


def _value(comment: str, name: str) -> str:
    match = re.search(_pattern(name), comment) if name in comment else None
    return match[1] if match else ""


def _with(comment: str, name: str, value: str) -> str:
    rest = re.sub(_pattern(name), "", comment)
    if comment.startswith(f"{name}="):
        rest = rest.removeprefix(" ")
    return " ".join(filter(None, [rest, value and f"{name}={value}"]))


def _date(moment: float) -> str:
    return datetime.fromtimestamp(min(moment, _LATEST), UTC).strftime(_DATE)


def _moment(date: str) -> float:
    try:
        return datetime.fromisoformat(date).timestamp() if date.endswith("Z") else 0
    except ValueError:
        return 0
