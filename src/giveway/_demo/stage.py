"""A throwaway server, driven through the same commands that a user would type."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home

T = TypeVar("T")

_GIVEWAY = (sys.executable, "-P", "-m", "giveway")
_LONGEST_WAIT = 40.0


def wait_for(what: str, condition: Callable[[], T | None]) -> T:
    give_up = time.monotonic() + _LONGEST_WAIT
    while not (found := condition()):
        if time.monotonic() > give_up:
            raise UserError(f"the demo gave up waiting for {what}.", exit_code=1)
        time.sleep(0.05)
    return found


class Stage:
    def __init__(self, folder: Path) -> None:
        self.home = Home(folder / "state")
        self.environment = os.environ | {"GIVEWAY_HOME": str(self.home.path)}

    def giveway(self, *words: str) -> str:
        done = subprocess.run(
            [*_GIVEWAY, *words], env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(f"'giveway {words[0]}' failed: {done.stderr.strip()}", exit_code=1)
        return done.stdout.rstrip()

    def job(self, job_id: str) -> dict[str, Any]:
        return ask(self.home, "why", job=job_id)

    def live_jobs(self) -> list[str]:
        return [job["id"] for job in ask(self.home, "status")["jobs"] if job["ended_at"] is None]


@contextlib.contextmanager
def stage_with(virtual_gpus: int, policy: str) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(prefix="giveway-demo-") as name:
        folder = Path(name)
        stage, policy_path, log_path = Stage(folder), folder / "policy.yaml", folder / "server.log"
        policy_path.write_text(policy)
        words = ["serve", "--virtual-gpus", str(virtual_gpus), "--policy", str(policy_path)]
        with log_path.open("w") as log:
            # In its own session, so that Ctrl-C leaves it up to clear the jobs away.
            server = subprocess.Popen(
                [*_GIVEWAY, *words], env=stage.environment, stderr=log, start_new_session=True
            )
        try:
            wait_for("its server", lambda: stage.home.socket.exists() or server.poll() is not None)
            if server.poll() is not None:
                raise UserError(f"the demo's server failed: {log_path.read_text()}", exit_code=1)
            yield stage
        finally:
            try:
                with contextlib.suppress(NoServer):
                    for job_id in stage.live_jobs():
                        ask(stage.home, "cancel", job=job_id)
                    wait_for("its jobs to stop", lambda: not stage.live_jobs())
            finally:
                server.terminate()
                server.wait()
