"""The blocks that need one machine work as they are written."""

import csv
import pty
import re

import pytest
from ruamel.yaml import YAML

from tests.checkpoint.runs import ON_THE_CPU, need
from tests.manual.pages import SCOLDING, block, blocks_of, page_named
from tests.support import ROOT, eventually


def test_first_steps_and_then_the_reports(reader):
    first_steps = block("README", "giveway why 1")
    assert "sleep 3" in first_steps
    until_it_trains = 'until [ "$(giveway logs 1)" ]; do sleep 0.1; done'
    output = reader.types(first_steps.replace("sleep 3", until_it_trains))
    assert not SCOLDING.search(output), output
    assert re.search(r"^\d,\d$", output, re.MULTILINE)
    assert "giving way to job 2" in output
    assert "http://127.0.0.1:" in output

    assert "critical" in reader.types(block("admin/cost", "--by"))
    assert "held_hours" in csv.DictReader(reader.file("quarter.csv").open()).fieldnames

    for name in ("current.yaml", "proposed.yaml"):
        reader.file(name).write_text("")
    assert "proposed" in reader.types(block("evaluating/histories", "--ledger"))


def test_ways_to_run(reader):
    need("torch")
    reader.machine.serve().environment |= ON_THE_CPU
    reader.file("train.py").write_text("import os; open('rank' + os.environ['RANK'], 'x')")
    reader.file("sweep.py").write_text("open('swept', 'x')")
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as keys, open(terminal) as stdin:
        print("touch typed; exit", file=keys, flush=True)
        reader.types(block("researcher/running-jobs", "-it"), stdin=stdin)

    assert all(reader.file(name).exists() for name in ("rank0", "rank1", "typed"))
    eventually(reader.file("swept").exists)


@pytest.mark.slow
def test_training(reader):
    need("torch")
    reader.machine.serve().environment |= ON_THE_CPU
    reader.with_examples().types(block("researcher/checkpoints", "train_pytorch"))
    assert [job["state"] for job in reader.machine.status()["jobs"]] == ["done", "done"]


def test_a_plan_for_cards_that_are_not_here(reader):
    plan = reader.types(block("admin/mig", "--model").splitlines()[-1] + " 2>/dev/null")
    assert "mig-configs" in YAML(typ="safe").load(plan)


def test_a_replay_of_the_example(reader):
    reader.with_examples().types(block("evaluating/what-if", "--html"))
    assert "<html" in reader.file("giveway-examples/report.html").read_text()


@pytest.mark.long
def test_tuning_the_example(reader):
    page = "evaluating/tuning"
    printed = " ".join(reader.with_examples().types(block(page, "--tune")).split())
    for paragraph in block(page, language="text").split("\n\n"):
        assert " ".join(paragraph.split()) in printed


def test_a_replay_with_a_calendar(reader):
    page = "evaluating/calendar"
    reader.file("dated.csv").write_text(block(page, language="csv"))
    reader.file("upgrade.yaml").write_text(block(page, language="yaml"))
    quoted = page_named(page).read_text().partition("these rows too:")[2].split("```")[1]

    said = reader.types(block(page))

    assert "Deadlines met" in quoted
    assert set(quoted.splitlines()) <= set(said.splitlines())


def test_an_audit_of_the_example(reader):
    said = reader.with_examples().types(block("kubernetes/audit", "giveway-examples"))

    # A notebook's 2, 2 that a job leaves unused, 4 that are scattered, and all but a slice of 1.
    assert "8.86 of 12 GPUs are wasted" in said
    assert "It has waited 6h for 4 GPUs" in said
    assert "In doubt" not in said


@pytest.mark.slow
def test_every_figure_of_the_worked_preemption(reader):
    page = page_named("concepts")
    jobs, runs = blocks_of(page, "csv")
    reader.file("policy.yaml").write_text(block("concepts", language="yaml"))

    def replay(history):
        reader.file("jobs.csv").write_text(history)
        reader.types(block("concepts"))
        return list(csv.DictReader(reader.file("runs.csv").read_text().splitlines()))

    def minutes_lost(job, rows):
        """Return how much longer than its four hours the job held its GPUs."""
        held = sum(int(row["end"]) - int(row["start"]) for row in rows if row["job"] == job)
        return held / 60 - 4 * 60

    def outcome(history):
        """Return how long `retrain` waits and what `ablation` redoes, as cells of the table."""
        rows = replay(history)
        [start] = (int(row["start"]) for row in rows if row["job"] == "retrain")
        one_minute_to_stop_and_restart = 1
        redone = minutes_lost("ablation", rows) - one_minute_to_stop_and_restart
        redone_cell = f"{redone:g} min" if redone else "Nothing"
        return f"| {start - 40 * 60:,} s | {redone_cell} |"

    text = page.read_text()
    assert f"| None {outcome(jobs)}" in text
    assert reader.file("runs.csv").read_text() == runs
    assert f"`on-notice` {outcome(jobs.replace('30m', 'on-notice'))}" in text
    assert f"`never` {outcome(jobs.replace('30m', 'never'))}" in text
    critical = jobs.replace("fraud,standard", "fraud,critical")
    assert f"`critical` {outcome(critical)}" in text

    # A critical job of four GPUs preempts both candidates at 0:40, which shows what each loses.
    rows = replay(critical.replace("1h,2", "1h,4"))
    for job in ("sweep", "ablation"):
        assert re.search(rf"`{job}` .* = {2 * minutes_lost(job, rows):g} GPU-minutes", text)


def test_a_replay_of_what_slurm_printed(reader):
    saved = ROOT / "tests/sources/slurm"
    reader.file("jobs.txt").symlink_to(saved / "sacct.txt")
    reader.file("nodes.txt").symlink_to(saved / "scontrol.txt")
    assert "Mean delay" in reader.types(
        block("evaluating/histories", "TZ=UTC sacct").splitlines()[-1]
    )


def test_choosing_jobs_and_naming_their_checkpoint_folders(reader):
    reader.machine.serve()
    reader.file("train.py").write_text(
        "import os; open(os.environ['GIVEWAY_CHECKPOINT_DIR'] + '/saved', 'x')"
    )

    reader.types(block("researcher/running-again", "--checkpoint-dir"))
    reader.types(block("researcher/running-jobs", "--mine"))

    assert all(reader.file(f"runs/lr-{rate}/saved").exists() for rate in ("0.1", "0.01"))
