"""These are the phrases about a job that `status`, `why` and the follower have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from giveway._cli.printing.output import ranges
from giveway._protocol.quoting import one_line
from giveway._protocol.units import count_of

if TYPE_CHECKING:
    from giveway._protocol.status import JobStatus

SHADOW_MODE = "Shadow mode: Giveway only watches, and carries out none of its decisions."

_LIVE_STATES = ("running", "stopping", "waiting")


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
        "room, a serving job waits, and any other runs unprotected. With serve_past_cap in the "
        "policy, all do."
    )


def subject(job: JobStatus) -> str:
    """Return what to call a job, as in "job 7", "sweep 9" or "range 9.1-4"."""
    if not job.get("tasks"):
        return f"job {job['id']}"
    return one_line(f"{'range' if '.' in job['id'] else 'sweep'} {job['id']}")


def describe_values(job: JobStatus) -> str:
    """Return a task's values, as in "lr=0.1 seed=2"."""
    return " ".join(f"{name}={value}" for name, value in (job.get("values") or {}).items())


def describe_counts(counts: Mapping[str, int]) -> str:
    """Return how many tasks are in each state, as in "31 done, 4 running, 5 waiting"."""
    in_order = sorted(counts, key=lambda state: (state in _LIVE_STATES, state != "done", state))
    return ", ".join(f"{counts[state]:,} {state}" for state in in_order)


def describe_tasks(job: JobStatus) -> str:
    """Return a sweep's counts, and why it waits if none of its tasks runs."""
    counts = job["tasks"] or {}
    states = f": {describe_counts(counts)}" if len(counts) > 1 else f", all {job['state']}"
    text = count_of(sum(counts.values()), "task") + states
    reason = job["reason"]
    if reason and reason["kind"] != "tasks-ended" and (job["state"] != "running" or job["held"]):
        return f"{text}; {reason['text']}"
    return text


def describe_reason(job: JobStatus) -> str:
    """Return a clause that says why a job is in its state, or how its command ended."""
    if job.get("tasks"):
        return describe_tasks(job)
    reason = job["reason"]
    exit_code = job.get("exit_code")
    if exit_code is None:
        return reason["text"] if reason else "it has just been submitted"
    exited = f"it exited with code {exit_code}"
    if reason and reason["kind"] != "exited":
        return f"{reason['text']}; {exited}"
    return reason["text"] if reason and "signal" in reason else exited


def with_reason(statement: str, clause: str) -> str:
    """Join a statement and its reason, as two sentences if the reason can stand alone."""
    if not clause.endswith((".", "?")):
        clause += "."
    if clause.startswith(("it ", "its ")):
        return f"{statement}. {clause[0].upper()}{clause[1:]}"
    return f"{statement}: {clause}"
