"""This is the client of a machine's server. It sends one line of JSON, and reads one back."""

import contextlib
import json
import os
from typing import Any

from giveway._protocol import sockets
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, unit_installed

LARGEST_REQUEST = 16 << 20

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


def ask(home: Home, operation: str, **arguments: object) -> Reply:
    """Send one request and return the reply. The server's refusal is raised as a UserError."""
    try:
        connection = sockets.connect(str(home.socket))
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        raise NoServer(home, crashed=isinstance(error, ConnectionError)) from None
    except PermissionError:
        raise UserError(
            f"{home.path} belongs to another user's private server. "
            "Unset GIVEWAY_HOME, or set it to a folder of your own."
        ) from None
    with connection:
        # A job's environment holds secrets, so it goes to no server but one's own or root's.
        _, server_uid, _ = sockets.peer_of(connection)
        if server_uid not in (0, os.geteuid()):
            raise UserError(
                f"the server in {home.path} is the private one of user id {server_uid}. "
                "Unset GIVEWAY_HOME, or set it to a folder of your own."
            )
        # A server may refuse a caller, and hang up, before it has read the request.
        with contextlib.suppress(ConnectionError):
            connection.sendall(json.dumps({"operation": operation, **arguments}).encode() + b"\n")
        try:
            with connection.makefile("rb") as replies:
                line = replies.readline()
        except ConnectionError:
            line = b""
    if not line.endswith(b"\n"):
        raise NoServer(home, crashed=os.path.exists(home.socket))
    reply: Reply = json.loads(line)
    if "error" in reply:
        raise UserError(reply["error"], reply["exit_code"])
    return reply
