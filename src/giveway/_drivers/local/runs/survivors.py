"""This module finds the supervisors that earlier servers left running.

It asks the kernel and not the state folder, since any file there may have been removed.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from giveway._protocol.home import Home
from giveway._store.records import WholeJob


class Survivor(NamedTuple):
    """This is a live supervisor."""

    process: psutil.Process
    control: str
    """A path to its control pipe, which works even if the pipe's own name has gone."""
    records: WholeJob | None
    """The job as it was at the launch. A supervisor of version 0.1.0 does not have it."""


Survivors = dict[tuple[str, str], Survivor]
"""These are keyed by the job's id and the name of the run's folder."""


def find_survivors(home: Home) -> Survivors:
    survivors: Survivors = {}
    jobs_folder = os.path.realpath(home.jobs)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            folder = _run_folder_of(process)
            if folder and os.path.realpath(folder.parent.parent) == jobs_folder:
                survivor = Survivor(process, _control_of(process), _records_of(process))
                survivors[folder.parent.name, folder.name] = survivor
    return survivors


def _run_folder_of(process: psutil.Process) -> Path | None:
    # Anyone can forge a command line, so only the server's own user is believed.
    if set(process.uids()) != {os.geteuid()}:
        return None
    *words, folder, _ = process.cmdline()
    return Path(folder) if any("giveway._supervisor" in word for word in words) else None


def _control_of(process: psutil.Process) -> str:
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).removesuffix(" (deleted)").endswith("/control"):
                return str(descriptor)
    raise psutil.NoSuchProcess(process.pid)


def _records_of(process: psutil.Process) -> WholeJob | None:
    """Read the launch that the supervisor was given on its standard input."""
    launch_file = Path(f"/proc/{process.pid}/fd/0")
    if not launch_file.is_file():
        raise psutil.NoSuchProcess(process.pid)  # It is the job, between its fork and its exec.
    records = json.loads(launch_file.read_bytes()).get("records")
    return msgspec.convert(records, WholeJob) if records else None
