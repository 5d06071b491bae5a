"""The demo's story. Every figure comes from the jobs' own output or the server's record."""

import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from giveway._demo.stage import Stage, stage_with, wait_for

_GPUS = 16
_POLICY = f"teams:\n  fraud: {{guarantee: {_GPUS}, protected: {_GPUS}}}\n  research: {{}}\n"
_STEP_TIME = 0.1
_EXPERIMENT_STEPS, _RETRAIN_STEPS, _STEPS_BEFORE_RETRAIN = 100, 30, 20
_TRAINER = str(Path(__file__).with_name("trainer.py"))


class Line(NamedTuple):
    at: float
    what: str
    step: int


def _lines(stage: Stage, job_id: str, what: str) -> list[Line]:
    words = (line.split() for line in stage.giveway("logs", job_id).splitlines())
    return [Line(float(w[0]), what, int(w[2])) for w in words if len(w) == 3 and w[1] == what]


def _submit(stage: Stage, options: str, steps: int) -> str:
    words = ["run", "-d", "--gpus", str(_GPUS), *options.split(), "--"]
    print(f"         $ giveway {' '.join(words)} python train.py", flush=True)
    return stage.giveway(*words, sys.executable, "-I", _TRAINER, str(steps), str(_STEP_TIME))


def tell() -> int:
    print(f"A real server and real processes, on {_GPUS} virtual GPUs.\n", flush=True)
    with stage_with(_GPUS, _POLICY) as stage:
        began = time.time()

        def say(text: str, at: float | None = None) -> None:
            print(f"{(at or time.time()) - began:5.1f} s  {text}", flush=True)

        say("Research starts a weekend experiment on every GPU. Fraud owns them, but is idle.")
        options = "--name sweep --team research --tier experiment --checkpoint on-notice"
        sweep = _submit(stage, options, _EXPERIMENT_STEPS)
        wait_for(
            "the experiment", lambda: len(_lines(stage, sweep, "step")) >= _STEPS_BEFORE_RETRAIN
        )

        say("A critical fraud retrain arrives, and needs them all.")
        retrain = _submit(stage, "--name retrain --team fraud --tier critical", _RETRAIN_STEPS)
        [saved] = wait_for("the checkpoint", lambda: _lines(stage, sweep, "saved"))
        say(f"The experiment gets notice, saves at step {saved.step}, and gives way.", saved.at)
        [started] = wait_for("the retrain", lambda: _lines(stage, retrain, "start"))
        say("The retrain is running.\n\n         $ giveway status", started.at)
        print(textwrap.indent(stage.giveway("status").partition("\n\n")[2], " " * 9), end="\n\n")

        stage.giveway("wait", retrain)
        say("The retrain is done.", stage.job(retrain)["ended_at"])
        [resumed] = wait_for("the experiment to resume", lambda: _lines(stage, sweep, "start")[1:])
        say(f"The experiment resumes from step {resumed.step}.", resumed.at)
        stage.giveway("wait", sweep)
        steps = _lines(stage, sweep, "step")
        say(f"The experiment is done, at step {steps[-1].step}.", steps[-1].at)

        submitted = stage.job(retrain)["submitted_at"]
    counts = Counter(line.step for line in steps)
    repeated, missing = len(steps) - len(counts), _EXPERIMENT_STEPS - len(counts)
    behind = saved.at - submitted + steps[-1].at - resumed.at
    print(
        f"\nThe retrain waited {started.at - submitted:.2f} s. In order of arrival it would have "
        f"waited for the rest of the\nexperiment, which took {behind:.1f} s. "
        f"The experiment repeated {repeated} steps and skipped {missing}."
    )
    return 1 if repeated or missing else 0
