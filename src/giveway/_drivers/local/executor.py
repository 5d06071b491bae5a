"""This module carries out the engine's decisions on processes, and reports what becomes of them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial

from msgspec.structs import replace

from giveway._drivers.local.host.machine import NODE, Machine
from giveway._drivers.local.runs.cgroups import Limits
from giveway._drivers.local.runs.fork_server import ForkServer
from giveway._drivers.local.runs.hooks import Hooks
from giveway._drivers.local.runs.run import RunResult, SupervisedRun
from giveway._drivers.local.runs.spawn import mark_not_started
from giveway._drivers.local.runs.survivors import Survivors
from giveway._drivers.local.state.clock import PersistentClock
from giveway._drivers.local.state.journal import Journal
from giveway._drivers.local.state.metering import Metering
from giveway._engine import STUCK_AFTER
from giveway._model import decisions, events
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.reasons import Cancelled, Exited
from giveway._model.resources import Binding
from giveway._protocol.home import Home
from giveway._protocol.run_files import RunFiles
from giveway._protocol.units import show_duration
from giveway._service.loop import LiveLoop
from giveway._store.records import JobRecord, RunRecord, WholeJob

log = logging.getLogger(__name__)

SNOOZE_COMMAND = "giveway snooze {} 8h"

_POLL_SAVES_EVERY = 0.1
_POLL_HOOKS_EVERY = 0.1
_MAX_LOST_RUNS = 3


class Executor:
    """The executor starts, notifies and stops runs, and tells the engine when they save or end."""

    def __init__(
        self,
        home: Home,
        machine: Machine,
        clock: PersistentClock,
        journal: Journal,
        metering: Metering,
        loop: LiveLoop,
        start_task: Callable[[Coroutine[None, None, None]], None],
    ) -> None:
        self._home = home
        self._machine = machine
        self._clock = clock
        self._journal = journal
        self._metering = metering
        self._loop = loop
        self._start_task = start_task
        self._limits = Limits(home, machine, lambda: loop.engine.policy.enforce_limits)
        self._new_run = partial(SupervisedRun, home, machine, self._limits, ForkServer(home))
        self.hooks = Hooks(home, journal.store, self._limits, clock.now)
        self.runs: dict[str, SupervisedRun] = {}
        """The runs that are being followed, by job id."""
        self._newly_under_notice: list[SupervisedRun] = []

    def prepare(self, start: decisions.Start) -> None:
        """Mark a run as not begun before it is stored, so that after a crash it is launched."""
        files = RunFiles(str(self._home.run_folder(start.job_id, start.attempt)))
        with contextlib.suppress(OSError):  # The launch tries again, and reports the cause.
            mark_not_started(files)

    def execute(self, decision: decisions.Decision) -> None:
        """Carry out a decision that has been stored."""
        job_id = decision.job_id
        why = decision.reason.describe(self._clock.now())
        action = decisions.ACTIONS[type(decision)]
        log.info("job %s: %s: %s", job_id, action, why)
        self.hooks.note_decision(job_id, action, decision.reason)
        if isinstance(decision, decisions.Start):
            self._follow(job_id, self._new_run(self._whole(job_id)))
            return
        run = self.runs.get(job_id)
        if run is None:
            return
        match decision:
            case decisions.GiveNotice(reason=reason, deadline=deadline):
                self._give_notice(run, events.Stopping(reason, deadline))
            case decisions.MarkIdle() if decision.reason.stop_at:
                run.show_on_terminal(f"{why}. To keep it: {SNOOZE_COMMAND.format(job_id)}")
            case decisions.CancelEviction():
                run.withdraw_notice()
            case decisions.Stop():
                run.stop()

    def adopt(self, job: JobRecord, survivors: Survivors) -> list[events.Event]:
        """Take over a run that an earlier server started. Return the events for the engine."""
        stored = self._journal.runs[job.id]
        adopted = self._adopted_event(job, stored)
        self._metering.run_adopted(job, stored)
        survivor = survivors.get((job.id, self._home.run_folder(job.id, stored.attempt).name))
        run = self._new_run(self._whole(job.id), is_adopted=True, survivor=survivor)
        if result := run.recorded_result():
            run.close()
            return [adopted, *self._record_end(job.id, run, result)]

        self._follow(job.id, run)
        # The last server may have stored a decision, and died before carrying it out.
        if stored.stopping is None:
            if os.path.exists(run.files.notice):
                run.withdraw_notice()
        elif not isinstance(stored.stopping.reason, Cancelled):
            self._give_notice(run, stored.stopping)
        return [adopted]

    def _adopted_event(self, job: JobRecord, stored: RunRecord) -> events.Adopted:
        # The devices may have been renumbered or removed since the run started.
        numbers = tuple(self._machine.slot_numbers(stored.devices))
        task = replace(stored.task, devices=len(numbers))
        return events.Adopted(
            job.spec,
            placement=(Binding(NODE, numbers, task),),
            started_at=stored.started_at,
            progress=job.progress,
            protected=stored.protected,
            starving=stored.starving,
            stopping=stored.stopping,
            gate=job.gate,
        )

    def problems(self) -> list[str]:
        of_runs = [problem for job_id in self.runs if (problem := self.problem_of(job_id))]
        return [*of_runs, *self._limits.problems()]

    def problem_of(self, job_id: str) -> str | None:
        """Say why a job's run does not begin, or does not end, though its state says so."""
        run = self.runs.get(job_id)
        if run is None:
            return None
        if run.launch_problem:
            return f"job {job_id} cannot be launched, and is being retried: {run.launch_problem}"
        stopping = self._journal.runs[job_id].stopping
        if stopping and self._clock.now() > stopping.deadline + STUCK_AFTER:
            return (
                f"job {job_id} should have stopped, but its supervisor (process "
                f"{run.supervisor_pid}) has not reported its end, so it keeps its GPUs."
            )
        if run.is_suspended:
            return (
                f"the supervisor of job {job_id} is suspended, so the job's output and its end go "
                f"unseen. To resume it: kill -CONT {run.supervisor_pid}"
            )
        return None

    def _whole(self, job_id: str) -> WholeJob:
        run = self._journal.runs[job_id]
        earlier = self._journal.store.runs_of(job_id)[:-1] if run.attempt > 1 else []
        return WholeJob(self._journal.jobs[job_id], [*earlier, run])

    def _give_notice(self, run: SupervisedRun, stopping: events.Stopping) -> None:
        now = self._clock.now()
        time_left = show_duration(stopping.deadline - now)
        message = f"this job will be stopped in {time_left}: {stopping.reason.describe(now)}"
        run.give_notice(self._clock.to_wall(stopping.deadline), message)
        self._newly_under_notice.append(run)

    def _follow(self, job_id: str, run: SupervisedRun) -> None:
        self.runs[job_id] = run
        self._start_task(self._run_to_end(job_id, run))

    async def _run_to_end(self, job_id: str, run: SupervisedRun) -> None:
        result = await run.run_to_end(self._loop.engine.policy.retention.output)
        del self.runs[job_id]
        self._loop.step(self._record_end(job_id, run, result))

    def _record_end(self, job_id: str, run: SupervisedRun, result: RunResult) -> list[events.Event]:
        """Record how a run ended. Return the events for the engine."""
        job = self._journal.jobs[job_id]
        stop_reason = self._journal.runs[job_id].stop_reason

        run.remove_group()
        self._record_saves(job_id, run)  # It may have saved since the last poll.
        outcome = result.notice_outcome
        if outcome is None and stop_reason and result.interrupted:
            outcome = run.unrecorded_notice_outcome()
        if outcome and not isinstance(stop_reason, Cancelled):
            stats = job.progress.checkpoints.with_outcome(outcome)
            self._journal.set_checkpoint_stats(job, stats)

        # A job that kills its own supervisor, or the machine, must not do so for ever.
        was_lost = result.interrupted and stop_reason is None
        if was_lost and self._count_lost_runs(job_id) >= _MAX_LOST_RUNS:
            result = RunResult(exit_code=None, interrupted=False)

        ended_at = self._clock.end_of_run(run.files)
        ending = Exited(result.exit_code, result.signal, result.memory_limit)
        stored = self._journal.end_run(
            job_id, ended_at, ending, result.interrupted, result.peak_memory
        )
        self._metering.run_ended(job, stored)
        return [
            events.CheckpointStatsChanged(job_id, job.progress.checkpoints),
            events.RunEnded(job_id, result.interrupted, result.exit_code),
        ]

    def _count_lost_runs(self, job_id: str) -> int:
        """Count a job's earlier runs that were interrupted without the engine asking for it."""
        before_reopening = self._journal.jobs[job_id].launch.get("attempts_when_reopened", 0)
        runs = self._journal.store.runs_of(job_id)[before_reopening:]
        return sum(1 for run in runs if run.interrupted and run.stopping is None)

    async def call_hooks(self) -> None:
        while True:
            await asyncio.sleep(_POLL_HOOKS_EVERY)
            self.hooks.advance()

    async def poll_saves(self) -> None:
        """Tell the engine of saves and of unwatched notices, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SAVES_EVERY)
            batch: list[events.Event] = []
            for job_id, run in self.runs.items():
                batch += self._record_saves(job_id, run)
                if run in self._newly_under_notice and not run.polls_for_notice:
                    batch.append(events.NoticeUnwatched(job_id))
            self._newly_under_notice.clear()
            if batch:
                self._loop.step(batch)

    def _record_saves(self, job_id: str, run: SupervisedRun) -> list[events.Event]:
        """Update a job's checkpoint statistics from its run. Return the events for the engine."""
        job = self._journal.jobs[job_id]
        stats = job.progress.checkpoints
        if stats.at_notice is NoticeOutcome.UNHANDLED and run.polls_for_notice:
            stats = stats.with_outcome(None)  # That notice came before the job was ready for one.
        saves: list[events.Event] = []
        if save := run.take_new_save():
            saved_at = min(self._clock.from_wall(save.at), self._clock.now())
            stats = stats.with_save(saved_at, save.took)
            saves.append(events.Saved(job_id, saved_at, save.since_notice))
        if stats == job.progress.checkpoints:
            return saves
        self._journal.set_checkpoint_stats(job, stats)
        return [events.CheckpointStatsChanged(job_id, stats), *saves]
