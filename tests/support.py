"""These are the helpers that tests of real processes share."""

import contextlib
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.processes import finish, start_giveway

ROOT = Path(__file__).parent.parent
_PATIENCE = float(os.environ.get("GIVEWAY_TEST_PATIENCE", 120))
_PORTS = range(20_000, 32_000)
"""These lie below the ports that the kernel hands out by itself."""
_reservations = []


def eventually(condition, what="", patience=_PATIENCE):
    """Return the first true value of `condition`. The patience only ends a hang."""
    give_up = time.monotonic() + patience
    pause = 0.005
    while True:
        asked_at = time.monotonic()
        if found := condition():
            return found
        assert time.monotonic() < give_up, f"gave up on {what() if callable(what) else what}"
        # A costly question must not starve the process that it waits for.
        pause = min(2 * pause, 0.1)
        time.sleep(min(max(pause, 2 * (time.monotonic() - asked_at)), 0.5))


def lacking(what):
    """Skip for want of something that CI must have."""
    if os.environ.get("GIVEWAY_TEST_ALL"):
        pytest.fail(f"this test needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def giveway(*words, input=None, **options):
    """Run the command to its end, and return what `subprocess.run` would."""
    pipe = subprocess.PIPE
    streams = {"stdin": None if input is None else pipe, "stdout": pipe, "stderr": pipe}
    return finish(start_giveway(map(str, words), **streams | options), input)


def assert_refused(done, *phrases, exit_code=2):
    """Check that the command printed one line that has all the phrases, and no traceback."""
    assert done.returncode == exit_code, done
    line, *more = [line for line in done.stderr.splitlines() if "started a server" not in line]
    assert not more, done.stderr
    assert line.startswith("giveway: ")
    for phrase in phrases:
        assert phrase in line, f"{phrase!r} is not in {line!r}"


def free_port():
    """Return a TCP port that stays free, even while a server that has it restarts.

    A port of the kernel's choice could go to any new connection meanwhile. To keep other workers
    off this one, the UDP port of the same number is held until this process ends.
    """
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            reservation = on_failure.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            on_failure.pop_all()
            _reservations.append(reservation)
            return port
