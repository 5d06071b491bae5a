"""These helpers run training scripts, alone and under a real server."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, eventually, lacking

HERE = Path(__file__).parent
EXAMPLES = ROOT / "examples"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
_PROGRESS_LINES = ("step ", "validation ", "epoch ", "finished ")


def need(*packages):
    for name in packages:
        if not importlib.util.find_spec(name):
            lacking(f"{name}. See 'make frameworks'")


def python(ranks=0):
    """Return the command that starts a script: under torchrun, or with no ranks directly."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    settings = ON_THE_CPU | {"PYTHONPATH": str(HERE / "startup")}
    return ["env", *map("=".join, settings.items()), sys.executable, *(launcher if ranks else [])]


def story(output):
    """Return the lines in which a script reports its progress."""
    return [line for line in output.splitlines() if line.startswith(_PROGRESS_LINES)]


def outside_giveway(folder, *words, ranks=0, check=True):
    folder.mkdir(exist_ok=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIVEWAY_")}
    done = subprocess.run(
        [*python(ranks), *map(str, words)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def submit_paced(machine, holds, *words, ranks=0, options="", **how):
    command = [*python(ranks), HERE / "paced.py", ",".join(map(str, holds)), *words]
    script = f"exec {shlex.join(map(str, command))}"
    return machine.submit(script, f"--checkpoint on-notice {options}", **how)


def holds_at(job, step):
    def is_there():
        assert job["ended_at"] is None, job.output()
        outputs = job.machine.home.job_folder(job.id).glob("*/output")
        return any(f"holding at {step}.".encode() in path.read_bytes() for path in outputs)

    eventually(is_there, job.output)


def preempted_at(machine, holds, *words, ranks=0, **how):
    """Preempt a script at each of these steps, and return its job once it has finished."""
    job = submit_paced(machine.serve(gpus=1), holds, *words, ranks=ranks, **how)
    for step in holds:
        holds_at(job, step)
        assert machine.submit("true", "--tier critical").exit_code() == 0
    assert job.exit_code() == 0, job.output()
    report = job.report()
    assert (report["preemptions"], report["at_notice"]) == (len(holds), "saved"), job.output()
    assert report["save_seconds"] > 0
    return job
