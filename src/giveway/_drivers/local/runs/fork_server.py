"""This module starts the fork server, which `_supervisor.fork_server` describes, and asks it."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import giveway
from giveway._protocol.home import Home

_ANSWER_WITHIN = 10.0
_ROOM_FOR_A_RUNS_NAME = 64


class ForkServer:
    """This is the server's link to its fork server, which it starts whenever there is none."""

    def __init__(self, home: Home) -> None:
        self._room = " " * (len(os.fsencode(home.jobs)) + _ROOM_FOR_A_RUNS_NAME)
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def fork(
        self, run_folder: str, launch: int, log: int, control: int, port_claim: int
    ) -> int | None:
        """Have a supervisor started, and return its process id. After OSError, none will start.

        With None, it is not known whether one has. The run's control pipe then tells.
        """
        if self._process and self._process.poll() is not None:
            self.close()
        link = self._socket or self._start(log)
        socket.send_fds(link, [os.fsencode(run_folder)], [launch, log, control, port_claim])
        with contextlib.suppress(OSError, ValueError):
            return int(link.recv(64))
        self.close()
        return None

    def close(self) -> None:
        if self._process and self._socket:
            self._process.kill()
            self._process.wait()
            self._socket.close()
        self._process = self._socket = None

    def _start(self, log: int) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*command_for("fork_server"), self._room],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd="/",
                env=supervisor_environment(),
                start_new_session=True,
            )
        ours.settimeout(_ANSWER_WITHIN)
        self._socket = ours
        return ours


def command_for(module: str) -> list[str]:
    """Return the command that runs a module of `_supervisor`."""
    # Without site-packages, and without runpy, Python starts in about half the time.
    path = "import sys; sys.path.append(sys.argv.pop(1))"
    code = f"{path}; import giveway._supervisor.{module} as m; m.main()"
    return [sys.executable, "-I", "-S", "-c", code, str(Path(giveway.__file__).parent.parent)]


def supervisor_environment() -> dict[str, str]:
    """Return an environment with nothing of the submitter's, as a supervisor may run as root."""
    environment = {"LC_ALL": "C.UTF-8"}
    # Some builds of Python cannot start without their libraries.
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment
