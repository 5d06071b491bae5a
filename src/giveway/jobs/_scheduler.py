"""This module chooses the backend. The rest of the package does not know which it is."""

import logging
import threading

from giveway._backends.job_spec import JobSpec
from giveway._backends.local import LocalBackend
from giveway._backends.protocol import Backend, StoredJobs
from giveway._protocol.client import NoAnswer, NoServer
from giveway._protocol.home import Home, find_home
from giveway._protocol.status import JobStatus

AWAY = (NoServer, NoAnswer)
"""These errors say that the scheduler is away. It may or may not have acted on the request."""

_log = logging.getLogger("giveway.jobs")

# A backend reads the umask by setting it, and two threads that did so at once would change it.
_submitting = threading.Lock()


def remark(text: str) -> None:
    """This logs, since a filter of `warnings` could raise after a job has been submitted."""
    _log.warning("giveway: %s", text)


class Scheduler:
    """This is the scheduler that `giveway run` would use. Its methods raise UserError."""

    def __init__(self) -> None:
        self._home = find_home()
        self.backend: Backend = LocalBackend(self._home, remark)

    def check(self, spec: JobSpec) -> None:
        """Refuse a job as `submit` would, and submit nothing."""
        with _submitting:
            self.backend.dry_run(spec)

    def submit(self, spec: JobSpec) -> JobStatus:
        with _submitting:
            job = self.backend.submit(spec)
        if job.get("over_cap"):
            remark(
                f"warning: job {job['id']} is beyond team {job['team']}'s cap on protected GPUs. "
                f"See 'giveway why {job['id']}'."
            )
        if (reason := job["reason"]) and reason["kind"] == "reserved":
            remark(f"job {job['id']} cannot start yet: {reason['text']}.")
        return job

    def look_up(self, job_id: str, *, for_output: bool = False) -> JobStatus:
        """Return a job, from the job store if no server is running."""
        # A backend keeps the copy of the store that it first read, so each look needs a new one.
        backend = LocalBackend(self._home, remark, _open_store)
        return next(backend.watch(job_id, for_output=for_output))


def _open_store(home: Home) -> StoredJobs:
    from giveway._drivers.local import offline

    return offline.StoredJobs(home)
