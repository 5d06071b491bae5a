"""This module has the future of one call, and the steps from its submission to its result."""

import concurrent.futures
import contextlib
import threading
from typing import Any, TypeVar

from giveway._backends.job_spec import JobSpec
from giveway._protocol.errors import TRY_AGAIN, UserError
from giveway._protocol.status import JobStatus
from giveway.jobs._call_folder import CallFolder
from giveway.jobs._call_jobs import job_that_runs, without_past_deadline
from giveway.jobs._job import Job
from giveway.jobs._results import outcome_of
from giveway.jobs._scheduler import AWAY, Scheduler
from giveway.jobs._tracked_job import TrackedJob

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A Future is the standard library's, with the handle of the job that makes its call."""

    job: Job | None = None
    """It is None until the call has been submitted, as while `at_once` holds it back."""

    _call: "Call | None" = None

    def cancel(self) -> bool:
        """Cancel the call unless it has started. `job.cancel()` ends one that has."""
        call = self._call
        return call.cancel() if call else super().cancel()


class Call:
    """A Call takes one future through its steps.

    The future is pending until its job first starts. It is then running, through any preemptions.
    A step that raises one of AWAY can be taken again later.
    """

    def __init__(self, scheduler: Scheduler, spec: JobSpec, folder: CallFolder | None) -> None:
        self.future: Future[Any] = Future()
        self.future._call = self
        self.tracked: TrackedJob | None = None
        self.is_over = False
        """Whether the future is done, and no job of it is left."""
        self._scheduler = scheduler
        self._spec = spec
        self._folder = folder
        self.step = threading.RLock()
        """This keeps one thread from cancelling the call while another submits it.

        The future's callbacks, which may do anything, never run under it.
        """
        self._may_have_a_job = False
        """Whether a submission was cut short, and so may have made a job whose id is unknown."""
        self._is_pending = True
        self._is_cancelled = False
        """Whether the future was cancelled while it was pending."""
        self._is_unwanted = False
        """Whether its job is to be cancelled, as a running future's is after Ctrl-C."""

    def cancel(self, *, even_if_started: bool = False) -> bool:
        """Cancel the call and its job, unless that has started. Return whether the future is."""
        with self.step:
            if self.tracked and self._is_pending:
                with contextlib.suppress(UserError):
                    self.tracked.take(next(self._scheduler.backend.watch(self.tracked.id)))
                self._note_start()
            was_pending = self._is_pending
            if was_pending or even_if_started:
                self._is_unwanted = True
                with contextlib.suppress(UserError):  # `advance` tries again.
                    self._cancel_job()
            if was_pending:
                self._is_pending = False
                self._is_cancelled = True
                if not (self.tracked or self._may_have_a_job):
                    self._end()
        if was_pending:
            concurrent.futures.Future.cancel(self.future)
            self.future.set_running_or_notify_cancel()  # `wait` and `as_completed` need this.
        return self._is_cancelled

    def submit(self) -> None:
        """Give the call its job, if it still needs one."""
        with self.step:
            if self.tracked or self.is_over:
                return
            if job := self._find_or_submit():
                self.tracked = TrackedJob(self._scheduler, job)
                self.future.job = Job._of(self.tracked)
            else:
                self._end()

    def refresh(self) -> None:
        """Ask about the call's job alone."""
        try:
            if self.tracked:
                self.tracked.refresh()
        except UserError as error:
            if error.exit_code != TRY_AGAIN:
                raise

    def advance(self) -> None:
        """Act on what is known of the job."""
        with self.step:
            if self.tracked is None or self.is_over:
                return
            if self._is_unwanted:
                self._cancel_job()
            self._note_start()
            job = self.tracked.status
            if job["ended_at"] is None:
                return
            if self._is_cancelled:
                self._end()
                return
            self._mark_running()
        outcome = outcome_of(job, self._scheduler)
        if outcome.error is not None:
            self.fail(outcome.error)
            return
        # Each call has its own copy of the arguments, which may be large.
        if self._folder:
            with contextlib.suppress(OSError):
                self._folder.call.unlink()
        self._end()
        self.future.set_result(outcome.value)

    def fail(self, error: BaseException) -> None:
        with self.step:
            self._mark_running()
            self._end()
        if not (self._is_cancelled or self.future.done()):
            self.future.set_exception(error)

    def _find_or_submit(self) -> JobStatus | None:
        if self._may_have_a_job:
            if job := job_that_runs(self._scheduler, self._spec.command):
                return job
            self._may_have_a_job = False
        if self._is_unwanted:
            return None
        self._may_have_a_job = True
        try:
            return self._scheduler.submit(without_past_deadline(self._spec))
        except UserError as error:
            self._may_have_a_job = isinstance(error, AWAY)
            raise

    def _cancel_job(self) -> None:
        if self.tracked and self.tracked.status["ended_at"] is None:
            self.tracked.cancel()

    def _note_start(self) -> None:
        if self.tracked and self.tracked.status["attempts"]:
            self._mark_running()

    def _mark_running(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self.future.set_running_or_notify_cancel()

    def _end(self) -> None:
        self.is_over = True
        if self._folder and not self.tracked:
            self._folder.remove()
        # With no cycle between the two, a large result is freed as soon as its future is dropped.
        self.future._call = None
