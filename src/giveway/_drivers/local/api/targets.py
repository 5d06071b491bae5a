"""This module finds what a command names: a job, a sweep, a task or a range of tasks."""

import re
from typing import NamedTuple

from giveway._drivers.local.state.journal import Journal
from giveway._drivers.local.state.sweeps import SweepTasks
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.status import JobFilter
from giveway._protocol.task_numbers import TaskNumbers, split_task_id, task_id
from giveway._store.records import LIVE_STATES, JobRecord, JobState


class Target(NamedTuple):
    """A Target is one job or task, or several tasks of one sweep."""

    id: str
    record: JobRecord
    """For several tasks, their sweep's. For an uncreated task, one that is not stored."""
    tasks: SweepTasks | None = None
    """The sweep's tasks, unless the target is one job or task with a stored record."""
    numbers: TaskNumbers = TaskNumbers()
    """Those of them that are meant."""

    @property
    def group(self) -> SweepTasks | None:
        """The sweep's tasks, if the target is a sweep or a range and not one job or task."""
        return self.tasks if self.record.sweep else None

    @property
    def is_whole_sweep(self) -> bool:
        return self.record.sweep is not None and self.id == self.record.id

    @property
    def state(self) -> JobState:
        return self.tasks.state_of(self.numbers) if self.tasks else self.record.state

    @property
    def has_ended(self) -> bool:
        return self.state not in LIVE_STATES

    def live_ids(self) -> list[str]:
        """Return the ids of the jobs and tasks in it that the engine has."""
        if self.tasks:
            return self.tasks.ids(self.numbers)
        return [] if self.has_ended else [self.id]

    def in_states(self, states: list[str] | None) -> "Target | None":
        """Return the part of the target that is in one of these states, if any is."""
        if not (states and self.group):
            return self if not states or self.state in states else None
        by_state = self.group.by_state(self.numbers)
        numbers = TaskNumbers.union(by_state[state] for state in by_state if state in states)
        if not numbers:
            return None
        return self._replace(id=task_id(self.record.id, numbers), numbers=numbers)


def target_of(journal: Journal, record: JobRecord) -> Target:
    if not record.sweep:
        return Target(record.id, record)
    tasks = journal.tasks_of(record)
    return Target(record.id, record, tasks, tasks.numbers)


def find(journal: Journal, job_id: str) -> Target:
    """Return what an id names, or raise an error that says why there is no such thing."""
    if record := journal.find(job_id):
        return target_of(journal, record)
    sweep_id, listed = split_task_id(job_id)
    sweep = journal.find(sweep_id) if listed else None
    if sweep is None:
        raise _no_such_job(journal, sweep_id if listed else job_id)
    if not sweep.sweep:
        raise UserError(f"job {sweep_id} is not a sweep, so it has no tasks.")
    tasks = journal.tasks_of(sweep)
    try:
        numbers = TaskNumbers.parse(listed) & tasks.numbers
    except ValueError as error:
        raise UserError(f"{error}.") from None
    if not numbers:
        raise UserError(one_line(f"there is no task {job_id}. The sweep has {tasks.numbers}."))
    if len(numbers) > 1:
        return Target(task_id(sweep_id, numbers), sweep, tasks, numbers)
    if record := journal.find(task_id(sweep_id, numbers)):
        return Target(record.id, record)
    task = tasks.new_record(numbers.first)
    return Target(task.id, task, tasks, numbers)


def check_filter(wanted: JobFilter) -> None:
    for state in wanted.get("states", ()):
        if state not in list(JobState):
            raise UserError(one_line(f"there is no state '{state}'. {suggest(state, JobState)}"))


def add_sub_teams(wanted: JobFilter, policy: Policy) -> None:
    if team := wanted.get("team"):
        wanted["teams_below"] = [name for name in policy.teams if team in policy.ancestors(name)]


def choose(journal: Journal, job_ids: list[str], wanted: JobFilter) -> list[str]:
    """Return the ids of the live jobs that a filter chooses, and of the chosen tasks of sweeps."""
    check_filter(wanted)
    targets = (find(journal, job_id) for job_id in job_ids or journal.store.live_ids(wanted))
    chosen = (target.in_states(wanted.get("states")) for target in targets)
    return [target.id for target in chosen if target and not target.has_ended]


def _no_such_job(journal: Journal, job_id: str) -> UserError:
    if re.fullmatch("[1-9][0-9]*", job_id) and int(job_id) <= journal.last_serial:
        return UserError(
            f"job {job_id} has no record. Either it ended too long ago for the policy's "
            "retention.jobs, or the job store has been replaced."
        )
    return UserError(one_line(f"there is no job '{job_id}'. 'giveway status --all' lists them."))
