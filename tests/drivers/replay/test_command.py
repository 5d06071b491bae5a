"""These tests run `giveway simulate` on the example, and on the Venus trace if it is there."""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.drivers.replay.venus import SHARED, VENUS, needs_venus
from tests.processes import GIVEWAY
from tests.support import ROOT, assert_refused, giveway

EXAMPLES = ROOT / "examples"
EXAMPLE = ["simulate", EXAMPLES / "jobs.csv", "--nodes", EXAMPLES / "nodes.csv", "--no-sizing"]


def results(*words):
    done = giveway(*words, "--json")
    assert done.returncode == 0, done.stderr
    return {result["scheduler"]: result for result in json.loads(done.stdout)["results"]}


def test_policy_is_printed_beside_the_baselines():
    done = giveway(*EXAMPLE, "--policy", EXAMPLES / "policy.yaml")

    header = ["giveway", "priority", "pooled", "partitioned", "fifo"]
    assert header in map(str.split, done.stdout.splitlines())
    assert done.stderr == ""


def test_a_csv_is_replayed_without_loading_what_other_sources_need():
    command = [sys.executable, "-X", "importtime", "-m", "giveway", *EXAMPLE, "--until", "1000"]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    loaded = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"aiohttp", "asyncio", "sqlalchemy"}


def test_progress_shows_on_a_terminal():
    master, slave = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*GIVEWAY, *EXAMPLE], stdout=subprocess.DEVNULL, stderr=slave, env=environment
    ):
        os.close(slave)
        shown = b""
        with open(master, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while more := terminal.read(4096):
                shown += more

    assert b"100%" in shown


def test_same_trace_gives_the_same_runs_in_every_process(tmp_path):
    for seed in "12":
        giveway(*EXAMPLE, "--runs", tmp_path / seed, env=os.environ | {"PYTHONHASHSEED": seed})

    assert "preempted" in (tmp_path / "1").read_text()
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def test_example_trace_is_what_its_generator_writes(tmp_path):
    subprocess.run([sys.executable, shutil.copy(EXAMPLES / "generate.py", tmp_path)], check=True)

    for name in ("jobs.csv", "tuning/jobs.csv"):
        assert (tmp_path / name).read_text() == (EXAMPLES / name).read_text()


def test_the_run_log_keeps_names_as_text(file, tmp_path):
    jobs = file('job,submit,duration,gpus\n=1+1,0,60,1\n"a;=2+2",60,60,1')
    runs = tmp_path / "runs.csv"

    giveway("simulate", jobs, "--nodes", file("node,gpus\n@n,1", "nodes"), "--runs", runs)

    lines = runs.read_text().splitlines()
    assert [row[:3] for row in csv.reader(lines[1:])] == [
        ["'=1+1", "1", "'@n"],
        ["a;=2+2", "1", "'@n"],
    ]
    assert lines[2].startswith('"a;=2+2"')


def test_bad_input_loses_nothing(tmp_path):
    jobs = tmp_path / "jobs.csv"
    runs = tmp_path / "runs.csv"
    jobs.write_text("submit,duration,gpus\n0,1,1\n")
    runs.write_text("an earlier log")
    simulate = ["simulate", jobs, *EXAMPLE[2:]]

    assert_refused(giveway(*simulate, "--runs", jobs), "would be overwritten")
    assert_refused(giveway(*simulate, "--runs", tmp_path / "no/runs.csv"), "cannot write")
    assert_refused(giveway(*simulate, "--baseline", "fifi"), "Did you mean 'fifo'?")
    assert_refused(giveway(*simulate, "--html", jobs), "would be overwritten")
    assert_refused(giveway(*simulate, "--tiers", "critical=60,standard=60"), "adds up to 120%")
    assert_refused(giveway(*simulate, "--checkpoints", "often"), "not a way to checkpoint")
    assert_refused(giveway(*simulate, "--today", "actual"), "there is no 'actual'")
    assert_refused(giveway("simulate", jobs), "lists no nodes", "--nodes 1x8")
    jobs.write_text(jobs.read_text() + "0,soon,1\n")
    assert_refused(giveway(*simulate, "--runs", runs), "jobs.csv, line 3, column 'duration'")
    (link := tmp_path / "link").symlink_to(runs)
    assert_refused(giveway(*simulate, "--runs", link), "jobs.csv, line 3")

    assert runs.read_text() == "an earlier log"


@needs_venus
@pytest.mark.long
@pytest.mark.parametrize(
    ("baseline", "nodes", "published"),
    [
        ("fifo", "nodes.csv", 53_951),
        ("partitioned", "nodes.csv", 4_213),
        ("pooled", "nodes.csv", 127),
        pytest.param("pooled", "nodes-tight.csv", 5_433, marks=pytest.mark.slow),
    ],
)
def test_baselines_give_the_published_delays_on_venus(baseline, nodes, published):
    found = results(
        "simulate", VENUS / "jobs.csv", "--nodes", VENUS / nodes, "--baseline", baseline
    )

    assert found[baseline]["delay_s"]["mean"] == pytest.approx(published, abs=1)


@needs_venus
@pytest.mark.long
@pytest.mark.parametrize(
    "nodes", ["nodes.csv", pytest.param("nodes-tight.csv", marks=pytest.mark.slow)]
)
def test_the_report_on_venus_agrees_with_the_checker_to_the_second(venus_on, page, nodes):
    jobs = VENUS / "jobs.csv"

    ours, runs, html = venus_on(nodes)

    checker = [sys.executable, SHARED / "tools/check_runs.py", jobs, VENUS / nodes, runs]
    checked = json.loads(subprocess.check_output(checker))
    assert ours["finished"] == 23_859
    assert ours["delay_s_by_tier"]["critical"]["max"] <= 60
    for key in ("preemptions", "most_preemptions_of_one_job", "redone_work_pct"):
        assert ours[key] == checked[key]
    pairs = [(ours["delay_s"], checked["delay_s"])]
    pairs += [(ours["delay_s_by_tier"][t], each) for t, each in checked["delay_s_by_tier"].items()]
    pairs += [(ours["delay_s_by_size"]["32 GPUs or more"], checked["delay_s_large_jobs"])]
    for own, theirs in pairs:
        assert {key: own[key] for key in theirs} == pytest.approx(theirs, abs=0.1)
    page.goto(html.as_uri())
    longest = page.locator("tr", has=page.get_by_text("Longest", exact=True)).inner_text()
    assert f"{checked['delay_s']['max']:,.0f} s" in longest
