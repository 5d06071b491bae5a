"""Under Slurm, notice is a signal, and a job that has saved asks to be requeued."""

import atexit
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from giveway._slurm import notice
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import MissingCommandError, SlurmError, UnreachableError
from giveway._slurm.jobs import Job
from giveway.checkpoint._client import SchedulerClient
from giveway.checkpoint._errors import warn
from giveway.checkpoint._on_slurm import progress
from giveway.checkpoint._on_slurm.listener import Listener, is_in_batch_script
from giveway.checkpoint._on_slurm.unsaved import Unsaved

_OF_THE_PLACEMENT = re.compile(
    r"SLURM|SRUN_|PMIX?_|OMPI_|ROCR_VISIBLE|GPU_DEVICE_ORDINAL|ZE_AFFINITY|(HOSTNAME|TMPDIR)$"
)
_POLL_INTERVAL = 0.1
_PEERS_TIMEOUT = 600
_TIME_TO_REQUEUE = 15
"""These seconds are kept free before the job's end, and waited for Slurm to act."""
_TRIES = 3

T = TypeVar("T")


class SlurmClient(SchedulerClient):
    """A SlurmClient asks nothing of the controller until the job has saved on notice."""

    scheduled = True
    requeues_itself = True

    def __init__(self) -> None:
        super().__init__()
        variables = self.first_variables
        self.first_variables = {
            name: value for name, value in variables.items() if not _OF_THE_PLACEMENT.match(name)
        }
        # Each task of an array has its own SLURM_JOB_ID, which it keeps when it is requeued.
        self._raw_id = variables["SLURM_JOB_ID"]
        self._name = f"{variables['SLURM_CLUSTER_NAME']}-{self._raw_id}"
        self._restarts = variables.get("SLURM_RESTART_COUNT") or "0"
        self.is_one_of_several = variables.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        # A batch job has ENVIRONMENT, unless --export keeps it from a step. A notebook may be
        # served from a batch job, but its cells are run by hand.
        is_batch = "ENVIRONMENT" in variables or "SLURM_EXPORT_ENV" in variables
        self.is_started_again = is_batch and not hasattr(sys, "ps1")
        self._shared_folder = Path(variables.get("SLURM_SUBMIT_DIR", ""), "checkpoints").absolute()
        self._is_signalled = False
        self._listener: Listener | None = None
        self._unsaved: Unsaved | None = None
        self.listen()

    def identity(self) -> str:
        return self._name

    def attempt(self) -> str:
        return f"{self._name}-{self._restarts}"

    def is_first_attempt(self) -> bool:
        return self.is_started_again and self._restarts == "0"

    def job_id(self) -> str | None:
        return self._name if self.is_started_again else None

    def job_folder(self) -> str:
        own = str(self._shared_folder / self._name) if self.is_started_again else ""
        return super().job_folder() or own

    def listen(self) -> None:
        signum = signal.Signals[f"SIG{notice.SIGNAL}"]
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signum, lambda *_: setattr(self, "_is_signalled", True))
            signal.siginterrupt(signum, False)  # Not every library's I/O survives EINTR.

    def has_notice(self) -> bool:
        return self._is_signalled or bool(self._listener and self._listener.heard())

    def is_asked_to_requeue(self) -> bool:
        heard = self._listener.heard() if self._listener else ""
        return self._is_signalled or heard == notice.SIGNAL

    def report_watching(self) -> None:
        if self.is_started_again and is_in_batch_script():
            self._listener = Listener(self._raw_id)
        self._unsaved = Unsaved(self._folder() / f".giveway-unsaved-{self.attempt()}")
        self._unsaved.join()
        atexit.register(self._close, os.getpid())
        self._mention_other_checkpoints()

    def report_stopped(self) -> None:
        if self._unsaved:
            self._unsaved.leave()

    def requeue(self, *, is_asked: bool, is_terminated: Callable[[], bool]) -> None:
        cluster = Cluster()
        try:
            job = self._own_job(cluster)
            if not self._wait_for_others(job):
                # If this process exited, its launcher might kill the one that is to requeue.
                _wait_until(lambda: is_terminated() or not (job.is_batch and job.may_requeue))
            elif cause := self._cause_to_end(job, is_asked=is_asked):
                self._warn_of_end(cause)
            else:
                warn(f"requeueing job {job.id}.")
                _retried(lambda: cluster.commands.run(*notice.requeue_command(job.id)))
                _wait_until(is_terminated)  # Or the batch script would go on to its next line.
        except MissingCommandError:
            self._wait_for_others(None)
            self._warn_of_end("Slurm's commands are not on PATH here")
        except SlurmError as error:
            # Slurm may be so quick to end the job that it ends scontrol too.
            if not is_terminated():
                self._warn_of_end(str(error).rstrip("."))

    def _own_job(self, cluster: Cluster) -> Job:
        """Return the job, with the id that names it alone. Its number may name a whole array."""
        for job in _retried(lambda: cluster.jobs([self._raw_id])):
            if job.raw_id == self._raw_id:
                return job
        raise SlurmError(f"Slurm knows no job {self._raw_id}.")

    def _wait_for_others(self, job: Job | None) -> bool:
        """Wait until the job's other processes have saved, and return whether this one requeues."""
        give_up_at = time.time() + _PEERS_TIMEOUT
        if job and job.end and job.state == "RUNNING":
            give_up_at = min(give_up_at, job.end - _TIME_TO_REQUEUE)
        while self._unsaved and (is_chosen := self._unsaved.claim()) is not True:
            if is_chosen is False:
                return False
            if time.time() > give_up_at:
                warn("another process of this job polls for notice, and has not given way.")
                self._unsaved.abandon()
                break
            time.sleep(_POLL_INTERVAL)
        return True

    def _cause_to_end(self, job: Job, *, is_asked: bool) -> str | None:
        if job.state != "RUNNING":
            return "Slurm is already ending this run of it"
        if not job.is_batch:
            return "it is not a batch job"
        if not job.may_requeue:
            return "it was submitted without --requeue"
        if job.preempt_time:
            return None  # It is not the job's fault if it had no time to get further.
        if not is_asked:
            return "it has had no notice from Slurm"
        return progress.note_attempt(self._folder(), self._name, self.last_save)

    def _warn_of_end(self, cause: str) -> None:
        save = self.last_save
        where = f" Step {save.step} is saved in {save.folder}." if save else ""
        warn(f"this job does not requeue itself, since {cause}.{where}")

    def _mention_other_checkpoints(self) -> None:
        """The same script saved in `checkpoints` until its job asked for notice."""
        is_in_own_folder = self._folder() in self.trainings and not super().job_folder()
        if is_in_own_folder and self.is_first_attempt() and any(Path().glob("checkpoints/save-*")):
            warn(
                f"this job saves in {self._folder()}, and does not resume from ./checkpoints. "
                "To do so, set GIVEWAY_CHECKPOINT_DIR=checkpoints."
            )

    def _folder(self) -> Path:
        return Path(self.job_folder() or self._shared_folder).expanduser().absolute()

    def _close(self, owner: int) -> None:
        if os.getpid() != owner or not self._unsaved:
            return
        self._unsaved.leave()
        if not self.has_notice():  # Otherwise the folder's removal is left to one that gives way.
            self._unsaved.claim()
        if self._listener:
            self._listener.close()


def _retried(ask: Callable[[], T]) -> T:
    """Ask again if the controller is busy or absent. Slurm's commands wait before they fail."""
    for _ in range(_TRIES - 1):
        with contextlib.suppress(UnreachableError):
            return ask()
    return ask()


def _wait_until(is_terminated: Callable[[], bool]) -> None:
    give_up_at = time.monotonic() + _TIME_TO_REQUEUE
    while not is_terminated() and time.monotonic() < give_up_at:
        time.sleep(_POLL_INTERVAL)
