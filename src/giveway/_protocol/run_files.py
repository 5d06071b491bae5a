"""The folder of one run, through which the server, the supervisor and the job talk.

Nothing here needs the server to be alive, which is how a run outlives it. The folder belongs to
the server's user. Only `reports` is the job's to write in.
"""

import json
import os
import time

# Commands on the control pipe. Each is safe to repeat.
NOTICE = b"n"
WITHDRAW = b"w"
STOP = b"s"
REMARK = b"r"

KILL_AFTER = 3.0
"""Seconds between the SIGTERM that stops a process tree and the SIGKILL that follows it."""


class RunFiles:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.control = f"{folder}/control"
        """A pipe that only the supervisor reads, so it has a reader just while that one lives."""
        self.started = f"{folder}/started"
        """Written before the job is started. Without it, the job has not run."""
        self.ended = f"{folder}/ended"
        self.output = f"{folder}/output"
        self.older_output = f"{folder}/older-output"
        self.terminal = f"{folder}/terminal"
        self.pending_notice = f"{folder}/pending-notice"
        self.notice = f"{folder}/notice"
        self.remark = f"{folder}/remark"
        self.reports = f"{folder}/reports"
        self.watching = f"{self.reports}/watching"
        self.saved = f"{self.reports}/saved"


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
    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def uptime() -> float:
    """The same in every process, whatever the date is set to. On Linux, it counts sleep too."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def boot_id() -> str:
    """Changes when the machine restarts, or the container that we run in."""
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        machine = file.read().strip()
    try:
        with open("/proc/1/stat", "rb") as stat:
            return f"{machine}/{int(stat.read().rpartition(b')')[2].split()[19])}"
    except OSError:
        return machine
