"""A client is how a job hears of notice from its scheduler, and reports its checkpoints."""

import contextlib
import os
from pathlib import Path

from giveway._protocol.save_report import SaveReport


class SchedulerClient:
    """This base class is also the client outside Giveway, where it hears and reports nothing."""

    scheduled = False
    """Whether Giveway runs this job."""
    in_pod = False
    notice_file = ""

    def __init__(self) -> None:
        self.first_variables = dict(os.environ)
        """The environment before training, in which frameworks set variables of their own."""
        self.trainings: dict[Path, list[int]] = {}
        """For each folder, the indices of the trainings that this process has begun there."""
        self.last_saves: dict[Path, str] = {}
        """For each training's folder, its save after a `break`, if nothing is trained since."""

    def attempt(self) -> str:
        """Return a key that the processes of this attempt share, and those of no other."""
        return f"{self.identity()} {os.environ.get('GIVEWAY_ATTEMPT')}"

    def has_notice(self) -> bool:
        try:
            return self.scheduled and os.stat(self.notice_file).st_size > 0
        except OSError:
            return False

    def identity(self) -> str:
        """Return a key that is equal for ranks whose reports would repeat each other."""
        return self.notice_file

    def run_key(self) -> str:
        """Return a key by which a job knows its own checkpoints while GIVEWAY_ATTEMPT is 1."""
        return self.identity()

    def report_watching(self) -> None:
        """Tell the scheduler that this job polls for notice."""

    def report_save(self, report: SaveReport) -> None:
        """Report a checkpoint. This never raises, so training goes on if it cannot be sent."""

    def retract_report(self) -> None:
        """Stop repeating a report of a final save, since the job carries on after all."""

    def flush(self) -> None:
        """Wait briefly for the last report to be delivered."""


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
