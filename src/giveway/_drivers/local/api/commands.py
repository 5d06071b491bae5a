"""This module checks and applies the requests that change something."""

import os
import re

from msgspec.structs import replace

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.resource_request import (
    build_request,
    explain_refusal,
    max_devices_of,
    sharing_warning,
    visibility_warnings,
    without_sharing,
)
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.users import User
from giveway._drivers.local.host.visibility import Visibility
from giveway._drivers.local.runs.launchers import check_command
from giveway._model import events
from giveway._model.job import Checkpointing, Job
from giveway._model.progress import JobProgress
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.errors import TRY_AGAIN, UserError
from giveway._protocol.home import Home
from giveway._protocol.units import show_duration
from giveway._store.job_store import StoreError
from giveway._store.records import JobRecord
from giveway._supervisor.surroundings import Surroundings

_MAX_JOBS_PER_USER = 50_000


class Commands:
    """These are the operations on jobs and GPUs. Each has taken effect by the time it returns."""

    def __init__(self, driver: LocalDriver) -> None:
        self._driver = driver
        self._journal = driver.journal
        self._loop = driver.loop
        # Folders can outlast their database, and a new job must never inherit one.
        self._last_serial = max(self._journal.store.last_serial(), _last_job_folder(driver.home))

    def find(self, job_id: str) -> JobRecord:
        """Return a job, or raise an error that says why there is none."""
        if record := self._journal.find(job_id):
            return record
        if re.fullmatch("[1-9][0-9]*", job_id) and int(job_id) <= self._last_serial:
            raise UserError(
                f"job {job_id} has no record. Either it ended too long ago for the policy's "
                "retention.jobs, or the job store has been replaced."
            )
        raise UserError(f"there is no job '{job_id}'. 'giveway status --all' lists them.")

    def build_job(self, caller: User, request: requests.Submit) -> tuple[Job, list[str]]:
        """Return the job that a request describes, with warnings. Refuse one that can never run."""
        policy = self._loop.engine.policy
        team, warnings = caller.choose_team(policy, request.team)
        tier = tier_for(policy, team, request.tier)
        try:
            checkpointing = Checkpointing.parse(request.checkpoint)
        except ValueError as error:
            raise UserError(f"--checkpoint: {error}") from None
        machine = self._driver.machine
        resources = build_request(request, tier)
        if warning := sharing_warning(resources, machine, request.environment):
            resources = without_sharing(resources)
            warnings.append(warning)
        if resources.gpus:
            own = Visibility.of(request.environment, self._driver.home)
            warnings += visibility_warnings(own, machine)
        job = Job(
            id=str(self._last_serial + 1),
            team=team,
            user=caller.name,
            tier=tier.name,
            request=resources,
            max_devices=max_devices_of(request, checkpointing),
            submitted_at=self._driver.clock.now(),
            checkpointing=checkpointing,
            grace=request.grace,
            time_limit=time_limit_for(tier, request.time_limit),
            interactive=request.interactive,
            requeue=request.requeue,
            serving=request.serving,
        )
        if reason := self._loop.engine.why_never(job):
            raise UserError(explain_refusal(reason, job.request, machine))
        check_command(request.command, job.request.tasks[0].devices)
        max_grace = max(map(policy.grace_cap, policy.tiers))
        if (job.grace or 0) > max_grace:
            warnings.append(f"the policy allows a grace of {show_duration(max_grace)} at most.")
        return job, warnings

    def submit(
        self, caller: User, request: requests.Submit, surroundings: Surroundings
    ) -> tuple[JobRecord, list[str]]:
        """Queue a job, and return it with warnings. A repeated request returns the same job."""
        token = f"{caller.uid}:{request.token}"
        if existing := self._journal.store.job_with_token(token):
            return self.find(existing.id), []
        if self._journal.job_count_by_user[caller.name] >= _MAX_JOBS_PER_USER:
            raise UserError(
                f"you have {_MAX_JOBS_PER_USER:,} jobs waiting or running, which is the limit. "
                "Submit this one when some have ended.",
                TRY_AGAIN,
            )
        job, warnings = self.build_job(caller, request)
        record = JobRecord(
            id=job.id,
            serial=int(job.id),
            token=token,
            name=request.name,
            uid=caller.uid,
            spec=job,
            launch={
                "gid": caller.gid,
                "command": request.command,
                "folder": request.folder,
                "umask": request.umask,
                "surroundings": surroundings,
                "signal": request.signal,
                "time_limit": request.time_limit,
            },
            environment=request.environment,
            progress=JobProgress(waiting_since=job.submitted_at),
        )
        try:
            self._journal.add_job(record)
        except StoreError as error:
            raise UserError(
                f"the job was not accepted, because {self._driver.home.database} cannot be "
                f"written ({error}). Free some space there, and submit it again."
            ) from None
        self._last_serial = record.serial
        self._loop.step([events.Submitted(job, record.progress)])
        return record, warnings

    def cancel(self, caller: User, request: requests.Cancel) -> JobRecord:
        record = self.find(request.job)
        caller.must_own(record, "cancel it")
        if record.ended_at is None:
            self._loop.step([events.CancelRequested(record.id, caller.name)])
        if record.id in self._journal.jobs:
            self._must_be_stored(f"job {record.id} is being cancelled")
        return record

    def snooze(self, caller: User, request: requests.Snooze) -> JobRecord:
        record = self._find_changeable(caller, request.job)
        until = self._driver.clock.now() + request.seconds
        record.launch["snoozed_until"] = until
        self._journal.mark_changed(record)
        self._loop.step([events.Snoozed(record.id, until)])
        self._must_be_stored(f"job {record.id} has the new snooze")
        return record

    def update(self, caller: User, request: requests.Update) -> JobRecord:
        """Change a job's tier or time limit. The tier's own limits then apply to it."""
        record = self._find_changeable(caller, request.job)
        policy = self._loop.engine.policy
        tier = tier_for(policy, record.spec.team, request.tier or record.spec.tier)
        requested_limit = request.time_limit or record.launch["time_limit"]
        limit = time_limit_for(tier, requested_limit)
        if limit and not request.time_limit and self._has_run_longer_than(record, limit):
            raise UserError(
                f"job {record.id} is past the {show_duration(limit)} that it would get in tier "
                f"'{tier.name}', and would be stopped. To move it anyway, give --time-limit too."
            )
        record.spec = replace(record.spec, tier=tier.name, time_limit=limit)
        record.launch["time_limit"] = requested_limit
        self._journal.mark_changed(record)
        self._loop.step([events.JobUpdated(record.id, tier.name, limit)])
        self._driver.metering.tier_changed(record)
        self._must_be_stored(f"job {record.id} has the new settings")
        return record

    def drain(self, caller: User, request: requests.Drain) -> None:
        caller.must_be_admin("drain a GPU")
        slots = self._driver.machine.slots
        for number in request.gpus:
            if not (0 <= number < len(slots) and slots[number].is_served):
                raise UserError(f"there is no GPU {number}. 'giveway status' lists their numbers.")
        self._driver.set_drained([slots[number].device for number in request.gpus], request.drained)
        self._must_be_stored(f"the GPUs are {'drained' if request.drained else 'open'}")

    def _must_be_stored(self, change: str) -> None:
        """Fail a command whose change is only in memory."""
        if problem := self._driver.store_problem:
            raise UserError(
                f"{change}, but a restart of the server would undo that, because {problem} "
                f"Make room in {self._driver.home.path}.",
                os.EX_IOERR,
            )

    def _find_changeable(self, caller: User, job_id: str) -> JobRecord:
        record = self.find(job_id)
        caller.must_own(record, "change it")
        if record.ended_at is not None:
            raise UserError(f"job {record.id} has ended ({record.state}). Submit it again instead.")
        return record

    def _has_run_longer_than(self, record: JobRecord, seconds: float) -> bool:
        run = self._journal.runs.get(record.id)
        return run is not None and run.started_at + seconds < self._driver.clock.now()


def _last_job_folder(home: Home) -> int:
    """Return the highest id that has a folder, or 0."""
    if not home.jobs.is_dir():
        return 0
    return max((int(name) for name in os.listdir(home.jobs) if name.isdecimal()), default=0)
