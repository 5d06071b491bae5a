"""Sweeps on a real server: their tasks' values, their caps, and commands on them and on ranges."""

import json
import shlex

import psutil
import pytest

from tests.drivers.local.harness import SHORT_GRACE, Job, until
from tests.support import assert_refused, eventually


def tasks_of(machine, job_id):
    listed = json.loads(machine.giveway("status", "--json", job_id).stdout)["jobs"]
    return {task["id"]: task for task in listed}


def has_counts(job, **counts):
    eventually(lambda: job["tasks"] == counts, lambda: f"{counts}, with {job['tasks']}")


def test_each_task_has_its_own_values_log_folder_and_exit_code(machine):
    machine.serve()
    script = (
        'echo {lr} {seed} $GIVEWAY_TASK $GIVEWAY_VALUE_LR "$GIVEWAY_CHECKPOINT_DIR"; exit {seed}'
    )

    sweep = machine.submit(script, "--each lr=0.1,0.01 --each seed=0,3")

    assert (sweep.id, sweep.exit_code()) == ("1", 3)
    assert (sweep["state"], sweep["task_numbers"]) == ("failed", {"done": "1,3", "failed": "2,4"})
    tasks = tasks_of(machine, "1")
    assert [task["exit_code"] for task in tasks.values()] == [0, 3, 0, 3]
    assert tasks["1.3"]["values"] == {"lr": "0.01", "seed": "0"}
    third = Job(machine, "1.3")
    assert third.output() == f"0.01 0 3 0.01 {third['checkpoint_dir']}\n"
    assert len({Job(machine, task)["checkpoint_dir"] for task in tasks}) == 4
    assert [job["id"] for job in machine.status()["jobs"]] == ["1"]
    assert Job(machine, "1.1,3").exit_code() == 0
    headings = [line for line in sweep.output().splitlines() if line.startswith("==>")]
    assert headings[1:3] == ["==> 1.2 lr=0.1 seed=3 <==", "==> 1.3 lr=0.01 seed=0 <=="]


def test_values_reach_the_command_as_text(machine):
    values = ["$(touch made)", "a; b", "'", "{other}", "*", "x,y", " é "]
    listed = ",".join(value.replace(",", r"\,") for value in values)
    options = ["--each", f"v={listed}", "--each", "other=1"]

    machine.serve().giveway("run", *options, "--", "printf", "%s|%s", "{v}", "${v}{other}{x}")

    printed = [Job(machine, f"1.{number}").output() for number in range(1, len(values) + 1)]
    assert printed == [value + "|${v}1{x}" for value in values]
    assert not list(machine.work.iterdir())


def test_no_more_than_the_cap_run_at_once_and_following_shows_progress(machine):
    machine.serve()
    script = f"mkdir slot1 || mkdir slot2 || exit 9; {until('go')}"
    follower = machine.start("run", "--array", "10-18:2%2", "--", "sh", "-c", script)

    assert follower.stderr.readline() == "giveway: sweep 1 has 5 tasks: 2 running, 3 waiting\n"
    assert list(tasks_of(machine, "1")) == ["1.10", "1.12", "1.14", "1.16", "1.18"]
    assert Job(machine, "1.18")["reason"]["kind"] == "sweep-turn"
    follower.terminate()
    assert follower.wait() == 130
    assert Job(machine, "1")["tasks"] == {"cancelled": 5}


@pytest.mark.slow
def test_the_largest_sweep_has_records_only_for_the_tasks_whose_turn_is_near(machine):
    machine.serve(gpus=1).submit("true").reaches("done")
    server = psutil.Process(machine.status()["server"]["pid"])
    before = server.memory_info().rss

    sweep = machine.hold("--array 1-100000").reaches("running")

    assert sweep["tasks"] == {"running": 1, "waiting": 99_999}
    assert server.memory_info().rss - before < 10 << 20
    assert len(machine.giveway("status").stdout.splitlines()) < 15
    assert "and 99,899 more: 99,899 waiting" in machine.giveway("status", sweep.id).stdout
    machine.giveway("cancel", sweep.id)
    assert sweep.exit_code() == 130
    assert Job(machine, "2.100000")["reason"]["kind"] == "cancelled"
    assert len(list(machine.home.jobs.iterdir())) < 10


def test_commands_take_ranges_of_tasks_that_are_no_jobs_yet_and_outlast_a_crash(machine):
    script = f"echo $GIVEWAY_TASK >> ran; {until('go')}"
    sweep = machine.serve(gpus=1).submit(script, "--array 1-12").reaches("running")

    machine.giveway("cancel", "1.2,9-10")
    machine.giveway("hold", "1.3", "1.11-12")
    machine.giveway("update", "1.8", "--time-limit", "1h")
    machine.kill_server()
    machine.start_again().release()

    has_counts(sweep, done=6, cancelled=3, waiting=3)
    assert Job(machine, "1.8")["time_limit"] == 3600
    assert Job(machine, "1.7")["time_limit"] is None
    assert Job(machine, "1.12")["reason"]["kind"] == "on-hold"
    machine.giveway("release", "1")
    assert sweep.exit_code() == 130
    ran = sorted(map(int, (machine.work / "ran").read_text().split()))
    assert ran == [1, 3, 4, 5, 6, 7, 8, 11, 12]


def test_a_whole_sweep_is_held_and_changed(machine):
    sweep = machine.serve(gpus=1).hold("--array 1-5").reaches("running")

    machine.giveway("hold", "1")
    machine.giveway("update", "1", "--tier", "experiment")
    machine.release()

    has_counts(sweep, done=1, waiting=4)
    assert sweep["reason"]["kind"] == "on-hold"
    assert_refused(machine.attempt("release", "1.4"), "all of sweep 1 is on hold")
    machine.giveway("release", "1")
    assert sweep.exit_code() == 0
    assert {task["tier"] for task in tasks_of(machine, "1").values()} == {"experiment"}


def test_a_preempted_task_runs_again_with_its_values(machine):
    machine.serve(gpus=1, policy=SHORT_GRACE)
    script = "echo {v} $GIVEWAY_ATTEMPT $SECRET; [ {v}$GIVEWAY_ATTEMPT != a1 ] || exec sleep 1000"
    sweep = machine.submit(script, "--each v=a,b --tier experiment", environment={"SECRET": "s"})
    first = Job(machine, "1.1").prints("a 1")
    machine.kill_server()

    machine.start_again().submit("true", "--tier critical")

    assert sweep.exit_code() == 0
    assert first.output() == "a 1 s\na 2 s\n"
    assert sweep["lost"] == first["lost"] == first["runs"][0]["lost"] > 0


@pytest.mark.slow
def test_a_sweep_whose_store_is_lost_or_old_runs_no_task_twice(machine):
    script = f"echo $GIVEWAY_TASK >> ran; {until('go$GIVEWAY_TASK')}"
    sweep = machine.serve(gpus=1).submit(script, "--array 1-6%1").reaches("running")
    machine.giveway("stop")
    old_store = machine.home.database.read_bytes()
    machine.start_again()
    for number in (1, 2, 3):
        machine.release(f"go{number}")
    has_counts(sweep, done=3, running=1, waiting=2)
    eventually(lambda: "4" in (machine.work / "ran").read_text())

    machine.giveway("stop")
    machine.home.database.write_bytes(old_store)
    machine.start_again()
    assert sweep["tasks"] == {"done": 3, "running": 1, "waiting": 2}
    assert sweep["started_at"] == Job(machine, "1.1")["runs"][0]["started_at"]

    machine.giveway("stop")
    machine.home.database.unlink()
    machine.start_again().release("go4")
    assert (sweep.exit_code(), sweep["task_numbers"]) == (0, {"done": "4"})
    assert (machine.work / "ran").read_text().split() == ["1", "2", "3", "4"]


def test_a_job_that_a_task_submits_is_no_task(machine):
    inherited = {"GIVEWAY_TASK": "3", "GIVEWAY_VALUE_LR": "1"}

    done = machine.serve().giveway("run", "env", environment=inherited)

    assert not [name for name in inherited if name in done.stdout]


REFUSED = {
    "--array 1-100001": "at most 100,000 tasks",
    "--array 1-99999999999999": "at most 100,000 tasks",
    f"{' '.join(f'--each n{n}=1,2' for n in range(17))}": "this one has 131,072",
    "--array 5-1": "is empty",
    "--array one": "is not a task's number",
    "--array ''": "names no task",
    "--array 1-4%0": "how many run at once",
    "--array 1-4%2 --at-once 3": "Drop one",
    "--array 1-4 --each a=1": "cannot go together",
    "--at-once 2": "is for a sweep",
    "--each lr": "has no values",
    "--each lr=1,,2": "an empty value",
    "--each lr=1 --each LR=2": "twice",
    "--each 'l r=1'": "cannot be a name",
    "--each 'v=a;b'": 'write "$GIVEWAY_VALUE_V"',
    "--array 1-2 --gpus 9": "--gpus",
    "--output '{jobid}.log'": "Did you mean 'job'?",
    "--output '{task}.log'": "has no {task}",
    "--checkpoint-dir 'c{attempt}'": "attempts share",
    "--after 7": "there is no job '7'",
    "--after ''": "lacks a job's id",
    "--after 1.1,2": "could be a job, or a task",
    "--begin 25:00": "is not a time",
    "--begin 03/04/2027": "either number could be the month",
    "--output logs/": "is a folder",
    "--retries -1": "whole number",
    "--requeue-at-limit": "Add --time-limit",
    "--requeue-at-limit --time-limit 1h --no-requeue": "cannot go together",
    "--on-exit ''": "has no command",
}


def test_bad_input_is_refused_and_submits_nothing(machine):
    machine.serve()
    script = "echo {v}" + "".join(f"{{n{n}}}" for n in range(17)) + "{a}"

    for options, cause in REFUSED.items():
        done = machine.attempt("run", "-d", *shlex.split(options), "--", "sh", "-c", script)
        assert_refused(done, cause)

    assert machine.status()["jobs"] == []


@pytest.mark.parametrize(
    ("job_id", "cause"),
    [("1.9", "The sweep has 1-3"), ("1.x", "not a task's number"), ("2.1", "is not a sweep")],
)
def test_a_task_that_is_not_there_is_explained(machine, job_id, cause):
    machine.serve().submit("true", "--array 1-3")
    machine.submit("true")

    assert_refused(machine.attempt("why", job_id), cause)


def test_what_may_be_a_slip_is_warned_of(machine):
    options = ["--dry-run", "--each", "lr=1,2", "--output", "all.log"]

    done = machine.serve().giveway("run", *options, "--", "echo", "{rate}")

    assert "the command has no {lr}" in done.stderr
    assert "the same --output file" in done.stderr
    assert "a sweep of 2 tasks" in done.stdout
    slips = {
        "--each v=1-5": "the one value 1-5",
        "--each v=[1,2]": "the first value of v is '[1'",
        "--each 'v=1, 2'": "' 2' of v keeps its space",
        "--on-exit 'echo a > b'": "no shell reads --on-exit",
    }
    for option, warning in slips.items():
        assert warning in machine.giveway("run", "--dry-run", *shlex.split(option), "true").stderr


def test_tasks_keep_their_order_though_commands_single_some_out(machine):
    script = f"{until('go')}; echo $GIVEWAY_TASK >> order"
    sweep = machine.serve().submit(script, "--array 1-8%1")
    dependent = machine.submit("true", "--after 1.5-8")
    machine.giveway("update", "1.4", "--time-limit", "1h")

    machine.release()

    assert (sweep.exit_code(), dependent.exit_code()) == (0, 0)
    assert (machine.work / "order").read_text().split() == list("12345678")
    assert [each["action"] for each in dependent["decisions"]] == [
        "wait",
        "queue",
        "start",
        "close",
    ]
