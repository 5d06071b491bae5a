"""This module says what will happen if no job arrives, and none ends before its time limit.

A second engine is told how things stand and is run forward, so a forecast follows every rule.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._engine.base.timers import Timers, earliest
from giveway._engine.engine import Engine
from giveway._engine.snapshot import Snapshot
from giveway._model import decisions, events
from giveway._model.job import Job
from giveway._model.reasons import Preempted, Reason, Resized, StopReason

_MOST_STEPS = 200_000
_STEPS_OF_ANY_CYCLE = 100


@dataclass
class StartEstimate:
    """A StartEstimate is one waiting job's future."""

    reason: Reason | None = None
    """Why it waits at first."""
    start: decisions.Start | None = None
    """None if its start depends on when other jobs end."""
    start_at: float | None = None
    victims: dict[str, StopReason] = field(default_factory=dict)
    """The jobs that would be stopped for it, by id."""


class Forecast(NamedTuple):
    """A Forecast holds the present order of the queue, and estimates for some of its jobs."""

    at: float
    places: dict[str, int]
    """Each waiting job's place in the queue, from 1."""
    estimates: dict[str, StartEstimate]


def make_forecast(
    snapshot: Snapshot, job_ids: Collection[str], newcomer: Job | None = None
) -> Forecast:
    """Run a snapshot forward until these jobs have started. A `newcomer` is submitted first."""
    future = _Future(snapshot, job_ids)
    batch = list(snapshot.events)
    if newcomer:
        batch.append(events.Submitted(newcomer))
    future.handle(snapshot.now, batch)
    places = {job_id: place for place, job_id in enumerate(future.engine.queue_order(), start=1)}
    future.run_forward()
    return Forecast(snapshot.now, places, future.estimates)


class _Future:
    """A _Future is the driver of a forecast. Every job that gets notice uses all of its grace."""

    def __init__(self, snapshot: Snapshot, job_ids: Collection[str]) -> None:
        self.engine = Engine(snapshot.policy, packing=snapshot.packing)
        self.estimates = {job_id: StartEstimate() for job_id in job_ids}
        self._unstarted = dict(self.estimates)
        self._steps = 0
        self._run_ends: Timers[str] = Timers()
        for event in snapshot.events:
            if isinstance(event, events.Adopted) and event.stopping:
                self._run_ends.set(event.job.id, max(snapshot.now, event.stopping.deadline))

    def run_forward(self) -> None:
        while self._unstarted and self._steps < _MOST_STEPS:
            now = earliest(self.engine.next_wake(), self._run_ends.earliest())
            if now is None:
                return
            ended = self._run_ends.pop_due(now)
            self.handle(now, [events.RunEnded(job_id, interrupted=True) for job_id in ended])

    def handle(self, now: float, batch: list[events.Event]) -> None:
        for decision in self.engine.handle(now, batch):
            self._note(decision, now)
        self._steps += _STEPS_OF_ANY_CYCLE + self.engine.steps

    def _note(self, decision: decisions.Decision, now: float) -> None:
        job_id = decision.job_id
        match decision:
            case decisions.GiveNotice(reason=reason, deadline=deadline):
                self._run_ends.set(job_id, deadline)
                if isinstance(reason, Preempted | Resized) and reason.preemptor in self._unstarted:
                    self._unstarted[reason.preemptor].victims[job_id] = reason
            case decisions.CancelEviction():
                self._run_ends.set(job_id, None)
                for estimate in self._unstarted.values():
                    estimate.victims.pop(job_id, None)
            case decisions.Start() if job_id in self._unstarted:
                estimate = self._unstarted.pop(job_id)
                estimate.start = decision
                estimate.start_at = now
            case decisions.Wait() if job_id in self._unstarted:
                estimate = self._unstarted[job_id]
                estimate.reason = estimate.reason or decision.reason
