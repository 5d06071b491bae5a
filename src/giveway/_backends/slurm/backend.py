"""This module is the Backend of a Slurm cluster. It hands each request to the module for it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from giveway._backends.job_spec import JobSpec
from giveway._backends.option_support import SLURM, unsupported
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
from giveway._backends.slurm import drains, listing, server
from giveway._backends.slurm.changes import Change
from giveway._backends.slurm.finding import Finder
from giveway._backends.slurm.following import Outputs, Watcher
from giveway._backends.slurm.ids import parse_id
from giveway._backends.slurm.repeats import Repetition
from giveway._backends.slurm.reports import story_of, unseen_status
from giveway._backends.slurm.submission import Submission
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
        self._finder = Finder(self._cluster)
        self._watcher = Watcher(self._finder, remark)
        self._outputs = Outputs(self._finder, remark)

    def user_name(self) -> str:
        return self._finder.user

    # What follows is answered by Slurm alone.

    def submit(self, spec: JobSpec) -> JobStatus:
        job_id = Submission(self._finder, self._remark, spec).submit()
        try:
            return next(self.watch(job_id))
        except UserError:
            # The job exists, and whoever saw an error here would submit it again.
            return unseen_status(job_id)

    def hand_over_terminal(self, spec: JobSpec) -> None:
        Submission(self._finder, self._remark, spec).run_in_terminal()

    def dry_run(self, spec: JobSpec) -> DryRunPlan:
        return {"plan": Submission(self._finder, self._remark, spec).dry_run()}

    def manifest(self, spec: JobSpec) -> str:
        raise unsupported(SLURM, "--manifest", "--dry-run prints the options of sbatch")

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
        most_waiting: int | None = None,
    ) -> SchedulerStatus:
        status = listing.status(self._finder, all_jobs, job_ids, wanted or {})
        return server.add_to_status(status, self._remark)

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        return listing.select(self._finder, job_ids, wanted)

    def in_order_of_submission(self, job_ids: Sequence[str]) -> list[str]:
        # Text that is no id is refused when its turn comes.
        return sorted(job_ids, key=lambda text: re.split("[^0-9]", text)[0].zfill(20))

    def why(self, job_id: str) -> JobStory:
        story = story_of(self._finder, self._finder.find(parse_id(job_id)))
        return server.add_to_story(story, self._remark)

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        return self._watcher.watch(parse_id(job_id), known)

    def open_output(
        self, job_id: str, attempt: int, *, with_outcome: bool = False
    ) -> AttemptOutput:
        return self._outputs.open(parse_id(job_id), attempt)

    def attach(self, job_id: str) -> bool:
        _refuse("attach to a job", "Use sattach")

    def cancel(self, job_id: str) -> JobStatus:
        return self._change(job_id).cancel()

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        return self._change(job_id).hold(held=held)

    def requeue(self, job_id: str) -> JobStatus:
        return self._change(job_id).requeue()

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        return self._change(job_id).update(changes)

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        return Repetition(
            self._finder,
            self._remark,
            from_checkpoint=False,
            only_failed=only_failed,
            time_limit=time_limit,
        ).carry_out(parse_id(job_id))

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        return Repetition(
            self._finder, self._remark, from_checkpoint=True, time_limit=time_limit
        ).carry_out(parse_id(job_id))

    def drain(self, spec: DrainSpec) -> DrainResult:
        return drains.drain(self._cluster, spec)

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        return drains.undo_drains(self._cluster, targets)

    def undo_drain_named(self, name: str) -> DrainResult:
        _refuse("undo a drain by its name", "Name its nodes")

    def change_mig_layouts(self, changes: Sequence[MigChange]) -> None:
        _refuse("change MIG layouts", "Slurm's are set in gres.conf")

    def mig_apply_command(self, node: str, config: str) -> str:
        _refuse("change MIG layouts", "Slurm's are set in gres.conf")

    # What follows is about `giveway serve --slurm`.

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        return server.snooze(self._cluster, job_id, seconds)

    def dashboard_link(self) -> str:
        return server.dashboard_link()

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        return None

    def ledger_address(self) -> str:
        return server.ledger_address()

    def stop(self) -> StopResult:
        _refuse("stop the scheduler", "Slurm's admin can, with 'scontrol shutdown'")

    def _change(self, job_id: str) -> Change:
        return Change(self._finder, self._remark, parse_id(job_id))


def _refuse(action: str, advice: str) -> NoReturn:
    raise UserError(f"this command cannot {action} on Slurm. {advice}.")
