"""This module says how soon a job may search for victims again, after it has failed.

It only ever delays a search. A job that is backing off is still offered GPUs that come free.
"""

import math

from giveway._engine.base.job_info import JobInfo
from giveway._engine.queue import NEVER_TRIED, JobClass
from giveway._engine.state import State

_SHARE_OF_THE_WAIT = 0.1
_SHORTEST_BACKOFF = 1.0
_LONGEST_BACKOFF = 120.0
_POSTPONED_TO_EACH_SECOND = 8

_BACKOFF_AFTER_FAILED_NOMINATION = 60.0
_MOST_DOUBLINGS = 6


def _queue_pressure(state: State) -> float:
    """Return how many times too long the queue is, or 1 if it is not."""
    return max(1, state.queue.class_count / state.limits.long_queue)


def start_backoff(state: State, job_class: JobClass, steps: int, *, borrows: bool) -> float | None:
    """Return when a class whose search has just failed may search again.

    None means at the next change, which is the answer for a cheap search in a short queue.
    """
    if max(steps, state.queue.class_count) <= state.limits.cheap_search:
        return None
    share = 1 if state.is_large else _SHARE_OF_THE_WAIT
    waited = state.now - job_class.head.waiting_since
    backoff = min(max(waited * share, _SHORTEST_BACKOFF), _LONGEST_BACKOFF)
    pressure = _queue_pressure(state) if borrows else 1
    job_class.in_long_backoff = pressure > 1
    return math.ceil(state.now + backoff * pressure)


def may_preempt_from(job: JobInfo) -> float:
    """Return when a job that could not take its last place may preempt again.

    Without this back-off, a job that keeps losing the places that it wins would empty the cluster.
    """
    progress = job.progress
    if not progress.failed_nominations:
        return -math.inf
    doublings = min(progress.failed_nominations - 1, _MOST_DOUBLINGS)
    return progress.nomination_failed_at + _BACKOFF_AFTER_FAILED_NOMINATION * (1 << doublings)


class CycleBudget:
    """The CycleBudget counts a cycle's steps of searching, and postpones what goes past it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.steps = 0
        self._postponed = 0

    def reset(self) -> None:
        self.steps = 0
        self._postponed = 0

    @property
    def is_spent(self) -> bool:
        limits = self._state.limits
        allowed = limits.cycle_steps / _queue_pressure(self._state)
        return self.steps > max(allowed, limits.cycle_steps_in_long_queue)

    def postpone(self, job_class: JobClass) -> None:
        state = self._state
        # In a long queue they are spread out in their order, or all would be back in a second.
        if _queue_pressure(state) > 1:
            self._postponed += 1
        extra_seconds = self._postponed // _POSTPONED_TO_EACH_SECOND
        job_class.in_long_backoff = extra_seconds > 0
        backoff_until = state.now + _SHORTEST_BACKOFF + extra_seconds
        state.queue.requeue(job_class, NEVER_TRIED, backoff_until, wake_at=None)
