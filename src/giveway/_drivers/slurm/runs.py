"""This module records each run of a GPU job in the ledger.

Polls show the runs that are under way. sacct has the rest: those that came and went between two
polls or while no server ran, and how a requeued run ended. Both name a run by the same key, so
the ledger counts each second once.
"""

import asyncio
import logging
import time
from collections import deque
from functools import partial

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import Poll
from giveway._drivers.slurm.translate import key_of, ledger_key, tier_of
from giveway._model.job import Checkpointing
from giveway._model.reasons import Exited, Reason, Reclaimed, RunLost, TimeLimitReached
from giveway._policy.slurm import team_of_job
from giveway._protocol.errors import UserError
from giveway._service.metering.ledger_writer import LedgerWriter
from giveway._service.worker_thread import WorkerThread
from giveway._slurm import runs
from giveway._slurm.cluster import Cluster
from giveway._slurm.jobs import Job
from giveway._sources.slurm.gpus import sizes_of
from giveway._store.ledger import reading, writing
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import RECORDED_UNTIL, UNSEEN, Batch, Ending, Run

log = logging.getLogger(__name__)

_RECORDS_ARRIVE_WITHIN = 600.0
"""The controller keeps records while slurmdbd is down, and needs a while to hand them over."""
_CLOCKS_DIFFER_BY = 60.0
_LOOK_AT_WRITER_EVERY = 0.05
_LONGEST_QUERY = 6 * 3600.0
_MOST_PREEMPTIONS_KEPT = 10_000
_ENDINGS = {
    "PREEMPTED": Ending("preempted", "Slurm preempted it"),
    "CANCELLED": Ending("cancelled", "it was cancelled"),
    "REQUEUED": Ending("requeued", "it was requeued"),
    "RESIZING": Ending("resized", "it was resized"),
}
_ENDS_OF_A_RECLAIM = ("REQUEUED", "CANCELLED", "FAILED")
"""A script that acts on its notice, and may not be requeued, exits with an error."""
_NOT_YET_KNOWN = Ending(UNSEEN, "it was gone at the next poll")

_Record = Job | runs.Run


class RunRecorder:
    """This tells the meter of the runs in each poll, and of those in Slurm's accounts."""

    def __init__(self, driver: SlurmDriver, writer: LedgerWriter, source: str) -> None:
        self._driver = driver
        self._writer = writer
        self._meter = writer.meter
        self._meter.seen_until = 0
        self._source = source
        self._began = driver.clock.now()
        self._open: dict[str, tuple[Job, str]] = {}
        """Each run that the meter has open, with its tier, by its key."""
        self._listed_as_ended: set[str] = set()
        self._recalled: set[str] = set()
        """The keys of the runs in sacct's last answer."""
        self._preempted: dict[str, None] = {}
        """The keys of the latest runs that a poll has seen in the grace of a preemption."""
        self._marked: float | None = None
        """The time that this server has last stored under RECORDED_UNTIL."""
        self.problem: str | None = None

    def take_poll(self, poll: Poll) -> None:
        policy = self._driver.engine.policy
        was_open = self._open
        self._open = {}
        for job in poll.running.values():
            key = ledger_key(self._source, job)
            tier = tier_of(policy, job.qos, job.partition)
            before = was_open.pop(key, None)
            self._open[key] = job, tier
            if job.preempt_time:
                self._note_preemption(job)
            if before is None and key not in self._recalled:
                self._meter.began(self._run_of(job))
            elif before and (before[0].time_limit, before[1]) != (job.time_limit, tier):
                self._meter.changed(key, poll.at, tier, job.time_limit, None)
        for key, (job, _) in was_open.items():
            self._end(key, job, poll.others.get(job.id))
        # On a cluster with no accounts, this is the only word of a short job.
        ended = {key_of(job): job for job in poll.others.values() if job.has_ended}
        self._recall([job for key, job in ended.items() if key not in self._listed_as_ended])
        self._listed_as_ended = set(ended)
        self._meter.seen_until = poll.at

    def _note_preemption(self, job: Job) -> None:
        """A job that saves and requeues itself is only REQUEUED in the accounts."""
        self._preempted[key_of(job)] = None
        if len(self._preempted) > _MOST_PREEMPTIONS_KEPT:
            del self._preempted[next(iter(self._preempted))]

    def _end(self, key: str, before: Job, after: Job | None) -> None:
        """Stop counting a run. The ledger lets a later record complete one that ends unseen."""
        at = self._meter.seen_until
        if after and key_of(after) == key_of(before) and after.has_ended:
            at = after.end or at
            self._meter.ended(key, at, self._ending(after, at))
        else:
            self._meter.ended(key, at, _NOT_YET_KNOWN)

    def _recall(self, records: list[Job] | list[runs.Run]) -> None:
        self._meter.recalled(
            (self._run_of(record), record.end, self._ending(record, record.end))
            for record in records
            if record.start and record.end and record.tres.gpus
        )

    def _ending(self, record: _Record, at: float) -> Ending:
        notice = self._driver.state.stored.notices.get(key_of(record))
        reason: Reason
        # A script that has had the signal may requeue itself, even if the notice is withdrawn.
        stops = ("REQUEUED",) if notice and notice.is_withdrawn else _ENDS_OF_A_RECLAIM
        if notice and at <= notice.lapses_at and record.state in stops:
            reason = Reclaimed(notice.idle_for)
            return Ending(reason.kind, reason.describe(at), idle=notice.idle_for)
        was_preempted = record.state == "REQUEUED" and key_of(record) in self._preempted
        if ending := _ENDINGS.get("PREEMPTED" if was_preempted else record.state):
            return ending
        if record.state in ("TIMEOUT", "DEADLINE"):
            reason = TimeLimitReached(record.time_limit or at - (record.start or at))
        elif record.state in ("NODE_FAIL", "BOOT_FAIL"):
            reason = RunLost()
        else:
            reason = Exited(record.exit_code, record.signal or None)
        return Ending(reason.kind, reason.describe(at))

    def _run_of(self, record: _Record) -> Run:
        policy = self._driver.engine.policy
        started_at = record.start or 0
        sweep, is_task, _ = record.id.partition("_")
        return Run(
            key=ledger_key(self._source, record),
            job=record.id,
            kin=record.id,
            team=team_of_job(policy, record.account, record.user),
            user=record.user,
            tier=tier_of(policy, record.qos, record.partition),
            gpus=dict(sizes_of({self._model_of(record): record.tres.gpus})),
            node=record.nodelist,
            attempt=record.restarts + 1 if isinstance(record, Job) else 1,
            checkpoint=str(Checkpointing()),
            submitted_at=record.submit or started_at,
            waited=max(0.0, started_at - (record.eligible or record.submit or started_at)),
            started_at=started_at,
            sweep=sweep if is_task else None,
            name=record.name,
            time_limit=record.time_limit,
            serving="+" in record.id,  # The driver spares a heterogeneous job in that way.
        )

    def _model_of(self, record: _Record) -> str:
        """Return "" for GPUs of several models, whose number of each is not known."""
        models = set(record.tres.models)
        if not models:
            nodes = filter(None, map(self._driver.nodes.get, record.nodes))
            models = {device.model for node in nodes for device in node.devices}
        return models.pop() if len(models) == 1 else ""

    # Slurm's accounts.

    async def follow_accounts(self, cluster: Cluster, interval: float) -> None:
        """Read the runs that have ended since the ledger last had them all, until cancelled."""
        worker = WorkerThread("sacct")
        answers: deque[float] = deque()
        """The ends of the periods that have been read. All runs before the first are recorded."""
        while self._writer.written_at is None:  # The writer's first batch must be its own.
            await asyncio.sleep(_LOOK_AT_WRITER_EVERY)
        while True:
            if not self._writer.problem:  # Or the meter could overflow.
                try:
                    if await self._read_accounts(cluster, worker, answers):
                        continue
                    self.problem = None
                except UserError as error:
                    problem = f"the ledger lacks short and requeued runs until sacct works: {error}"
                    if problem != self.problem:
                        log.warning("%s", problem)
                    self.problem = problem
            await asyncio.sleep(interval)

    async def _read_accounts(
        self, cluster: Cluster, worker: WorkerThread, answers: deque[float]
    ) -> bool:
        """Say whether there is more to read at once."""
        if not answers:
            answers.append(await self._writer.ask(self._recorded_until))
        now = time.time()
        since = answers[0] - _CLOCKS_DIFFER_BY
        is_behind = now - answers[-1] > _LONGEST_QUERY
        if is_behind:
            since = max(since, answers[-1] - _RECORDS_ARRIVE_WITHIN - _CLOCKS_DIFFER_BY)
        until = answers[-1] + _LONGEST_QUERY if is_behind else now
        ended = await worker.call(partial(cluster.ended_runs, since, until))
        found = {ledger_key(self._source, run): run for run in ended if run.tres.gpus}
        self._recall([run for key, run in found.items() if key not in self._recalled])
        self._recalled = set(found)
        await self._writer.write(everything=False)
        if self._writer.problem:
            return False
        answers.append(until)
        while len(answers) > 1 and answers[1] <= now - _RECORDS_ARRIVE_WITHIN:
            answers.popleft()
        if answers[0] != self._marked:
            mark = Batch(self._source, self._began, key_values={self._mark_name: answers[0]})
            await self._writer.ask(partial(writing.write, batch=mark))
            self._marked = answers[0]
        return is_behind

    @property
    def _mark_name(self) -> str:
        return RECORDED_UNTIL + self._source

    def _recorded_until(self, ledger: Ledger) -> float:
        """A ledger counts nothing from before its first server began."""
        marked = reading.get_value(ledger, self._mark_name)
        return float(marked or reading.beginnings(ledger).get(self._source, self._began))
