"""This module starts a private server in the background, for a client that finds none."""

import os
import sys
import time
from collections.abc import Callable

from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import SYSTEM_HOME, Home, unit_installed
from giveway._protocol.units import count_of

_SERVER_CODE = "from giveway._cli.commands.admin.serve import serve_automatically as serve; serve()"
_POLL_EVERY = 0.01
_START_WITHIN = 90.0


def start_server(
    home: Home, no_server: NoServer, remark: Callable[[str], None] = lambda text: None
) -> None:
    """Return once a server answers. Raise `no_server` if only root should start one."""
    import subprocess

    _refuse_beside_shared_server(home, no_server)
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVER_CODE],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env=_server_environment(home),
        start_new_session=True,
    )
    deadline = time.monotonic() + _START_WITHIN
    while time.monotonic() < deadline:
        try:
            server = ask(home, "hello")
        except NoServer:
            # A child that exits with 0 has lost a race to another client's, which will answer.
            if child.poll():
                _, stderr = child.communicate()
                cause = stderr.decode(errors="replace").strip() or f"see {home.log}."
                raise UserError(f"cannot start a server: {cause}") from None
            time.sleep(_POLL_EVERY)
            continue
        if server["pid"] == child.pid:
            gpus = count_of(server["gpus"], "virtual GPU" if server["virtual"] else "GPU")
            if server["visible_devices"] is not None:
                gpus += f" of CUDA_VISIBLE_DEVICES={server['visible_devices']!r}"
            remark(f"started a server for {gpus}; 'giveway stop' stops it")
        return
    raise UserError(f"the server did not start in time. See {home.log}.")


def _refuse_beside_shared_server(home: Home, no_server: NoServer) -> None:
    """Refuse to start a second server on a shared machine, as both would give out its GPUs."""
    if home.is_shared:
        if os.geteuid() != 0 or unit_installed():
            raise no_server
        return
    if not unit_installed():
        try:
            ask(Home(SYSTEM_HOME), "hello")
        except UserError:
            return
    if home.path == SYSTEM_HOME:
        raise no_server
    raise UserError(
        "this machine has a shared server, so no private one is started. Unset GIVEWAY_HOME."
    )


def _server_environment(home: Home) -> dict[str, str]:
    environment = os.environ | {"GIVEWAY_HOME": str(home.path)}
    # If a job starts the server, the server must not pass for part of that job.
    environment.pop("GIVEWAY_NOTICE_FILE", None)
    return environment
