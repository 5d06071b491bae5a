import os
import sys

import pytest

from tests.processes import finish


@pytest.fixture
def here(machine, set_variables, monkeypatch):
    """Return a machine with no server yet, of which this process is a user."""
    for name in [name for name in os.environ if name.startswith("GIVEWAY_")]:
        monkeypatch.delenv(name)
    set_variables(GIVEWAY_HOME=machine.home.path, XDG_STATE_HOME=machine.folder / "user-state")
    monkeypatch.chdir(machine.work)
    return machine


@pytest.fixture
def start_script(here):
    """Return a function that starts Python on a script, which is not in its current folder."""

    def start_script(code):
        script = here.folder / "script.py"
        script.write_text(f"from giveway import jobs\n{code}")
        return here.start(str(script), program=[sys.executable])

    return start_script


@pytest.fixture
def run_script(start_script):
    """Return a function that runs a script to its end, and returns what it printed."""

    def run_script(code):
        done = finish(start_script(code))
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run_script
