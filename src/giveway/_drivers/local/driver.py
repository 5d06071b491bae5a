"""Carrying out the engine's decisions with real processes, and telling it what becomes of them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine, Sequence

import msgspec
from msgspec.structs import replace

from giveway._drivers.local.clock import Timekeeper
from giveway._drivers.local.external import OutsideUse
from giveway._drivers.local.journal import Journal
from giveway._drivers.local.machine import NODE, Machine
from giveway._drivers.local.memory_overuse import overdrafts
from giveway._drivers.local.metering import Accounts
from giveway._drivers.local.retention import keep_swept
from giveway._drivers.local.run import Ending, Run
from giveway._model import decisions, events
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.progress import JobProgress
from giveway._model.reasons import Cancelled, Resized
from giveway._model.resources import Binding
from giveway._policy.advice import fleet_warnings
from giveway._policy.schema import Policy
from giveway._protocol.home import Home
from giveway._protocol.run_files import write_json
from giveway._protocol.units import show_duration
from giveway._service.loop import LiveLoop
from giveway._service.monitoring import DriverInfo, Monitoring, Sinks
from giveway._service.policy_file import PolicyFile
from giveway._sources.nvml.reader import Nvml, NvmlReading
from giveway._store.job_store import JobStore, StoreError
from giveway._store.records import JobRecord, KeyValue

log = logging.getLogger(__name__)

_READ_CARDS_EVERY = 1.0
_READ_REPORTS_EVERY = 0.1
_NOTE_PROGRESS_EVERY = 60.0
_MOST_LOST_RUNS = 3
_RETRY_WRITE_EVERY = 0.25
_DRAINED = "drained-cards"
_ENGINE_STATE = "engine-memory"


class Driver:
    def __init__(
        self,
        home: Home,
        store: JobStore,
        policy_file: PolicyFile,
        virtual_gpus: int | None,
        outlets: Sinks,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._timekeeper = Timekeeper(store)
        self.home, self.clock = home, self._timekeeper.clock
        self.machine = Machine(virtual_gpus, store.fact(_DRAINED) or [])
        self.outside = OutsideUse(self.machine)
        self.journal = Journal(store, self.machine.devices_of)
        self.loop = LiveLoop(self, policy_file, self.clock)
        self.store_problem: str | None = None
        host = os.uname().nodename
        voice = DriverInfo(host, "giveway snooze {} 8h", self.problems, self._name_of)
        source = f"machine {host} {home.path}"
        self.overseer = Monitoring(
            outlets, source, self.loop.engine, self.clock, self.loop.step, voice
        )
        self.overseer.ledger_writer.must_wait = lambda: bool(self.store_problem)
        self.accounts = Accounts(self.journal, self.machine, self.overseer)
        self.runs: dict[str, Run] = {}
        self._tasks = tasks
        self._own_tasks: set[asyncio.Task[None]] = set()
        self._unperformed: list[decisions.Decision] = []
        """Decisions that wait to be stored before they are carried out."""
        self._watchers: dict[str, set[asyncio.Event]] = {}

    def start(self, nvml: Nvml | None, reading: NvmlReading) -> None:
        """Take up the stored jobs, all in one step, so that nothing is decided on half of them."""
        if nvml:
            self.machine.take(reading)
        self.accounts.catch_up()
        self.journal.changed(self._timekeeper.fact())
        batch: list[events.Event] = [events.NodeChanged(self.machine.node())]
        for record in self.journal.jobs.values():
            if record.id in self.journal.runs:
                batch += self._adopt(record)
            else:
                batch.append(events.Submitted(record.spec, self._history(record)))
            batch.append(events.CheckpointStatsChanged(record.id, record.saving))
            batch.append(events.Snoozed(record.id, record.launch.get("snoozed_until", 0)))
        batch += self._outside_changes(list(self.runs.values()))
        if state := self.journal.store.fact(_ENGINE_STATE):
            batch.append(msgspec.convert(state, events.PersistentState))
        self.loop.step(batch)
        self._spawn(self.loop.run())
        self._spawn(self._retry_failed_writes())
        self._spawn(self._read_reports())
        self._spawn(self.overseer.run())
        self._spawn(self._keep_noting_progress())
        self._spawn(keep_swept(self.home, self.journal.store, self.overseer))
        if nvml and not reading.absent:
            self._spawn(self._read_cards(nvml))

    async def stop(self) -> None:
        """Jobs run on, to be adopted by the next server."""
        for task in self._own_tasks:
            task.cancel()
        self.loop.close()
        await self.overseer.ledger_writer.write_the_last()
        self.overseer.ledger_writer.close()
        self._note_progress()

    # The live loop calls these. Every event comes through `loop.step`, so none is gathered here.

    def is_ready(self) -> bool:
        return True

    def take_events(self, now: float) -> list[events.Event]:
        return []

    def next_wake(self) -> float | None:
        return None

    def apply_decisions(self, batch: Sequence[decisions.Decision], now: float) -> None:
        for decision in batch:
            self.journal.note(decision, now)
            record = self.journal.jobs[decision.job_id]
            self.overseer.record_decision(decision, record.spec, now)
            if isinstance(decision, decisions.Start):
                self.accounts.began(record, self.journal.runs[record.id])
        self._unperformed += batch

    def finish_step(self) -> None:
        self._commit()

    def tiers_in_use(self) -> dict[str, str]:
        return {record.id: record.spec.tier for record in self.journal.jobs.values()}

    def set_policy(self, policy: Policy) -> None:
        """Do nothing, as this driver reads the policy from the engine whenever it needs it."""

    def save_policy(self, policy_file: PolicyFile) -> None:
        accepted = {str(policy_file.path): policy_file.text} if policy_file.in_use else {}
        with contextlib.suppress(OSError):
            write_json(str(self.home.accepted_policy), accepted)

    def save_state(self, state: events.PersistentState) -> None:
        if not self.store_problem:
            self.journal.changed(KeyValue(_ENGINE_STATE, state))
        self._commit()

    def _commit(self) -> None:
        """Store what has changed, and only then carry out the decisions among it.

        So a crash can neither lose a decision nor repeat it.
        """
        try:
            self.journal.flush()
        except StoreError as error:
            if not self.store_problem:
                log.error("cannot write to the database: %s", error)
            self.store_problem = (
                f"the database cannot be written ({error}). No job starts or stops until it can."
            )
            return
        self.store_problem = None
        stored = self._unperformed
        self._unperformed = []
        for decision in stored:
            self._carry_out(decision)
            for watcher in self._watchers.get(decision.job_id, ()):
                watcher.set()

    async def _retry_failed_writes(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_WRITE_EVERY)
            if self.store_problem:
                self._commit()

    async def next_decision_on(self, job_id: str, within: float) -> None:
        """Wait until a decision about the job has been carried out, or `within` seconds."""
        watcher = asyncio.Event()
        watchers = self._watchers.setdefault(job_id, set())
        watchers.add(watcher)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(watcher.wait(), within)
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[job_id]

    def _note_progress(self) -> None:
        self.accounts.note_progress()
        self.journal.changed(self._timekeeper.fact())
        self._commit()

    async def _keep_noting_progress(self) -> None:
        while True:
            await asyncio.sleep(_NOTE_PROGRESS_EVERY)
            self._note_progress()

    def _name_of(self, job_id: str) -> str | None:
        return record.name if (record := self.journal.jobs.get(job_id)) else None

    def set_drained(self, devices: list[str], drained: bool) -> None:
        kept = [device for device in self.machine.drained if device not in devices]
        self.machine.drained = kept + devices if drained else kept
        self.journal.changed(KeyValue(_DRAINED, self.machine.drained))
        self.loop.step([events.NodeChanged(self.machine.node())])

    def problems(self) -> list[str]:
        found = [self.machine.problem] if self.machine.problem else []
        found += [
            f"job {job_id} cannot be launched, and is being retried: {run.problem}"
            for job_id, run in self.runs.items()
            if run.problem
        ]
        found += overdrafts(self.machine, self.runs)
        found += self._timekeeper.problems()
        found += filter(None, (self.store_problem, self.loop.policy_file.problem))
        found += fleet_warnings(self.loop.engine.policy, self.loop.engine.capacity)
        return [*found, *self.overseer.problems()]

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._own_tasks.add(task)
        task.add_done_callback(self._own_tasks.discard)

    def _history(self, record: JobRecord) -> JobProgress:
        used = 0.0
        for run in self.journal.store.runs_of(record.id) if record.spec.max_devices else ():
            if run.ended_at is not None:
                resized = run.stopping and isinstance(run.stopping.reason, Resized)
                used = used + run.ended_at - run.started_at if resized else 0.0
        return replace(record.history, time_used=used)

    def _adopt(self, record: JobRecord) -> list[events.Event]:
        stored = self.journal.runs[record.id]
        cards = tuple(self.machine.slot_numbers(stored.devices))
        part = replace(stored.placement[0].task, devices=len(cards))
        adopted = events.Adopted(
            record.spec,
            (Binding(NODE, cards, part),),
            stored.started_at,
            self._history(record),
            stored.protected,
            stored.overdue,
            stored.stopping,
        )
        self.accounts.found(record, stored)
        run = Run(self.home, self.machine, record, stored)
        if ending := run.recorded_ending():
            run.close()
            return [adopted, *self._record_ending(record.id, run, ending)]
        self._follow(record.id, run)
        if stored.stopping and not isinstance(stored.stopping.reason, Cancelled):
            self._give_notice(run, stored.stopping)
        elif not stored.stopping and os.path.exists(run.files.notice):
            run.withdraw_notice()
        return [adopted]

    def _carry_out(self, decision: decisions.Decision) -> None:
        job_id, run = decision.job_id, self.runs.get(decision.job_id)
        action = decisions.ACTIONS[type(decision)]
        log.info("job %s: %s: %s", job_id, action, decision.reason.describe(self.clock.now()))
        if isinstance(decision, decisions.Start):
            record, stored = self.journal.jobs[job_id], self.journal.runs[job_id]
            self._follow(job_id, Run(self.home, self.machine, record, stored))
        elif run and isinstance(decision, decisions.GiveNotice):
            self._give_notice(run, events.Stopping(decision.reason, decision.deadline))
        elif run and isinstance(decision, decisions.MarkIdle) and decision.reason.stop_at:
            said = decision.reason.describe(self.clock.now())
            run.remark(
                f"{said}. To keep it: {self.overseer.driver_info.snooze_command.format(job_id)}"
            )
        elif run and isinstance(decision, decisions.CancelEviction):
            run.withdraw_notice()
        elif run and isinstance(decision, decisions.Stop):
            run.stop()

    def _give_notice(self, run: Run, stopping: events.Stopping) -> None:
        now = self.clock.now()
        left = show_duration(stopping.deadline - now)
        message = f"this job will be stopped in {left}: {stopping.reason.describe(now)}"
        run.give_notice(self.clock.to_wall(stopping.deadline), message)

    def _follow(self, job_id: str, run: Run) -> None:
        async def until_it_ends() -> None:
            ending = await run.ending(self.loop.engine.policy.retention.output)
            del self.runs[job_id]
            self.loop.step(self._record_ending(job_id, run, ending))

        self.runs[job_id] = run
        self._spawn(until_it_ends())

    def _record_ending(self, job_id: str, run: Run, ending: Ending) -> list[events.Event]:
        interrupted, job = ending.interrupted, self.journal.jobs[job_id]
        self._news_of_saving(job_id, run)
        stopping = self.journal.runs[job_id].stopping
        if ending.at_notice and not (stopping and isinstance(stopping.reason, Cancelled)):
            self.journal.saw(job_id, job.saving.with_outcome(ending.at_notice))
        if interrupted and stopping is None:
            # A job that kills its own supervisor, or the machine, must not do so for ever.
            runs = self.journal.store.runs_of(job_id)
            lost = sum(bool(each.interrupted) and each.stopping is None for each in runs)
            if lost >= _MOST_LOST_RUNS:
                interrupted, ending = False, ending._replace(exit_code=None)
        at = self._timekeeper.end_of(run.files)
        stored = self.journal.runs[job_id]
        self.journal.run_ended(job_id, at, ending.exit_code, interrupted)
        self.accounts.ended(job, stored)
        return [
            events.CheckpointStatsChanged(job_id, job.saving),
            events.RunEnded(job_id, interrupted),
        ]

    async def _read_reports(self) -> None:
        while True:
            await asyncio.sleep(_READ_REPORTS_EVERY)
            if news := [e for each in self.runs.items() for e in self._news_of_saving(*each)]:
                self.loop.step(news)

    def _news_of_saving(self, job_id: str, run: Run) -> list[events.Event]:
        saving, news = self.journal.jobs[job_id].saving, list[events.Event]()
        if saving.at_notice is NoticeOutcome.UNHANDLED and run.is_watching:
            saving = saving.with_outcome(None)  # That notice came before it was ready.
        if save := run.new_checkpoint():
            at = min(self.clock.from_wall(save.at), self.clock.now())
            saving = saving.with_save(at, save.took)
            news.append(events.Saved(job_id, at, save.since_notice))
        return [*self.journal.saw(job_id, saving), *news]

    async def _read_cards(self, nvml: Nvml) -> None:
        while True:
            await asyncio.sleep(_READ_CARDS_EVERY)
            before, runs = self.machine.node(), list(self.runs.values())
            reading = await nvml.read()
            self.machine.take(reading)
            node = self.machine.node()
            batch: list[events.Event] = [] if node == before else [events.NodeChanged(node)]
            if not reading.error:
                batch += self._outside_changes([*runs, *self.runs.values()])
                batch += self.accounts.measure(self.clock.now())
            if batch or self.runs:  # With no news too, so that what was measured grows stale.
                self.loop.step(batch)

    def _outside_changes(self, runs: list[Run]) -> list[events.Event]:
        supervisors: dict[int, set[int]] = {}
        for run in runs:
            for card in self.machine.slot_numbers(run.devices):
                supervisors.setdefault(card, set()).update(filter(None, [run.supervisor_pid]))
        return self.outside.changes(supervisors, self.loop.engine.policy, self.clock.now())
