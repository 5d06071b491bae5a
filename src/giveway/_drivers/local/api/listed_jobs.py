"""This module tells the dashboard of one machine's jobs, including those that the engine lacks."""

from collections.abc import Iterator
from itertools import count

from giveway._drivers.local.api.outside_use import current_reason
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.state.sweeps import SweepTasks
from giveway._model.job import Job
from giveway._model.reasons import AwaitingTasks
from giveway._model.status import checkpoint_status
from giveway._protocol.task_numbers import TaskNumbers, task_id
from giveway._service.job_source import WAITING, JobDetails, JobSource, ListedJob
from giveway._store.records import EndedJob, JobRecord, JobState, SweepRecord

_READ_AT_ONCE = 500
_MOST_DIGITS = 10


class LocalJobs(JobSource):
    """This adds the jobs that have ended, and the tasks that their sweeps have yet to create."""

    command_flag = ""

    def __init__(self, driver: LocalDriver) -> None:
        super().__init__(driver.loop.engine, driver.clock, driver.monitoring.driver_info.job_name)
        self._driver = driver
        self._journal = driver.journal

    def current(self) -> Iterator[ListedJob]:
        yield from super().current()
        for tasks in list(self._journal.sweeps.values()):
            record = tasks.record
            assert record.sweep
            if numbers := tasks.uncreated:
                reason = self._why_uncreated(tasks)
                since = record.spec.submitted_at
                yield _range(record.spec, record.name, numbers, WAITING, since, reason)
            yield from _cancelled_early(record.spec, record.name, record.sweep)

    def ended(self, since: float) -> Iterator[ListedJob]:
        for skipped in count(0, _READ_AT_ONCE):
            jobs = self._journal.store.latest_to_end(since, skipped, _READ_AT_ONCE)
            for job in jobs:
                if job.sweep:
                    yield from _cancelled_early(job.spec, job.name, job.sweep)
                else:
                    yield _listed(job, job.ended_at)
            if len(jobs) < _READ_AT_ONCE:
                return

    def find(self, job_id: str) -> JobDetails | None:
        details = super().find(job_id)
        record = self._journal.jobs.get(job_id) if details else self._look_up(job_id)
        if record is None:
            return details  # It is outside use, or nothing.
        if details is None:
            details = self._stored(record)
        elif details.job.state == WAITING and (view := self._engine.job(job_id)):
            now = self._clock.now()
            if reason := current_reason(self._driver, view.reason, now, record.spec.request):
                details.reason = reason["text"]
        details.is_held = bool(record.gate and record.gate.held_by and not record.ended_at)
        stats = record.progress.checkpoints
        details.checkpoints = checkpoint_status(record.spec.checkpointing, stats)
        return details

    def _look_up(self, job_id: str) -> JobRecord | None:
        sweep_id, _, number = job_id.partition(".")
        sweep = self._journal.find(sweep_id)
        if not number:
            return sweep
        is_number = number.isascii() and number.isdecimal() and len(number) < _MOST_DIGITS
        if sweep and sweep.sweep and is_number:
            is_task = int(number) in TaskNumbers.parse(sweep.sweep.numbers)
            return self._journal.look_up(job_id) if is_task else None
        return None

    def _stored(self, record: JobRecord) -> JobDetails:
        job = _listed(record, record.ended_at or record.spec.submitted_at)
        tasks = self._journal.sweeps.get(record.spec.sweep_id or "")
        if tasks and job.reason is None:
            job.reason = self._why_uncreated(tasks)
        if record.sweep:
            job.sweep = job.id
        return JobDetails(
            job=job, reason=job.reason or "", handle=job.id, time_limit=record.spec.time_limit
        )

    def _why_uncreated(self, tasks: SweepTasks) -> str:
        record = tasks.record
        assert record.sweep
        view = self._engine.job(record.id) if record.gate else None
        reason = view.reason if view else AwaitingTasks(record.id, record.sweep.at_once)
        return reason.describe(self._clock.now())


def _listed(record: JobRecord | EndedJob, since: float) -> ListedJob:
    job = record.spec
    return ListedJob(
        job.id,
        record.state.value,
        job.user,
        job.team,
        job.tier,
        job.request.gpus,
        job.submitted_at,
        since,
        record.name,
        job.sweep_id,
        reason=record.reason.describe(since) if record.reason else None,
    )


def _cancelled_early(job: Job, name: str | None, sweep: SweepRecord) -> Iterator[ListedJob]:
    for each in sweep.cancelled_early:
        numbers = TaskNumbers.parse(each.numbers)
        reason = each.reason.describe(each.at)
        yield _range(job, name, numbers, JobState.CANCELLED.value, each.at, reason)


def _range(
    sweep: Job, name: str | None, numbers: TaskNumbers, state: str, since: float, reason: str
) -> ListedJob:
    return ListedJob(
        task_id(sweep.id, numbers),
        state,
        sweep.user,
        sweep.team,
        sweep.tier,
        sweep.request.gpus,
        sweep.submitted_at,
        since,
        name,
        sweep.id,
        len(numbers),
        reason,
    )
