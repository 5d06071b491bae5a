"""This module runs a scheduler over a scenario's jobs, as a discrete-event simulation."""

import itertools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from giveway._drivers.replay.calendar_watch import CalendarWatch
from giveway._drivers.replay.scenario import Scenario
from giveway._drivers.replay.sim_job import (
    CLEARED,
    FINISHED,
    PREEMPTED,
    RUNNING,
    TIMED_OUT,
    SimJob,
    SimRun,
)
from giveway._engine import Engine, Scheduler, Timers, earliest
from giveway._model.decisions import CancelEviction, Decision, GiveNotice, Promote, Start
from giveway._model.events import ClockSet, Event, NodeChanged, RunEnded, Submitted
from giveway._model.job import Checkpointing
from giveway._model.reasons import Cleared, TimeLimitReached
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
                traced.job, duration=traced.record.duration, work_left=traced.record.duration
            )
            for traced in scenario.jobs
        }
        self._jobs_waiting = 0
        self._jobs_left = len(self._jobs)
        self._run_ends: Timers[SimJob] = Timers()
        self._progress_at = -math.inf
        """When a job last ended, or saved some work."""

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
        self._scheduler.handle(clock, self._first_events())

        while self._jobs_left:
            # 1. Move the clock to the next thing that happens.
            now = earliest(next_arrival, self._run_ends.earliest(), self._scheduler.next_wake())
            if now is None or now > until:
                is_cut = now is not None
                break
            total_wait += self._jobs_waiting * (now - clock)
            clock = now
            if total_wait > max_total_wait or (now > self._repeats_from and self._is_stalled(now)):
                until = now
                break

            # 2. Collect its events. Within one second, jobs end before others arrive.
            events: list[Event] = []
            for sim in self._run_ends.pop_due(now):
                events.append(self._end_run(sim, now))
                if sim.runs[-1].outcome in (FINISHED, TIMED_OUT):
                    self._jobs_left -= 1
                    on_finished()
                else:
                    self._jobs_waiting += 1
            if next_arrival == now:
                for job in arriving:
                    events.append(Submitted(job))
                    self._jobs_waiting += 1
                last_arrival = now
                next_arrival, arriving = next(arrivals, (None, arriving))

            # 3. Do what the scheduler decides.
            for decision in self._scheduler.handle(now, events):
                self._carry_out(decision, now)
            if self.calendar:
                self.calendar.look(now, jobs_wait=self._jobs_waiting > 0)

        for sim in self._jobs.values():
            if sim.last_outcome is RUNNING:
                sim.runs[-1].end = until
        if self.calendar:
            self.calendar.close(until if is_cut else max(last_arrival, self._progress_at), until)
        return list(self._jobs.values())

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
        elif type(decision) is Promote:
            sim.was_promoted = True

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
        if self.calendar:
            self.calendar.run_ended(sim)
        if run.outcome is FINISHED:
            self._progress_at = now
            return RunEnded(sim.job.id)

        progress = max(0.0, now - run.start - self._restart_time(sim) - self._preemption.save_time)
        # A job that has timed out does not run again, so it redoes nothing.
        is_over = run.outcome is TIMED_OUT
        saved = progress if is_over else _saved_work(progress, sim.job.checkpointing)
        sim.redone += progress - saved
        sim.work_left = max(0.0, sim.work_left - saved)
        if saved or is_over:
            self._progress_at = now
        return RunEnded(sim.job.id, interrupted=True)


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
