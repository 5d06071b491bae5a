"""This module runs jobs that have ended again. On Slurm that is a new job, with a new id."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from giveway._backends.protocol import Remark
from giveway._backends.slurm.dependencies import dependencies_of
from giveway._backends.slurm.finding import Finder, Found, Part
from giveway._backends.slurm.ids import Target, parse_id
from giveway._backends.slurm.records import SUCCESSORS, Record
from giveway._backends.slurm.reports import status_of, status_of_part
from giveway._backends.slurm.submission import DEPENDENTS, Submission
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.status import RepeatStatus
from giveway._protocol.task_numbers import TaskNumbers


class Repetition:
    """A Repetition is one `rerun` or `resume`."""

    def __init__(
        self,
        finder: Finder,
        remark: Remark,
        *,
        from_checkpoint: bool,
        only_failed: bool = False,
        time_limit: float | None = None,
    ) -> None:
        self._finder = finder
        self._remark = remark
        self._from_checkpoint = from_checkpoint
        self._only_failed = only_failed
        self._time_limit = time_limit

    def carry_out(self, target: Target) -> RepeatStatus:
        found = self._finder.find(target, afresh=True)
        record = self._record_of(found)
        state = status_of(found)["state"]
        if not found.is_sweep and state in ("running", "stopping"):
            raise UserError(f"job {target.id} is {state}. To restart it, use 'giveway requeue'.")
        if not found.is_sweep and state == "done" and self._from_checkpoint:
            raise UserError(f"job {target.id} is done. To run it again, use 'giveway rerun'.")
        chosen = found.targets_of(part for part in found.parts if self._is_chosen(found, part))
        if not chosen:
            return {"id": target.id, "count": 0, "dependents": []}
        tasks = chosen[0].tasks
        # Two jobs that went on from the same checkpoints would overwrite each other's.
        for successor, numbers in record.notes(SUCCESSORS).items():
            if tasks is None or not (tasks := tasks - TaskNumbers.parse(numbers)):
                raise UserError(
                    f"job {target.id} has been run again as job {successor}. Name that."
                )
        new_id = self._submit(Target(target.job, tasks), record)
        self._revive_dependents(record)
        return {"id": new_id, "count": len(tasks or [None]), "dependents": []}

    def _record_of(self, found: Found) -> Record:
        owner = found.parts[0].job.user
        if owner != self._finder.user:
            raise UserError(f"job {found.target.id} is {owner}'s to run again.", NOT_ALLOWED)
        if found.record is None or found.record.plan.spec.interactive:
            raise UserError(
                f"Giveway has no record of how job {found.target.id} was submitted as a batch job. "
                "Submit it again."
            )
        return found.record

    def _is_chosen(self, found: Found, part: Part) -> bool:
        if not part.job.has_ended:
            return False
        state = status_of_part(found, part)["state"]
        if self._only_failed:
            return state == "failed"
        return not (self._from_checkpoint and state == "done")

    def _submit(self, target: Target, record: Record) -> str:
        plan = record.plan
        spec = plan.spec._replace(
            time_limit=self._time_limit or plan.spec.time_limit,
            after=list(self._latest(plan.spec.after)),
            after_any=list(self._latest(plan.spec.after_any)),
        )
        if failed := dependencies_of(spec, self._finder).failed:
            raise UserError(
                f"job {target.id} is to run after job {failed}, which did not succeed. "
                "Run that again first."
            )
        if not self._from_checkpoint:
            plan = plan._replace(checkpoints="")
            self._refuse_old_checkpoints(target, record)
        elif spec.checkpoint_dir:  # The folder is named after the job that began it.
            folder = spec.checkpoint_dir.replace("{job}", target.job)
            old_id = f"{target.job}.{{task}}" if target.tasks else target.job
            spec = spec._replace(checkpoint_dir=folder.replace("{id}", old_id))
        tasks = None if target.tasks is None else str(target.tasks)
        new_id = Submission(self._finder, self._remark, spec, plan._replace(tasks=tasks)).submit()
        record.add_note(SUCCESSORS, new_id, tasks or "")
        return new_id

    def _refuse_old_checkpoints(self, target: Target, record: Record) -> None:
        pattern = record.plan.spec.checkpoint_dir
        if not pattern or "{id}" in pattern or "{job}" in pattern:
            return
        for task in target.tasks or [None]:
            folder = record.checkpoint_folder(target.job, task)
            if os.path.isdir(folder) and os.listdir(folder):
                raise UserError(
                    f"{folder} is not empty, so job {target.id} would not start from scratch. "
                    "Empty it, or use 'giveway resume'."
                )

    def _latest(self, job_ids: Sequence[str]) -> Iterator[str]:
        """Yield the ids of the jobs and tasks that stand for these now."""
        for target in map(parse_id, job_ids):
            record = Record.of_id(self._finder.config.cluster_name, target.job)
            successors = record.notes(SUCCESSORS) if record else {}
            rest = target.tasks or (record.tasks if record and successors else None)
            if rest is None:
                yield from self._latest(list(successors)) if successors else [target.id]
                continue
            for successor, numbers in successors.items():
                if taken := rest & TaskNumbers.parse(numbers):
                    yield from self._latest([Target(successor, taken).id])
                    rest -= taken
            if rest:
                yield Target(target.job, rest).id

    def _revive_dependents(self, record: Record) -> None:
        """Submit again the jobs that were cancelled for want of this one, if they now can run."""
        for job_id in sorted(record.notes(DEPENDENTS), key=int):
            with contextlib.suppress(UserError):  # It is forgotten, or needs another job too.
                found = self._finder.find(Target(job_id), afresh=True)
                reason, own = status_of(found)["reason"], found.record
                if not own or own.notes(SUCCESSORS) or not reason:
                    continue
                if reason["kind"] == "dependency-failed":
                    again = Repetition(self._finder, self._remark, from_checkpoint=True)
                    new_id = again._submit(Target(job_id, own.tasks), own)
                    self._remark(
                        f"job {job_id} was to run after it, and waits again as job {new_id}"
                    )
                    again._revive_dependents(own)
