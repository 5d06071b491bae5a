"""This module says where a server keeps its state, and how a client finds its server."""

import os
from pathlib import Path

SYSTEM_HOME = Path("/var/lib/giveway")
SYSTEM_UNITS = (
    Path("/etc/systemd/system/giveway.service"),
    Path("/usr/lib/systemd/system/giveway.service"),
)


class Home:
    """A home is the folder that holds all of one server's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = path / "server.sock"
        self.lock = path / "server.lock"
        self.log = path / "server.log"
        self.options = path / "options.json"
        self.database = path / "giveway.db"
        self.drains = path / "drains.json"
        self.ledger = path / "ledger.db"
        self.cluster_ledger = path / "cluster-ledger.db"
        self.dashboard_token = path / "dashboard-token.json"
        self.default_policy = path / "policy.yaml"
        self.accepted_policy = path / "accepted-policy.json"
        self.shared_marker = path / "shared"
        self.jobs = path / "jobs"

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
        return os.path.exists(self.shared_marker)


def unit_installed() -> bool:
    return any(map(os.path.exists, SYSTEM_UNITS))


def shared_server_installed() -> bool:
    return unit_installed() or Home(SYSTEM_HOME).is_shared


def find_home(*, to_share: bool = False) -> Home:
    """Return GIVEWAY_HOME if it is set, else the machine's shared home, else the user's own.

    The shared home is chosen if the machine has one, or is about to have one (`to_share`).
    """
    if chosen := os.environ.get("GIVEWAY_HOME"):
        return Home(Path(chosen).expanduser().absolute())
    if to_share or shared_server_installed():
        return Home(SYSTEM_HOME)
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    # Each machine has its own GPUs, but the machines of a lab often share their home folders.
    return Home(Path(state, "giveway", os.uname().nodename))
