"""The requests that change something."""

import os
import re

from msgspec.structs import replace

from giveway._drivers.local import requests, resource_request
from giveway._drivers.local.callers import Caller
from giveway._drivers.local.driver import Driver
from giveway._model import events
from giveway._model.job import Checkpointing, Job
from giveway._policy.admission import tier_for, time_limit_for
from giveway._protocol.errors import TRY_AGAIN, UserError
from giveway._protocol.units import show_duration
from giveway._store.job_store import StoreError
from giveway._store.records import JobRecord

_MOST_JOBS_OF_A_USER = 50_000


class Commands:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._journal, self._loop = driver, driver.journal, driver.loop
        # Folders can outlast their database, and a new job must never inherit one.
        jobs = driver.home.jobs
        folders = [int(n) for n in (os.listdir(jobs) if jobs.is_dir() else ()) if n.isdecimal()]
        self._last_serial = max([self._journal.store.last_serial(), *folders])

    def find(self, job_id: str) -> JobRecord:
        record = self._journal.find(job_id)
        if (
            record is None
            and re.fullmatch("[1-9][0-9]*", job_id)
            and int(job_id) < self._last_serial
        ):
            raise UserError(f"job {job_id} ended too long ago: see the policy's retention.jobs.")
        if record is None:
            raise UserError(f"there is no job '{job_id}'. 'giveway status --all' lists them.")
        return record

    def job_of(self, caller: Caller, request: requests.Submit) -> tuple[Job, list[str]]:
        """The job that a request would be, if it could ever run, with warnings about it."""
        policy, serial = self._loop.engine.policy, self._last_serial + 1
        team, warnings = caller.team(policy, request.team)
        tier = tier_for(policy, team, request.tier)
        try:
            checkpointing = Checkpointing.parse(request.checkpoint)
        except ValueError as error:
            raise UserError(f"--checkpoint: {error}") from None
        job = Job(
            id=str(serial),
            team=team,
            user=caller.name,
            tier=tier.name,
            request=resource_request.demand_of(request, tier),
            max_devices=resource_request.most_cards_of(request, checkpointing),
            submitted_at=self._driver.clock.now(),
            checkpointing=checkpointing,
            grace=request.grace,
            time_limit=time_limit_for(tier, request.time_limit),
            interactive=request.interactive,
            requeue=request.requeue,
            serving=request.serving,
        )
        if reason := self._loop.engine.why_never(job):
            raise UserError(resource_request.refusal(reason, job.request, self._driver.machine))
        longest_grace = max(map(policy.grace_cap, policy.tiers))
        if (job.grace or 0) > longest_grace:
            warnings.append(f"the policy allows a grace of {show_duration(longest_grace)} at most.")
        return job, warnings

    def submit(self, caller: Caller, request: requests.Submit) -> tuple[JobRecord, list[str]]:
        token, serial = f"{caller.uid}:{request.token}", self._last_serial + 1
        if repeated := self._journal.store.job_with_token(token):
            return self.find(repeated.id), []
        if self._journal.live_jobs_of[caller.name] >= _MOST_JOBS_OF_A_USER:
            raise UserError(
                f"you have {_MOST_JOBS_OF_A_USER:,} jobs waiting or running, which is the most. "
                "Submit this one when some have ended.",
                TRY_AGAIN,
            )
        job, warnings = self.job_of(caller, request)
        fields = ("command", "folder", "umask", "signal", "time_limit")
        record = JobRecord(
            id=job.id,
            serial=serial,
            token=token,
            name=request.name,
            uid=caller.uid,
            spec=job,
            launch={"gid": caller.gid} | {field: getattr(request, field) for field in fields},
            environment=request.environment,
            waiting_since=job.submitted_at,
        )
        try:
            self._journal.accept(record)
        except StoreError as error:
            raise UserError(
                f"the job was not accepted, because {self._driver.home.database} cannot be "
                f"written ({error}). Free some space there, and submit it again."
            ) from None
        self._last_serial = serial
        self._loop.step([events.Submitted(job)])
        return record, warnings

    def change(
        self, caller: Caller, request: requests.Cancel | requests.Update | requests.Snooze
    ) -> JobRecord:
        if isinstance(request, requests.Cancel):
            return self._cancel(caller, request)
        record = self.find(request.job)
        caller.must_own(record, "change it")
        if record.ended_at is not None:
            raise UserError(f"job {record.id} has ended ({record.state}). Submit it again instead.")
        if isinstance(request, requests.Snooze):
            self._snooze(record, self._driver.clock.now() + request.seconds)
        else:
            self._update(record, request)
            self._driver.accounts.retiered(record)
        return record

    def _snooze(self, record: JobRecord, until: float) -> None:
        record.launch = record.launch | {"snoozed_until": until}
        self._journal.changed(record)
        self._loop.step([events.Snoozed(record.id, until)])

    def _cancel(self, caller: Caller, request: requests.Cancel) -> JobRecord:
        record = self.find(request.job)
        caller.must_own(record, "cancel it")
        if record.ended_at is None:
            self._loop.step([events.CancelRequested(record.id, caller.name)])
        return record

    def _update(self, record: JobRecord, request: requests.Update) -> None:
        tier = tier_for(
            self._loop.engine.policy, record.spec.team, request.tier or record.spec.tier
        )
        asked = request.time_limit or record.launch["time_limit"]
        limit, run = time_limit_for(tier, asked), self._journal.runs.get(record.id)
        if (
            run
            and limit
            and not request.time_limit
            and run.started_at + limit < self._driver.clock.now()
        ):
            raise UserError(
                f"job {record.id} is past the {show_duration(limit)} that it would get in tier "
                f"'{tier.name}', and would be stopped. Give --time-limit too, if you mean it."
            )
        record.spec = replace(record.spec, tier=tier.name, time_limit=limit)
        record.launch["time_limit"] = asked
        self._journal.changed(record)
        self._loop.step([events.JobUpdated(record.id, tier.name, limit)])

    def drain(self, caller: Caller, request: requests.Drain) -> None:
        caller.must_be_admin("drain a GPU")
        slots = self._driver.machine.slots
        for number in request.gpus:
            if not 0 <= number < len(slots):
                raise UserError(f"there is no GPU {number}. 'giveway status' lists their numbers.")
        self._driver.set_drained([slots[number].device for number in request.gpus], request.drained)
