"""This module has the handle of a job."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self, Unpack

from giveway._backends.exit_codes import exit_code_of
from giveway._protocol.errors import suggest
from giveway._protocol.status import JobStatus
from giveway.jobs._errors import JobError, as_job_errors
from giveway.jobs._results import outcome_of, place_of_outcome
from giveway.jobs._scheduler import Scheduler, Where
from giveway.jobs._tracked_job import TrackedJob

_LOOK_EVERY = 0.1


class Job:
    """A Job is the handle of a job, a sweep or a task. `Job(7)` finds one by its id."""

    __module__ = "giveway.jobs"  # Stored pickles name the class by its public name.

    def __init__(self, id: str | int, **where: Unpack[Where]) -> None:
        if unknown := [name for name in where if name not in Where.__annotations__]:
            advice = suggest(unknown[0], Where.__annotations__)
            raise JobError(f"there is no option '{unknown[0]}'. {advice}")
        with as_job_errors():
            scheduler = Scheduler(where)
            self._tracked = TrackedJob(scheduler, scheduler.look_up(str(id)))

    @classmethod
    def _of(cls, tracked: TrackedJob) -> Self:
        job = cls.__new__(cls)
        job._tracked = tracked
        return job

    @property
    def id(self) -> str:
        """The id that the commands take, such as "7", or "7.3" for a task."""
        return self._tracked.id

    @property
    def state(self) -> str:
        """The state that `giveway status` shows now, such as "waiting", "running" or "done"."""
        with as_job_errors():
            self._tracked.refresh()
        return self._tracked.status["state"]

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the job to end, and return the code that `giveway wait` would exit with.

        After `timeout` seconds, raise TimeoutError. Neither that nor Ctrl-C ends the job.
        """
        return exit_code_of(self._wait(timeout))

    def result(self, timeout: float | None = None) -> Any:
        """Wait for a function's job, and return what the function returned or raise what it raised.

        If the job ends in any other way, raise JobFailed. `timeout` is as for `wait`.
        """
        place_of_outcome(self._tracked.status)  # A job that has none is refused before the wait.
        job = self._wait(timeout)
        with as_job_errors():
            outcome = outcome_of(job, self._tracked.scheduler)
        if outcome.error is not None:
            raise outcome.error
        return outcome.value

    def cancel(self) -> None:
        """End the job, whether it waits or runs. One that has ended is left as it is."""
        with as_job_errors():
            self._tracked.cancel()

    def logs(self) -> str:
        """Return what the job has printed so far, in all its attempts, standard error included."""
        scheduler = self._tracked.scheduler
        output = bytearray()
        with as_job_errors():
            job = scheduler.look_up(self.id, for_output=True)
            if job.get("tasks"):
                raise JobError(
                    f"{self.id} is several tasks, and each has its own output. "
                    "Ask for a task's, as in Job('7.3').logs()."
                )
            for attempt in range(1, job["attempts"] + 1):
                if output and not output.endswith(b"\n"):
                    output += b"\n"  # The attempt before was stopped in the middle of a line.
                reader = scheduler.backend.open_output(self.id, attempt)
                for _, data in reader.read():
                    output += data
            if job["attempts"] and job["exit_code"] is not None and reader.was_removed():
                raise JobError(f"the output of job {self.id} has been removed.")
        return output.decode(errors="replace")

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Job) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        """A handle can be an argument of a call, which then finds the job for itself."""
        return partial(type(self), **self._tracked.scheduler.where), (self.id,)

    def _wait(self, timeout: float | None) -> JobStatus:
        tracked = self._tracked
        deadline = None if timeout is None else time.monotonic() + timeout
        with as_job_errors():
            tracked.refresh()
            while (job := tracked.status)["ended_at"] is None:
                if deadline is None:
                    tracked.follow_to_its_end()
                elif (left := deadline - time.monotonic()) > 0:
                    time.sleep(min(left, _LOOK_EVERY))
                    tracked.refresh()
                else:
                    raise TimeoutError(f"job {self.id} is still {job['state']}.")
        return job
