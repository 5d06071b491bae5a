"""This module plays the demo: a critical job preempts an experiment, which later resumes.

Every figure that it prints comes from the jobs' own output or from the server's records.
"""

import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from giveway._demo.server import TemporaryServer, temporary_server, wait_for

_GPUS = 16
_POLICY = f"""\
teams:
  fraud: {{guarantee: {_GPUS}, protected: {_GPUS}}}
  research: {{}}
"""
_SECONDS_PER_STEP = 0.1
_EXPERIMENT_STEPS = 100
_RETRAIN_STEPS = 30
_STEPS_BEFORE_RETRAIN = 20
_TRAINER = str(Path(__file__).with_name("trainer.py"))
_INDENT = " " * 9


class _LogEntry(NamedTuple):
    """This is a line of the trainer's output: when something happened, and at which step."""

    at: float
    step: int


class _Outcome(NamedTuple):
    """This is what the demo measured."""

    wait: float
    """How many seconds the retrain waited."""
    wait_without_preemption: float
    """How many seconds of running the experiment had left when the retrain arrived."""
    steps: list[int]
    """Every step that the experiment ran, in both of its attempts."""


def run_demo() -> int:
    """Play the demo, and return 0 if the experiment ran each of its steps exactly once."""
    print(f"This runs a real server and real processes, on {_GPUS} virtual GPUs.\n", flush=True)
    with temporary_server(_GPUS, _POLICY) as server:
        outcome = _play(server)
    distinct_steps = len(set(outcome.steps))
    repeated = len(outcome.steps) - distinct_steps
    skipped = _EXPERIMENT_STEPS - distinct_steps
    print(
        f"\nThe retrain waited {outcome.wait:.2f} s. In order of arrival it would have waited for "
        f"the rest of the\nexperiment, which took {outcome.wait_without_preemption:.1f} s. "
        f"The experiment repeated {repeated} steps and skipped {skipped}."
    )
    return 1 if repeated or skipped else 0


def _play(server: TemporaryServer) -> _Outcome:
    began = time.time()

    def narrate(text: str, at: float | None = None) -> None:
        moment = at or time.time()
        print(f"{moment - began:5.1f} s  {text}", flush=True)

    narrate("Research starts a weekend experiment on every GPU. Fraud owns them, but is idle.")
    options = "--name sweep --team research --tier experiment --checkpoint on-notice"
    sweep = _submit(server, options, _EXPERIMENT_STEPS)
    wait_for("the experiment", lambda: len(_log(server, sweep, "step")) >= _STEPS_BEFORE_RETRAIN)

    narrate("A critical fraud retrain arrives, and needs them all.")
    retrain = _submit(server, "--name retrain --team fraud --tier critical", _RETRAIN_STEPS)
    [saved] = wait_for("the checkpoint", lambda: _log(server, sweep, "saved"))
    narrate(f"The experiment gets notice, saves at step {saved.step}, and gives way.", saved.at)
    [started] = wait_for("the retrain", lambda: _log(server, retrain, "start"))
    narrate("The retrain is running.", started.at)
    _print_status(server)

    server.giveway("wait", retrain)
    finished_retrain = server.backend.why(retrain)
    narrate("The retrain is done.", finished_retrain["ended_at"])
    [resumed] = wait_for("the experiment to resume", lambda: _log(server, sweep, "start")[1:])
    narrate(f"The experiment resumes from step {resumed.step}.", resumed.at)
    server.giveway("wait", sweep)
    steps = _log(server, sweep, "step")
    last = steps[-1]
    narrate(f"The experiment is done, at step {last.step}.", last.at)

    arrived_at = finished_retrain["submitted_at"]
    return _Outcome(
        wait=started.at - arrived_at,
        wait_without_preemption=(saved.at - arrived_at) + (last.at - resumed.at),
        steps=[entry.step for entry in steps],
    )


def _submit(server: TemporaryServer, options: str, steps: int) -> str:
    """Show the command that submits a training job, run it, and return the job's id."""
    words = ["run", "-d", "--gpus", str(_GPUS), *options.split(), "--"]
    print(f"{_INDENT}$ giveway {' '.join(words)} python train.py", flush=True)
    trainer = [sys.executable, "-I", _TRAINER, str(steps), str(_SECONDS_PER_STEP)]
    return server.giveway(*words, *trainer)


def _log(server: TemporaryServer, job_id: str, event: str) -> list[_LogEntry]:
    """Return what a trainer has logged of one kind of event: start, step or saved."""
    entries = []
    for line in server.giveway("logs", job_id).splitlines():
        match line.split():
            case [at, logged_event, step] if logged_event == event:
                entries.append(_LogEntry(float(at), int(step)))
    return entries


def _print_status(server: TemporaryServer) -> None:
    print(f"\n{_INDENT}$ giveway status", flush=True)
    # The first paragraph names the temporary policy file, which is of no interest.
    _, _, tables = server.giveway("status").partition("\n\n")
    print(textwrap.indent(tables, _INDENT), end="\n\n")
