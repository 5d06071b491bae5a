"""Retries, `rerun` and `resume`."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.drivers.local.harness import QUICK, SHORT_GRACE, Job, until
from tests.support import ROOT, assert_refused, eventually

SHORT_BACK_OFF = """
from giveway._engine.base.backoff import Backoff
from giveway._engine.lifecycle import stopping
stopping.AFTER_A_FAILED_RUN = Backoff(first=0.1, most_doublings=1)
"""
COUNT = 'n=$(cat "$GIVEWAY_CHECKPOINT_DIR/n" 2>&-); echo x$n | tee "$GIVEWAY_CHECKPOINT_DIR/n"'
"""This prints one x more than the last attempt with the same checkpoint folder did."""


def test_a_failed_job_is_retried_so_many_times(machine):
    machine.server_patch = SHORT_BACK_OFF
    machine.serve()

    hopeless = machine.submit(f"{COUNT}; exit 5", "--retries 2")
    lucky = machine.submit("[ $GIVEWAY_ATTEMPT = 2 ]", "--retries 5")

    assert (hopeless.exit_code(), hopeless.output()) == (5, "x\nxx\nxxx\n")
    assert (lucky.exit_code(), lucky["attempts"], lucky["retries"]) == (0, 2, 1)


def test_a_preemption_uses_no_retry_and_the_pause_outlasts_a_crash(machine):
    script = "echo attempt $GIVEWAY_ATTEMPT; [ $GIVEWAY_ATTEMPT != 1 ] || exec sleep 1000; exit 5"
    job = machine.serve(gpus=1, policy=SHORT_GRACE).submit(script, "--retries 1")
    job.prints("attempt 1")

    machine.submit("true", "--tier critical")
    job.reaches("waiting", attempt=2)
    machine.kill_server()
    machine.start_again()

    assert (job["retries"], job["preemptions"]) == (1, 1)
    assert job.exit_code() == 5
    _, second, third = job["runs"]
    assert third["started_at"] - second["ended_at"] >= 10


def test_a_rerun_is_faithful_and_starts_afresh(machine):
    folder = machine.work / "project"
    folder.mkdir()
    script = f"echo $PWD $TOKEN $GIVEWAY_GPUS; {COUNT}"
    options = "--gpus 2 --tier experiment --name one --time-limit 1h"
    job = machine.serve().submit(script, options, cwd=folder, environment={"TOKEN": "then"})
    first_checkpoint = Path(job.reaches("done")["checkpoint_dir"], "n")
    machine.kill_server()

    done = machine.start_again().giveway("rerun", job.id, environment={"TOKEN": "now"})

    assert (done.stdout, job.exit_code()) == ("1\n", 0)
    assert job.output() == f"{folder} then 2\nx\n" * 2
    assert (job["tier"], job["name"], job["time_limit"]) == ("experiment", "one", 3600)
    assert first_checkpoint.exists()
    assert_refused(machine.attempt("resume", job.id), "is done", "giveway rerun 1")


def test_resume_goes_on_after_a_time_limit_a_crash_and_a_cancel(machine):
    script = f"{COUNT}; case $n in x) kill -9 $$;; xxx) exit;; esac; exec sleep 1000"
    job = machine.serve(policy=SHORT_GRACE).submit(script, "--time-limit 1s")

    assert job.exit_code() == 124
    assert "giveway resume 1" in machine.giveway("why", job.id).stdout
    machine.giveway("resume", job.id, "--time-limit", "1h")
    assert job.exit_code() == 137
    machine.giveway("resume", job.id)
    assert_refused(machine.attempt("rerun", job.prints("xxx").id), "has not ended", "requeue")
    machine.giveway("cancel", job.id)
    assert job.exit_code() == 130
    machine.giveway("resume", job.id)
    machine.kill_server()
    machine.start_again()

    assert (job.exit_code(), job.output()) == (0, "x\nxx\nxxx\nxxxx\n")


def test_a_job_may_ask_to_be_queued_again_at_its_time_limit(machine):
    script = f'{COUNT}; [ -n "$n" ] || exec sleep 1000'
    machine.serve(policy=SHORT_GRACE)

    job = machine.submit(script, "--time-limit 1s --requeue-at-limit")

    assert (job.exit_code(), job.output()) == (0, "x\nxx\n")
    assert job["runs"][0]["reason"]["kind"] == "time-limit"


def test_failed_tasks_are_rerun_and_what_waited_for_them_comes_back(machine):
    script = "echo $GIVEWAY_TASK >> ran; [ -e mended ] || [ $((GIVEWAY_TASK % 2)) = 1 ]"
    sweep = machine.serve().submit(script, "--array 1-5")
    evaluate = machine.submit("true", "--after 1 --array 1-2")
    publish = machine.submit("true", "--after 2")
    assert (sweep.exit_code(), publish.exit_code()) == (1, 130)
    assert_refused(machine.attempt("rerun", publish.id), "after job 2, which did not succeed")
    machine.release("mended")

    done = machine.giveway("rerun", "--failed", sweep.id)

    assert done.stdout == "1.2,4\n"
    assert (publish.exit_code(), evaluate["tasks"], sweep["tasks"]) == (0, {"done": 2}, {"done": 5})
    assert sorted((machine.work / "ran").read_text().split()) == list("1223445")
    assert machine.giveway("rerun", "--failed", "1-3").stdout == ""


def test_a_cancelled_sweep_is_resumed_without_its_done_tasks(machine):
    script = "[ $GIVEWAY_TASK$GIVEWAY_ATTEMPT != 21 ] || exec sleep 1000; echo $GIVEWAY_TASK >> ran"
    sweep = machine.serve(gpus=1).submit(script, "--array 1-8")
    Job(machine, "1.2").reaches("running")
    machine.giveway("cancel", sweep.id)
    sweep.reaches("cancelled")

    machine.giveway("resume", "1.8", "--time-limit", "1h")
    assert (sweep.exit_code(), Job(machine, "1.8")["time_limit"]) == (130, 3600)
    machine.giveway("resume", sweep.id)

    assert sweep.exit_code() == 0
    assert sorted((machine.work / "ran").read_text().split()) == list("12345678")


def test_a_pipeline_that_is_rerun_keeps_its_order(machine):
    machine.serve().submit("sleep 0.3; echo first >> order")
    second = machine.submit("echo second >> order", "--after 1").reaches("done")

    machine.giveway("rerun", "2", "1")

    assert second.exit_code() == 0
    assert (machine.work / "order").read_text().split() == ["first", "second"] * 2


def test_a_named_checkpoint_folder_is_kept_to_and_never_emptied(machine):
    sweep = machine.serve().submit(f"{COUNT}; false", "--array 1-2 --checkpoint-dir runs/{job}")
    task = Job(machine, "1.2")

    assert sweep.exit_code() == 1
    assert str(machine.work / "runs/1/2") in machine.giveway("why", task.id).stdout
    assert_refused(machine.attempt("rerun", task.id), "runs/1/2", "giveway resume 1.2")
    machine.giveway("resume", task.id)
    assert (task.exit_code(), (machine.work / "runs/1/2/n").read_text()) == (1, "xx\n")


def test_a_repeat_is_held_to_the_policy_of_today(machine):
    job = machine.serve().submit("false", "--tier critical --team a").reaches("failed")
    machine.giveway("stop")

    machine.serve(policy=f"{QUICK}tiers: {{critical: {{teams: [b]}}}}\nteams: {{b: {{}}}}")

    assert_refused(machine.attempt("rerun", job.id), "may not use tier", exit_code=77)
    assert job["state"] == "failed"


def test_a_job_that_ended_under_the_first_release_is_rerun_with_a_warning(machine):
    release = ROOT / "tests/released/0.1.0"
    shutil.copytree(release / "state", machine.home.path)
    with contextlib.closing(sqlite3.connect(machine.home.database)) as database, database:
        database.execute("UPDATE jobs SET uid = ?", [os.geteuid()])
    job = Job(machine.serve(4, (release / "policy.yaml").read_text()), "1")
    printed = job.output()

    done = machine.giveway("rerun", job.id)

    assert "kept no environment" in done.stderr
    assert (job.exit_code(), job.output()) == (0, printed * 2)


def test_a_task_that_was_cancelled_before_its_turn_is_waited_for_again(machine):
    machine.serve().hold("--array 1-6%1")
    machine.giveway("cancel", "1.5")
    dependent = machine.submit("true", "--after 1.5").reaches("cancelled")

    machine.giveway("rerun", "1.5")
    machine.kill_server()
    machine.start_again()

    assert dependent["reason"]["text"] == "it waits for job 1.5 to succeed"
    machine.release()
    assert dependent.exit_code() == 0


def test_what_comes_back_with_a_rerun_keeps_its_cancels_and_holds(machine):
    first = machine.serve().submit(f"{until('go')}; [ -e mended ]")
    sweep = machine.submit("true", "--after 1 --array 1-6")
    after_a_task = machine.submit("true", "--after 2.1")
    held = machine.submit("true", "--after 1")
    for words in ("hold 2.2-4", "cancel 2.4-6", "hold 4"):
        machine.giveway(*words.split())
    machine.release()
    assert (after_a_task.exit_code(), held["held"]) == (130, False)
    machine.release("mended")

    machine.giveway("rerun", first.id)

    assert after_a_task.exit_code() == 0
    assert sweep["task_numbers"] == {"waiting": "2-3", "done": "1", "cancelled": "4-6"}
    assert Job(machine, "2.6")["reason"]["kind"] == "cancelled"
    assert held["reason"]["kind"] == "on-hold"


def test_a_job_that_has_yet_to_start_waits_for_what_is_rerun(machine):
    slow = machine.serve().hold(name="slow")
    quick = machine.submit(f"[ $GIVEWAY_ATTEMPT = 1 ] || {until('quick')}").reaches("done")
    last = machine.submit("true", "--after 1,2")

    machine.giveway("rerun", quick.id)
    machine.release("slow")
    slow.reaches("done")

    assert last["reason"]["text"] == "it waits for job 2 to succeed"
    machine.release("quick")
    assert last.exit_code() == 0


@pytest.mark.slow
def test_repeats_keep_to_the_limit_of_jobs_and_leave_nothing_half_done(machine):
    machine.server_patch = (
        "from giveway._drivers.local.api import refusals; refusals._MAX_JOBS_PER_USER = 10"
    )
    first = machine.serve().submit(f"{until('go')}; [ -e mended ]")
    dependent = machine.submit("true", "--after 1 --array 1-6")
    machine.giveway("update", "2.1-6", "--time-limit", "1h")
    large = machine.submit("true", "--array 1-60000 --begin +1h")
    machine.giveway("cancel", large.id)
    machine.release()
    dependent.reaches("cancelled")
    for _ in range(4):
        machine.submit("true", "--begin +1h")
    machine.release("mended")

    assert "job 2, which waited for it, stays ended" in machine.giveway("rerun", "1").stderr
    assert first.exit_code() == 0
    assert_refused(machine.attempt("resume", "3.2-99", "--time-limit", "2h"), "Name a range")
    machine.giveway("resume", large.id, "--time-limit", "2h")
    assert (large["tasks"], Job(machine, "3.60000")["time_limit"]) == ({"waiting": 60000}, 7200)


def test_a_job_that_is_being_removed_is_not_rerun(machine):
    machine.server_patch = """
import os, time
from giveway._drivers.local.state import retention
retention._CLEAN_UP_EVERY = 0.05
retention._remove_folders = lambda *_: (open("removing", "w"), time.sleep(1000))
from giveway._store.job_store import JobStore
JobStore.expired_jobs = lambda *_: ["1"] * os.path.exists("expire")
"""
    machine.serve().submit("true", "--array 1-2").reaches("done")
    machine.release("expire")
    eventually((machine.work / "removing").exists)

    assert_refused(machine.attempt("rerun", "1.2"), "is being removed")
