"""This module keeps the state of each task of a sweep, without a record for those to come."""

from collections.abc import Iterable

from msgspec.structs import replace

from giveway._model.gates import Sweep
from giveway._model.progress import JobProgress
from giveway._model.reasons import AnyReason
from giveway._protocol.placeholders import fill, values_of_task
from giveway._protocol.task_numbers import TaskNumbers, task_id
from giveway._store.records import LIVE_STATES, JobRecord, JobState

_NONE = TaskNumbers()
_OF_THE_WHOLE_SWEEP = {"after", "after_any", "begin", "on_exit", "reruns", "repeats"}
"""Tasks do not inherit these keys of a sweep's `launch`."""
UNSUCCESSFUL = (
    JobState.FAILED,
    JobState.TIMED_OUT,
    JobState.PREEMPTED,
    JobState.RECLAIMED,
    JobState.CANCELLED,
)
"""A sweep that has ended takes the first of these states in which it has a task."""


class SweepTasks:
    """These are the tasks of one sweep. A task gets a record only once the engine makes it a job.

    Until then it counts as waiting, or as cancelled if it has been dropped.
    """

    def __init__(self, record: JobRecord, made: dict[JobState, TaskNumbers]) -> None:
        """`made` has the tasks that have records, by their state."""
        assert record.sweep
        self.record = record
        self._sweep = record.sweep
        self._made = made
        self.numbers = TaskNumbers.parse(self._sweep.numbers)
        self.dropped = TaskNumbers.parse(self._sweep.dropped)

    def made(self, states: Iterable[JobState] = JobState) -> TaskNumbers:
        """Return the tasks in these states that have records."""
        found = _NONE
        for state in states:
            found |= self._made.get(state, _NONE)
        return found

    @property
    def unmade(self) -> TaskNumbers:
        return self.numbers - self.made() - self.dropped

    def by_state(self, numbers: TaskNumbers) -> dict[JobState, TaskNumbers]:
        """Divide some of the tasks by their state. No state is empty."""
        without_records = {JobState.WAITING: self.unmade, JobState.CANCELLED: self.dropped}
        divided = {
            state: numbers & (self.made([state]) | without_records.get(state, _NONE))
            for state in JobState
        }
        return {state: tasks for state, tasks in divided.items() if tasks}

    def state_of(self, numbers: TaskNumbers) -> JobState:
        """Return the one state that stands for these tasks."""
        present = self.by_state(numbers)
        order = (JobState.RUNNING, JobState.STOPPING, JobState.WAITING, *UNSUCCESSFUL)
        return next((state for state in order if state in present), JobState.DONE)

    def live(self, numbers: TaskNumbers) -> list[str]:
        """Return the ids of those of these tasks that are jobs, and have not ended."""
        return [task_id(self.record.id, number) for number in numbers & self.made(LIVE_STATES)]

    def for_engine(self) -> Sweep:
        return Sweep(
            self.unmade, self._sweep.at_once, bool(self.dropped or self.made(UNSUCCESSFUL))
        )

    def note_state(self, task: JobRecord) -> None:
        assert task.task is not None
        if task.task not in self._made.get(task.state, _NONE):
            self._made = {state: each.without(task.task) for state, each in self._made.items()}
            self._made[task.state] = self._made.get(task.state, _NONE).adding(task.task)

    def drop(self, numbers: TaskNumbers, reason: AnyReason | None, now: float) -> None:
        """Cancel those of these tasks that are not jobs yet."""
        if dropped := numbers & self.unmade:
            self._set_dropped(self.dropped | dropped)
            self._sweep.dropped_at = now
            self._sweep.dropped_for = reason

    def take_back(self, numbers: TaskNumbers) -> None:
        """Let those of these tasks that were dropped wait again."""
        self._set_dropped(self.dropped - numbers)

    def _set_dropped(self, numbers: TaskNumbers) -> None:
        self.dropped = numbers
        self._sweep.dropped = str(numbers)

    def new_task(self, number: int) -> JobRecord:
        """Return a record for a task that has none. It is not stored, and nothing is noted."""
        sweep = self.record
        values = values_of_task(self._sweep.each, number)
        in_command = {"task": str(number), **values}
        command = [fill(word, in_command) for word in sweep.launch["command"]]
        launch = {key: sweep.launch[key] for key in sweep.launch.keys() - _OF_THE_WHOLE_SWEEP}
        spec = replace(sweep.spec, id=task_id(sweep.id, number), sweep=sweep.id)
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
        if number in self.dropped:
            task.state = JobState.CANCELLED
            task.reason = self._sweep.dropped_for
            task.ended_at = self._sweep.dropped_at
        return task
