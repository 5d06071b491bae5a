"""These are the helpers that tests of real processes share."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.processes import finish, start_giveway

ROOT = Path(__file__).parent.parent
_PATIENCE = float(os.environ.get("GIVEWAY_TEST_PATIENCE", 120))


def eventually(condition, what="", patience=_PATIENCE):
    """The first true value of `condition`. The patience only ends a test that would hang."""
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
    """One line that has all the phrases, and no traceback."""
    assert done.returncode == exit_code, done
    line, *more = [line for line in done.stderr.splitlines() if "started a server" not in line]
    assert not more, done.stderr
    assert line.startswith("giveway: ")
    for phrase in phrases:
        assert phrase in line, f"{phrase!r} is not in {line!r}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
