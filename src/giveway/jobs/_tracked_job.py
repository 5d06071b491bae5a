"""This module follows one job, for its handle and for its future."""

import contextlib
import threading
from collections.abc import Iterator

from giveway._protocol.client import NoServer
from giveway._protocol.status import JobStatus
from giveway.jobs._scheduler import Scheduler


class TrackedJob:
    """A TrackedJob holds the latest that is known of a job. Its methods raise UserError."""

    def __init__(self, scheduler: Scheduler, status: JobStatus) -> None:
        self.scheduler = scheduler
        self.id = status["id"]
        self.status = status
        self._backend = scheduler.backend
        self._lock = threading.Lock()
        self._unanswered: Iterator[JobStatus] | None = None
        """A watch that has had no answer. It is kept, as in time it restarts a crashed server."""

    def take(self, status: JobStatus) -> None:
        with self._lock:
            self.status = status
            self._unanswered = None

    def refresh(self) -> bool:
        """Ask how the job is now. If the scheduler is away, keep what is known and return False."""
        with self._lock:
            known = self.status
            if known["ended_at"] is not None:
                with contextlib.suppress(NoServer):  # It may have been rerun since.
                    self.status = next(self._backend.watch(self.id))
                return self.status is not known
            updates, self._unanswered = self._unanswered, None
            if updates is None:
                updates = self._backend.watch(self.id, known=known)
                next(updates)
            self.status = next(updates)
            if self.status is known:
                self._unanswered = updates
            return self.status is not known

    def follow_to_its_end(self) -> None:
        for status in self._backend.watch(self.id, known=self.status):
            self.take(status)

    def cancel(self) -> None:
        self.take(self._backend.cancel(self.id))
