"""This module says where a server keeps its state, and how a client finds its server."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

SYSTEM_HOME = "/var/lib/giveway"
SYSTEM_UNITS = ("/etc/systemd/system/giveway.service", "/usr/lib/systemd/system/giveway.service")

_SOCKET = "server.sock"
_SHARED_MARKER = "shared"


class _File:
    """A _File is an attribute of a Home that gives the path of one of its files."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, home: Home, _: type) -> Path:
        return home.path / self._name


class Home:
    """A home is the folder that holds all of one server's files.

    Importing pathlib would be a tenth of what `giveway run -d` takes, so that uses only strings.
    """

    socket = _File(_SOCKET)
    lock = _File("server.lock")
    log = _File("server.log")
    options = _File("options.json")
    database = _File("giveway.db")
    drains = _File("drains.json")
    mig_lock = _File("mig.lock")
    ledger = _File("ledger.db")
    cluster_ledger = _File("cluster-ledger.db")
    dashboard_token = _File("dashboard-token.json")
    default_policy = _File("policy.yaml")
    accepted_policy = _File("accepted-policy.json")
    shared_marker = _File(_SHARED_MARKER)
    status_file = _File("status.json")
    jobs = _File("jobs")

    def __init__(self, folder: str | Path) -> None:
        self._folder = os.fspath(folder)
        self.socket_address = os.path.join(folder, _SOCKET)

    @cached_property
    def path(self) -> Path:
        from pathlib import Path

        return Path(self._folder)

    @property
    def of_slurm(self) -> Home:
        """The home of `serve --slurm`, which may run beside a machine's own server."""
        return Home(os.path.join(self._folder, "slurm"))

    def job_folder(self, job_id: str) -> Path:
        return self.jobs / job_id

    def checkpoint_folder(self, job_id: str, reruns: int = 0) -> Path:
        """A rerun starts afresh, and yet must not destroy what the job made before."""
        return self.job_folder(job_id) / (f"checkpoint-{reruns + 1}" if reruns else "checkpoint")

    def final_record(self, job_id: str) -> Path:
        return self.job_folder(job_id) / "final-record.json"

    def run_folder(self, job_id: str, attempt: int) -> Path:
        return self.job_folder(job_id) / f"attempt-{attempt}"

    @property
    def is_shared(self) -> bool:
        return os.path.exists(os.path.join(self._folder, _SHARED_MARKER))


def unit_installed() -> bool:
    return any(map(os.path.exists, SYSTEM_UNITS))


def shared_server_installed() -> bool:
    return unit_installed() or Home(SYSTEM_HOME).is_shared


def settings_folder() -> str:
    """Return the folder of the user's own settings, which hold for every scheduler."""
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(settings, "giveway")


def find_home(*, to_share: bool = False) -> Home:
    """Return GIVEWAY_HOME if it is set, else the machine's shared home, else the user's own.

    The shared home is chosen if the machine has one, or is about to have one (`to_share`).
    """
    if chosen := os.environ.get("GIVEWAY_HOME"):
        folder = os.path.expanduser(chosen)
        return Home(folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder))
    if to_share or shared_server_installed():
        return Home(SYSTEM_HOME)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    # Each machine has its own GPUs, but the machines of a lab often share their home folders.
    return Home(os.path.join(state, "giveway", os.uname().nodename))
