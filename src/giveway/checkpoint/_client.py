"""A client is how a job hears of notice from its scheduler, and reports its checkpoints."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from giveway._protocol.save_report import SaveReport


class Save(NamedTuple):
    """A Save says at which step a training saved, and in which folder its checkpoints are."""

    folder: Path
    step: int


class SchedulerClient:
    """This base class is also the client outside Giveway, where it hears and reports nothing."""

    scheduled = False
    """Whether Giveway or Slurm runs this job, so that it can get notice."""
    is_one_of_several = False
    """Whether the scheduler started this process as one of several ranks."""
    requeues_itself = False
    in_pod = False
    notice_file = ""

    def __init__(self) -> None:
        self.is_started_again = self.scheduled
        """Whether the scheduler runs the same command again after the job has given way."""
        self.last_save: Save | None = None
        self.first_variables = dict(os.environ)
        """The environment before training, in which frameworks set variables of their own."""
        self.trainings: dict[Path, list[int]] = {}
        """For each folder, the indices of the trainings that this process has begun there."""
        self.last_saves: dict[Path, str] = {}
        """For each training's folder, its save after a `break`, if nothing is trained since."""

    def attempt(self) -> str:
        """Return a key that the processes of this attempt share, and those of no other."""
        return f"{self.identity()} {os.environ.get('GIVEWAY_ATTEMPT')}"

    def is_first_attempt(self) -> bool:
        return os.environ.get("GIVEWAY_ATTEMPT") == "1"

    def job_id(self) -> str | None:
        return os.environ.get("GIVEWAY_JOB_ID")

    def job_folder(self) -> str:
        """Return the folder for this job's checkpoints, or "" if it has none."""
        return os.environ.get("GIVEWAY_CHECKPOINT_DIR", "")

    def listen(self) -> None:
        """Install the handler of a signal that brings notice."""

    def has_notice(self) -> bool:
        try:
            return self.scheduled and os.stat(self.notice_file).st_size > 0
        except OSError:
            return False

    def identity(self) -> str:
        """Return a key that is equal for ranks whose reports would repeat each other."""
        return self.notice_file

    def run_key(self) -> str:
        """Return a key by which a job knows its own checkpoints in its first attempt."""
        return self.identity()

    def report_watching(self) -> None:
        """Tell the scheduler that this job polls for notice."""

    def report_save(self, report: SaveReport) -> None:
        """Report a checkpoint. This never raises, so training goes on if it cannot be sent."""

    def retract_report(self) -> None:
        """Stop repeating a report of a final save, since the job carries on after all."""

    def flush(self) -> None:
        """Wait briefly for the last report to be delivered."""

    def report_stopped(self) -> None:
        """Note that this process has saved and gives way. Every rank calls this."""

    def is_asked_to_requeue(self) -> bool:
        """Return whether this process has had a notice after which the job requeues itself."""
        return False

    def requeue(self, *, is_asked: bool, is_terminated: Callable[[], bool]) -> None:
        """Have the job run again, where the scheduler does not see to that. This never raises."""


class LocalClient(SchedulerClient):
    """On one machine, a job reports by writing files in its run's folder."""

    scheduled = True

    def __init__(self, notice_file: str, saved_file: str) -> None:
        super().__init__()
        self.notice_file = notice_file
        self._saved_file = saved_file

    def identity(self) -> str:
        return self._saved_file

    def report_watching(self) -> None:
        _write_atomically(os.environ.get("GIVEWAY_WATCHING_FILE"), b"%d" % os.getpid())

    def report_save(self, report: SaveReport) -> None:
        _write_atomically(self._saved_file, report.encode())


def _write_atomically(path: str | None, content: bytes) -> None:
    if path:
        partial = f"{path}.{os.getpid()}"
        with contextlib.suppress(OSError):
            with open(partial, "wb") as file:
                file.write(content)
            os.replace(partial, path)
