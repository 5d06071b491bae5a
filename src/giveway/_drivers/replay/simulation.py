"""This module runs a scheduler over a scenario's jobs, as a discrete-event simulation."""

import itertools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from giveway._drivers.replay.calendar_watch import CalendarWatch
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.sim_job import (
    CLEARED,
    FINISHED,
    PREEMPTED,
    RECLAIMED,
    RUNNING,
    TIMED_OUT,
    Reclaim,
    SimJob,
    SimRun,
)
from giveway._drivers.replay.use_feed import UseFeed
from giveway._engine import Engine, Scheduler, Timers, earliest
from giveway._model.decisions import CancelEviction, Decision, GiveNotice, MarkIdle, Promote, Start
from giveway._model.events import ClockSet, Event, NodeChanged, RunEnded, Submitted
from giveway._model.job import Checkpointing
from giveway._model.reasons import Cleared, Reclaimed, TimeLimitReached
from giveway._policy.schema import DAY

_CYCLE = 8 * DAY
"""Every recurring reservation has a period within this time."""
_MOST_AWAITED = 400 * DAY
"""How far past the last arrival a change in the calendar is waited for."""


class Simulation:
    """A Simulation stands in for a cluster: it sends events, and carries out the decisions."""

    calendar: CalendarWatch | None
    """What came of the reservations. None if there are none, or the scheduler ignores them."""

    def __init__(self, scenario: Scenario, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._nodes = scenario.fleet.nodes
        self._preemption = scenario.policy.preemption
        self._date_ahead = scenario.clock.ahead
        self._jobs = {
            traced.job.id: SimJob(
                traced.job,
                duration=traced.record.duration,
                work_left=traced.record.duration,
                use=traced.record.use,
            )
            for traced in scenario.jobs
        }
        self._jobs_waiting = 0
        self._jobs_left = len(self._jobs)
        self._run_ends: Timers[SimJob] = Timers()
        self._progress_at = -math.inf
        """When a job last ended, or saved some work."""

        self._until = math.inf
        self._returns: Timers[SimJob] = Timers()
        """When each reclaimed job that has more work is submitted again."""
        self._feed = None
        # No baseline reclaims, though one of them is a kind of engine.
        if type(scheduler) is Engine and any(sim.use for sim in self._jobs.values()):
            self._feed = UseFeed(scheduler)

        self.calendar = None
        self._repeats_from = math.inf
        """When the last job has arrived, and the calendar does nothing but repeat itself."""
        if isinstance(scheduler, Engine) and scheduler.policy.reservations:
            self.calendar = CalendarWatch(scheduler, self._nodes)
            self._repeats_from = _repeats_from(scenario)

    def run(
        self,
        until: float = math.inf,
        on_finished: Callable[[], object] = lambda: None,
        max_total_wait: float = math.inf,
    ) -> list[SimJob]:
        """Replay until no job gets any further, or until the time `until`, and return every job.

        The replay also stops once the jobs' waits add up to more than `max_total_wait` seconds.
        """
        jobs = (sim.job for sim in self._jobs.values())
        arrivals = itertools.groupby(jobs, key=attrgetter("submitted_at"))
        clock, arriving = next(arrivals)
        next_arrival: float | None = clock
        last_arrival = clock
        total_wait = 0.0
        is_cut = False
        self._until = until
        self._scheduler.handle(clock, self._first_events())

        while self._jobs_left:
            # 1. Move the clock to the next thing that happens.
            now = self._next_moment(next_arrival)
            if now is None or now > until:
                is_cut = now is not None
                break
            total_wait += self._jobs_waiting * (now - clock)
            clock = now
            if total_wait > max_total_wait or (now > self._repeats_from and self._is_stalled(now)):
                until = now
                break

            # 2. Collect its events. Within one second, jobs end before others arrive.
            events = self._end_runs(now, on_finished)
            if next_arrival == now:
                for job in arriving:
                    events.append(Submitted(job))
                    self._jobs_waiting += 1
                last_arrival = now
                next_arrival, arriving = next(arrivals, (None, arriving))
            if self._feed:
                events += self._submit_again(now) + self._feed.measurements(now)

            # 3. Do what the scheduler decides.
            for decision in self._scheduler.handle(now, events):
                self._carry_out(decision, now)
            if self._feed:
                self._feed.plan(now, jobs_wait=self._jobs_waiting > 0)
            if self.calendar:
                self.calendar.look(now, jobs_wait=self._jobs_waiting > 0)

        for sim in self._jobs.values():
            if sim.last_outcome is RUNNING:
                sim.runs[-1].end = until
        if self.calendar:
            self.calendar.close(until if is_cut else max(last_arrival, self._progress_at), until)
        return list(self._jobs.values())

    def _next_moment(self, next_arrival: float | None) -> float | None:
        moment = earliest(next_arrival, self._run_ends.earliest(), self._scheduler.next_wake())
        if self._feed:
            return earliest(moment, self._feed.next_wake(), self._returns.earliest())
        return moment

    def _end_runs(self, now: float, on_finished: Callable[[], object]) -> list[Event]:
        events: list[Event] = []
        for sim in self._run_ends.pop_due(now):
            events.append(self._end_run(sim, now))
            if sim.has_ended:
                self._jobs_left -= 1
                on_finished()
            elif sim.runs[-1].outcome is not RECLAIMED:
                self._jobs_waiting += 1
        return events

    def _submit_again(self, now: float) -> list[Event]:
        returning = list(self._returns.pop_due(now))
        self._jobs_waiting += len(returning)
        return [Submitted(replace(sim.job, submitted_at=now)) for sim in returning]

    def _first_events(self) -> Iterator[Event]:
        if self._date_ahead:
            yield ClockSet(self._date_ahead)
        yield from map(NodeChanged, self._nodes)

    def _is_stalled(self, now: float) -> bool:
        """Say whether recurring reservations keep every job that is left from getting any further.

        Such a job never starts, or is stopped each time before it has saved anything. A run that
        outlasts a whole cycle is in the way of no period, so it will end.
        """
        if now < max(self._repeats_from, self._progress_at) + 3 * _CYCLE:
            return False
        running = (sim for sim in self._jobs.values() if sim.last_outcome is RUNNING)
        if any(sim.runs[-1].start < now - _CYCLE for sim in running):
            self._progress_at = now
            return False
        return True

    def _carry_out(self, decision: Decision, now: float) -> None:
        sim = self._jobs[decision.job_id]
        if type(decision) is Start:
            self._jobs_waiting -= 1
            sim.runs.append(SimRun(decision.placement, now))
            self._run_ends.set(sim, self._finish_time(sim))
            if self.calendar:
                self.calendar.run_started(sim)
            if self._feed and sim.use:
                self._feed.run_started(sim, now + self._restart_time(sim))
        elif type(decision) is GiveNotice and isinstance(decision.reason, Reclaimed):
            self._begin_reclaim(sim, decision.reason, decision.deadline, now)
        elif type(decision) is GiveNotice and not sim.stopping:
            if not isinstance(decision.reason, TimeLimitReached):
                sim.stopping = CLEARED if isinstance(decision.reason, Cleared) else PREEMPTED
            elif sim.work_left > decision.reason.limit:
                sim.stopping = TIMED_OUT
            else:
                # Only its restart takes it past the limit, and a recorded duration has a start in
                # it already. So it uses its grace to finish.
                return
            self._run_ends.set(sim, now + self._preemption.save_time)
        elif type(decision) is CancelEviction:
            # A notice is withdrawn only from a job that does not save on it, and so has not paused.
            finish_time = self._finish_time(sim)
            if finish_time >= now:
                sim.stopping = None
                self._run_ends.set(sim, finish_time)
                if self._feed:
                    self._feed.look_again(sim, now, runs_on=True)
        elif type(decision) is Promote:
            sim.was_promoted = True
            if self._feed:
                self._feed.look_again(sim, now, runs_on=False)
        elif type(decision) is MarkIdle:
            sim.was_flagged = True

    def _begin_reclaim(self, sim: SimJob, reason: Reclaimed, deadline: float, now: float) -> None:
        """Let an idle job go on through its grace, unless it saves on notice and exits."""
        assert self._feed is not None
        if not sim.stopping:
            sim.stopping = RECLAIMED
            self._feed.notice_given(sim, now, reason.idle_for)
        elif sim.job.checkpointing.on_notice:
            return
        if sim.job.checkpointing.on_notice:
            deadline = min(deadline, now + self._preemption.save_time)
        self._run_ends.set(sim, min(deadline, self._finish_time(sim)))

    def _finish_time(self, sim: SimJob) -> float:
        """Return when the current run will finish, if nothing interrupts it."""
        return sim.runs[-1].start + self._restart_time(sim) + sim.work_left

    def _restart_time(self, sim: SimJob) -> float:
        return self._preemption.restart_time if len(sim.runs) > 1 else 0.0

    def _end_run(self, sim: SimJob, now: float) -> RunEnded:
        run = sim.runs[-1]
        run.end = now
        run.outcome = sim.stopping or FINISHED
        sim.stopping = None
        if sim.use:
            self._end_measured_run(sim, now, ends_in_reclaim=sim.use.ends_in_reclaim)
        if self.calendar:
            self.calendar.run_ended(sim)
        if run.outcome is FINISHED or run.outcome is RECLAIMED:
            self._progress_at = max(self._progress_at, run.back_at or now)
            return RunEnded(sim.job.id, interrupted=run.reclaim is not None)

        progress = max(0.0, now - run.start - self._restart_time(sim) - self._preemption.save_time)
        # A job that has timed out does not run again, so it redoes nothing.
        is_over = run.outcome is TIMED_OUT
        saved = progress if is_over else _saved_work(progress, sim.job.checkpointing)
        sim.redone += progress - saved
        sim.work_left = max(0.0, sim.work_left - saved)
        if saved or is_over:
            self._progress_at = max(self._progress_at, now)
        return RunEnded(sim.job.id, interrupted=True)

    def _end_measured_run(self, sim: SimJob, now: float, *, ends_in_reclaim: bool) -> None:
        run = sim.runs[-1]
        if run.outcome is RECLAIMED and now >= self._finish_time(sim) and not ends_in_reclaim:
            run.outcome = FINISHED  # It came to its end within its grace.
        elif run.outcome is RECLAIMED:
            run.reclaim = self._reclaim(sim, now)
        elif run.outcome is FINISHED and ends_in_reclaim:
            run.outcome = RECLAIMED
            sim.work_left = 0
        if self._feed:
            self._feed.run_ended(sim)

    def _reclaim(self, sim: SimJob, now: float) -> Reclaim:
        """Stop an idle job. If it has more work, its owner submits it again when that is due."""
        feed = self._feed
        lull = feed.lull_of(sim) if feed else None
        assert feed is not None
        assert lull is not None
        finish_time = self._finish_time(sim)
        progress = lull.since - sim.runs[-1].start - self._restart_time(sim)
        unsaved = max(0.0, progress - _saved_work(progress, sim.job.checkpointing))
        idle_until = finish_time if lull.until is None else lull.until
        taken_back = feed.idle_seconds(sim, now, min(idle_until, self._until))
        if lull.until is None:
            sim.work_left = finish_time - now
            return Reclaim(taken_back, unsaved, back_at=None)
        sim.redone += unsaved
        sim.work_left = feed.skip_lull(sim, unsaved)
        back_at = max(now, lull.until)
        self._returns.set(sim, back_at)
        return Reclaim(taken_back, unsaved, back_at)


def _repeats_from(scenario: Scenario) -> float:
    """Return infinity if no reservation recurs, since the engine's timers then come to an end."""
    entries = scenario.policy.reservations.values()
    if not any(entry.repeat for entry in entries):
        return math.inf
    last_change = max((each.until or each.start) + (each.duration or 0) for each in entries)
    last_arrival = scenario.jobs[-1].record.submit
    return min(max(last_arrival, last_change - scenario.clock.ahead), last_arrival + _MOST_AWAITED)


def _saved_work(progress: float, checkpointing: Checkpointing) -> float:
    """Return how many seconds of a run's progress survive its preemption."""
    if checkpointing.on_notice:
        return progress
    if checkpointing.interval:
        return progress // checkpointing.interval * checkpointing.interval
    return 0.0
