"""This module says what will happen if no job arrives, and none ends before its time limit.

A second engine is told how things stand and is run forward, so a forecast follows every rule.
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._engine import Engine, Snapshot, Timers, earliest
from giveway._model import decisions, events
from giveway._model.reasons import (
    AwaitingRelease,
    Preempted,
    Reason,
    Resized,
    StopReason,
    TimeLimitReached,
)

MOST_EFFORT = 5000
"""This bounds a forecast. A call of the engine counts each decision, and each job that waits."""
_EFFORT_OF_ANY_CALL = 10


@dataclass
class StartEstimate:
    """A StartEstimate is one waiting job's future."""

    reason: Reason | None = None
    """Why it waits at first."""
    start: decisions.Start | None = None
    """None if the forecast did not reach its start."""
    start_at: float | None = None
    """None if its start depends on when other jobs end."""
    is_rough: bool = False
    victims: dict[str, StopReason] = field(default_factory=dict)
    """The jobs that would be stopped for it, by id."""
    has_place_at_once: bool = False
    """Whether it starts now, or waits only for jobs that are stopping."""


class Forecast(NamedTuple):
    """A Forecast holds the present order of the queue, and estimates for some of its jobs."""

    places: dict[str, int]
    """Each waiting job's place in the queue, from 1."""
    estimates: dict[str, StartEstimate]
    cut_short_at: float | None
    """How far it had come, if it stopped for the effort that it took."""


def make_forecast(
    snapshot: Snapshot,
    job_ids: Collection[str],
    news: Sequence[events.Event] = (),
    in_reach: Container[str] | None = None,
    most_effort: float = MOST_EFFORT,
) -> Forecast:
    """Run a snapshot forward until these jobs have started. The `news` comes first.

    A job that is not `in_reach` is followed only if it gets a place at once.
    """
    future = _Future(snapshot, job_ids)
    future.handle(snapshot.now, [*snapshot.events, *news])
    places = {job_id: place for place, job_id in enumerate(future.engine.queue_order(), start=1)}
    for job_id, estimate in future.estimates.items():
        is_nominated = isinstance(estimate.reason, AwaitingRelease)
        estimate.has_place_at_once = is_nominated or estimate.start is not None
        if not (in_reach is None or job_id in in_reach or estimate.has_place_at_once):
            del future.unstarted[job_id]
    return Forecast(places, future.estimates, future.run_forward(len(places), most_effort))


class _Future:
    """A _Future is the driver of a forecast. Every job that gets notice uses all of its grace."""

    def __init__(self, snapshot: Snapshot, job_ids: Collection[str]) -> None:
        self.engine = Engine(snapshot.policy, packing=snapshot.packing)
        self.estimates = {job_id: StartEstimate() for job_id in job_ids}
        self.unstarted = dict(self.estimates)
        self._run_ends: Timers[str] = Timers()
        for event in snapshot.events:
            if isinstance(event, events.Adopted) and event.stopping:
                self._run_ends.set(event.job.id, max(snapshot.now, event.stopping.deadline))

    def run_forward(self, waiting: int, effort_left: float) -> float | None:
        """Return the next moment, if the effort ran out before the jobs had started."""
        while self.unstarted:
            now = earliest(self.engine.next_wake(), self._run_ends.earliest())
            if now is None or effort_left <= 0:
                return now
            ended = self._run_ends.pop_due(now)
            made = self.handle(now, [self._end_of_run(job_id) for job_id in ended])
            waiting += sum(isinstance(each, decisions.Requeue | decisions.Enqueue) for each in made)
            waiting -= sum(isinstance(each, decisions.Start) for each in made)
            effort_left -= _EFFORT_OF_ANY_CALL + len(made) + waiting
        return None

    def _end_of_run(self, job_id: str) -> events.RunEnded:
        """A job is taken to succeed at its time limit, or nothing would ever run after it."""
        view = self.engine.job(job_id)
        is_at_limit = view and isinstance(view.reason, TimeLimitReached)
        is_done = view and is_at_limit and not view.job.requeue_at_limit
        return events.RunEnded(job_id, interrupted=not is_done)

    def handle(self, now: float, batch: list[events.Event]) -> list[decisions.Decision]:
        made = self.engine.handle(now, batch)
        for decision in made:
            self._note(decision, now)
        return made

    def _note(self, decision: decisions.Decision, now: float) -> None:
        job_id = decision.job_id
        match decision:
            case decisions.GiveNotice(reason=reason, deadline=deadline):
                self._run_ends.set(job_id, deadline)
                if isinstance(reason, Preempted | Resized) and reason.preemptor in self.unstarted:
                    self.unstarted[reason.preemptor].victims[job_id] = reason
            case decisions.CancelEviction():
                self._run_ends.set(job_id, None)
                for estimate in self.unstarted.values():
                    estimate.victims.pop(job_id, None)
            case decisions.Start():
                view = self.engine.job(job_id)
                # A sweep starts when its first task does.
                for started in filter(None, (job_id, view.job.sweep_id if view else None)):
                    if started in self.unstarted:
                        estimate = self.unstarted.pop(started)
                        estimate.start = decision
                        estimate.start_at = now
            case decisions.Wait() | decisions.Gated() if job_id in self.unstarted:
                estimate = self.unstarted[job_id]
                estimate.reason = estimate.reason or decision.reason
