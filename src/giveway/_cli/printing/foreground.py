"""This module keeps `giveway run` with its job until that ends, as a shell stays with a command."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from giveway._cli.printing.follower import Follower, report_end
from giveway._cli.printing.job_output import OutputCopier
from giveway._cli.printing.output import remark
from giveway._cli.printing.sweep_progress import SweepProgress

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend
    from giveway._protocol.status import JobStatus


def stay_with(
    backend: Backend, job: JobStatus, *, interactive: bool, at_first: Callable[[], None]
) -> int:
    """Follow a job to its end and return its exit code. Ctrl-C or SIGTERM cancels it.

    That holds during `at_first` too, which may take a moment.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job_id = job["id"]
    output = None if interactive else OutputCopier(backend, job_id, merged=False)
    follower = SweepProgress() if job.get("tasks") else Follower(backend, output)
    try:
        at_first()
        if interactive:
            return report_end(_interact(backend, job, follower))
        return report_end(_follow(backend, job, follower))
    except KeyboardInterrupt:
        return report_end(_follow(backend, backend.cancel(job_id), follower))
    except OSError:  # Its output has nowhere to go.
        remark(f"job {job_id} runs on; 'giveway cancel {job_id}' ends it")
        raise


def _follow(backend: Backend, known: JobStatus, follower: Follower | SweepProgress) -> JobStatus:
    job = known
    for job in backend.watch(known["id"], for_output=True, known=known):
        follower.show(job)
    return job


def _interact(backend: Backend, known: JobStatus, follower: Follower | SweepProgress) -> JobStatus:
    # Closing the window gives up the job, whether or not it has started.
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    job = known
    has_attached = False
    for job in backend.watch(known["id"], for_output=True, known=known):
        if has_attached:
            continue  # Its terminal has shown whatever there was to say.
        follower.show(job)
        if job["state"] in ("running", "stopping"):
            has_attached = backend.attach(job["id"])
    return job
