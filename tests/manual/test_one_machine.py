"""The blocks that need one machine, typed as they stand."""

import csv
import pty
import re

import pytest
from ruamel.yaml import YAML

from tests.checkpoint.runs import ON_THE_CPU, need
from tests.manual.pages import block
from tests.support import ROOT, eventually


def test_first_steps_and_then_the_reports(reader):
    output = reader.types(block("README", "giveway why 1"))
    assert re.search(r"^\d,\d$", output, re.MULTILINE)
    assert "gave way" in output or "preempted" in output
    assert "http://127.0.0.1:" in output

    assert "critical" in reader.types(block("cost", "--by"))
    assert "held_hours" in csv.DictReader(reader.file("quarter.csv").open()).fieldnames

    for name in ("current.yaml", "proposed.yaml"):
        reader.file(name).write_text("")
    assert "proposed" in reader.types(block("histories", "--ledger"))


def test_ways_to_run(reader):
    need("torch")
    reader.machine.serve().environment |= ON_THE_CPU
    reader.file("train.py").write_text("import os; open('rank' + os.environ['RANK'], 'x')")
    reader.file("sweep.py").write_text("open('swept', 'x')")
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as keys, open(terminal) as stdin:
        print("touch typed; exit", file=keys, flush=True)
        reader.types(block("one-machine", "-it"), stdin=stdin)

    assert all(reader.file(name).exists() for name in ("rank0", "rank1", "typed"))
    eventually(reader.file("swept").exists)


@pytest.mark.slow
def test_training(reader):
    need("torch")
    reader.machine.serve().environment |= ON_THE_CPU
    reader.types(block("checkpoints"))
    assert [job["state"] for job in reader.machine.status()["jobs"]] == ["done", "done"]


def test_a_plan_for_cards_that_are_not_here(reader):
    plan = reader.types(block("sharing").splitlines()[-1] + " 2>/dev/null")
    assert "mig-configs" in YAML(typ="safe").load(plan)


def test_a_replay_of_the_example(reader):
    reader.types(block("what-if", "--html"))
    assert "<html" in reader.file("report.html").read_text()


def test_a_replay_of_what_slurm_printed(reader):
    saved = ROOT / "tests/whatif/slurm"
    reader.file("jobs.txt").symlink_to(saved / "sacct.txt")
    reader.file("nodes.txt").symlink_to(saved / "scontrol.txt")
    assert "Mean delay" in reader.types(block("histories", "sacct").splitlines()[-1])
