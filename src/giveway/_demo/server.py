"""This module runs a temporary server, and drives it with the commands that a user would type."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from giveway._backends.local import LocalBackend
from giveway._protocol.client import NoServer
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home

T = TypeVar("T")

_GIVEWAY = (sys.executable, "-P", "-m", "giveway")
_TIMEOUT = 40.0
_POLL_EVERY = 0.05


def wait_for(what: str, condition: Callable[[], T | None]) -> T:
    """Return the first true value of `condition`. `what` names it if the wait times out."""
    deadline = time.monotonic() + _TIMEOUT
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise UserError(f"the demo gave up waiting for {what}.", exit_code=1)
        time.sleep(_POLL_EVERY)
    return found


class TemporaryServer:
    """A TemporaryServer reaches the server whose state is in a temporary folder."""

    def __init__(self, folder: Path) -> None:
        self.home = Home(folder / "state")
        self.environment = os.environ | {"GIVEWAY_HOME": str(self.home.path)}
        self.backend = LocalBackend(self.home, remark=lambda text: None)

    def giveway(self, *words: str) -> str:
        """Run a command, and return what it printed."""
        done = subprocess.run(
            [*_GIVEWAY, *words], env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(f"'giveway {words[0]}' failed: {done.stderr.strip()}", exit_code=1)
        return done.stdout.rstrip()

    def cancel_all_jobs(self) -> None:
        """Cancel every job, and return once they have all ended."""
        # The latest go first, or each would start in the place of the one before.
        for job_id in reversed(self._unfinished_jobs()):
            self.backend.cancel(job_id)
        wait_for("its jobs to stop", lambda: not self._unfinished_jobs())

    def _unfinished_jobs(self) -> list[str]:
        return [job["id"] for job in self.backend.status()["jobs"] if job["ended_at"] is None]


@contextlib.contextmanager
def temporary_server(virtual_gpus: int, policy: str) -> Iterator[TemporaryServer]:
    """Start a server with this policy's text. On exit, end its jobs and remove every trace."""
    with tempfile.TemporaryDirectory(prefix="giveway-demo-") as name:
        folder = Path(name)
        server = TemporaryServer(folder)
        policy_path = folder / "policy.yaml"
        policy_path.write_text(policy)
        log_path = folder / "server.log"
        words = ["serve", "--virtual-gpus", str(virtual_gpus), "--policy", str(policy_path)]
        with log_path.open("w") as log:
            # It has its own session, so that it outlives a Ctrl-C and can still stop the jobs.
            process = subprocess.Popen(
                [*_GIVEWAY, *words], env=server.environment, stderr=log, start_new_session=True
            )
        try:
            wait_for(
                "its server", lambda: server.home.socket.exists() or process.poll() is not None
            )
            if process.poll() is not None:
                raise UserError(f"the demo's server failed: {log_path.read_text()}", exit_code=1)
            yield server
        finally:
            try:
                with contextlib.suppress(NoServer):
                    server.cancel_all_jobs()
            finally:
                process.terminate()
                process.wait()
