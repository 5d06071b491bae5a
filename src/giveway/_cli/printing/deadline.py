"""This module says how a job stands to its deadline, for `run`, `update`, `why` and `status`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from giveway._protocol.dates import show_moment
from giveway._protocol.units import show_duration

if TYPE_CHECKING:
    from giveway._protocol.status import DeadlineStatus, DryRunStatus, JobStatus, JobStory

_OF_AN_ENDED_JOB = {
    "met": "It met its deadline",
    "missed": "It missed its deadline",
    "void": "It ended unfinished before its deadline",
}


def describe_deadline(story: JobStory) -> Iterator[str]:
    """Yield sentences on a job's deadline, its chances and its promotion."""
    deadline = story.get("deadline")
    if not deadline:
        return
    if story.get("ended_at") is not None:
        yield f"{_OF_AN_ENDED_JOB[deadline['state']]}, {show_moment(deadline['at'])}."
    elif deadline["state"] == "missed":
        yield f"It has missed its deadline, {_when(deadline['at'])}. That stops nothing."
    else:
        is_sweep = bool(story.get("tasks"))
        yield _describe_dates(deadline, is_sweep=is_sweep, waits=story["state"] == "waiting")
        yield from _describe_chances(story, deadline)
        yield from _describe_escalation(deadline, is_sweep=is_sweep)
    if tier := deadline.get("promoted_from"):
        yield f"It was promoted from tier {tier} to tier {story['tier']}, for its deadline."


def describe_deadline_of_dry_run(dry_run: DryRunStatus) -> Iterator[str]:
    deadline = dry_run.get("deadline")
    if not deadline:
        return
    yield _describe_dates(deadline, is_sweep=bool(dry_run.get("tasks")), waits=True)
    if verdict := dry_run["outlook"].get("deadline"):
        yield verdict["text"]
    yield from _describe_escalation(deadline, is_sweep=bool(dry_run.get("tasks")), will="would")


def summarise_deadline(job: JobStatus) -> str | None:
    """Return a few words for a job's row in a table."""
    deadline = job.get("deadline")
    if not deadline or deadline["state"] == "void":
        return None
    if deadline["state"] in ("met", "missed"):
        facts = [f"deadline {deadline['state']}"]
    else:
        danger = ", in danger" if deadline["state"] == "at-risk" else ""
        facts = [f"deadline {_relative(deadline['at'])}{danger}"]
        if job["state"] == "waiting" and deadline["latest_start"] is not None:
            facts.append(f"latest start {_relative(deadline['latest_start'])}")
        if deadline["promotion_refused"]:
            facts.append(f"not promoted: {deadline['promotion_refused']}")
        elif (promote_at := deadline["promote_at"]) and promote_at > time.time():
            facts.append(f"promotion to {deadline['escalate_to']} {_relative(promote_at)}")
    if tier := deadline.get("promoted_from"):
        facts.append(f"promoted from {tier}")
    return ", ".join(facts)


def _describe_dates(deadline: DeadlineStatus, *, is_sweep: bool, waits: bool) -> str:
    text = f"Its deadline is {_when(deadline['at'])}."
    latest_start = deadline["latest_start"]
    if latest_start is None or not (waits or is_sweep):
        return text
    whose = "Each task's" if is_sweep else "Its"
    verb = "is" if latest_start > time.time() else "was"
    return f"{text} {whose} latest start {verb} {_when(latest_start)}."


def _describe_chances(story: JobStory, deadline: DeadlineStatus) -> Iterator[str]:
    outlook = story.get("outlook")
    if verdict := deadline.get("verdict") or (outlook.get("deadline") if outlook else None):
        yield verdict["text"]
    elif deadline["state"] == "at-risk":
        yield "Its deadline is in danger, if it needs all of its time limit."


def _describe_escalation(
    deadline: DeadlineStatus, *, is_sweep: bool, will: str = "will"
) -> Iterator[str]:
    tier = deadline["escalate_to"]
    promote_at = deadline["promote_at"]
    if tier is None:
        return
    if refusal := deadline["promotion_refused"]:
        yield f"It cannot be promoted to tier {tier} as things stand: {refusal}."
    elif promote_at is None:
        yield f"It {will} be promoted to tier {tier} only if it comes to need that."
    elif is_sweep:
        yield f"Its tasks that need it are promoted to tier {tier} from {show_moment(promote_at)}."
    elif promote_at > time.time():
        yield f"It {will} be promoted to tier {tier} on {_when(promote_at)}, if need be."
    else:
        yield f"It {will} be promoted to tier {tier} as soon as it joins the queue."


def _when(date: float) -> str:
    return f"{show_moment(date)} ({_relative(date)})"


def _relative(date: float) -> str:
    left = date - time.time()
    return f"in {show_duration(left)}" if left > 0 else f"{show_duration(-left)} ago"
