"""This module makes the files that Giveway keeps for one user: calls, settings and checkpoints."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from giveway._backends.choice import Choice, save_default
from giveway.checkpoint._client import Save
from giveway.checkpoint._on_slurm.progress import note_attempt
from giveway.jobs._call_files import write_call, write_exception
from giveway.jobs._call_folder import CallFolder, write_private

DEFAULT = Choice("kubernetes", "/etc/kubeconfig", "lab", "scheduling")
_FUNCTION = "def cube(number):\n    return number**3\n"
_TRAINING = """
import sys
from pathlib import Path
from giveway.checkpoint import Checkpoints
checkpoints = Checkpoints()
last = checkpoints.latest()
print(last and last.step)
with checkpoints.save(int(sys.argv[1])) as draft:
    (draft / "state").write_text("weights")
"""


def as_a_users_home(folder):
    places = {"XDG_STATE_HOME": str(folder / "state"), "XDG_CONFIG_HOME": str(folder / "config")}
    return mock.patch.dict(os.environ, places)


def keep(folder):
    """Return the commands of three calls. The first two have their outcomes."""
    script = {"__name__": "__main__"}
    exec(compile(_FUNCTION, "train.py", "exec"), script)
    calls = {"returns": partial(pow, 2, 10), "raises": partial(int, "x")}
    calls["copied"] = partial(script["cube"], 3)
    with as_a_users_home(folder), mock.patch.multiple(sys, path=["/lab"], argv=["train.py"]):
        save_default(DEFAULT)
        commands = {name: write_call(call, f"{name}-").command for name, call in calls.items()}
    make_call(commands["returns"], attempt=1)
    # A real traceback would have this machine's paths.
    write_exception(partial(write_private, outcome_of(commands["raises"], 1)), ValueError("x"))
    for step in (10, 20):
        train(folder / "saves", step, attempt=1)
    for _ in range(2):
        note_no_progress(folder / "saves")
    return commands


def note_no_progress(folder):
    """End an attempt under Slurm at the step of the last, and return why the job should end."""
    return note_attempt(folder, "7", Save(folder=folder, step=10))


def make_call(command, attempt):
    """Run a call's job."""
    given = {"GIVEWAY_JOB_ID": "7", "GIVEWAY_ATTEMPT": str(attempt)}
    subprocess.run(command, env=given, cwd="/", check=True)


def outcome_of(command, attempt):
    return CallFolder.of_command(command).outcome("7", attempt)


def train(folder: Path, step, attempt):
    """Run one of a job's trainings, known by its step. Return the step from which it resumed."""
    given = {"GIVEWAY_JOB_ID": "7", "GIVEWAY_ATTEMPT": str(attempt)}
    given |= {"GIVEWAY_CHECKPOINT_DIR": str(folder), "GIVEWAY_SAVED_FILE": str(folder / "saved")}
    command = [sys.executable, "-c", _TRAINING, str(step)]
    return subprocess.check_output(command, env=given, cwd="/", text=True).strip()
