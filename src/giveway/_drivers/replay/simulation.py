"""This module runs a scheduler over a scenario's jobs, as a discrete-event simulation."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter

from giveway._drivers.replay.scenario import Scenario
from giveway._engine import Scheduler, Timers, earliest
from giveway._model.decisions import CancelEviction, Decision, GiveNotice, Start
from giveway._model.events import Event, NodeChanged, RunEnded, Submitted
from giveway._model.job import Checkpointing, Job
from giveway._model.resources import Placement


class RunOutcome(StrEnum):
    """This says how a run ended, or that the replay stopped first."""

    FINISHED = "finished"
    PREEMPTED = "preempted"
    RUNNING = "running"


FINISHED, PREEMPTED, RUNNING = RunOutcome


@dataclass(slots=True)
class SimRun:
    """A SimRun is one run of a job in a replay."""

    placement: Placement
    start: float
    end: float = math.inf
    outcome: RunOutcome = RUNNING


@dataclass(slots=True, eq=False)
class SimJob:
    """A SimJob is a job in a replay, with its progress and its runs so far."""

    job: Job
    duration: float
    """How long it runs if nothing interrupts it."""
    work_left: float
    """The seconds of work that were left when its latest run began, or for its next run."""
    redone: float = 0.0
    """The seconds of work that it has lost to preemptions."""
    under_notice: bool = False
    """Whether it has been told to stop, and has not stopped yet."""
    runs: list[SimRun] = field(default_factory=list)

    @property
    def last_outcome(self) -> RunOutcome | None:
        """How its latest run ended, or None if it never started."""
        return self.runs[-1].outcome if self.runs else None

    @property
    def delay(self) -> float | None:
        """The time lost to waiting, restarts and redone work, or None if it did not finish."""
        if self.last_outcome is not FINISHED:
            return None
        return max(0.0, self.runs[-1].end - self.job.submitted_at - self.duration)


class Simulation:
    """A Simulation stands in for a cluster: it sends events, and carries out the decisions."""

    def __init__(self, scenario: Scenario, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._nodes = scenario.fleet.nodes
        self._preemption = scenario.policy.preemption
        self._jobs = {
            traced.job.id: SimJob(
                traced.job, duration=traced.record.duration, work_left=traced.record.duration
            )
            for traced in scenario.jobs
        }
        self._jobs_waiting = 0
        self._run_ends: Timers[SimJob] = Timers()

    def run(
        self,
        until: float = math.inf,
        on_finished: Callable[[], object] = lambda: None,
        max_total_wait: float = math.inf,
    ) -> list[SimJob]:
        """Replay until nothing more happens, or until the time `until`, and return every job.

        The replay also stops once the jobs' waits add up to more than `max_total_wait` seconds.
        """
        jobs = (sim.job for sim in self._jobs.values())
        arrivals = itertools.groupby(jobs, key=attrgetter("submitted_at"))
        clock, arriving = next(arrivals)
        next_arrival: float | None = clock
        total_wait = 0.0
        self._scheduler.handle(clock, map(NodeChanged, self._nodes))

        while True:
            # 1. Move the clock to the next thing that happens.
            now = earliest(next_arrival, self._run_ends.earliest(), self._scheduler.next_wake())
            if now is None or now > until:
                break
            total_wait += self._jobs_waiting * (now - clock)
            clock = now
            if total_wait > max_total_wait:
                until = now
                break

            # 2. Collect its events. Within one second, jobs end before others arrive.
            events: list[Event] = []
            for sim in self._run_ends.pop_due(now):
                events.append(self._end_run(sim, now))
                if sim.runs[-1].outcome is FINISHED:
                    on_finished()
            if next_arrival == now:
                for job in arriving:
                    events.append(Submitted(job))
                    self._jobs_waiting += 1
                next_arrival, arriving = next(arrivals, (None, arriving))

            # 3. Do what the scheduler decides.
            for decision in self._scheduler.handle(now, events):
                self._carry_out(decision, now)

        for sim in self._jobs.values():
            if sim.last_outcome is RUNNING:
                sim.runs[-1].end = until
        return list(self._jobs.values())

    def _carry_out(self, decision: Decision, now: float) -> None:
        sim = self._jobs[decision.job_id]
        if type(decision) is Start:
            self._jobs_waiting -= 1
            sim.runs.append(SimRun(decision.placement, now))
            self._run_ends.set(sim, self._finish_time(sim))
        elif type(decision) is GiveNotice and not sim.under_notice:
            sim.under_notice = True
            self._run_ends.set(sim, now + self._preemption.save_time)
        elif type(decision) is CancelEviction:
            # A notice is withdrawn only from a job that does not save on it, and so has not paused.
            finish_time = self._finish_time(sim)
            if finish_time >= now:
                sim.under_notice = False
                self._run_ends.set(sim, finish_time)

    def _finish_time(self, sim: SimJob) -> float:
        """Return when the current run will finish, if nothing interrupts it."""
        return sim.runs[-1].start + self._restart_time(sim) + sim.work_left

    def _restart_time(self, sim: SimJob) -> float:
        return self._preemption.restart_time if len(sim.runs) > 1 else 0.0

    def _end_run(self, sim: SimJob, now: float) -> RunEnded:
        run = sim.runs[-1]
        run.end = now
        if not sim.under_notice:
            run.outcome = FINISHED
            return RunEnded(sim.job.id)

        run.outcome = PREEMPTED
        sim.under_notice = False
        progress = max(0.0, now - run.start - self._restart_time(sim) - self._preemption.save_time)
        saved = _saved_work(progress, sim.job.checkpointing)
        sim.redone += progress - saved
        sim.work_left = max(0.0, sim.work_left - saved)
        self._jobs_waiting += 1
        return RunEnded(sim.job.id, interrupted=True)


def _saved_work(progress: float, checkpointing: Checkpointing) -> float:
    """Return how many seconds of a run's progress survive its preemption."""
    if checkpointing.on_notice:
        return progress
    if checkpointing.interval:
        return progress // checkpointing.interval * checkpointing.interval
    return 0.0
