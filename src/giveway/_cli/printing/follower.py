"""This module follows a job for `run` and `wait`: its changes among its output, and its end."""

from __future__ import annotations

import time
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

from giveway._backends.exit_codes import exit_code_of
from giveway._cli.printing.job_output import OutputCopier
from giveway._cli.printing.output import remark
from giveway._cli.printing.phrases import (
    describe_cards,
    describe_reason,
    subject,
    with_reason,
)
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend
    from giveway._protocol.status import JobStatus, JobStory


class _Stage(IntEnum):
    """These are the stages of one attempt, in order. Before its first, a job is in attempt 0."""

    RUNNING = 0
    IDLE = 1
    """It has been warned that it will be reclaimed."""
    STOPPING = 2
    WAITING = 3
    ENDED = 4


class _Step:
    """A _Step is one stage of one attempt, with the remark to make on it, if any."""

    def __init__(self, attempt: int, stage: _Stage, reason_kind: str, message: str | None) -> None:
        self.attempt = attempt
        self.stage = stage
        self.reason_kind = reason_kind
        self.message = message

    @property
    def position(self) -> tuple[int, _Stage]:
        return self.attempt, self.stage


_SUBMITTED = _Step(0, _Stage.WAITING, "", None)


class Follower:
    """A Follower remarks on each change in a job that its owner would wonder about.

    It is shown the job from time to time, so a short stage can pass unseen: a job may start and
    end, or be preempted and start again, between two looks. It then reads the scheduler's
    decisions on the job, and makes the remarks that it missed, in their place among the output.
    """

    def __init__(self, backend: Backend, output: OutputCopier | None) -> None:
        self._backend = backend
        self._output = output
        self._last: _Step | None = None
        self._deadline_news: list[str] | None = None

    def show(self, job: JobStatus) -> None:
        """Print whatever is new, up to this state of the job."""
        step = self._present_step(job)
        last = self._last or _SUBMITTED
        if _may_have_missed_steps(last, step):
            self._catch_up(job["id"], last, step)
        self._take(step)
        self._remark_on_deadline(job)

    def _remark_on_deadline(self, job: JobStatus) -> None:
        """What held at the first look is not news, since `run` has just said it."""
        known = self._deadline_news
        self._deadline_news = _deadline_news(job)
        for news in self._deadline_news:
            if known is not None and news not in known:
                remark(f"job {job['id']} {news}")

    def _present_step(self, job: JobStatus) -> _Step:
        attempt = job["attempts"]
        kind = job["reason"]["kind"] if job["reason"] else ""
        idle = job["idle"]
        if job["ended_at"] is not None:
            return _Step(attempt, _Stage.ENDED, kind, None)
        if job["state"] == "waiting":
            return _waiting_step(job, attempt, kind, describe_reason(job))
        if job["state"] == "stopping":
            return _stopping_step(job, attempt, kind, describe_reason(job), job["stop_at"])
        if idle and idle["stop_at"]:
            return _idle_step(job, attempt, idle["text"])
        step = _running_step(job, attempt, job.get("cards", ()))
        if self._last is None and not job.get("virtual"):
            step.message = None  # A job that starts at once on real GPUs needs no remark.
        return step

    def _catch_up(self, job_id: str, last: _Step, present: _Step) -> None:
        try:
            story = self._backend.why(job_id)
        except UserError:
            return  # The server has gone. That must not cost the job's output or its exit code.
        position = last.position
        for step in _past_steps(story):
            if position < step.position < present.position:
                self._take(step)
                position = step.position

    def _take(self, step: _Step) -> None:
        last = self._last
        is_new = not last or (last.position, last.reason_kind) != (step.position, step.reason_kind)
        self._last = step
        # A start is announced before its attempt's output, and all else after the output so far.
        self._copy_output(step.attempt - 1 if step.stage is _Stage.RUNNING else step.attempt)
        if is_new and step.message:
            remark(step.message)
        if step.stage is _Stage.RUNNING:
            self._copy_output(step.attempt)

    def _copy_output(self, last_attempt: int) -> None:
        if self._output:
            self._output.copy_up_to(last_attempt)


def _deadline_news(job: JobStatus) -> list[str]:
    deadline = job.get("deadline")
    news = []
    if deadline and deadline.get("promoted_from"):
        news.append(f"is promoted to tier {job['tier']}, for its deadline")
    if deadline and deadline["state"] == "at-risk":
        news.append("is likely to miss its deadline, if it needs all of its time limit")
    if deadline and deadline["state"] == "missed":
        news.append("has missed its deadline")
    return news


def _may_have_missed_steps(last: _Step, present: _Step) -> bool:
    """Return whether something worth a remark may have happened between two steps."""
    if present.attempt > last.attempt:
        next_start = (last.attempt + 1, _Stage.RUNNING)
        return last.stage is not _Stage.WAITING or present.position != next_start
    if last.stage >= _Stage.STOPPING:
        return False
    if present.stage is _Stage.STOPPING:
        return present.reason_kind == "reclaimed" and last.stage is not _Stage.IDLE
    return present.stage > _Stage.STOPPING and present.reason_kind not in ("exited", "cancelled")


def _past_steps(story: JobStory) -> list[_Step]:
    """Return the steps that the decisions on a job show, oldest first."""
    decisions = story["decisions"]
    cards = {run["attempt"]: run["cards"] for run in story.get("runs", ())}
    # Only the latest decisions are listed, so the attempts are counted back from the last.
    starts = [decision for decision in decisions if decision["action"] == "start"]
    attempt = story.get("attempts", 0) - len(starts)
    idle_warning = None
    steps = []
    for decision in decisions:
        action = decision["action"]
        kind = decision["reason"]["kind"]
        text = decision["reason"]["text"]
        if action == "start":
            attempt += 1
            steps.append(_running_step(story, attempt, cards.get(attempt, [])))
        elif action == "flag":
            idle_warning = text  # Only the last flag before a reclaim is known to be a warning.
        elif action in ("notice", "stop"):
            if kind == "reclaimed" and idle_warning:
                steps.append(_idle_step(story, attempt, idle_warning))
            steps.append(_stopping_step(story, attempt, kind, text, stop_at=None))
        elif action == "reprieve":
            # The notice was withdrawn, and came to nothing.
            steps = [step for step in steps if step.position <= (attempt, _Stage.RUNNING)]
        elif action == "wait":
            steps.append(_waiting_step(story, attempt, kind, text))
    return steps


def _running_step(job: JobStatus, attempt: int, cards: Sequence[int]) -> _Step:
    again = f" again (attempt {attempt})" if attempt > 1 else ""
    if nodes := job.get("node_names"):
        where = f"node {nodes[0]}" if len(nodes) == 1 else f"{len(nodes):,} nodes"
    else:
        where = describe_cards(cards, virtual=job.get("virtual", False))
    return _Step(attempt, _Stage.RUNNING, "", f"job {job['id']} is running{again} on {where}")


def _idle_step(job: JobStatus, attempt: int, text: str) -> _Step:
    advice = f"To keep it: giveway snooze {job['id']} 8h"
    return _Step(attempt, _Stage.IDLE, "", f"job {job['id']} is idle: {text}. {advice}")


def _stopping_step(
    job: JobStatus, attempt: int, kind: str, text: str, stop_at: float | None
) -> _Step:
    if kind == "cancelled":
        return _Step(attempt, _Stage.STOPPING, kind, None)
    left = stop_at - time.time() if stop_at else 0
    grace = f", with {show_duration(left)} left" if left > 0 else ""
    return _Step(attempt, _Stage.STOPPING, kind, f"job {job['id']} is stopping{grace}: {text}")


def _waiting_step(job: JobStatus, attempt: int, kind: str, text: str) -> _Step:
    return _Step(attempt, _Stage.WAITING, kind, f"job {job['id']} is waiting: {text}")


def report_end(job: JobStatus) -> int:
    """Return an ended job's exit code, or one that says why it has none.

    It remarks on how the job ended, unless its command exited by itself.
    """
    exit_code = job["exit_code"]
    if job.get("tasks"):
        remark(f"{subject(job)} has ended, with {describe_reason(job)}")
    elif exit_code is None:
        # The reason for a cancelled job names its state already.
        state = "" if job["state"] == "cancelled" else f" ({job['state']})"
        remark(with_reason(f"job {job['id']} did not finish{state}", describe_reason(job)))
    elif "signal" in (job["reason"] or {}):
        remark(with_reason(f"job {job['id']} failed", describe_reason(job)))
    return exit_code_of(job)
