"""These are the phrases about a job that `status`, `why` and the follower have in common."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from giveway._cli.printing.output import ranges

if TYPE_CHECKING:
    from giveway._protocol.status import JobStatus

_KILLED_BY_SIGNAL = 128
"""As in a shell, a command that a signal killed has this exit code plus the signal's number."""


def gpu_noun(*, virtual: bool) -> str:
    return "virtual GPU" if virtual else "GPU"


def describe_cards(cards: Sequence[int], *, virtual: bool) -> str:
    """Return where a job runs, as in "GPUs 0-3"."""
    if not cards:
        return "no GPU"
    plural = "s" if len(cards) > 1 else ""
    return f"{gpu_noun(virtual=virtual)}{plural} {ranges(cards)}"


def describe_over_cap(job: JobStatus) -> str:
    """Return the warning for a job that its team's cap keeps from being protected."""
    return (
        f"job {job['id']} is beyond team {job['team']}'s cap on protected GPUs. Until that has "
        "room, a serving job waits, and any other runs unprotected."
    )


def killing_signal(exit_code: int) -> signal.Signals | None:
    """Return the signal that an exit code stands for, if any."""
    try:
        return signal.Signals(exit_code - _KILLED_BY_SIGNAL)
    except ValueError:
        return None


def describe_exit(exit_code: int) -> str:
    """Return a clause that says how a command ended."""
    killer = killing_signal(exit_code)
    if killer is None:
        return f"it exited with code {exit_code}"
    # The kernel sends SIGKILL when memory runs out, and leaves no other trace that a user can see.
    guess = ", perhaps for lack of memory" if killer is signal.SIGKILL else ""
    return f"it was killed by {killer.name}{guess}"


def describe_reason(job: JobStatus) -> str:
    """Return a clause that says why a job is in its state, or how its command ended."""
    reason = job["reason"]
    exit_code = job.get("exit_code")
    if exit_code is None:
        return reason["text"] if reason else "it has just been submitted"
    if reason is None or reason["kind"] == "exited":
        return describe_exit(exit_code)
    return f"{reason['text']}; {describe_exit(exit_code)}"


def with_reason(statement: str, clause: str) -> str:
    """Join a statement and its reason, as two sentences if the reason can stand alone."""
    if not clause.endswith((".", "?")):
        clause += "."
    if clause.startswith(("it ", "its ")):
        return f"{statement}. {clause[0].upper()}{clause[1:]}"
    return f"{statement}: {clause}"
