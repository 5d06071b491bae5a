"""This module starts a server in the background, for a client that finds none or `serve -d`."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from giveway._protocol.client import NoServer, Reply, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import SYSTEM_HOME, Home, unit_installed
from giveway._protocol.units import count_of

_SERVER_CODE = "from giveway._cli.commands.admin.serve import serve_in_background as serve; serve()"
_POLL_EVERY = 0.01
_START_WITHIN = 90.0


def start_server(
    home: Home, no_server: NoServer, remark: Callable[[str], None] = lambda text: None
) -> None:
    """Return once a server answers. Raise `no_server` if only root should start one."""
    _refuse_beside_shared_server(home, no_server)
    child = _spawn(home, options=None)
    deadline = time.monotonic() + _START_WITHIN
    while time.monotonic() < deadline:
        try:
            server = ask(home, "hello")
        except NoServer:
            # A child that exits with 0 has lost a race to another client's, which will answer.
            if child.poll():
                raise UserError(f"cannot start a server: {_last_words(child, home)}") from None
            time.sleep(_POLL_EVERY)
            continue
        if server["pid"] == child.pid:
            remark(f"started a server for {describe_gpus(server)}; 'giveway stop' stops it")
        return
    raise _too_slow(home)


def start_server_with(home: Home, options: Mapping[str, object]) -> Reply:
    """Start a server that has these options of `serve`, and return how it describes itself."""
    child = _spawn(home, options)
    deadline = time.monotonic() + _START_WITHIN
    while time.monotonic() < deadline:
        if child.poll() is not None:
            exit_code = child.returncode if child.returncode > 0 else 1
            raise UserError(_last_words(child, home), exit_code)
        # Another server may be in the way. The child replaces that one, or says why it cannot.
        with contextlib.suppress(UserError):
            server = ask(home, "hello")
            if server["pid"] == child.pid:
                return server
        time.sleep(_POLL_EVERY)
    raise _too_slow(home)


def describe_gpus(server: Reply) -> str:
    gpus = count_of(server["gpus"], "virtual GPU" if server["virtual"] else "GPU")
    if server["visible_devices"] is not None:
        gpus += f" of CUDA_VISIBLE_DEVICES={server['visible_devices']!r}"
    return gpus


def _spawn(home: Home, options: Mapping[str, object] | None) -> subprocess.Popen[bytes]:
    """The options go by standard input, as they may hold passwords, which `ps` would show."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVER_CODE],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env=_server_environment(home),
        start_new_session=True,
    )
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(json.dumps(options).encode())
    return child


def _last_words(child: subprocess.Popen[bytes], home: Home) -> str:
    """Return why a server has exited."""
    assert child.stderr
    with child.stderr:
        said = child.stderr.read().decode(errors="replace").strip()
    return said or f"the server exited as it started. See {home.log}."


def _too_slow(home: Home) -> UserError:
    return UserError(f"the server did not start in time. See {home.log}.")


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
    if str(home.path) == SYSTEM_HOME:
        raise no_server
    raise UserError(
        "this machine has a shared server, so no private one is started. Unset GIVEWAY_HOME."
    )


def _server_environment(home: Home) -> dict[str, str]:
    environment = os.environ | {"GIVEWAY_HOME": str(home.path)}
    database = environment.get("GIVEWAY_DATABASE")
    if database and "://" not in database:
        # The server runs in another folder.
        environment["GIVEWAY_DATABASE"] = os.path.abspath(os.path.expanduser(database))
    # If a job starts the server, the server must not pass for part of that job.
    environment.pop("GIVEWAY_NOTICE_FILE", None)
    return environment
