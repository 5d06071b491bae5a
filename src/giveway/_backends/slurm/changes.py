"""This module changes jobs that have not ended, with scancel and scontrol."""

import contextlib
import time

from giveway._backends.option_support import SLURM, refusal_of_field
from giveway._backends.protocol import JobChanges, Remark
from giveway._backends.slurm.finding import Finder, Found, Part, has_runner
from giveway._backends.slurm.ids import Target
from giveway._backends.slurm.options import check_names, whole_minutes
from giveway._backends.slurm.refusals import explained
from giveway._backends.slurm.reports import status_of
from giveway._policy.slurm import slurm_name
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.status import JobStatus
from giveway._protocol.units import show_duration
from giveway._slurm import notice
from giveway._slurm.cells import duration
from giveway._slurm.commands import RefusedError, SlurmError

_GRACE_OF_OTHER_JOBS = notice.SECONDS_BEFORE_LIMIT
_LOOK_EVERY = 2.0


class Change:
    """A Change is made to one job, sweep or range. Each method returns it as it is afterwards."""

    def __init__(self, finder: Finder, remark: Remark, target: Target) -> None:
        self._remark = remark
        self._finder = finder
        self._target = target
        self._found = finder.find(target, afresh=True)
        self._live = [part for part in self._found.parts if not part.job.has_ended]

    def cancel(self) -> JobStatus:
        if not self._live:
            return status_of(self._found)
        is_whole = self._target.tasks is None
        self._run("cancel", "scancel", self._target.slurm_id if is_whole else self._ids(self._live))
        found = self._again()
        if any(job.is_pending or job.state == "RUNNING" for job, _ in found.parts):
            # For an array, scancel may exit with 0 though it was refused.
            raise self._refusal("cancel")
        job = status_of(found)
        if job["ended_at"] is None:
            job["state"] = "stopping"
            job["reason"] = {"kind": "cancelled", "text": "it was cancelled"}
        return job

    def hold(self, *, held: bool) -> JobStatus:
        verb = "hold" if held else "release"
        self._run(verb, "scontrol", verb, self._ids(self._require_live()))
        return status_of(self._again())

    def update(self, changes: JobChanges) -> JobStatus:
        for field in ("deadline", "escalate"):
            if field in changes:
                raise refusal_of_field(SLURM, field)
        parts = self._require_live()
        settings = []
        if tier := changes.get("tier"):
            check_names(self._finder, tier, None)
            settings.append(f"QOS={slurm_name(tier)}")
        elif "tier" in changes:
            raise UserError("--tier is empty.")
        if seconds := changes.get("time_limit"):
            settings.append(f"TimeLimit={whole_minutes(seconds) // 60:.0f}")
        self._check_max_wall(parts, tier, seconds)
        try:
            with explained(self._finder):
                self._run("change", "scontrol", "update", f"JobId={self._ids(parts)}", *settings)
        except SlurmError as error:
            if seconds and isinstance(error, RefusedError) and self._is_own:
                advice = "Only Slurm's operators may raise a time limit."
            elif tier and "no longer pending" in error.said:
                advice = "Only Slurm's operators may change the QOS of a job that runs."
            else:
                raise
            raise RefusedError(f"{error} {advice}", NOT_ALLOWED) from None
        return status_of(self._again())

    def _check_max_wall(self, parts: list[Part], tier: str | None, seconds: float | None) -> None:
        """Slurm may take a change past the MaxWall of a QOS, and then never start the job."""
        waiting = [job for job, _ in parts if job.is_pending]
        if not waiting or "limits" not in self._finder.config.words("AccountingStorageEnforce"):
            return
        rows = self._finder.cluster.accounting_rows("qos", "format=name,maxwall")
        max_walls = {name: duration(cell) for name, cell in rows if cell}
        for job in waiting:
            qos = slurm_name(tier) if tier else job.qos
            limit = whole_minutes(seconds) if seconds else job.time_limit
            if limit and (longest := max_walls.get(qos)) and limit > longest:
                raise UserError(
                    f"a time limit of {show_duration(limit)} is longer than tier {qos} allows, "
                    f"which is {show_duration(longest)}. Give a shorter --time-limit, or another "
                    "--tier. To make an exception, an operator can use 'scontrol update'."
                )

    def requeue(self) -> JobStatus:
        running = [part for part in self._require_live() if part.job.state == "RUNNING"]
        if not running:
            raise UserError(f"job {self._target.id} is not running, so it cannot be requeued.")
        if not all(job.is_batch and job.may_requeue for job, _ in running):
            raise UserError(
                f"job {self._target.id} cannot be requeued: it has a terminal, or --no-requeue."
            )
        if self._requeues_itself(running):
            self._run("requeue", *notice.script_notice_command(self._ids(running)))
            job = status_of(self._again())
            if job["state"] == "running":
                job["state"] = "stopping"
                job["reason"] = {"kind": "requeued", "text": "it has notice, to be queued again"}
            return job
        self._give_notice_and_wait(running)
        # A task that has requeued itself, or ended, is left alone.
        restarts = {job.id: job.restarts for job, _ in running}
        parts = self._again().parts
        if rest := [
            p
            for p in parts
            if p.job.state == "RUNNING" and restarts.get(p.job.id) == p.job.restarts
        ]:
            self._run("requeue", *notice.requeue_command(self._ids(rest)))
        return status_of(self._again())

    def _requeues_itself(self, running: list[Part]) -> bool:
        """Return whether the job has Giveway's runner. If it is this user's, tell that why."""
        record = self._found.record
        if record is None:
            return has_runner(running[0].job)
        attempts = [record.attempt(part.task, part.job.restarts + 1) for part in running]
        try:
            for attempt in attempts:
                attempt.requeue_request.touch()
        except FileNotFoundError:
            return False  # It has no runner, or that cannot hear yet.
        return True

    def _give_notice_and_wait(self, running: list[Part]) -> None:
        """Nothing else will end the grace of such a job. One that cannot hear notice has none."""
        ids = self._ids(running)
        steps = self._finder.cluster.steps([self._target.job])
        if not any(step.id.rpartition(".")[2].isdecimal() for step in steps):
            return
        self._run("requeue", *notice.notice_command(ids))
        grace = show_duration(_GRACE_OF_OTHER_JOBS)
        self._remark(f"job {self._target.id} has notice. Waiting up to {grace} for it to save")
        restarts = {job.id: job.restarts for job, _ in running}
        give_up = time.monotonic() + _GRACE_OF_OTHER_JOBS
        while time.monotonic() < give_up:
            with contextlib.suppress(SlurmError):
                jobs = (part.job for part in self._finder.find(self._target).parts)
                if not any(j.state == "RUNNING" and restarts.get(j.id) == j.restarts for j in jobs):
                    return
            time.sleep(_LOOK_EVERY)

    @property
    def _is_own(self) -> bool:
        return self._found.parts[0].job.user == self._finder.user

    def _require_live(self) -> list[Part]:
        if not self._live:
            state = status_of(self._found)["state"]
            raise UserError(f"job {self._target.id} has already ended ({state}).")
        return self._live

    def _ids(self, parts: list[Part]) -> str:
        return self._found.targets_of(parts)[0].slurm_id

    def _again(self) -> Found:
        return self._finder.find(self._target, afresh=True)

    def _run(self, verb: str, *words: str) -> None:
        try:
            self._finder.cluster.commands.run(*words)
        except RefusedError:
            if self._is_own:
                raise
            raise self._refusal(verb) from None

    def _refusal(self, verb: str) -> RefusedError:
        owner = self._found.parts[0].job.user
        return RefusedError(
            f"Slurm does not let you {verb} job {self._target.id}, which is {owner}'s.", NOT_ALLOWED
        )
