"""This module queues jobs that have ended again, for `giveway rerun` and `giveway resume`.

A repeated job keeps its id, so that its attempts stay together and what waited for it still can.
"""

from msgspec.structs import replace

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.changes import must_be_stored, must_have_room
from giveway._drivers.local.api.resource_request import explain_refusal
from giveway._drivers.local.api.targets import Target, find, whole
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.placeholders import named_checkpoint_folder
from giveway._drivers.local.state.sweeps import UNSUCCESSFUL, SweepTasks
from giveway._model import events
from giveway._model.gates import Gate
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Repeated
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.status import RepeatStatus
from giveway._protocol.task_numbers import TaskNumbers, task_id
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
        if target.record.spec.interactive:
            raise UserError(f"job {target.id} had a terminal. Start another with: giveway run -it")
        self._tasks = self._tasks_of(target)
        self._chosen = self._choose(target)
        self._records = self._records_of(self._chosen) if self._chosen else []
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
        self._driver.loop.step([*self._events, *self._journal.ended_dependencies(self._reopened)])
        must_be_stored(self._driver, f"job {chosen.id} is queued again")
        is_all = self._target.is_whole_sweep and len(chosen.numbers) == len(self._target.numbers)
        job_id = self._target.id if is_all else chosen.id
        return {"id": job_id, "count": len(chosen.numbers) or 1, "dependents": dependents}

    # Choosing and checking.

    def _tasks_of(self, target: Target) -> SweepTasks | None:
        sweep = self._journal.find(target.record.spec.sweep or "")
        return target.tasks or (self._journal.tasks_of(sweep) if sweep else None)

    def _choose(self, target: Target) -> Target | None:
        """Return what is to run again, or None if that is nothing and yet no mistake."""
        request = self._request
        states: list[str] = [*UNSUCCESSFUL]
        if request.only_failed:
            states = [JobState.FAILED]
        elif not request.from_checkpoint:
            states.append(JobState.DONE)
        chosen = target.within(states)
        if chosen or request.only_failed or target.state is JobState.WAITING:
            return chosen
        if target.has_ended:
            raise UserError(f"job {target.id} is done. To repeat it: giveway rerun {target.id}")
        if target.record.sweep:
            unfinished = " unfinished" if request.from_checkpoint else ""
            raise UserError(f"no task of {target.id} has ended{unfinished} so far.")
        raise UserError(
            f"job {target.id} has not ended. To stop it and queue it again: "
            f"giveway requeue {target.id}"
        )

    def _records_of(self, target: Target) -> list[JobRecord]:
        """Return the records to reopen. Tasks that never had one are left to their sweep."""
        tasks = target.tasks
        if tasks is None:
            return [target.record]
        made = target.numbers & tasks.made()
        must_have_room(self._journal, tasks.record.spec.user, len(made))
        job_ids = [task_id(tasks.record.id, number) for number in made]
        return sorted(self._journal.store.jobs_with_ids(job_ids), key=lambda task: task.task or 0)

    def _check(self, caller: User) -> None:
        """Refuse what a submission would be refused for, since the policy may have changed."""
        record = self._tasks.record if self._tasks else self._target.record
        must_have_room(self._journal, record.spec.user, 1)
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
        tier = tier_for(self._driver.loop.engine.policy, record.spec.team, record.spec.tier)
        limit = time_limit_for(tier, time_limit or record.launch["time_limit"])
        return replace(record.spec, time_limit=limit)

    def _failed_dependency(self, record: JobRecord) -> str | None:
        for job_id in record.launch.get("after", ()):
            awaited = self._journal.find(job_id)
            if awaited and awaited.state in UNSUCCESSFUL:
                return awaited.id
        return None

    # Reopening.

    def _reopen(
        self,
        tasks: SweepTasks | None,
        numbers: TaskNumbers,
        records: list[JobRecord],
        time_limit: float | None = None,
    ) -> None:
        journal = self._journal
        sweep_was_live = tasks is not None and tasks.record.ended_at is None
        if tasks:
            if not sweep_was_live:
                self._reset(tasks.record, None)
            tasks = journal.sweeps[tasks.record.id]
            if time_limit:  # Tasks can differ from their sweep only with records of their own.
                records = [*records, *map(tasks.new_task, numbers & tasks.dropped)]
            tasks.take_back(numbers)
            journal.mark_changed(tasks.record)
        for record in records:
            self._reset(record, time_limit)
        if tasks and sweep_was_live:
            self._events.append(events.SweepChanged(tasks.record.id, tasks.for_engine()))
        elif tasks:
            self._events.append(journal.submitted(tasks.record))
        self._events += map(journal.submitted, records)

    def _reset(self, record: JobRecord, time_limit: float | None) -> None:
        """Make a job that has ended live again."""
        now = self._driver.clock.now()
        launch = record.launch
        before = record.progress
        record.spec = self._spec_for(record, time_limit)
        record.state = JobState.WAITING
        record.ended_at = None
        record.exit_code = None
        record.progress = JobProgress(
            attempts=before.attempts, preemptions=before.preemptions, waiting_since=now
        )
        if self._request.from_checkpoint:
            record.progress = record.progress.with_checkpoints(before.checkpoints)
        elif before.attempts:
            launch["reruns"] = launch.get("reruns", 0) + 1
        launch["repeats"] = launch.get("repeats", 0) + 1
        launch["time_limit"] = time_limit or launch["time_limit"]
        launch.pop("snoozed_until", None)
        if record.environment is None:
            record.environment = self._request.environment
        record.gate = Gate(
            after=self._still_known(launch.get("after", ())),
            after_any=self._still_known(launch.get("after_any", ())),
            not_before=launch.get("begin") if launch.get("begin", 0) > now else None,
        )
        self._journal.make_live(record)
        self._journal.record_reason(record, "requeue", self._reason, now)
        self._reopened.append(record)

    def _still_known(self, job_ids: list[str]) -> tuple[str, ...]:
        return tuple(job_id for job_id in job_ids if self._journal.find(job_id))

    def _reopen_dependents(self, uid: int | None) -> list[str]:
        """Bring back the user's jobs that ended only because a reopened one had not succeeded."""
        live = {record.id for record in self._reopened}
        live |= {record.spec.sweep for record in self._reopened if record.spec.sweep}
        dependents = []
        # A job can wait only for earlier ones, so one pass in their order finds whole chains.
        for record in self._journal.store.jobs_whose_dependency_failed(uid):
            is_affected = record.id not in live and live.intersection(record.launch["after"])
            if is_affected and not self._failed_dependency(record):
                target = whole(self._journal, record).within([JobState.CANCELLED])
                if target and self._may_still_run(record):
                    self._reopen(target.tasks, target.numbers, self._records_of(target))
                    live.add(record.id)
                    dependents.append(record.id)
        return dependents

    def _may_still_run(self, record: JobRecord) -> bool:
        try:
            self._spec_for(record, None)
        except UserError as error:
            self.warnings.append(f"job {record.id}, which waited for it, stays ended: {error}")
            return False
        return not record.spec.interactive
