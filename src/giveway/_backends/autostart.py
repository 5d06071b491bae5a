"""Starting a server in the background, for a client that finds none."""

import os
import sys
import time

from giveway._cli.printing.output import remark
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import SYSTEM_HOME, Home, unit_installed
from giveway._protocol.units import count_of

_SERVER = "from giveway._cli.commands.admin.serve import serve_automatically as serve; serve()"
_LOOK_EVERY = 0.01
_START_WITHIN = 90.0


def _refuse_beside_shared_server(home: Home, missing: NoServer) -> None:
    """Two servers would each give out the same cards."""
    if home.is_shared:
        if os.geteuid() != 0 or unit_installed():
            raise missing
        return
    if not unit_installed():
        try:
            ask(Home(SYSTEM_HOME), "hello")
        except UserError:
            return
    if home.path == SYSTEM_HOME:
        raise missing
    raise UserError(
        "this machine has a shared server, so no private one is started. Unset GIVEWAY_HOME."
    )


def start_server(home: Home, missing: NoServer) -> None:
    import subprocess

    _refuse_beside_shared_server(home, missing)
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVER],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env=_server_environment(home),
        start_new_session=True,
    )
    give_up = time.monotonic() + _START_WITHIN
    while time.monotonic() < give_up:
        try:
            server = ask(home, "hello")
        except NoServer:
            if child.poll():
                cause = child.communicate()[1].decode(errors="replace").strip()
                raise UserError(f"cannot start a server: {cause or f'see {home.log}.'}") from None
            time.sleep(_LOOK_EVERY)
            continue
        if server["pid"] == child.pid:
            gpus = count_of(server["gpus"], "virtual GPU" if server["virtual"] else "GPU")
            remark(f"started a server for {gpus}; 'giveway stop' stops it")
        return
    raise UserError(f"the server did not start in time. See {home.log}.")


def _server_environment(home: Home) -> dict[str, str]:
    # If a job starts the server, the server must not pass for part of that job.
    environment = {k: v for k, v in os.environ.items() if k != "GIVEWAY_NOTICE_FILE"}
    return environment | {"GIVEWAY_HOME": str(home.path)}
