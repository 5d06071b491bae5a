"""This module queues jobs that have ended again, for `giveway rerun` and `giveway resume`.

A repeated job keeps its id, so that its attempts stay together and what waited for it still can.
"""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.refusals import raise_if_not_stored, raise_if_too_many_jobs
from giveway._drivers.local.api.resource_request import explain_refusal
from giveway._drivers.local.api.targets import Target, find
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.job_paths import named_checkpoint_folder
from giveway._drivers.local.state.sweeps import UNSUCCESSFUL, SweepTasks
from giveway._model import events
from giveway._model.gates import Gate
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import DependencyFailed, Repeated
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.dates import show_moment
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.repeats import nothing_to_repeat
from giveway._protocol.status import RepeatStatus
from giveway._protocol.task_numbers import TaskNumbers
from giveway._store.records import JobRecord, JobState


class Repetition:
    """A Repetition is one request to rerun or resume. Making it checks it, and changes nothing."""

    def __init__(self, driver: LocalDriver, caller: User, request: requests.Repeat) -> None:
        self._driver = driver
        self._journal = driver.journal
        self._request = request
        self._reason = Repeated(caller.name, request.from_checkpoint)
        self._events: list[events.Event] = []
        self._reopened: list[JobRecord] = []
        self.warnings: list[str] = []

        self._target = target = find(self._journal, request.job)
        caller.must_own(target.record, "run it again")
        if driver.store_problem:
            raise UserError(f"no job can be repeated now: {driver.store_problem}", TRY_AGAIN)
        if str(target.record.serial) in self._journal.expiring:
            raise UserError(f"job {target.id} is being removed, by the policy's retention.jobs.")
        if target.record.spec.interactive:
            raise UserError(f"job {target.id} had a terminal. Start another with: giveway run -it")
        self._tasks = self._tasks_of(target)
        self._chosen = self._choose(target)
        self._records = self._records_to_reopen(self._chosen) if self._chosen else []
        if self._chosen:
            self._check(caller)

    def named_checkpoint_folders(self) -> list[str]:
        return list(filter(None, map(named_checkpoint_folder, self._records)))

    def carry_out(self) -> RepeatStatus:
        chosen = self._chosen
        if chosen is None:
            return {"id": self._target.id, "count": 0, "dependents": []}
        self._reopen(self._tasks, chosen.numbers, self._records, self._request.time_limit)
        dependents = self._reopen_dependents(chosen.record.uid)
        self._close_gates_again()
        self._driver.loop.step([*self._events, *self._journal.ended_dependencies(self._reopened)])
        raise_if_not_stored(self._driver, f"job {chosen.id} is queued again")
        is_all = self._target.is_whole_sweep and len(chosen.numbers) == len(self._target.numbers)
        job_id = self._target.id if is_all else chosen.id
        return {"id": job_id, "count": len(chosen.numbers) or 1, "dependents": dependents}

    # Choosing and checking.

    def _tasks_of(self, target: Target) -> SweepTasks | None:
        sweep = self._journal.find(target.record.spec.sweep_id or "")
        return target.tasks or (self._journal.tasks_of(sweep) if sweep else None)

    def _choose(self, target: Target) -> Target | None:
        """Return what is to run again, or None if that is nothing and yet no mistake."""
        request = self._request
        states: list[str] = [*UNSUCCESSFUL]
        if request.only_failed:
            states = [JobState.FAILED]
        elif not request.from_checkpoint:
            states.append(JobState.DONE)
        chosen = target.in_states(states)
        if chosen or request.only_failed or target.state is JobState.WAITING:
            return chosen
        raise nothing_to_repeat(
            target.id,
            has_ended=target.has_ended,
            is_group=bool(target.group),
            is_resume=request.from_checkpoint,
        )

    def _records_to_reopen(self, chosen: Target) -> list[JobRecord]:
        """Tasks that were cancelled early need records only if they are to differ from the rest."""
        tasks = chosen.tasks
        if tasks is None:
            return [chosen.record]
        differs = self._request.time_limit and not self._target.is_whole_sweep
        numbers = chosen.numbers if differs else chosen.numbers & tasks.created()
        raise_if_too_many_jobs(self._journal, tasks.record.spec.user, len(numbers))
        return [
            *self._stored_tasks(tasks, numbers),
            *map(tasks.new_record, numbers - tasks.created()),
        ]

    def _stored_tasks(self, tasks: SweepTasks, numbers: TaskNumbers) -> list[JobRecord]:
        records = self._journal.store.jobs_with_ids(tasks.ids(numbers, JobState))
        return sorted(records, key=lambda task: task.task or 0)

    def _check(self, caller: User) -> None:
        """Refuse what a submission would be refused for, since the policy may have changed."""
        record = self._tasks.record if self._tasks else self._target.record
        raise_if_too_many_jobs(self._journal, record.spec.user, len(self._records))
        if not caller.is_admin:
            caller.choose_team(self._driver.loop.engine.policy, record.spec.team)
        for each in [record, *self._records]:
            self._spec_for(each, self._request.time_limit)
        if reason := self._driver.loop.engine.why_never(record.spec):
            raise UserError(explain_refusal(reason, record.spec.request, self._driver.machine))
        if record.ended_at is not None and (failed := self._failed_dependency(record)):
            raise UserError(
                f"job {record.id} is to run after job {failed}, which did not succeed. "
                "Rerun or resume that, and this one comes back with it."
            )
        if record.environment is None:
            if caller.uid != record.uid:
                message = f"job {record.id} has no environment, so only its owner may repeat it."
                raise UserError(message, NOT_ALLOWED)
            self.warnings.append(
                f"job {record.id} ended under a version that kept no environment, so it gets "
                "your present one."
            )

    def _spec_for(self, record: JobRecord, time_limit: float | None) -> Job:
        job = _before_promotion(record)
        tier = tier_for(self._driver.loop.engine.policy, job.team, job.tier)
        limit = time_limit_for(tier, time_limit or record.launch["time_limit"])
        return replace(job, time_limit=limit)

    def _failed_dependency(self, record: JobRecord) -> str | None:
        for job_id in record.launch.get("after", ()):
            awaited = self._journal.look_up(job_id)
            if awaited and awaited.state in UNSUCCESSFUL:
                return awaited.id
        return None

    # Reopening. Nothing is refused from here on.

    def _reopen(
        self,
        tasks: SweepTasks | None,
        numbers: TaskNumbers,
        records: list[JobRecord],
        time_limit: float | None,
        *,
        keeps_holds: bool = False,
    ) -> None:
        """Make a job live again, or some tasks of a sweep, of which `records` are the created."""
        journal = self._journal
        sweep_was_live = tasks is not None and tasks.record.ended_at is None
        if tasks:
            sweep = tasks.record
            if not sweep_was_live:
                self._reset(sweep, keeps_holds)
            tasks = journal.sweeps[sweep.id]
            tasks.uncancel(numbers)
            journal.mark_changed(sweep)
            if time_limit and self._target.is_whole_sweep:
                self._set_time_limit(sweep, time_limit)
        for record in records:
            self._set_time_limit(record, time_limit)
            self._reset(record, keeps_holds)
        if tasks and sweep_was_live:
            spec = tasks.record.spec
            self._events.append(events.JobUpdated(spec.id, spec.tier, spec.time_limit))
            self._events.append(events.SweepChanged(spec.id, tasks.for_engine()))
        elif tasks:
            self._events.append(journal.submitted(tasks.record))
        self._events += map(journal.submitted, records)

    def _set_time_limit(self, record: JobRecord, time_limit: float | None) -> None:
        record.spec = self._spec_for(record, time_limit)
        record.launch.pop("promoted_from", None)
        record.launch["time_limit"] = time_limit or record.launch["time_limit"]

    def _reset(self, record: JobRecord, keeps_hold: bool) -> None:
        """Make one record that has ended live again."""
        now = self._driver.clock.now()
        launch = record.launch
        before = record.progress
        record.state = JobState.WAITING
        record.ended_at = None
        record.exit_code = None
        if record.sweep:
            record.sweep.started_at = None
        record.progress = JobProgress(
            attempts=before.attempts, preemptions=before.preemptions, waiting_since=now
        )
        if self._request.from_checkpoint:
            record.progress = record.progress.with_checkpoints(before.checkpoints)
        elif before.attempts:
            launch["checkpoint_generation"] = launch.get("checkpoint_generation", 0) + 1
        launch["times_reopened"] = launch.get("times_reopened", 0) + 1
        launch["attempts_when_reopened"] = before.attempts
        launch.pop("snoozed_until", None)
        self._drop_useless_deadline(record)
        if record.environment is None:
            record.environment = self._request.environment
        # It has a gate even if that is open, since passing one makes it a newcomer to the queue.
        record.gate = Gate(
            after=tuple(filter(self._journal.look_up, launch.get("after", ()))),
            after_any=tuple(filter(self._journal.look_up, launch.get("after_any", ()))),
            not_before=launch.get("begin") if launch.get("begin", 0) > now else None,
            held_by=record.gate.held_by if record.gate and keeps_hold else None,
        )
        self._journal.make_live(record)
        self._journal.record_reason(record, "requeue", self._reason, now)
        self._reopened.append(record)

    def _drop_useless_deadline(self, record: JobRecord) -> None:
        job = record.spec
        if job.deadline is None or (job.deadline > time.time() and job.time_limit):
            return
        record.spec = replace(job, deadline=None, escalate_to=None)
        why = "has passed" if job.time_limit else "needs a time limit"
        warning = (
            f"the deadline of job {job.sweep_id or job.id}, {show_moment(job.deadline)}, {why}, "
            "so it is dropped. 'giveway update --deadline' sets another."
        )
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _live_among(self, job_ids: Iterable[str]) -> tuple[str, ...]:
        found = filter(None, map(self._journal.look_up, job_ids))
        return tuple(record.id for record in found if record.ended_at is None)

    def _reopen_dependents(self, uid: int | None) -> list[str]:
        """Bring back the user's jobs that ended only because a reopened one had not succeeded."""
        dependents = []
        # A job can wait only for earlier ones, so one pass in their order finds whole chains.
        for record in self._journal.store.jobs_whose_dependency_failed(uid):
            is_gone = record.id in self._journal.expiring or record.spec.interactive
            if is_gone or record.id in self._journal.jobs:
                continue
            if self._live_among(record.launch["after"]) and not self._failed_dependency(record):
                dependents += [record.id] if self._reopen_dependent(record) else []
        return dependents

    def _reopen_dependent(self, record: JobRecord) -> bool:
        tasks = self._journal.tasks_of(record) if record.sweep else None
        records = [record]
        numbers = TaskNumbers()
        if tasks:  # Those of its tasks that the user cancelled stay so.
            cancelled = self._stored_tasks(tasks, tasks.created([JobState.CANCELLED]))
            records = [task for task in cancelled if isinstance(task.reason, DependencyFailed)]
            numbers = tasks.cancelled_early_by_a_dependency
        try:
            raise_if_too_many_jobs(self._journal, record.spec.user, len(records))
            for each in [record, *records]:
                self._spec_for(each, None)
        except UserError as error:
            self.warnings.append(f"job {record.id}, which waited for it, stays ended: {error}")
            return False
        self._reopen(tasks, numbers, records, None, keeps_holds=True)
        return True

    def _close_gates_again(self) -> None:
        """Have the jobs that are yet to start wait for the reopened ones, if they once did."""
        for record in self._journal.jobs.values():
            launch = record.launch
            if not (("after" in launch or "after_any" in launch) and self._is_yet_to_start(record)):
                continue
            gate = record.gate or Gate()
            after = self._live_among(launch.get("after", ()))
            after_any = self._live_among(launch.get("after_any", ()))
            if not set(gate.awaited).issuperset(after + after_any):
                record.gate = replace(gate, after=after, after_any=after_any)
                self._journal.mark_changed(record)
                self._events.append(events.GateChanged(record.id, record.gate))

    def _is_yet_to_start(self, record: JobRecord) -> bool:
        if record.sweep:
            tasks = self._journal.sweeps[record.id]
            has_begun = tasks.created() - tasks.created([JobState.WAITING, JobState.CANCELLED])
            return bool(record.gate and record.gate.awaited) or not has_begun
        earlier_attempts: int = record.launch.get("attempts_when_reopened", 0)
        return record.progress.attempts == earlier_attempts


def _before_promotion(record: JobRecord) -> Job:
    """A job that runs again has to come near its deadline again, to be promoted."""
    job = record.spec
    if record.promoted_from is None:
        return job
    escalate_to = (job.escalate_to or job.tier) if job.deadline else None
    return replace(job, tier=record.promoted_from, escalate_to=escalate_to)
