"""These helpers look at a machine's jobs and at the files of calls."""

from giveway._protocol.client import ask
from tests.support import eventually


def states(machine):
    return [job["state"] for job in ask(machine.home, "status", all=True)["jobs"]]


def call_folders(machine):
    return sorted(machine.folder.glob("user-state/giveway-calls/*/*"))


def await_start(machine, job_id, attempt=1):
    """Wait until `functions.hold` runs in this job."""
    eventually((machine.work / f"started-{job_id}-{attempt}").exists, f"job {job_id} to start")
