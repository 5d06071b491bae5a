"""Batch scripts run on a real server, with Slurm's variables and Giveway's srun."""

import os
import subprocess
from pathlib import Path

import pytest

from giveway._backends import sbatch
from tests.drivers.local.harness import Job
from tests.support import assert_refused


def submit(machine, text, *words):
    (machine.work / "job.sbatch").write_text(f"#!/bin/bash\n{text}\n")
    return Job(
        machine, machine.giveway("run", "-d", "--sbatch", "job.sbatch", *words).stdout.strip()
    )


def test_an_array_runs_after_another_job_with_its_variables_and_arguments(machine):
    first = machine.serve().hold()
    (machine.work / "inner").mkdir()
    sweep = submit(
        machine,
        "#SBATCH -J tune -a 2-4:2%1 -d afterok:1 -D inner --gres=gpu:1 -t 5\n"
        'echo $SLURM_JOB_NAME $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID "$1"\n'
        "srun printenv SLURM_GPUS_ON_NODE GIVEWAY_GPUS PWD",
        *("--gpus=2", "--", "--lr $x"),
    )

    assert (sweep["state"], sweep["time_limit"]) == ("waiting", 300)
    machine.release()
    assert (first.exit_code(), sweep.exit_code()) == (0, 0)
    expected = f"tune 200004 2 4 --lr $x\n2\n2\n{machine.work / 'inner'}\n"
    assert Job(machine, "2.4").output() == expected


def test_a_login_shell_that_replaces_its_path_still_finds_srun(machine):
    (machine.work / "job").write_text("#!/bin/bash -l\nPATH=/bin:/usr/bin\nsrun -n 2 echo ran\n")
    machine.environment["HOME"] = str(machine.work)

    job = Job(machine, machine.serve().giveway("run", "-d", "--sbatch=job").stdout.strip())

    assert (job.exit_code(), job.standard_output().count("ran\n")) == (0, 2)


def test_every_task_of_srun_gets_the_scripts_signal_at_a_preemption(machine):
    machine.serve(gpus=2)
    (machine.work / "rank.py").write_text(
        "import os, signal\n"
        "def say(word): os.write(1, f\"{word} {os.environ['SLURM_PROCID']}\\n\".encode())\n"
        "signal.signal(signal.SIGUSR1, lambda *_: (say('saved'), os._exit(0)))\n"
        "say('ready')\n"
        "signal.pause()\n"
    )
    job = submit(
        machine, "#SBATCH -n 2 -G 2 --signal=USR1@200\nsrun python3 rank.py\ntouch over", "--cpus=0"
    )
    job.prints("ready 0").prints("ready 1")

    machine.hold("--tier critical").reaches("running")

    assert {"saved 0", "saved 1"} <= set(job.output().splitlines())
    assert (job["state"], (machine.work / "over").exists()) == ("waiting", False)


def test_a_script_that_is_refused_submits_nothing_and_one_without_the_flag_is_warned_of(machine):
    machine.serve()
    (machine.work / "job").write_text("#!/bin/sh\n#SBATCH -p gpu\n#SBATCH -N 2\ntrue\n")

    assert_refused(machine.attempt("run", "--sbatch", "job"), "job, line 3: --nodes=2")
    assert_refused(machine.attempt("run", "--sbatch", "."), "not a regular file")
    assert_refused(machine.attempt("run", "--sbatch", "jbo"), "cannot read jbo")
    done = machine.giveway("run", "-d", "sh", "job")

    assert (done.stdout, done.stderr.count("\n"), "--sbatch" in done.stderr) == ("1\n", 1, True)


@pytest.mark.parametrize(
    ("options", "lines", "exit_code", "said"),
    [
        ("", ["0/2 4,5,6,7", "1/2 4,5,6,7"], 1, ""),
        ("-un1 --", ["0/1 4,5,6,7"], 0, ""),
        ("-N1 -n 1 --ntasks-per-node=3", ["0/1 4,5,6,7"], 0, ""),
        ("--gpus-per-task a100:2", ["0/2 4,5", "1/2 6,7"], 1, ""),
        ("--ntasks=1 -c 4 --mpi pmix -l", ["0/1 4,5,6,7"], 0, "ignores -c --mpi -l."),
        ("-N 2", [], 2, "one machine"),
        ("-n 0", [], 2, "not a number of tasks"),
        ("-n 5 --gpus-per-task=1", [], 2, "need 5 GPUs, and the job has 4"),
    ],
)
def test_srun(options, lines, exit_code, said):
    srun = Path(sbatch.__file__).with_name("bin") / "srun"
    job = {"SLURM_NTASKS": "2", "GIVEWAY_GPUS": "4", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    task = "echo $SLURM_PROCID/$SLURM_NTASKS $CUDA_VISIBLE_DEVICES; exit $SLURM_LOCALID"

    done = subprocess.run(
        [srun, *options.split(), "sh", "-c", task],
        env={"PATH": os.defpath, **job},
        capture_output=True,
        text=True,
    )

    assert (sorted(done.stdout.splitlines()), done.returncode) == (lines, exit_code)
    assert said in done.stderr if said else not done.stderr
