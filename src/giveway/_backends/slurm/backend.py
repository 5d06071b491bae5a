"""This module is the Backend of a Slurm cluster. It hands each request to the module for it."""

import os
import pwd
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from giveway._backends.job_spec import JobSpec
from giveway._backends.protocol import (
    AttemptOutput,
    DrainSpec,
    DrainTargets,
    JobChanges,
    Remark,
    SnoozeResult,
    StopResult,
    UsageQuery,
)
from giveway._model.mig_changes import MigChange
from giveway._protocol.errors import UserError
from giveway._protocol.status import (
    DrainResult,
    DryRunPlan,
    JobFilter,
    JobStatus,
    JobStory,
    RepeatStatus,
    SchedulerStatus,
)
from giveway._slurm.cluster import Cluster


class SlurmBackend:
    """This is the Backend for the cluster that Slurm's commands reach from here.

    A job's id is Slurm's number. A sweep is a job array, whose task `7_3` is `7.3`.
    """

    how_to_submit = "Try: giveway run --slurm -- COMMAND"

    def __init__(self, remark: Remark) -> None:
        self._cluster = Cluster()
        self._remark = remark

    def user_name(self) -> str:
        return pwd.getpwuid(os.getuid()).pw_name

    # What follows is answered by Slurm alone.

    def submit(self, spec: JobSpec) -> JobStatus:
        _refuse("submit a job", "Use sbatch")

    def dry_run(self, spec: JobSpec) -> DryRunPlan:
        _refuse("submit a job", "Use sbatch")

    def manifest(self, spec: JobSpec) -> str:
        _refuse("submit a job", "Use sbatch")

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
    ) -> SchedulerStatus:
        _refuse("list jobs", "Use squeue")

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        _refuse("list jobs", "Use squeue")

    def in_order_of_submission(self, job_ids: Sequence[str]) -> list[str]:
        return list(job_ids)

    def why(self, job_id: str) -> JobStory:
        _refuse("explain a job", "Use squeue")

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        _refuse("follow a job", "Use squeue")

    def open_output(
        self, job_id: str, attempt: int, *, with_outcome: bool = False
    ) -> AttemptOutput:
        _refuse("read a job's output", "Read its file")

    def attach(self, job_id: str) -> bool:
        _refuse("attach to a job", "Use srun")

    def cancel(self, job_id: str) -> JobStatus:
        _refuse("cancel a job", "Use scancel")

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        _refuse("change a job", "Use scontrol")

    def requeue(self, job_id: str) -> JobStatus:
        _refuse("change a job", "Use scontrol")

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        _refuse("change a job", "Use scontrol")

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        _refuse("change a job", "Use scontrol")

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        _refuse("change a job", "Use scontrol")

    def drain(self, spec: DrainSpec) -> DrainResult:
        _refuse("drain nodes", "Use scontrol")

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        _refuse("drain nodes", "Use scontrol")

    def undo_drain_named(self, name: str) -> DrainResult:
        _refuse("drain nodes", "Use scontrol")

    def change_mig_layouts(self, changes: Sequence[MigChange]) -> None:
        _refuse("change MIG layouts", "Slurm's are set in gres.conf")

    def mig_apply_command(self, node: str, config: str) -> str:
        _refuse("change MIG layouts", "Slurm's are set in gres.conf")

    # What follows is about `giveway serve --slurm`.

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        _refuse("snooze a job", "Slurm itself reclaims no idle job")

    def dashboard_link(self) -> str:
        _refuse("find the dashboard", "'giveway serve --slurm' prints its link")

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        return None

    def ledger_address(self) -> str:
        _refuse("find a ledger", "Name one with --database")

    def stop(self) -> StopResult:
        _refuse("stop the scheduler", "Slurm's admin can, with 'scontrol shutdown'")


def _refuse(action: str, advice: str) -> NoReturn:
    raise UserError(f"this command cannot {action} on Slurm. {advice}.")
