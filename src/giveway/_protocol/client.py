"""This is the client of a machine's server. It sends one line of JSON, and reads one back."""

import contextlib
import fcntl
import json
import os
import socket
import time
from typing import Any

from giveway._protocol import sockets
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, unit_installed

LARGEST_REQUEST = 16 << 20
PUT_BACK_EVERY = 0.5
"""How often a server looks whether its socket and other files are still there."""
ANSWER_WITHIN = 60.0

_SOCKET_WITHIN = 15.0
_LOOK_EVERY = 0.01
_CHECK_SUSPENDED_EVERY = 3.0

Reply = dict[str, Any]


class NoServer(UserError):
    """No server answers on the socket."""

    def __init__(self, home: Home, crashed: bool) -> None:
        if home.is_shared or unit_installed():
            command = "systemctl start giveway" if unit_installed() else "giveway serve"
            message = (
                f"this machine's shared server is not running. Root can start it with '{command}'."
            )
        else:
            message = (
                f"no server is running in {home.path}. Submitting a job starts one, "
                "as in: giveway run --gpus 0 true"
            )
        super().__init__(message, exit_code=69)
        self.crashed = crashed
        """Whether a server died and left its socket behind, as opposed to being stopped."""


class NoAnswer(UserError):
    """A server is there, but does not answer."""

    def __init__(self, message: str) -> None:
        super().__init__(message, exit_code=69)


def is_locked(home: Home) -> bool:
    """Return whether a server holds the state folder. Only its own user can tell."""
    with contextlib.suppress(OSError), open(home.lock, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def ask(
    home: Home, operation: str, patience: float = ANSWER_WITHIN, /, **arguments: object
) -> Reply:
    """Send one request and return the reply. The server's refusal is raised as a UserError."""
    try:
        connection = _connect(home)
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        raise NoServer(home, crashed=isinstance(error, ConnectionError)) from None
    except PermissionError:
        raise UserError(
            f"{home.path} belongs to another user's private server. "
            "Unset GIVEWAY_HOME, or set it to a folder of your own."
        ) from None
    with connection:
        # A job's environment holds secrets, so it goes to no server but one's own or root's.
        server_pid, server_uid, _ = sockets.peer_of(connection)
        if server_uid not in (0, os.geteuid()):
            raise UserError(
                f"the server in {home.path} is the private one of user id {server_uid}. "
                "Unset GIVEWAY_HOME, or set it to a folder of your own."
            )
        request = json.dumps({"operation": operation, **arguments}).encode() + b"\n"
        try:
            line = _exchange(connection, request, server_pid, patience)
        except TimeoutError:
            raise NoAnswer(
                f"the server (process {server_pid}) does not answer. If it is killed, jobs run "
                "on, and the next server adopts them. See 'giveway status' before you repeat this."
            ) from None
    if not line.endswith(b"\n"):
        raise NoServer(home, crashed=os.path.exists(home.socket))
    reply: Reply = json.loads(line)
    if "error" in reply:
        raise UserError(reply["error"], reply["exit_code"])
    return reply


def _connect(home: Home) -> socket.socket:
    """Wait for a server that has no socket: it is starting, stopping, or about to put it back."""
    deadline = time.monotonic() + _SOCKET_WITHIN
    while True:
        try:
            return sockets.connect(home.socket_address)
        except (FileNotFoundError, ConnectionError):
            if not is_locked(home):
                raise
        if time.monotonic() > deadline:
            raise NoAnswer(
                f"a server holds {home.lock}, but does not listen on {home.socket}. "
                f"'fuser {home.lock}' names it. If it is killed, jobs run on."
            )
        time.sleep(_LOOK_EVERY)


def _exchange(connection: socket.socket, request: bytes, server_pid: int, patience: float) -> bytes:
    """Send a request, and return the reply's line, which is cut short if the server hangs up."""
    deadline = time.monotonic() + patience
    connection.settimeout(patience)
    # A server may refuse a caller, and hang up, before it has read the request.
    with contextlib.suppress(ConnectionError):
        connection.sendall(request)
    connection.settimeout(_CHECK_SUSPENDED_EVERY)
    line = bytearray()
    while not line.endswith(b"\n"):
        try:
            chunk = connection.recv(1 << 20)
        except ConnectionError:
            break
        except TimeoutError:
            if _is_suspended(server_pid):
                raise NoAnswer(
                    f"the server is suspended, as by Ctrl-Z. To wake it: kill -CONT {server_pid}"
                ) from None
            if time.monotonic() > deadline:
                raise
            continue
        if not chunk:
            break
        line += chunk
    return bytes(line)


def _is_suspended(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            _, _, fields_after_name = stat.read().rpartition(b")")
    except OSError:
        return False
    return fields_after_name.split()[:1] == [b"T"]
