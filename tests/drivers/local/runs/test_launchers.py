"""A launcher's ranks get the job's GPUs, and a port that no other job has."""

import shlex
import sys
from pathlib import Path

import pytest

from giveway._backends.command_advice import command_warnings
from giveway._drivers.local.runs import ports
from giveway._drivers.local.runs.launchers import fit_command
from giveway._protocol.errors import UserError
from tests.checkpoint.runs import ON_THE_CPU, need
from tests.drivers.local.harness import Job, until
from tests.support import assert_refused, free_port

BIN = Path(sys.executable).parent
SHOW = 'echo "cards=$CUDA_VISIBLE_DEVICES"'
PORT = "--master_port=7"
ALL = "--main_process_port=7 --gpu_ids=all"


@pytest.mark.parametrize(
    ("given", "run", "gpus"),
    [
        ("deepspeed t.py --num_gpus 9", f"deepspeed {PORT} t.py --num_gpus 9", [0, 1]),
        ("deepspeed --num_gpus 2 t.py", f"deepspeed {PORT} t.py", [0, 1]),
        ("/b/deepspeed --num_nodes 1 --num_gpus=1 t.py", f"/b/deepspeed {PORT} t.py", [0]),
        ("deepspeed --include localhost:1 t.py", f"deepspeed {PORT} t.py", [1]),
        ("ds -e localhost:0 --module t -e x", f"ds {PORT} --module t -e x", [1]),
        ("ds --no_local_rank t.py -i x", f"ds {PORT} --no_local_rank t.py -i x", [0, 1]),
        ("deepspeed --master_port 1 t.py", f"deepspeed {PORT} --master_port 1 t.py", [0, 1]),
        (
            "conda run -n deepspeed deepspeed --num_gpus 1 t.py",
            f"conda run -n deepspeed deepspeed {PORT} t.py",
            [0],
        ),
        ("uv run accelerate launch t.py", f"uv run accelerate launch {ALL} t.py", None),
        (
            "accelerate launch --multi_gpu --gpu-ids 1,0 t.py",
            "accelerate launch --main_process_port=7 --gpu_ids=6,4 --multi_gpu t.py",
            None,
        ),
    ],
)
def test_a_launcher_is_fitted_to_the_jobs_gpus_and_port(given, run, gpus):
    assert fit_command(given.split(), ["4", "6"], 7) == (run.split(), gpus)


@pytest.mark.parametrize(
    "command",
    [
        "python t.py --strategy deepspeed a.py",
        "uv pip install deepspeed",
        "uv run --with deepspeed t.py",
        "conda run -n deepspeed python t.py",
        "conda run python -m pip install deepspeed setup.py",
        "./train deepspeed config.py",
        "accelerate config",
        "accelerate launch --num_machines 2 t.py",
        "deepspeed --hostfile hosts --num_gpus 8 t.py",
    ],
)
def test_any_other_command_is_left_alone(command):
    assert fit_command(command.split(), ["4", "6"], 7) == (command.split(), None)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("deepspeed --num_gpus 3 t.py", "beyond the job's 2 GPUs"),
        ("deepspeed --include localhost:4,6 t.py", "beyond the job's 2 GPUs"),
        ("deepspeed --exclude localhost:0,1 t.py", "leaves none"),
        ("accelerate launch --gpu_ids [0] t.py", "cannot tell which GPUs"),
    ],
)
def test_gpus_that_the_job_lacks_are_refused(command, cause):
    with pytest.raises(UserError, match=cause):
        fit_command(command.split(), ["4", "6"], 7)


@pytest.mark.parametrize(
    ("script", "phrases"),
    [
        ("docker run --rm image", ["container belongs to its daemon"]),
        ("sudo docker compose up", ["container belongs to its daemon"]),
        ("export CUDA_VISIBLE_DEVICES=0,1", ["sets CUDA_VISIBLE_DEVICES"]),
        ("deepspeed \\\n --num_gpus 2 t.py", ["with --num_gpus", "port 29500"]),
        ("accelerate launch t.py", ["--main_process_port"]),
        ('deepspeed --master_port "$MASTER_PORT" t.py --include x', []),
        ("# docker run x\npython t.py --deepspeed a.json\npip install deepspeed", []),
    ],
)
def test_what_cannot_be_fitted_is_warned_of(tmp_path, script, phrases):
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "train").write_text(f"#!/usr/bin/env bash\n{script}")
    (tmp_path / "outer.sh").write_text("./outer.sh; ./train")
    recipe = script.replace("\n", "\n\t")
    (tmp_path / "Makefile").write_text(
        f"A := 1\n.PHONY: all\nall: fit\nimage:\n\tdocker run x\nfit:\n\t{recipe}"
    )

    for command in (
        ["bash", "job.sh"],
        ["sh", "-c", script],
        ["./train"],
        ["bash", "train"],
        ["nice", "./outer.sh"],
        ["make"],
        ["sh", "-c", "make -j 2 -C . fit"],
    ):
        warnings = list(command_warnings(command, str(tmp_path)))
        assert len(warnings) == len(phrases), warnings
        assert all(phrase in warning for phrase, warning in zip(phrases, warnings, strict=True))


def test_a_port_is_given_out_once_and_never_if_it_is_in_use(monkeypatch):
    port = free_port()
    monkeypatch.setattr(ports, "_PORTS", range(port, port + 1))
    monkeypatch.setattr(ports, "_TRIES", 1)

    with ports.reserve_port(), pytest.raises(OSError, match="is free"), ports.reserve_port():
        pass
    with ports.reserve_port() as again:
        assert again.number == port


def test_each_job_has_its_own_port_unless_its_submitter_chose_one(machine):
    machine.serve()
    script = f"echo $MASTER_PORT $PET_MASTER_PORT ready; {until('go')}"
    from_a_job = {"MASTER_PORT": "1", "GIVEWAY_JOB_ID": "1"}
    environments = [{}, from_a_job, {"MASTER_PORT": "1"}]

    jobs = [machine.submit(script, environment=each).prints("ready") for each in environments]

    first, second, chosen = (job.output().split()[:-1] for job in jobs)
    assert first[0] == first[1] != second[0] == second[1] != "1"
    assert chosen == ["1"]
    assert f"@giveway-port-{first[0]}" in Path("/proc/net/unix").read_text()


def test_run_refuses_and_warns_before_the_job_waits(machine):
    machine.serve()

    too_many = machine.attempt("run", "--", "env", "deepspeed", "--num_gpus", "2", "t.py")
    fixed = machine.giveway("run", "--", "env", "CUDA_VISIBLE_DEVICES=3", "true")

    assert_refused(too_many, "beyond the job's 1 GPU")
    assert "warning: the command sets CUDA_VISIBLE_DEVICES" in fixed.stderr


def submit(machine, command, *options, **how):
    done = machine.giveway("run", "-d", *options, "--", *shlex.split(command), **how)
    return Job(machine, done.stdout.strip())


def test_beside_a_failed_card_a_job_gets_uuids_and_deepspeed_only_sure_numbers(machine, set_cards):
    set_cards("1 ok 0", "2 lost 0", "3 ok 0")
    stand_in = machine.work / "deepspeed"
    stand_in.write_text(f"#!/bin/sh\n{SHOW}; {until('go')}")
    stand_in.chmod(0o755)
    machine.serve(gpus=None)

    both = machine.submit(SHOW, "--gpus 2").reaches("done")
    submit(machine, "./deepspeed t.py").prints("cards=0\n")
    beyond = submit(machine, "./deepspeed t.py")

    assert both.output() == "cards=GPU-1,GPU-3\n"
    assert beyond.exit_code() == 126
    assert "may name the wrong one" in beyond.output()


RANK = """
import os
names = ("RANK", "CUDA_VISIBLE_DEVICES", "MASTER_PORT")
os.write(1, (" ".join(["rank:", *(os.environ[name] for name in names)]) + "\\n").encode())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "deepspeed --num_gpus 2",
        "deepspeed --include localhost:0,1",
        "accelerate launch --multi_gpu --num_processes 2",
        "torchrun --nproc-per-node 2",
    ],
)
def test_the_real_launchers_ranks_have_the_jobs_gpus_and_port(machine, launcher):
    need("deepspeed", "accelerate")
    (machine.work / "rank.py").write_text(RANK)
    machine.serve(gpus=3).hold().reaches("running")
    # Without GPUs, DeepSpeed takes the number of devices from LOCAL_SIZE.
    environment = ON_THE_CPU | {"LOCAL_SIZE": "3"}

    job = submit(machine, f"{BIN}/{launcher} rank.py", "--gpus", "2", environment=environment)

    assert job.exit_code() == 0, job.output()
    lines = job.standard_output().splitlines()
    first, second = sorted(line.split()[1:] for line in lines if line.startswith("rank:"))
    assert (first[:2], second[:2]) == (["0", "1,2"], ["1", "1,2"])
    assert int(first[2]) in ports._PORTS
