"""This module describes what keeps a job out of the queue: a gate, or its place in a sweep."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from giveway._protocol.task_numbers import TaskNumbers


class Gate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Gate is all that a job still waits for before it may join the queue."""

    after: tuple[str, ...] = ()
    """The jobs that must succeed first."""
    after_any: tuple[str, ...] = ()
    """The jobs that must end first, in whatever way."""
    not_before: float | None = None
    is_back_off: bool = False
    """Whether `not_before` is the pause before a retry, and not the user's own time."""
    held_by: str | None = None
    """The user who has put the job on hold."""

    @property
    def awaited(self) -> tuple[str, ...]:
        return self.after + self.after_any

    def is_early(self, now: float) -> bool:
        return self.not_before is not None and now < self.not_before

    def is_open(self, now: float) -> bool:
        return not (self.awaited or self.held_by or self.is_early(now))

    def without(self, job_id: str) -> "Gate":
        """Return the gate as it is once a job that it waits for has ended as it had to."""
        return replace(
            self,
            after=tuple(each for each in self.after if each != job_id),
            after_any=tuple(each for each in self.after_any if each != job_id),
        )


class Sweep(NamedTuple):
    """A Sweep is many tasks of one job's description. Each becomes a job when its turn is near."""

    uncreated: TaskNumbers
    """The tasks that are not jobs yet."""
    at_once: int | None = None
    """The most tasks that may be in the queue or running together."""
    has_failures: bool = False
    """Whether any task has ended without succeeding."""
    between_runs: int = 0
    """How many tasks are no jobs for the moment, and yet count towards `at_once`."""
    is_only_a_label: bool = False
    """Whether each task is a workload of its own, so that the sweep cannot speak for it."""
