"""This module keeps the state of each task of a sweep, without a record for those to come."""

from collections.abc import Iterable

from msgspec.structs import replace

from giveway._model.gates import Sweep
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason, DependencyFailed
from giveway._protocol.command.placeholders import fill, values_of_task
from giveway._protocol.task_numbers import TaskNumbers, task_id
from giveway._store.records import LIVE_STATES, Cancellation, JobRecord, JobState

UNSUCCESSFUL = (
    JobState.FAILED,
    JobState.TIMED_OUT,
    JobState.PREEMPTED,
    JobState.RECLAIMED,
    JobState.CANCELLED,
)
"""A sweep that has ended takes the first of these states in which it has a task."""

_NONE = TaskNumbers()
_OF_THE_WHOLE_SWEEP = {"after", "after_any", "begin", "on_exit", "times_reopened"}
"""Tasks do not inherit these keys of a sweep's `launch`."""


class SweepTasks:
    """These are the tasks of one sweep, each of which is in one of three sets.

    A *created* task has a record, and is a job to the engine. A task is created when its turn is
    near, or when a command singles it out. An *uncreated* one still waits for that. One that was
    *cancelled early* was cancelled while it was uncreated.
    """

    def __init__(self, record: JobRecord, created: dict[JobState, TaskNumbers]) -> None:
        assert record.sweep
        self.record = record
        self._sweep = record.sweep
        self._created = created
        self.numbers = TaskNumbers.parse(self._sweep.numbers)
        self._cancelled_early = {
            each.reason: (TaskNumbers.parse(each.numbers), each.at)
            for each in self._sweep.cancelled_early
        }

    def created(self, states: Iterable[JobState] = JobState) -> TaskNumbers:
        return TaskNumbers.union(self._created.get(state, _NONE) for state in states)

    @property
    def cancelled_early(self) -> TaskNumbers:
        return TaskNumbers.union(numbers for numbers, _ in self._cancelled_early.values())

    @property
    def cancelled_early_by_a_dependency(self) -> TaskNumbers:
        return TaskNumbers.union(
            numbers
            for reason, (numbers, _) in self._cancelled_early.items()
            if isinstance(reason, DependencyFailed)
        )

    @property
    def uncreated(self) -> TaskNumbers:
        return self.numbers - self.created() - self.cancelled_early

    def by_state(self, numbers: TaskNumbers) -> dict[JobState, TaskNumbers]:
        """Divide some of the tasks by their state. No state is empty."""
        others = {JobState.WAITING: self.uncreated, JobState.CANCELLED: self.cancelled_early}
        divided = {
            state: numbers & (self.created([state]) | others.get(state, _NONE))
            for state in JobState
        }
        return {state: tasks for state, tasks in divided.items() if tasks}

    def state_of(self, numbers: TaskNumbers) -> JobState:
        """Return the one state that stands for these tasks."""
        present = self.by_state(numbers)
        order = (JobState.RUNNING, JobState.STOPPING, JobState.WAITING, *UNSUCCESSFUL)
        return next((state for state in order if state in present), JobState.DONE)

    def ids(self, numbers: TaskNumbers, states: Iterable[JobState] = LIVE_STATES) -> list[str]:
        """Return the ids of those of these tasks that are created, and in one of the states."""
        return [task_id(self.record.id, number) for number in numbers & self.created(states)]

    def for_engine(self) -> Sweep:
        has_failures = bool(self.cancelled_early or self.created(UNSUCCESSFUL))
        return Sweep(self.uncreated, self._sweep.at_once, has_failures)

    def note_state(self, task: JobRecord) -> None:
        assert task.task is not None
        if task.task not in self._created.get(task.state, _NONE):
            self._created = {
                state: each.without(task.task) for state, each in self._created.items()
            }
            self._created[task.state] = self.created([task.state]).adding(task.task)

    def cancel_early(self, numbers: TaskNumbers, reason: AnyReason, now: float) -> None:
        """Cancel those of these tasks that are uncreated."""
        if cancelled := numbers & self.uncreated:
            earlier, _ = self._cancelled_early.get(reason, (_NONE, now))
            self._cancelled_early[reason] = (earlier | cancelled, now)
            self._update_record()

    def uncancel(self, numbers: TaskNumbers) -> None:
        """Let those of these tasks that were cancelled early wait again."""
        for reason, (cancelled, at) in self._cancelled_early.items():
            self._cancelled_early[reason] = (cancelled - numbers, at)
        self._update_record()

    def _update_record(self) -> None:
        self._sweep.cancelled_early = [
            Cancellation(str(numbers), reason, at)
            for reason, (numbers, at) in self._cancelled_early.items()
            if numbers
        ]

    def new_record(self, number: int) -> JobRecord:
        """Return a record for a task that has none. That alone does not create the task."""
        sweep = self.record
        values = values_of_task(self._sweep.each, number)
        in_command = {"task": str(number), **values}
        command = [fill(word, in_command) for word in sweep.launch["command"]]
        launch = {key: sweep.launch[key] for key in sweep.launch.keys() - _OF_THE_WHOLE_SWEEP}
        spec = replace(sweep.spec, id=task_id(sweep.id, number), sweep_id=sweep.id)
        task = JobRecord(
            id=spec.id,
            serial=sweep.serial,
            task=number,
            name=sweep.name,
            uid=sweep.uid,
            spec=spec,
            launch=launch | {"command": command, "values": values},
            environment=sweep.environment,
            progress=JobProgress(waiting_since=spec.submitted_at),
        )
        for reason, (cancelled, at) in self._cancelled_early.items():
            if number in cancelled:
                task.state = JobState.CANCELLED
                task.reason = reason
                task.ended_at = at
        return task
