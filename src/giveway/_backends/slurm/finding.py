"""This module finds jobs, and asks Slurm about them no more often than is needed.

The controller forgets a job some minutes after its end. The job is then found in the accounts, or
on a cluster that keeps none, in its own record.
"""

import contextlib
import functools
import os
import pwd
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from giveway._backends.slurm.ids import Target
from giveway._backends.slurm.records import BATCH_SCRIPT, Record, name_of
from giveway._protocol.errors import UserError
from giveway._protocol.task_numbers import TaskNumbers
from giveway._slurm.cells import task_ranges
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError
from giveway._slurm.config import Config
from giveway._slurm.jobs import JOB_FIELDS, Job, job_from
from giveway._slurm.runs import Run

_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
_SLOWS_DOWN_BY = 5
"""Slurm is asked again after a fifth of the time for which a job has not changed."""
_IDS_IN_A_COMMAND = 5000
BLANK_JOB = job_from([""] * len(JOB_FIELDS))
_UNKNOWN_END = BLANK_JOB._replace(state="FAILED")
"""It has no exit code, and so is reported as a job of whose end there is no record."""


class Part(NamedTuple):
    """A Part is one of Slurm's rows: a job, a task, or tasks of an array that have not started."""

    job: Job
    tasks: TaskNumbers | None

    @property
    def task(self) -> int | None:
        return None if self.tasks is None else self.tasks.first


class Found(NamedTuple):
    """This is all that is known of what an id names."""

    target: Target
    parts: list[Part]
    record: Record | None
    """Only the jobs that this user has submitted through Giveway have one."""

    @property
    def is_sweep(self) -> bool:
        """Return whether it is an array, or a range of tasks."""
        named = self.target.tasks
        return self.parts[0].tasks is not None and (named is None or len(named) > 1)

    def narrowed(self, tasks: TaskNumbers | None) -> "Found":
        """Return the named tasks. Raises UserError if there is none of them."""
        if tasks is None:
            return self
        parts = [Part(job, own & tasks) for job, own in self.parts if own and own & tasks]
        if not parts:
            what = "has no task" if self.parts[0].tasks else "is no sweep, so it has no task"
            raise UserError(f"job {self.target.job} {what} {tasks}.")
        return Found(Target(self.target.job, tasks), parts, self.record)

    def targets_of(self, parts: Iterable[Part]) -> list[Target]:
        """Return what names some of the parts: one target, or none if there are no parts."""
        numbers = [part.tasks or TaskNumbers() for part in parts]
        return [Target(self.target.job, TaskNumbers.union(numbers) or None)] if numbers else []


class _Sighting(NamedTuple):
    """This is what was last found of a job, with the times of that and of its last change."""

    found: Found
    asked_at: float
    changed_at: float
    took: float
    """How long Slurm took to answer, which for a large array is long."""

    def is_fresh(self) -> bool:
        changed_at = self.changed_at
        if self.found.record:
            with contextlib.suppress(OSError):
                changed_at = max(changed_at, self.found.record.path.stat().st_mtime)
        pause = (self.asked_at - changed_at) / _SLOWS_DOWN_BY
        pause = max(pause, _SHORTEST_PAUSE, self.took * _SLOWS_DOWN_BY)
        return time.time() < self.asked_at + min(pause, _LONGEST_PAUSE)


class Finder:
    """A Finder answers from what it last saw, for longer the less a job changes."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._sightings: dict[str, _Sighting] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def config(self) -> Config:
        return self.cluster.config()

    @functools.cached_property
    def user(self) -> str:
        return pwd.getpwuid(os.getuid()).pw_name

    def find(self, target: Target, *, afresh: bool = False) -> Found:
        return self.find_all([target], afresh=afresh)[0]

    def find_all(self, targets: Sequence[Target], *, afresh: bool = False) -> list[Found]:
        """Raises UserError if any of them does not exist."""
        ids = list(dict.fromkeys(target.job for target in targets))
        with self._lock:
            known = [self._sightings.get(job_id) for job_id in ids]
            if afresh or not all(each and each.is_fresh() for each in known):
                self._ask(ids)
            return [self._sightings[each.job].found.narrowed(each.tasks) for each in targets]

    def grouped(self, jobs: Iterable[Job]) -> list[Found]:
        """Return each job or array among some rows. Of two rows for a task, the first counts."""
        by_id = defaultdict(list)
        for job in jobs:
            by_id[job.array_id or job.id].append(job)
        found = []
        for job_id, rows in by_id.items():
            record = self._record_of(job_id, rows[0])
            tasks = [row for row in rows if row.array_id]
            # An array whose last waiting tasks were cancelled by number leaves a row with no task.
            if rows := tasks if tasks or (record and record.plan.tasks) else rows:
                found.append(Found(Target(job_id), _parts_of(rows), record))
        return found

    def history(self, ids: Collection[str]) -> list[Run]:
        """Return these jobs' runs in the accounts, if the cluster keeps any."""
        if not (ids and self.config.has_accounting):
            return []
        return [run for some in _in_batches(ids) for run in self.cluster.runs(0, ids=some)]

    def _ask(self, ids: list[str]) -> None:
        began = time.time()
        rows = self._in_controller(ids)
        seen = {each.target.job: each for each in self.grouped(rows)}
        lacking = [job_id for job_id in ids if not self._complete(job_id, seen)]
        records = {each: Record.of_id(self.config.cluster_name, each) for each in lacking}
        try:
            runs = self.history(lacking)
        except SlurmError:
            if not all(records.values()):
                raise
            runs = []
        # Where the accounts lag behind, a job's own record knows more.
        runs = [run for run in runs if run.end or not records.get(run.id.partition("_")[0])]
        if lacking:
            rows = [part for job_id in lacking if job_id in seen for part in _rows_of(seen[job_id])]
            seen |= {each.target.job: each for each in self.grouped([*rows, *ended_jobs(runs)])}
        now = time.time()
        for job_id in ids:
            found = with_recorded_ends(job_id, seen.get(job_id), records.get(job_id))
            if found is None:
                raise self._unknown(job_id)
            last = self._sightings.get(job_id)
            is_same = last and _states_of(last.found) == _states_of(found)
            changed_at = last.changed_at if last and is_same else now
            self._sightings[job_id] = _Sighting(found, now, changed_at, now - began)

    def _in_controller(self, ids: list[str]) -> list[Job]:
        # For more than one id, squeue has the controller send every job, or else one user's.
        last = (self._sightings.get(job_id) for job_id in ids)
        are_own = len(ids) > 1 and all(each and each.found.record for each in last)
        if are_own or len(ids) > _IDS_IN_A_COMMAND:
            return self.cluster.jobs(user=self.user if are_own else None, each_task=True)
        return self.cluster.jobs(ids, each_task=True)

    def _complete(self, job_id: str, seen: dict[str, Found]) -> bool:
        """Add the ended tasks that were seen before. Return whether nothing is then missing."""
        found, last = seen.get(job_id), self._sightings.get(job_id)
        if found and found.parts[0].tasks is None:
            return True
        if last and (ended := [part for part in last.found.parts if part.job.has_ended]):
            parts = _parts_of([*(_rows_of(found) if found else []), *_rows_of(last.found, ended)])
            found = seen[job_id] = last.found._replace(parts=parts)
        if not found:
            return False
        if last:
            return not _tasks_of(last.found) - _tasks_of(found)
        return bool(found.record) and not _missing_tasks(found)

    def _record_of(self, job_id: str, job: Job) -> Record | None:
        if job.user != self.user:
            return None
        if job.command:
            script = Path(job.command)
            return Record.at(script.parent) if script.name == BATCH_SCRIPT else None
        return Record.of_id(self.config.cluster_name, job_id)

    def _unknown(self, job_id: str) -> UserError:
        if self.config.has_accounting:
            return UserError(f"there is no job {job_id} on Slurm, or none that you may see.")
        return UserError(
            f"Slurm has no job {job_id}. It forgets a job some minutes after its end, since this "
            "cluster keeps no accounts (AccountingStorageType in slurm.conf)."
        )


def has_runner(job: Job) -> bool:
    """Return whether Giveway's runner has a job's output and gives it notice, whoever owns it."""
    return os.path.basename(job.command) == BATCH_SCRIPT and job.stdout == os.devnull


def job_of_run(run: Run, restarts: int = 0) -> Job:
    """Return a run in the form in which the controller has a job."""
    shared = {name: value for name, value in run._asdict().items() if name in Job._fields}
    is_doomed = run.state == "CANCELLED" and not (run.start or run.is_cancelled_by_user)
    reason = "DependencyNeverSatisfied" if is_doomed else ""
    return BLANK_JOB._replace(**shared, restarts=restarts, reason=reason)


def ended_jobs(runs: Iterable[Run]) -> list[Job]:
    """Return the last run of each job that the controller lacks, and so cannot be live."""
    by_id = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.submit or 0):
        by_id[run.id].append(run)
    jobs = (job_of_run(own[-1], len(own) - 1) for own in by_id.values())
    ended = [job if job.has_ended else job._replace(state=_state_if_gone(job)) for job in jobs]
    return sorted(ended, key=lambda job: "[" in job.id)


def _state_if_gone(job: Job) -> str:
    """The accounts can miss an end, and have none for a task that was cancelled as it waited."""
    return _UNKNOWN_END.state if job.start else "CANCELLED"


def _parts_of(rows: Iterable[Job]) -> list[Part]:
    """Tasks that the controller keeps as one record share its number, and become one part."""
    alike: dict[tuple[str, str], tuple[Job, set[int]]] = {}
    taken = set[int]()
    for job in rows:
        if job.array_id is None:
            return [Part(job, None)]
        named = [[job.task_id]] if job.task_id is not None else task_ranges(job.id)
        if numbers := {number for each in named for number in each} - taken:
            key = (job.raw_id, job.state) if job.raw_id and not job.nodelist else (job.id, "")
            alike.setdefault(key, (job, set()))[1].update(numbers)
            taken |= numbers
    parts = [Part(job, TaskNumbers.of(numbers)) for job, numbers in alike.values()]
    return sorted(parts, key=lambda part: part.task or 0)


def _rows_of(found: Found, parts: Iterable[Part] | None = None) -> list[Job]:
    return [
        job._replace(id=Target(found.target.job, tasks).slurm_id)
        for job, tasks in (found.parts if parts is None else parts)
    ]


def _tasks_of(found: Found) -> TaskNumbers:
    return TaskNumbers.union(part.tasks for part in found.parts if part.tasks)


def _missing_tasks(found: Found) -> TaskNumbers:
    return ((found.record and found.record.tasks) or TaskNumbers()) - _tasks_of(found)


def _states_of(found: Found) -> list[tuple[str, str, str, int]]:
    return [(job.id, job.state, job.reason, job.restarts) for job, _ in found.parts]


def with_recorded_ends(job_id: str, found: Found | None, record: Record | None) -> Found | None:
    """Add the job, or those of its tasks, that only its record tells of."""
    if record is None:
        return found
    found = found or Found(Target(job_id), [], record)
    if record.tasks is None:
        return found._replace(parts=found.parts or [_recorded(job_id, record, None)])
    missing = _missing_tasks(found)
    started = missing & record.started_tasks()
    numbers = [*(TaskNumbers.of([task]) for task in started), *filter(None, [missing - started])]
    parts = [*found.parts, *(_recorded(job_id, record, tasks) for tasks in numbers)]
    return found._replace(parts=sorted(parts, key=lambda part: part.task or 0))


def _recorded(job_id: str, record: Record, tasks: TaskNumbers | None) -> Part:
    plan = record.plan
    attempts = record.attempts(tasks.first if tasks else None)
    last = attempts[-1].read() if attempts else {}
    state = "COMPLETED" if last.get("exit_code") == 0 else _UNKNOWN_END.state
    if not record.has_started(tasks.first if tasks else None):
        state = "CANCELLED"  # It never ran.
    if "ended_at" in last and "exit_code" not in last and not last.get("stop"):
        state = "CANCELLED"  # Slurm stopped it with no notice.
    job = _UNKNOWN_END._replace(
        id=Target(job_id, tasks).slurm_id,
        user=plan.user,
        account=plan.spec.team or "",
        qos=plan.spec.tier or "",
        name=name_of(plan.spec),
        state=state,
        submit=(record.path / "job.json").stat().st_mtime,
        start=last.get("started_at"),
        end=last.get("ended_at"),
        time_limit=plan.spec.time_limit,
        tres=BLANK_JOB.tres._replace(gpus=(plan.gpus_per_node or 0) * plan.nodes),
        nodelist=last.get("nodes", ""),
        restarts=attempts[-1].number - 1 if attempts else 0,
    )
    return Part(job, tasks)


def _in_batches(ids: Collection[str]) -> list[list[str]]:
    listed = list(ids)
    return [listed[at : at + _IDS_IN_A_COMMAND] for at in range(0, len(ids), _IDS_IN_A_COMMAND)]
