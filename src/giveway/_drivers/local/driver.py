"""This module connects the engine to one machine.

Every decision is stored before it is carried out, so a crash can neither lose nor repeat one.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial

import msgspec

from giveway._drivers.local.executor import SNOOZE_COMMAND, Executor
from giveway._drivers.local.host.external import ExternalProcesses
from giveway._drivers.local.host.machine import Machine
from giveway._drivers.local.host.visibility import Visibility
from giveway._drivers.local.mig.repartitioner import Repartitioner
from giveway._drivers.local.recovery import Recovery, keep_final_record
from giveway._drivers.local.runs.memory_overuse import memory_overuse_warnings
from giveway._drivers.local.runs.run import SupervisedRun
from giveway._drivers.local.runs.stray_use import stray_use_warnings
from giveway._drivers.local.state.clock import PersistentClock
from giveway._drivers.local.state.drains import Drains, DrainsCopy, DrainWarnings, stored_drains
from giveway._drivers.local.state.journal import VIRTUAL_KEY, Journal
from giveway._drivers.local.state.lost_work import record_warnings
from giveway._drivers.local.state.metering import Metering
from giveway._drivers.local.state.outside_use import OutsideUseRecorder
from giveway._drivers.local.state.retention import enforce_retention
from giveway._model import decisions, events
from giveway._model.reasons import Cancelled
from giveway._policy.accounts import describe_missing, missing_members
from giveway._policy.schema import Policy
from giveway._protocol.home import Home
from giveway._protocol.run_files import write_json
from giveway._protocol.task_numbers import split_task_id
from giveway._service.loop import LiveLoop
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.reports import calendar_warnings, mig_problems
from giveway._service.start_estimates import watch_deadlines
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._store.job_store import JobStore, StoreError
from giveway._store.records import DecisionRecord, JobRecord, KeyValue

log = logging.getLogger(__name__)

_POLL_GPUS_EVERY = 1.0
_HEARTBEAT_EVERY = 60.0
_RETRY_WRITE_EVERY = 0.25
_FORGET_DRAINS_EVERY = 0.5
_WARN_OF_LOST_WORK_EVERY = 1.0
_VISIBILITY_KEY = "visible-devices"
_ENGINE_STATE_KEY = "engine-memory"


class LocalDriver:
    """This is the live loop's driver for one machine. It owns the parts, and their async tasks."""

    def __init__(
        self,
        home: Home,
        store: JobStore,
        policy_file: PolicyFile,
        virtual_gpus: int | None,
        sinks: Sinks,
        task_group: asyncio.TaskGroup,
    ) -> None:
        self.home = home
        self._recovery = Recovery(home, store)
        self.clock = PersistentClock(store)
        self._drains_copy = DrainsCopy(home)
        self.drains = (self._drains_copy.drains or stored_drains(store)).without_ended(time.time())
        self.machine = Machine(virtual_gpus, self.drains.closed_devices)
        self.external = ExternalProcesses(self.machine)
        self.journal = Journal(home, store, self.machine.devices_of)
        self.loop = LiveLoop(self, policy_file, self.clock)
        self.estimating = asyncio.Lock()
        """Starts are estimated for one request at a time, since that copies the whole queue."""
        self.store_problem: str | None = None
        """Why the job store cannot be written. Only cancellations are carried out meanwhile."""
        self.home_problem: str | None = None
        """Why a file that was removed from the state folder cannot be put back."""

        hostname = os.uname().nodename
        source = f"machine {hostname} {home.path}"
        info = DriverInfo(
            hostname,
            SNOOZE_COMMAND,
            self.problems,
            self._job_name,
            lambda: self.loop.policy_file.problem is not None,
            knows_cards=True,
        )
        self.monitoring = Monitoring(
            sinks, source, self.loop.engine, self.clock, self.loop.step, info
        )
        self.monitoring.ledger_writer.must_wait = lambda: bool(self.store_problem)
        self.metering = Metering(self.journal, self.machine, self.monitoring)
        self._outside_use = OutsideUseRecorder(self.journal, self.machine, self.monitoring)
        self.executor = Executor(
            home, self.machine, self.clock, self.journal, self.metering, self.loop, self._start_task
        )
        self.repartitioner = Repartitioner(
            home, self.machine, self.journal, self.loop, self.executor.runs, self._step_with_drains
        )
        self.machine.may_be_partitioned = lambda: (
            self.loop.engine.policy.mig.automatic or self.repartitioner.change is not None
        )

        self._missing_members = missing_members(policy_file.policy)
        self._task_group = task_group
        self._tasks: set[asyncio.Task[None]] = set()
        self._uncommitted: list[tuple[decisions.Decision, JobRecord]] = []
        """Decisions that wait to be stored before they are carried out."""
        self._uncommitted_warnings: list[DecisionRecord] = []
        self._drain_warnings = DrainWarnings()
        self._watchers: dict[str, set[asyncio.Event]] = {}
        """The clients that wait for a decision on each job."""

    async def keep_to_visible_devices(self, reading: NvmlReading, *, automatic: bool) -> None:
        """Serve only the GPUs in this process's CUDA_VISIBLE_DEVICES. Call it before `start`."""
        visibility = Visibility.of(os.environ, self.home)
        # Whoever happens to restart the server must not send the last one's jobs to other GPUs.
        if automatic and self.journal.jobs and not visibility:
            last = self.journal.store.value_of(_VISIBILITY_KEY)
            visibility = Visibility(*last) if last else None
        self.journal.mark_changed(KeyValue(_VISIBILITY_KEY, list(visibility or ())))
        await self.machine.keep_to(visibility, reading)

    def start(self, nvml: Nvml | None, reading: NvmlReading) -> None:
        """Restore what the last server left, and begin scheduling. Virtual GPUs have no `nvml`."""
        if nvml:
            self.machine.update(reading)
            self.repartitioner.follow_layouts()
        self.metering.catch_up()
        self.journal.mark_changed(self.clock.to_record())
        self.journal.mark_changed(*self.drains.to_records())
        self.journal.mark_changed(KeyValue(VIRTUAL_KEY, self.machine.virtual))
        # It is all one step, so that nothing is decided on half of the jobs.
        self.loop.step(self._restore())

        self._start_task(self.loop.run())
        self._start_task(self._retry_failed_writes())
        self._start_task(self.executor.poll_saves())
        self._start_task(self.executor.call_hooks())
        self._start_task(self.monitoring.run())
        self._start_task(watch_deadlines(self.monitoring))
        self._start_task(self._warn_of_lost_work())
        self._start_task(self._keep_heartbeat())
        self._start_task(self._forget_ended_drains())
        self._start_task(enforce_retention(self.home, self.journal, self.monitoring))
        if nvml and not reading.absent:
            self._start_task(self._poll_gpus(nvml))
            read_gpus = partial(self._read_gpus, nvml)
            self.repartitioner.review()
            self._start_task(
                self.repartitioner.run(nvml, read_gpus, lambda: not self.store_problem)
            )

    def _restore(self) -> list[events.Event]:
        """Adopt the stored runs, and return the events that bring a new engine up to date."""
        batch: list[events.Event] = [self._describe_machine()]
        for job in self.journal.jobs.values():
            if job.id in self.journal.runs:
                batch += self.executor.adopt(job, self._recovery.survivors)
            else:
                batch.append(self.journal.submitted(job))
            batch.append(events.Snoozed(job.id, job.launch.get("snoozed_until", 0)))
        batch += self.journal.ended_dependencies(self.journal.jobs.values())
        batch += self._update_external_use(self.executor.runs.values())
        if state := self.journal.store.value_of(_ENGINE_STATE_KEY):
            batch.append(msgspec.convert(state, events.PersistentState))
        return batch

    def _describe_machine(self) -> events.NodeChanged:
        """Return the machine for the next step. Its maintenance goes by the same cards' numbers."""
        maintenance = self.drains.maintenance_on(self.machine)
        self.loop.set_drains({**maintenance, **self.repartitioner.drains()})
        return events.NodeChanged(self.machine.node())

    def _step_with_drains(self) -> None:
        self.loop.step([self._describe_machine()])

    async def stop(self) -> None:
        """Stop scheduling. Jobs keep running, and the next server adopts them."""
        for task in self._tasks:
            task.cancel()
        self.loop.close()
        await self.monitoring.ledger_writer.write_the_last()
        self.monitoring.ledger_writer.close()
        self._write_heartbeat()

    # The live loop calls these. Every event comes through `loop.step`, so none is gathered here.

    def is_ready(self) -> bool:
        return True

    def take_events(self, now: float) -> list[events.Event]:
        return []

    def next_wake(self) -> float | None:
        return None

    def apply_decisions(self, batch: Sequence[decisions.Decision], now: float) -> None:
        for decision in map(self.journal.with_ending, batch):
            if self.journal.absorbs(decision):
                continue
            self.journal.record_decision(decision, now)
            job = self.journal.jobs[decision.job_id]
            self.monitoring.record_decision(decision, job.spec, now)
            self.metering.note_decision(decision, job)
            if isinstance(decision, decisions.Start):
                self.metering.run_started(job, self.journal.runs[job.id])
                self.executor.prepare(decision)
            if isinstance(decision, decisions.Finish) and job.spec.deadline is not None:
                # Whether it met its deadline must not change when the date is next set.
                job.launch["date_ahead_at_end"] = self.loop.date_ahead
            self._uncommitted.append((decision, job))

    def finish_step(self) -> None:
        self._commit()

    def tiers_in_use(self) -> dict[str, str]:
        return {job.id: job.spec.tier for job in self.journal.jobs.values()}

    def set_policy(self, policy: Policy) -> None:
        self._missing_members = missing_members(policy)

    def save_policy(self, policy_file: PolicyFile) -> None:
        accepted = {str(policy_file.path): policy_file.text} if policy_file.in_use else {}
        with contextlib.suppress(OSError):
            write_json(str(self.home.accepted_policy), accepted)

    def save_state(self, state: events.PersistentState) -> None:
        if not self.store_problem:
            self.journal.mark_changed(KeyValue(_ENGINE_STATE_KEY, state))
        self._commit()

    # The API calls these.

    async def wait_for_decision(self, job_id: str, timeout: float) -> None:
        """Wait for a decision about the job or one of its tasks, or for `timeout` seconds."""
        watcher = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(watcher)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(watcher.wait(), timeout)
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[job_id]

    def wake_watchers(self, job_id: str) -> None:
        sweep_id, _ = split_task_id(job_id)
        for watched in {job_id, sweep_id}:
            for watcher in self._watchers.get(watched, ()):
                watcher.set()

    def set_drains(self, drains: Drains) -> None:
        self.drains = drains
        self.machine.drained = drains.closed_devices
        self.journal.mark_changed(*drains.to_records())
        self._step_with_drains()

    def problems(self) -> list[str]:
        """Return the warnings that `giveway status` and the dashboard show."""
        problems = [
            self.machine.problem,
            self.machine.visible.problem if self.machine.visible else None,
            *self.executor.problems(),
            *memory_overuse_warnings(self.machine, self.executor.runs),
            *stray_use_warnings(self.machine, self.executor.runs),
            *self.clock.problems(),
            *self._recovery.problems(),
            self.writing_problem(),
            self.home_problem,
            self.loop.policy_file.problem,
            *describe_missing(each for each in self._missing_members if not each.exists()),
            *self.loop.fleet_warnings(),
            *calendar_warnings(self.loop.calendar()),
            *self._drain_warnings.of(self.drains, self.loop.engine.policy, self.machine),
            *mig_problems(self.loop.engine),
            *self.repartitioner.problems(),
            *self.monitoring.problems(),
        ]
        return [problem for problem in problems if problem]

    def writing_problem(self) -> str | None:
        return self.store_problem or _disk_problem(self.home)

    def _job_name(self, job_id: str) -> str | None:
        job = self.journal.jobs.get(job_id)
        return job.name if job else None

    def _commit(self) -> None:
        """Store what has changed, and only then carry out the decisions among it."""
        try:
            self.journal.flush()
        except StoreError as error:
            if not self.store_problem:
                log.error("cannot write to the database: %s", error)
            self.store_problem = (
                f"the database cannot be written ({error}). Until it can, no job starts, and none "
                "is stopped unless it is cancelled."
            )
            self._stop_cancelled_runs()
            return
        self.store_problem = None
        self._drains_copy.keep(self.drains)
        committed = self._uncommitted
        self._uncommitted = []
        for decision, job in committed:
            self.executor.execute(decision)
            if isinstance(decision, decisions.Finish):
                keep_final_record(self.home, self.journal.store, job)
            self.wake_watchers(decision.job_id)
        while self._uncommitted_warnings:
            warning = self._uncommitted_warnings.pop(0)
            self.executor.hooks.note_decision(warning.job_id, warning.action, warning.reason)

    def _stop_cancelled_runs(self) -> None:
        """A cancelled job may be what fills the disk, so its end does not wait for room."""
        for job_id, run in self.executor.runs.items():
            if isinstance(self.journal.runs[job_id].stop_reason, Cancelled):
                run.stop()

    # These run in the background.

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        task = self._task_group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _retry_failed_writes(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_WRITE_EVERY)
            if self.store_problem:
                self._commit()

    async def _forget_ended_drains(self) -> None:
        """This goes by the date, which may be set at any time, and so has no timer."""
        while True:
            await asyncio.sleep(_FORGET_DRAINS_EVERY)
            if (drains := self.drains.without_ended(time.time())) != self.drains:
                self.set_drains(drains)

    async def _warn_of_lost_work(self) -> None:
        while True:
            await asyncio.sleep(_WARN_OF_LOST_WORK_EVERY)
            if any(booking.losing_work for booking in self.monitoring.bookings):
                bookings, now = self.loop.engine.bookings(), self.clock.now()
                self._uncommitted_warnings += record_warnings(self.journal, bookings, now)
            if self._uncommitted_warnings:
                self._commit()

    async def _keep_heartbeat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_EVERY)
            self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        """Store how far the clock and the ledger have got, for the next server to go on from."""
        self.metering.save_position()
        self.journal.mark_changed(self.clock.to_record())
        self._commit()

    async def _poll_gpus(self, nvml: Nvml) -> None:
        while True:
            await asyncio.sleep(_POLL_GPUS_EVERY)
            await self._read_gpus(nvml)

    async def _read_gpus(self, nvml: Nvml) -> None:
        runs_before = list(self.executor.runs.values())
        reading = await nvml.read()
        node_before = self.machine.node()
        self.machine.update(reading, self.journal.held_devices())
        self.repartitioner.follow_layouts()

        batch: list[events.Event] = []
        # A change of layout can move a slice, and leave its number and its size as they were.
        if self.machine.node() != node_before or self.repartitioner.change:
            batch.append(self._describe_machine())
        if not reading.error:
            # The reading may list the processes of a run that ended while it was being taken.
            batch += self._update_external_use([*runs_before, *self.executor.runs.values()])
            batch += self.metering.measure(self.clock.now())
        # While jobs run, the engine steps even with no events, so that measurements go stale.
        if batch or self.executor.runs:
            self.loop.step(batch)

    def _update_external_use(self, runs: Iterable[SupervisedRun]) -> list[events.Event]:
        supervisors: dict[int, set[int]] = {}
        for run in runs:
            supervisor = run.supervisor_pid
            for number in self.machine.slot_numbers(run.devices):
                pids = supervisors.setdefault(number, set())
                if supervisor:
                    pids.add(supervisor)
        now = self.clock.now()
        changes = self.external.update(supervisors, self.loop.engine.policy, now)
        self._outside_use.update(self.external.pids, now)
        return changes


def _disk_problem(home: Home) -> str | None:
    """Say so if the disk takes no more, which loses output even while no decision is due."""
    try:
        disk = os.statvfs(home.path)
    except OSError:
        return None
    free_blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    if disk.f_flag & os.ST_RDONLY:
        state = "read-only"
    elif (disk.f_blocks and not free_blocks) or (disk.f_files and not disk.f_ffree):
        state = "full"
    else:
        return None
    return f"the disk of {home.path} is {state}, so jobs' output and checkpoints are being lost."
