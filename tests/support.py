"""What tests of real processes share."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GIVEWAY = [sys.executable, "-P", "-m", "giveway"]
_PATIENCE = float(os.environ.get("GIVEWAY_TEST_PATIENCE", 120))


def eventually(condition, what="", patience=_PATIENCE):
    """The first true value of `condition`. The patience only ends a test that would hang."""
    give_up = time.monotonic() + patience
    while True:
        asked_at = time.monotonic()
        if found := condition():
            return found
        assert time.monotonic() < give_up, f"gave up on {what() if callable(what) else what}"
        # A costly question must not starve the process that it waits for.
        time.sleep(min(max(0.05, 2 * (time.monotonic() - asked_at)), 0.5))


def lacking(what):
    """Skip for want of something that CI must have."""
    if os.environ.get("GIVEWAY_TEST_ALL"):
        pytest.fail(f"this test needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def giveway(*words, **options):
    return subprocess.run([*GIVEWAY, *map(str, words)], capture_output=True, text=True, **options)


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
