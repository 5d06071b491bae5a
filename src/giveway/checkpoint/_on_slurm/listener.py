"""This module hears Slurm's signals for a process that srun did not start.

Slurm signals a job's steps, and not the commands of its batch script. So such a process starts a
step of its own that only waits, which spares the controller from being polled.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from giveway._slurm import notice
from giveway.checkpoint._errors import warn

_SIGNALS = (notice.SIGNAL, "TERM")
_TRAPS = "".join(f"trap 'echo {name}; exit 0' {name}; " for name in _SIGNALS)
_OPTIONS = "--overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --gres=none --mpi=none --cpu-bind=none"
_EXIT_TIMEOUT = 5


def is_in_batch_script() -> bool:
    """Return whether this process is outside every step of srun."""
    if "SLURM_STEP_ID" not in os.environ:
        return True
    # A job that was submitted from inside another job's step inherits that step's variables.
    try:
        return b"slurm_script" in Path(f"/proc/{os.environ['SLURM_TASK_PID']}/cmdline").read_bytes()
    except (KeyError, OSError):
        return False


class Listener:
    """A Listener is a step that ends at the first signal, or else with this process."""

    def __init__(self, job_id: str) -> None:
        self._heard = ""
        self._owner = os.getpid()
        self._srun: subprocess.Popen[bytes] | None = None
        words = ["srun", f"--jobid={job_id}", f"--job-name={notice.LISTENING_STEP}", "--quiet"]
        # The job's own variables would have srun ask for all of its tasks and GPUs.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SRUN_"))
        }
        try:
            self._srun = subprocess.Popen(
                [*words, *_OPTIONS.split(), "/bin/sh", "-c", f"{_TRAPS}read -r line; exit 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
            )
        except OSError as error:
            _warn_of_no_notice(f"srun could not be run: {error.strerror}")

    def heard(self) -> str:
        """Return the name of the signal that has come, or "" if none has."""
        if self._srun and os.getpid() == self._owner and self._srun.poll() is not None:
            lines = self._srun.communicate()[0].decode(errors="replace").splitlines()
            self._srun = None
            self._heard = next((line for line in lines if line in _SIGNALS), "")
            if not self._heard:
                _warn_of_no_notice("; ".join(lines) or f"the step {notice.LISTENING_STEP} ended")
        return self._heard

    def close(self) -> None:
        if self._srun:
            # To close the pipe is not enough, since a forked child may hold it too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._srun.communicate(b"\n", _EXIT_TIMEOUT)
            self._srun = None


def _warn_of_no_notice(cause: str) -> None:
    warn(f"this script will get no notice from Slurm ({cause}). Start it with srun.")
