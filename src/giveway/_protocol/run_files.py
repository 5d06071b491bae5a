"""The server, the supervisor and the job communicate through the files in one run's folder.

Nothing here needs the server to be alive, which is how a run outlives it. The folder belongs to
the server's user. The job can write only in `reports`.
"""

import contextlib
import json
import os
import time

# These are the commands on the control pipe. Each is safe to repeat.
NOTICE = b"n"
WITHDRAW = b"w"
STOP = b"s"
REMARK = b"r"

KILL_AFTER = 3.0
"""Seconds between the SIGTERM that stops a process tree and the SIGKILL that follows it."""


class RunFiles:
    """These are the paths in one run's folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.control = f"{folder}/control"
        """A pipe that only the supervisor reads, so it has a reader while the supervisor lives."""
        self.not_started = f"{folder}/not-started"
        """The supervisor removes this before it starts the job. Only while it is there is the job
        known not to have run, since any other file may be missing because someone removed it."""
        self.started = f"{folder}/started"
        """Written before the job is started. It says by which supervisor, and in which boot."""
        self.ended = f"{folder}/ended"
        """Written when nothing of the job is left. It has the exit code."""
        self.output = f"{folder}/output"
        self.older_output = f"{folder}/older-output"
        self.hooks = f"{folder}/hooks.log"
        """What the hooks that were called after this run printed, and how each ended."""
        self.terminal = f"{folder}/terminal"
        """The socket through which a client attaches to an interactive job."""
        self.pending_notice = f"{folder}/pending-notice"
        """The server writes a notice here. On NOTICE, the supervisor renames it to `notice`."""
        self.notice = f"{folder}/notice"
        self.remark = f"{folder}/remark"
        """A message that the supervisor shows on the job's terminal, on REMARK."""
        self.reports = f"{folder}/reports"
        self.watching = f"{self.reports}/watching"
        """The job creates this to say that it polls for notice, and needs no signal.

        It is empty, or has the id of the process that polls.
        """
        self.saved = f"{self.reports}/saved"
        """The job writes a SaveReport here after each checkpoint."""

    def restore_folder(self) -> None:
        """Make the folder again if it has been removed, unless the whole state folder has."""
        job_folder = os.path.dirname(self.folder)
        for folder in (os.path.dirname(job_folder), job_folder, self.folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
                os.chmod(folder, 0o711)  # The job's user may be another than the server's.


def write_json(path: str, record: object, mode: int = 0o600) -> None:
    """Write JSON so that a reader, even after a power cut, finds all of it or none."""
    partial = f"{path}.partial"
    with open(partial, "w", encoding="ascii") as file:
        os.fchmod(file.fileno(), mode)
        json.dump(record, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read_json(path: str) -> dict[str, object] | None:
    """Return the JSON object in a file, or None if the file is missing or holds anything else."""
    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def uptime() -> float:
    """Return a time that all processes share, whatever the date. On Linux it counts sleep too."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def boot_id() -> str:
    """Return an id that changes when the machine restarts, or the container that we run in does."""
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        machine = file.read().strip()
    try:
        with open("/proc/1/stat", "rb") as stat:
            _, _, fields_after_name = stat.read().rpartition(b")")
    except OSError:
        return machine
    init_start_time = int(fields_after_name.split()[19])
    return f"{machine}/{init_start_time}"
