"""This module says what will happen if no job arrives, and none ends before its time limit.

A second engine is told how things stand and is run forward, so a forecast follows every rule.
"""

import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import Engine, JobView, Snapshot, Timers, earliest
from giveway._model import decisions, events
from giveway._model.calendar import DeadlineState, Period
from giveway._model.job import Job, Outcome
from giveway._model.progress import JobProgress
from giveway._model.reasons import (
    AwaitingRelease,
    Booked,
    Cleared,
    Preempted,
    Reason,
    Resized,
    StopReason,
    TimeLimitReached,
)
from giveway._model.resources import Placement
from giveway._protocol.status import LikeJobsStatus
from giveway._service.fleet_forecast import ExpectedRun
from giveway._store.ledger.rows import EXTERNAL_TIER

MOST_EFFORT = 5000
"""This bounds a forecast. A call of the engine counts each decision, and each job that waits."""
_EFFORT_OF_ANY_CALL = 10
_MOST_EFFORT_ON_REPEATS = 2500
_LONGEST_TIME_OF_REPEATS = 8 * 86400
"""Reservations that recur are followed for this long after the last job has started or ended."""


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
    is_open_ended: bool = False
    """Whether it waits for jobs with no time limit. Only the calendar would give it a start."""
    is_past_the_calendar: bool = False
    """Whether it starts only after the forecast has left out the reservations that recur."""
    like_jobs: LikeJobsStatus | None = None


@dataclass
class Prospect:
    """A Prospect is the future of a job or a sweep that has a deadline."""

    view: JobView | None = None
    """How it stands at first."""
    is_in_time: bool | None = None
    """None if the forecast did not follow it far enough."""
    is_promoted: bool = False
    cleared_for: Period | None = None
    """The period for which it has to leave its GPUs."""
    kept_off_by: Period | None = None
    """The period that keeps it waiting, if that is the last thing that it waits for."""


class Forecast(NamedTuple):
    """A Forecast holds the present order of the queue, and estimates for some of its jobs."""

    places: dict[str, int]
    """Each waiting job's place in the queue, from 1."""
    estimates: dict[str, StartEstimate]
    cut_short_at: float | None
    """How far it had come, if it stopped for the effort that it took."""
    prospects: dict[str, Prospect]


def make_forecast(
    snapshot: Snapshot,
    job_ids: Collection[str],
    news: Sequence[events.Event] = (),
    in_reach: Container[str] | None = None,
    most_effort: float = MOST_EFFORT,
    with_deadlines: Collection[str] = (),
) -> Forecast:
    """Run a snapshot forward until these jobs have started. The `news` comes first.

    A job that is not `in_reach` is followed only if it gets a place at once. The jobs
    `with_deadlines` are followed on, until they have ended or are too late.
    """
    future = _Future(snapshot, job_ids, with_deadlines)
    future.handle(snapshot.now, [*snapshot.events, *news])
    places = {job_id: place for place, job_id in enumerate(future.engine.queue_order(), start=1)}
    for job_id, estimate in future.estimates.items():
        is_nominated = isinstance(estimate.reason, AwaitingRelease)
        estimate.has_place_at_once = is_nominated or estimate.start is not None
        if not (in_reach is None or job_id in in_reach or estimate.has_place_at_once):
            del future.unstarted[job_id]
            future.undecided.pop(job_id, None)
    cut_short_at = future.run_forward(len(places), most_effort)
    return Forecast(places, future.estimates, cut_short_at, future.prospects)


def forecast_runs(snapshot: Snapshot, until: float) -> tuple[list[ExpectedRun], float]:
    """Return the runs that go on or start before a moment, and how far the forecast has come."""
    future = _RecordedFuture(snapshot, until)
    future.handle(snapshot.now, snapshot.events)
    cut_short_at = future.run_forward(len(future.engine.queue_order()), MOST_EFFORT)
    return future.runs, min(future.until, cut_short_at or until)


class _Future:
    """A _Future is the driver of a forecast. Every job that gets notice uses all of its grace."""

    def __init__(
        self, snapshot: Snapshot, job_ids: Collection[str], with_deadlines: Collection[str]
    ) -> None:
        self.engine = Engine(snapshot.policy, packing=snapshot.packing)
        self.estimates = {job_id: StartEstimate() for job_id in job_ids}
        self.unstarted = dict(self.estimates)
        self.prospects = {job_id: Prospect() for job_id in with_deadlines}
        self.undecided = dict(self.prospects)
        self._now = snapshot.now
        self._policy = snapshot.policy
        self._recurs = any(entry.repeat for entry in snapshot.policy.reservations.values())
        self._is_past_the_calendar = False
        self._has_cleared_an_endless_job = False
        self._last_news_at = snapshot.now
        """When a job last ended, joined the queue, was promoted, or started for the first time."""
        self._run_ends: Timers[str] = Timers()
        self._sweep_ids: set[str] = set()
        for event in snapshot.events:
            if isinstance(event, events.Submitted) and event.sweep:
                self._sweep_ids.add(event.job.id)
            if isinstance(event, events.Adopted) and event.stopping:
                self._run_ends.set(event.job.id, max(snapshot.now, event.stopping.deadline))

    def run_forward(self, waiting: int, effort_left: float) -> float | None:
        """Return the next moment, if the effort ran out before the jobs had started."""
        effort_at_last_news = effort_left
        while True:
            now = earliest(self.engine.next_wake(), self._run_ends.earliest())
            if now is None or not self._is_wanted(now):
                return None
            is_repeating = self._recurs and (
                now - self._last_news_at > _LONGEST_TIME_OF_REPEATS
                or effort_at_last_news - effort_left
                > min(_MOST_EFFORT_ON_REPEATS, effort_at_last_news)
            )
            if is_repeating:
                self._leave_out_what_recurs()
                effort_left = effort_at_last_news
                continue
            if effort_left <= 0:
                return now
            ended = self._run_ends.pop_due(now)
            made = self.handle(now, [self._end_of_run(job_id) for job_id in ended])
            waiting += sum(isinstance(each, decisions.Requeue | decisions.Enqueue) for each in made)
            waiting -= sum(isinstance(each, decisions.Start) for each in made)
            effort_left -= _EFFORT_OF_ANY_CALL + len(made) + waiting
            if self._last_news_at == now:
                effort_at_last_news = effort_left

    def _is_wanted(self, moment: float) -> bool:
        """Say whether to go on to a moment."""
        return bool(self.unstarted or self.undecided)

    def _leave_out_what_recurs(self) -> None:
        """Otherwise the future would never end, and its days would take all of the effort."""
        self._recurs = False
        self._is_past_the_calendar = True
        self.undecided.clear()
        entries = self._policy.reservations.items()
        once = {name: entry for name, entry in entries if not entry.repeat}
        for decision in self.engine.set_policy(self._now, replace(self._policy, reservations=once)):
            self._note(decision, self._now)

    def _end_of_run(self, job_id: str) -> events.RunEnded:
        """A job is taken to succeed at its time limit, or nothing would ever run after it."""
        view = self.engine.job(job_id)
        is_at_limit = view and isinstance(view.reason, TimeLimitReached)
        is_done = view and is_at_limit and not view.job.requeue_at_limit
        return events.RunEnded(job_id, interrupted=not is_done)

    def handle(self, now: float, batch: list[events.Event]) -> list[decisions.Decision]:
        self._now = now
        made = self.engine.handle(now, batch)
        for decision in made:
            self._note(decision, now)
        self._look_at_deadlines()
        return made

    def _look_at_deadlines(self) -> None:
        for job_id, prospect in list(self.undecided.items()):
            view = self.engine.job(job_id)
            state = view.deadline.state if view and view.deadline else None
            prospect.view = prospect.view or view
            if state is not DeadlineState.ON_TRACK:
                # A job that is late is at risk first. Any other is only using its grace.
                if state and prospect.is_in_time is None:
                    prospect.is_in_time = state is DeadlineState.MISSED
                del self.undecided[job_id]

    def _note_prospect(self, decision: decisions.Decision, prospect: Prospect) -> None:
        if isinstance(decision, decisions.Promote):
            prospect.is_promoted = True
        elif isinstance(decision, decisions.Finish):
            prospect.is_in_time = decision.outcome is Outcome.FINISHED
        elif isinstance(decision.reason, Cleared):
            prospect.cleared_for = decision.reason.period

    def _note_wait(self, wait: decisions.Wait) -> None:
        """A sweep waits for what its tasks do."""
        prospect = self.undecided.get(wait.job_id)
        if (sweep_id := wait.job_id.rpartition(".")[0]) in self._sweep_ids:
            prospect = prospect or self.undecided.get(sweep_id)
        if prospect:
            prospect.kept_off_by = wait.reason.period if isinstance(wait.reason, Booked) else None

    def _note_run_to_limit(self, job_id: str) -> None:
        """A job that is queued again at its limit would never end, so only one run is judged."""
        view = self.engine.job(job_id)
        if view and (prospect := self.undecided.pop(view.job.sweep_id or job_id, None)):
            prospect.is_in_time = True

    def _note(self, decision: decisions.Decision, now: float) -> None:
        job_id = decision.job_id
        if prospect := self.undecided.get(job_id):
            self._note_prospect(decision, prospect)
        if isinstance(decision, decisions.Wait):
            self._note_wait(decision)
        is_first_start = isinstance(decision, decisions.Start) and decision.attempt == 1
        if is_first_start or isinstance(
            decision, decisions.Finish | decisions.Enqueue | decisions.Promote
        ):
            self._last_news_at = now
        match decision:
            case decisions.GiveNotice(reason=reason, deadline=deadline):
                self._run_ends.set(job_id, deadline)
                if isinstance(reason, Preempted | Resized) and reason.preemptor in self.unstarted:
                    self.unstarted[reason.preemptor].victims[job_id] = reason
                if isinstance(reason, Cleared) and (view := self.engine.job(job_id)):
                    self._has_cleared_an_endless_job |= view.job.time_limit is None
            case decisions.Requeue(reason=TimeLimitReached()):
                self._note_run_to_limit(job_id)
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
                        estimate.is_open_ended = self._has_cleared_an_endless_job
                        estimate.is_past_the_calendar = self._is_past_the_calendar
            case decisions.Wait() | decisions.Gated() if job_id in self.unstarted:
                estimate = self.unstarted[job_id]
                estimate.reason = estimate.reason or decision.reason


class _RecordedFuture(_Future):
    """This future follows every job up to a moment, and notes where and when each one runs."""

    def __init__(self, snapshot: Snapshot, until: float) -> None:
        super().__init__(snapshot, (), ())
        self.until = until
        self.runs = runs_under_way(snapshot)
        self._latest_runs = {run.job_id: run for run in self.runs}

    def _is_wanted(self, moment: float) -> bool:
        return moment < self.until

    def _leave_out_what_recurs(self) -> None:
        """What came after would not be true, so the forecast ends here."""
        self.until = self._now

    def handle(self, now: float, batch: list[events.Event]) -> list[decisions.Decision]:
        for event in batch:
            if isinstance(event, events.RunEnded):
                self._latest_runs[event.job_id].ends_at = now
        return super().handle(now, batch)

    def _note(self, decision: decisions.Decision, now: float) -> None:
        super()._note(decision, now)
        if isinstance(decision, decisions.Start) and (view := self.engine.job(decision.job_id)):
            run = _run_to_limit(view.job, view.progress, decision.placement, now)
            self._latest_runs[run.job_id] = run
            self.runs.append(run)


def runs_under_way(snapshot: Snapshot) -> list[ExpectedRun]:
    """Return the runs of a snapshot, each as if nothing stopped it before its time limit."""
    runs = []
    for event in snapshot.events:
        if isinstance(event, events.Adopted):
            run = _run_to_limit(event.job, event.progress, event.placement, event.started_at)
            run.has_started = True
            run.tier = EXTERNAL_TIER if event.external else run.tier
            run.ends_at = event.stopping.deadline if event.stopping else run.ends_at
            run.ends_at = max(run.ends_at, snapshot.now)
            runs.append(run)
    return runs


def _run_to_limit(job: Job, progress: JobProgress, placement: Placement, at: float) -> ExpectedRun:
    ends_at = math.inf if job.time_limit is None else at + job.time_limit - progress.time_used
    gpus = sum(binding.task.gpus for binding in placement)
    return ExpectedRun(job.id, job.team, job.tier, gpus, at, ends_at, placement)
