"""A job saves on notice under the real programs that people put around a training script."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.checkpoint.runs import ON_THE_CPU, need
from tests.support import eventually, lacking

PYTHON = sys.executable
SAVER = Path(__file__).with_name("saver.py")
UV_RUN = f"{find_uv_bin()} run --no-project --no-config --offline --no-cache --python {PYTHON}"

FILES = {
    "Makefile": "all: train\n\ttouch $(NAME).went-on\ntrain:\n\t$(TRAIN)\n",
    # Like `conda run`, this holds its command's output, and has no handler.
    "capture.py": (
        "import subprocess, sys\n"
        "done = subprocess.run(sys.argv[1:], capture_output=True, text=True)\n"
        "print(done.stdout)\n"
        "sys.exit(done.returncode)\n"
    ),
    "sweep.py": (
        "import subprocess, sys\n"
        "subprocess.run(sys.argv[2:])\n"
        "subprocess.run(['sh', '-c', f'sleep 60; touch {sys.argv[1]}.went-on'])\n"
    ),
}

# Each is a line of shell. A `.went-on` file shows that a wrapper took the training for finished.
WRAPPERS = {
    "exec": "exec {train}",
    "shell": "{train} && touch {name}.went-on",
    "set-e-tee": "exec bash -c 'set -eo pipefail; {train} 2>&1 | tee copy; touch {name}.went-on'",
    "make": "exec make NAME={name} TRAIN='{train}'",
    "uv": f"exec {UV_RUN} {{train}}",
    "captured": f"exec {PYTHON} -S capture.py {{train}}",
    "timeout": "exec timeout -k 0.1 1h {train}",
    "flock": "exec flock {name}.lock stdbuf -oL setsid --wait {train}",
    "script": "exec script -qec 'exec {train}' /dev/null",
    "xargs": "echo 1 2 | xargs -n1 sh -c '{train}'",
    "nested": f"exec nohup timeout 1h {UV_RUN} make NAME={{name}} TRAIN='time {{train}} | cat'",
    "list": "{train}; touch {name}.went-on",
    "loop": "for seed in 1 2; do {train}; touch {name}.went-on; done",
    "background": "{train} & wait; touch {name}.went-on",
    "exit-trap": "exec bash -c 'trap \"kill 0\" EXIT; {train}; touch {name}.went-on'",
}
SWEEP = {"sweep": f"exec {PYTHON} -S sweep.py {{name}} {{train}}"}
WAYS = [("TERM", "TERM"), ("USR1", "USR1"), ("helpers", "TERM"), ("helpers", "USR1")]


def preempt_all(machine, wrappers, how, signal, ranks=1, python=PYTHON):
    """Preempt a job under each wrapper, all at once. Check that each saved, and return the jobs."""
    for name, text in FILES.items():
        (machine.work / name).write_text(text)
    machine.serve(gpus=len(wrappers))
    jobs = {}
    for name, line in wrappers.items():
        script = line.format(train=f"{python} {SAVER} {how} {name}", name=name)
        jobs[name] = machine.submit(script, f"--checkpoint on-notice --signal {signal}")

    def is_ready(name):
        assert jobs[name]["ended_at"] is None, jobs[name].output()
        return len(list(machine.work.glob(f"{name}.ready*"))) == ranks

    eventually(lambda: all(map(is_ready, jobs)))

    machine.hold(f"--tier critical --gpus {len(jobs)}").reaches("running")

    def account_of(name):
        saves = [path.read_text() for path in machine.work.glob(f"{name}.saved*")]
        went_on = (machine.work / f"{name}.went-on").exists()
        return saves, jobs[name]["at_notice"], jobs[name]["state"], went_on

    signals, outcome = (0, "saved") if how == "helpers" else (1, "unreported")
    expected = ([f"after {signals} signals"] * ranks, outcome, "waiting", False)
    assert {name: account_of(name) for name in jobs} == dict.fromkeys(jobs, expected)
    return jobs


def need_program(name):
    return shutil.which(name) or lacking(name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "signal"), [*WAYS[:3], pytest.param(*WAYS[3], marks=pytest.mark.slow)]
)
def test_a_job_saves_under_shells_make_uv_and_the_like(machine, how, signal):
    need_program("make")
    wrappers = WRAPPERS if how == "helpers" else WRAPPERS | SWEEP

    jobs = preempt_all(machine, wrappers, how, signal)

    assert (machine.work / "copy").read_text().endswith("all is saved\n")
    if how != "helpers":
        assert "all is saved" in jobs["captured"].output()


@pytest.mark.slow
@pytest.mark.parametrize(("how", "signal"), WAYS)
def test_a_job_saves_under_other_shells(machine, how, signal):
    line = "exec {} -c '{{train}} | tee {{name}}.copy; touch {{name}}.went-on'"
    wrappers = {name: line.format(need_program(name)) for name in ("zsh", "fish")}

    preempt_all(machine, wrappers, how, signal)


def test_a_trap_may_turn_the_signal_into_the_one_that_its_trainer_takes(machine):
    script = "trap 'kill -TERM $pid; wait $pid; exit' USR1; {train} & pid=$!; wait"

    preempt_all(machine, {"trap": script}, "TERM", "USR1")


POLLS = """
import os, sys, time
from giveway.checkpoint import has_notice
has_notice()
print("ready")
while os.environ["GIVEWAY_ATTEMPT"] == "1" and not has_notice():
    time.sleep(0.02)
sys.exit(int(sys.argv[1]) if has_notice() else 0)
"""


@pytest.mark.parametrize(("exit_code", "attempts"), [(0, 1), (1, 2)], ids=["finishes", "fails"])
def test_a_script_goes_on_only_if_its_training_finishes_in_the_grace(machine, exit_code, attempts):
    (machine.work / "polls.py").write_text(POLLS)
    script = f"{PYTHON} polls.py {exit_code} | tee copy; echo evaluated"
    job = machine.serve(gpus=1).submit(script, "--checkpoint on-notice").prints("ready")

    machine.submit("true", "--tier critical")

    assert job.reaches("done")["attempts"] == attempts
    assert job.output().count("evaluated") == 1


@pytest.fixture(scope="module")
def conda_prefix(tmp_path_factory):
    """Return a folder with conda in it: GIVEWAY_TEST_CONDA, or else a new one."""
    if prefix := os.environ.get("GIVEWAY_TEST_CONDA"):
        return prefix
    prefix = tmp_path_factory.mktemp("conda") / "base"
    create = f"create --yes --prefix {prefix} --override-channels --channel conda-forge conda"
    subprocess.run([need_program("micromamba"), *shlex.split(create)], check=True)
    return prefix


@pytest.mark.slow
@pytest.mark.parametrize(("how", "signal"), WAYS)
def test_a_job_saves_under_conda_and_micromamba(machine, conda_prefix, how, signal):
    conda = f"{conda_prefix}/bin/conda run -p {conda_prefix}"
    wrappers = {
        "conda": f"exec {conda} {{train}}",
        "live": f"{conda} --no-capture-output {{train}} && touch {{name}}.went-on",
        "nested": f"exec {UV_RUN} {conda} make NAME={{name}} TRAIN='{{train}}'",
        "micromamba": f"exec {need_program('micromamba')} run -p {conda_prefix} {{train}}",
    }

    jobs = preempt_all(machine, wrappers, how, signal)

    # It prints what it has held back only at its end.
    assert "all is saved" in jobs["conda"].output()


TORCHRUN = "-m torch.distributed.run --nproc-per-node 2"
ACCELERATE = "-m accelerate.commands.accelerate_cli launch"
LAUNCHERS = {
    "torchrun": (TORCHRUN, 2),
    "accelerate": (f"{ACCELERATE} --num_processes 1", 1),
    "accelerate-ranks": (f"{ACCELERATE} --multi_gpu --num_processes 2", 2),
    "deepspeed": ("-m deepspeed.launcher.runner --num_gpus 2", 2),
}


def launcher_cases():
    for name in LAUNCHERS:
        for how, signal in WAYS:
            is_main_path = (name, how) == ("torchrun", "USR1")
            yield pytest.param(name, how, signal, marks=() if is_main_path else pytest.mark.slow)


@pytest.mark.long
@pytest.mark.parametrize(("name", "how", "signal"), list(launcher_cases()))
def test_every_rank_saves_under_its_launcher(machine, name, how, signal):
    need("torch", "accelerate", "deepspeed")
    launcher, ranks = LAUNCHERS[name]
    settings = " ".join(map("=".join, ON_THE_CPU.items()))
    wrappers = {name: f"{settings} {PYTHON} {launcher} {{train}}; touch {{name}}.went-on"}

    preempt_all(machine, wrappers, how, signal, ranks, python="")
