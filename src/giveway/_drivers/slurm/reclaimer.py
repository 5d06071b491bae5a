"""This module carries out the engine's decisions on idle jobs. Nothing else changes Slurm.

Slurm has no conditional change, so each command follows a fresh look at its job. If anything is
in doubt, the job runs on, and a new warning begins. No command leaves a job held.

Servers that share nothing but the cluster settle who acts through the job's comment: each writes
its name there unless another has, waits, and acts only if its name has stayed.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import Poll
from giveway._drivers.slurm.state import Notice
from giveway._drivers.slurm.translate import RunningJob, key_of
from giveway._engine import Phase
from giveway._model.decisions import ACTIONS, CancelEviction, Decision, GiveNotice, MarkIdle, Stop
from giveway._model.reasons import Reclaimed
from giveway._protocol.status import DecisionStatus
from giveway._protocol.units import show_duration
from giveway._service.monitoring import Monitoring
from giveway._service.reports import reason_report
from giveway._service.worker_thread import WorkerThread
from giveway._slurm import marks
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError
from giveway._slurm.jobs import Job
from giveway._slurm.notice import notice_command, requeue_command, script_notice_command

log = logging.getLogger(__name__)

SNOOZE_COMMAND = "giveway snooze --slurm {}"

_MARK_SETTLES_IN = 1.0
_OTHER_SERVER_ACTS_WITHIN = 300.0
"""Beyond the longest grace."""
_NOTICES_KEPT_FOR = 30 * 86400
_MOST_JOBS_WITH_DECISIONS = 1000
_MOST_DECISIONS_OF_A_JOB = 10
_PROBLEM_SHOWN_FOR = 3600.0


class _LeftAlone(Exception):
    """The job is not to be touched after all. The message says why."""


class _RunIsOver(_LeftAlone):
    """The run has ended, or has been suspended."""


class Reclaimer:
    """The Reclaimer does one thing at a time for each job, in the order of the decisions."""

    def __init__(
        self,
        driver: SlurmDriver,
        monitoring: Monitoring,
        cluster: Cluster | None,
        server_name: str,
        *,
        may_notify: bool,
    ) -> None:
        """In shadow mode it gets no `cluster`, and only says what it would do."""
        self._driver = driver
        self._monitoring = monitoring
        self._cluster = cluster
        self._name = server_name
        self._may_notify = may_notify
        self._notices = driver.state.stored.notices
        self._worker = WorkerThread("reclaim")
        self._work: asyncio.Queue[tuple[Job, Callable[[], Awaitable[None]]]] = asyncio.Queue()
        self._last_task: dict[str, asyncio.Task[None]] = {}
        self._warned: dict[str, str] = {}
        """By a job's id, the key of the run whose owner has had this server's latest warning."""
        self._failure: tuple[float, str] = (0, "")
        self.decisions: dict[str, list[DecisionStatus]] = {}
        """The latest that have been carried out, by the job's id."""
        self.on_pretended_reclaim: Callable[[str, str, float], None] = lambda job_id, why, at: None
        """In shadow mode, this hears of each job that would be stopped, and when."""

    @property
    def problem(self) -> str | None:
        at, text = self._failure
        return text if self._driver.clock.now() < at + _PROBLEM_SHOWN_FOR else None

    def on_decision(self, decision: Decision, job: RunningJob) -> None:
        if self._cluster is None:
            self._only_log(decision, job)
        elif isinstance(decision, MarkIdle):
            self._do(job.record, partial(self._warn, decision, job))
        elif isinstance(decision, GiveNotice):
            self._do(job.record, partial(self._give_notice, decision, job))
        elif isinstance(decision, CancelEviction):
            self._do(job.record, partial(self._withdraw, decision, job))
        elif isinstance(decision, Stop):
            self._do(job.record, partial(self._stop, decision, job))

    def take_poll(self, poll: Poll) -> None:
        if self._cluster is None:
            return
        self._review_notices(poll)
        for job in poll.running.values():
            is_ours = (mark := marks.reclaim_in(job.comment)) and mark.server == self._name
            if is_ours and job.id not in self._last_task and not self._may_be_stopped(job):
                self._do(job, partial(self._remove_mark, job))
        for job_id in self._warned.keys() - poll.running.keys():
            del self._warned[job_id]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                job, work = await self._work.get()
                before = self._last_task.get(job.id)
                self._last_task[job.id] = tasks.create_task(self._after(before, job, work))

    async def has_finished(self) -> None:
        """Wait until all that has been decided is carried out."""
        await self._work.join()

    def _do(self, job: Job, work: Callable[[], Awaitable[None]]) -> None:
        self._work.put_nowait((job, work))

    async def _after(
        self, before: asyncio.Task[None] | None, job: Job, work: Callable[[], Awaitable[None]]
    ) -> None:
        if before:
            await before
        try:
            await work()
        except _LeftAlone as cause:
            log.info("job %s is left alone: %s", job.id, cause)
            self._give_up(job)
        except SlurmError as error:
            self._failure = self._driver.clock.now(), f"job {job.id} was left as it is: {error}"
            log.warning("%s", self._failure[1])
            self._give_up(job)
        if self._last_task[job.id] is asyncio.current_task():
            del self._last_task[job.id]
        self._work.task_done()

    def _give_up(self, job: Job) -> None:
        if notice := self._notices.get(key_of(job)):
            notice.is_withdrawn = True
            self._driver.state.save()
        if self._is_stopping(job):
            self._driver.let_run_on(job)

    # The decisions.

    async def _warn(self, decision: MarkIdle, job: RunningJob) -> None:
        record = job.record
        stop_at = decision.reason.stop_at
        self._warned.pop(record.id, None)
        if stop_at:
            await self._claim(record, stop_at)
            self._warned[record.id] = key_of(record)
        self._record(decision, job)
        text = decision.reason.describe(self._driver.clock.now())
        if stop_at:
            text += f". To keep it: {SNOOZE_COMMAND.format(record.id)}"
        await self._notify(record, text)

    async def _give_notice(self, decision: GiveNotice, job: RunningJob) -> None:
        record = job.record
        clock = self._driver.clock
        grace = max(0.0, decision.deadline - clock.now())
        if self._warned.pop(record.id, None) != key_of(record):
            raise _LeftAlone("its owner has had no warning from this server")
        await self._claim(record, clock.now())
        record = await self._still_to_be_stopped(job)
        assert isinstance(decision.reason, Reclaimed)
        # A script may requeue itself on the signal, so the next server must know of it.
        deadline = clock.now() + grace
        self._notices[key_of(record)] = Notice(
            record.id, record.restarts, deadline, decision.reason.idle_for, self._is_last(record)
        )
        if not self._driver.state.save():
            raise _LeftAlone("the notice cannot be stored")
        await self._run(notice_command(record.id))
        if record.is_batch:
            with contextlib.suppress(SlurmError):  # It may have acted on the first signal.
                await self._run(script_notice_command(record.id))
        self._record(GiveNotice(decision.job_id, decision.reason, clock.now() + grace), job)
        why = decision.reason.describe(clock.now())
        await self._notify(
            record, f"it will be {self._fate(record)} in {show_duration(grace)}: {why}"
        )

    async def _withdraw(self, decision: CancelEviction, job: RunningJob) -> None:
        if (notice := self._notices.get(key_of(job.record))) and not notice.is_withdrawn:
            notice.is_withdrawn = True
            self._driver.state.save()
            log.info("job %s runs on, since it is no longer to be reclaimed", job.job.id)
            self._record(decision, job)
            await self._notify(job.record, "it will not be stopped after all")

    async def _stop(self, decision: Stop, job: RunningJob) -> None:
        notice = self._notices.get(key_of(job.record))
        if notice is None or notice.is_withdrawn:
            raise _LeftAlone("it has had no notice")
        # The signal went out a little after the engine's grace began.
        await asyncio.sleep(notice.deadline - self._driver.clock.now())
        try:
            record = await self._still_to_be_stopped(job)
        except _RunIsOver:
            # It may have requeued itself, and the notice still says what follows then.
            self._driver.let_run_on(job.record)
            return
        is_last = notice.is_last or self._is_last(record)
        await self._run(["scancel", record.id] if is_last else requeue_command(record.id))
        log.warning("job %s has been %s", record.id, "cancelled" if is_last else "requeued")
        self._record(decision, job)

    def _only_log(self, decision: Decision, job: RunningJob) -> None:
        record = job.record
        why = decision.reason.describe(self._driver.clock.now())
        whose = f"job {record.id} of {record.user}, team {job.job.team}"
        if isinstance(decision, MarkIdle) and not job.job.serving:
            log.info("would warn the owner of %s: %s", whose, why)
        elif isinstance(decision, GiveNotice):
            log.info("would give notice to %s, and have it %s: %s", whose, self._fate(record), why)
            self.on_pretended_reclaim(record.id, why, decision.deadline)
            self._driver.let_run_on(record, for_good=True)

    def _record(self, decision: Decision, job: RunningJob) -> None:
        now = self._driver.clock.now()
        self._monitoring.record_decision(decision, job.job, now)
        made: DecisionStatus = {
            "at": now,
            "action": ACTIONS[type(decision)],
            "reason": reason_report(decision.reason, now),
        }
        earlier = self.decisions.pop(job.job.id, [])
        self.decisions[job.job.id] = [*earlier, made][-_MOST_DECISIONS_OF_A_JOB:]
        if len(self.decisions) > _MOST_JOBS_WITH_DECISIONS:
            del self.decisions[next(iter(self.decisions))]

    # Requeueing.

    def _is_last(self, job: Job) -> bool:
        requeues = sum(
            notice.job_id == job.id and notice.restarts < job.restarts
            for notice in self._notices.values()
        )
        may_come_back = job.is_batch and job.may_requeue
        return not may_come_back or requeues >= self._driver.engine.policy.idle.requeues

    def _fate(self, job: Job) -> str:
        return "cancelled" if self._is_last(job) else "requeued"

    def _review_notices(self, poll: Poll) -> None:
        """Forget the notices that came to nothing, and end a job that came back from its last."""
        for key, notice in list(self._notices.items()):
            job = poll.running.get(notice.job_id) or poll.others.get(notice.job_id)
            if poll.at <= notice.lapses_at:
                has_come_back = job and job.restarts == notice.restarts + 1 and not job.has_ended
                if job and has_come_back and notice.is_last and not notice.is_withdrawn:
                    self._do(job, partial(self._cancel_after_last_notice, job, notice))
            else:
                runs_on = job and job.id in poll.running and key_of(job) == key
                if runs_on or (job is None and poll.at > notice.lapses_at + _NOTICES_KEPT_FOR):
                    del self._notices[key]

    async def _cancel_after_last_notice(self, job: Job, notice: Notice) -> None:
        found = await self._look_up(job)
        if found is None or found.has_ended or found.restarts != job.restarts:
            return
        if notice.is_withdrawn or marks.snoozed_until(found.comment) > notice.deadline:
            return
        await self._run(["scancel", job.id])
        notice.is_withdrawn = True  # It has had its effect.
        self._driver.state.save()
        log.warning("job %s has been cancelled, since it was requeued at its last notice", job.id)

    # Looking before acting.

    async def _look_up(self, job: Job) -> Job | None:
        assert self._cluster
        found = await self._worker.call(partial(self._cluster.jobs, [job.id]))
        return next((each for each in found if each.raw_id == job.raw_id), None)

    async def _same_run(self, job: Job) -> Job:
        found = await self._look_up(job)
        if found is None or key_of(found) != key_of(job) or found.state != "RUNNING":
            raise _RunIsOver("that run is no longer under way")
        return found

    async def _still_to_be_stopped(self, job: RunningJob) -> Job:
        """Return the job as it is now, if it is the same run and the cause still holds."""
        was = job.record
        record = await self._same_run(was)
        if (record.qos, record.account, record.partition) != (was.qos, was.account, was.partition):
            raise _LeftAlone("its QOS, account or partition has changed")
        # The engine says how long snoozes can keep a job, so it is told of this one first.
        self._driver.take_record(record)
        if self._driver.problem or not (self._is_stopping(was) and self._may_be_stopped(was)):
            raise _LeftAlone("it has been snoozed, or is no longer known to be idle")
        return record

    def _may_be_stopped(self, job: Job) -> bool:
        view = self._driver.engine.job(job.id)
        return bool(view and view.idle and view.idle.stop_at)

    def _is_stopping(self, job: Job) -> bool:
        view = self._driver.engine.job(job.id)
        return view is not None and view.phase is not Phase.RUNNING

    # The mark in the job's comment.

    async def _claim(self, job: Job, stop_at: float) -> None:
        """Mark a job as this server's to reclaim. Raises _LeftAlone if it is another's."""
        comment = await self._unclaimed_comment(job)
        ours = marks.Reclaim(math.ceil(stop_at), self._name)
        await self._run(marks.comment_command(job.id, marks.with_reclaim(comment, ours)))
        await asyncio.sleep(_MARK_SETTLES_IN)
        await self._unclaimed_comment(job)

    async def _unclaimed_comment(self, job: Job) -> str:
        """A mark lapses, since its server may have died. One from the far future is no server's."""
        comment = (await self._same_run(job)).comment
        mark = marks.reclaim_in(comment)
        if mark and mark.server != self._name:
            policy = self._driver.engine.policy
            time_to_act = policy.preemption.longest_grace + _OTHER_SERVER_ACTS_WITHIN
            ahead = mark.at - self._driver.clock.now()
            if -time_to_act < ahead < policy.idle.warning + time_to_act:
                raise _LeftAlone("another server is reclaiming it")
        return comment

    async def _remove_mark(self, job: Job) -> None:
        found = await self._look_up(job)
        mark = marks.reclaim_in(found.comment) if found else None
        if found and mark and mark.server == self._name and not found.has_ended:
            await self._run(marks.comment_command(job.id, marks.with_reclaim(found.comment, None)))

    # Commands.

    async def _notify(self, job: Job, text: str) -> None:
        """Print a line in the job's output. A job that has just gone needs none."""
        if self._may_notify:
            try:
                await self._run(
                    ["scontrol", "notify", job.raw_id, f"giveway: job {job.id}: {text}"]
                )
            except SlurmError as error:
                log.info("job %s was not told in its output: %s", job.id, error)

    async def _run(self, words: list[str]) -> None:
        assert self._cluster
        await self._worker.call(partial(self._cluster.commands.run, *words))
