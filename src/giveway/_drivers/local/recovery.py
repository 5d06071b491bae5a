"""This module brings a job store up to date that is new, or was restored from an older copy.

Such a store would give out GPUs that are in use, and run jobs again that have ended. So a job's
records are also kept by its supervisor while it runs, and in its folder once it has ended.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from giveway._drivers.local.runs.orphans import is_alive
from giveway._drivers.local.runs.survivors import Survivor, find_survivors
from giveway._model.progress import JobProgress
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json
from giveway._protocol.task_numbers import TaskNumbers, split_task_id
from giveway._store.job_store import JobStore, StoreError
from giveway._store.records import JobRecord, JobState, Record, SweepRecord, WholeJob

log = logging.getLogger(__name__)


def keep_final_record(home: Home, store: JobStore, job: JobRecord) -> None:
    """Copy the records of a job that has ended into its folder."""
    if job.spec.sweep_id and not job.progress.attempts:
        return  # It cannot run twice, and thousands of those may be cancelled at once.
    with contextlib.suppress(OSError):
        for folder in (home.jobs, home.job_folder(job.id)):
            folder.mkdir(exist_ok=True)
        whole = WholeJob(replace(job, environment=None), store.runs_of(job.id))
        home.final_record(job.id).write_text(json.dumps(msgspec.to_builtins(whole)))


class Recovery:
    """Making a Recovery writes to the store what that lacks. It then knows what to warn of."""

    def __init__(self, home: Home, store: JobStore) -> None:
        self.survivors = find_survivors(home)
        self._unknown: dict[str, Survivor] = {}
        """The supervisors of the runs that the store did not have, by job id."""
        found: list[WholeJob] = []
        for (job_id, folder_name), survivor in self.survivors.items():
            if _lacks_run(store.job(job_id), int(folder_name.rpartition("-")[2])):
                self._unknown[job_id] = survivor
                found += [survivor.records] if survivor.records else []
        found += _ended_unseen(home, store)

        records: list[Record] = []
        for whole in found:
            log.warning("job %s was recovered, since the job store was behind", whole.job.id)
            records += [whole.job, *whole.runs]
        records += _sweeps_to_revive(store, [whole.job for whole in found])
        try:
            store.write(records)
        except StoreError as error:
            raise UserError(f"{home.database} cannot be written: {error}.") from None

    def problems(self) -> Iterator[str]:
        for job_id, survivor in self._unknown.items():
            if not is_alive(survivor.process):
                continue
            if survivor.records:
                yield (
                    f"job {job_id} was found running, which the job store did not know. "
                    "Waiting jobs that the store does not list must be submitted again."
                )
            else:
                yield (
                    f"job {job_id} still runs, but the job store does not know it, so its GPUs "
                    f"may be given to another. To end it: kill {survivor.process.pid}"
                )


def _ended_unseen(home: Home, store: JobStore) -> Iterator[WholeJob]:
    """Yield the jobs that have ended, though the store has them yet to end or yet to be made."""
    tokens = store.live_tokens()
    for job_id, token in tokens.items():
        whole = _final_record(home, job_id)
        stored = whole and store.job(job_id)
        if not (whole and stored and whole.job.token == token):
            continue
        # A job that has been repeated still has the final record of its earlier end.
        if whole.job.launch.get("times_reopened", 0) < stored.launch.get("times_reopened", 0):
            continue
        if whole.job.sweep:  # The engine ends it, once it sees that no task is left.
            yield WholeJob(replace(stored, sweep=whole.job.sweep), [])
        else:
            whole.job.environment = stored.environment
            yield whole
    folders = os.listdir(home.jobs) if home.jobs.is_dir() else []
    tasks = {name for name in folders if "." in name and split_task_id(name)[0] in tokens}
    stored_tasks = store.with_tasks(list({split_task_id(name)[0] for name in tasks}))
    yield from filter(None, (_final_record(home, name) for name in tasks.difference(stored_tasks)))


def _sweeps_to_revive(store: JobStore, recovered: list[JobRecord]) -> Iterator[JobRecord]:
    """Yield a live sweep for running tasks whose own the store lacks, or has as ended."""
    running: dict[str, list[JobRecord]] = {}
    for task in recovered:
        if task.spec.sweep_id and task.ended_at is None:
            running.setdefault(task.spec.sweep_id, []).append(task)
    for sweep_id, tasks in running.items():
        sweep = store.job(sweep_id) or replace(
            tasks[0],
            id=sweep_id,
            task=None,
            sweep=SweepRecord(numbers=str(TaskNumbers.of([task.task or 0 for task in tasks]))),
            spec=replace(tasks[0].spec, id=sweep_id, sweep_id=None),
            progress=JobProgress(),
        )
        if sweep.state is not JobState.WAITING:
            yield replace(sweep, state=JobState.WAITING, reason=None, ended_at=None)


def _lacks_run(stored: JobRecord | None, attempt: int) -> bool:
    return stored is None or stored.progress.attempts < attempt


def _final_record(home: Home, job_id: str) -> WholeJob | None:
    try:
        return msgspec.convert(read_json(str(home.final_record(job_id))), WholeJob)
    except (OSError, msgspec.ValidationError):
        return None
