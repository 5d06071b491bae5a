"""Driving a scheduler from a trace, on a simulated clock."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from giveway._drivers.replay.scenario import Scenario
from giveway._engine import Scheduler, Timers, earliest
from giveway._model.decisions import CancelEviction, Decision, GiveNotice, Start
from giveway._model.events import Event, NodeChanged, RunEnded, Submitted
from giveway._model.job import Job
from giveway._model.resources import Placement


class RunOutcome(StrEnum):
    FINISHED = "finished"
    PREEMPTED = "preempted"
    RUNNING = "running"


@dataclass(slots=True)
class SimRun:
    placement: Placement
    start: float
    end: float = math.inf
    outcome: RunOutcome = RunOutcome.RUNNING


@dataclass(slots=True, eq=False)
class SimJob:
    """One job's fate in a replay."""

    job: Job
    duration: float
    work_left: float
    redone: float = 0.0
    under_notice: bool = False
    runs: list[SimRun] = field(default_factory=list)

    @property
    def delay(self) -> float | None:
        """Waiting, restarts and redone work together. None unless the job finished."""
        if not self.runs or self.runs[-1].outcome is not RunOutcome.FINISHED:
            return None
        return max(0.0, self.runs[-1].end - self.job.submitted_at - self.duration)


class Simulation:
    def __init__(self, scenario: Scenario, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._nodes = scenario.fleet.nodes
        self._costs = scenario.policy.preemption
        self._played = {
            job.id: SimJob(job, record.duration, record.duration)
            for job, record, _ in scenario.jobs
        }
        self._waiting = 0
        self._ends: Timers[SimJob] = Timers()

    def run(
        self,
        until: float = math.inf,
        on_finished: Callable[[], object] = lambda: None,
        most_waiting: float = math.inf,
    ) -> list[SimJob]:
        """It gives up once the jobs have waited for `most_waiting` seconds in all."""
        jobs = (played.job for played in self._played.values())
        seconds = itertools.groupby(jobs, key=lambda job: job.submitted_at)
        arrival, arriving = next(seconds)
        upcoming: float | None = arrival
        self._scheduler.handle(arrival, map(NodeChanged, self._nodes))
        before, waited = arrival, 0.0
        while True:
            now = earliest(upcoming, self._ends.earliest(), self._scheduler.next_wake())
            if now is None or now > until:
                break
            before, waited = now, waited + self._waiting * (now - before)
            if waited > most_waiting:
                until = now
                break
            # Within a second, jobs end before others start.
            batch: list[Event] = []
            for played in self._ends.pop_due(now):
                batch.append(self._end(played, now))
                if played.runs[-1].outcome is RunOutcome.FINISHED:
                    on_finished()
            if upcoming == now:
                arrivals = list(map(Submitted, arriving))
                batch, self._waiting = batch + arrivals, self._waiting + len(arrivals)
                upcoming, arriving = next(seconds, (None, arriving))
            for decision in self._scheduler.handle(now, batch):
                self._carry_out(decision, now)
        for played in self._played.values():
            if played.runs and played.runs[-1].outcome is RunOutcome.RUNNING:
                played.runs[-1].end = until
        return list(self._played.values())

    def _restart_time(self, played: SimJob) -> float:
        return self._costs.restart_time if len(played.runs) > 1 else 0.0

    def _carry_out(self, decision: Decision, now: float) -> None:
        played = self._played[decision.job_id]
        if isinstance(decision, Start):
            self._waiting -= 1
            played.runs.append(SimRun(decision.placement, now))
            self._ends.set(played, now + self._restart_time(played) + played.work_left)
        elif isinstance(decision, GiveNotice) and not played.under_notice:
            played.under_notice = True
            self._ends.set(played, now + self._costs.save_time)
        elif isinstance(decision, CancelEviction):
            # Only a job that does not save on notice is reprieved, so it has not paused.
            end = played.runs[-1].start + self._restart_time(played) + played.work_left
            if end >= now:
                played.under_notice = False
                self._ends.set(played, end)

    def _end(self, played: SimJob, now: float) -> RunEnded:
        run, habit = played.runs[-1], played.job.checkpointing
        run.end = now
        if not played.under_notice:
            run.outcome = RunOutcome.FINISHED
            return RunEnded(played.job.id)
        run.outcome, played.under_notice = RunOutcome.PREEMPTED, False
        progress = max(0.0, now - run.start - self._restart_time(played) - self._costs.save_time)
        kept = progress // habit.interval * habit.interval if habit.interval else 0.0
        kept = progress if habit.on_notice else kept
        self._waiting += 1
        played.redone += progress - kept
        played.work_left = max(0.0, played.work_left - kept)
        return RunEnded(played.job.id, interrupted=True)
