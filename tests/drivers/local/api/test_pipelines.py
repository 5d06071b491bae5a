"""Jobs that wait for other jobs, for a time, or for their owner."""

import json
import time

from tests.drivers.local.harness import SHORT_GRACE, Job, until
from tests.support import assert_refused


def test_a_pipeline_runs_in_order_and_once_across_a_crash(machine):
    machine.serve()
    prepare = machine.submit(f"{until('go')}; echo prepare >> order")
    sweep = machine.submit("echo train >> order", f"--array 1-3 --after {prepare.id}")
    evaluate = machine.submit("echo evaluate >> order", f"--after {sweep.id}")

    assert "It waits for job 2 to succeed" in machine.giveway("why", evaluate.id).stdout
    assert [team["used"] for team in machine.status()["teams"]] == [1]
    machine.kill_server()
    machine.release()
    machine.start_again()

    assert evaluate.exit_code() == 0
    assert (machine.work / "order").read_text().split() == ["prepare", *["train"] * 3, "evaluate"]


def test_what_can_never_run_ends_and_says_so(machine):
    first = machine.serve().submit(f"{until('go')}; exit 4")
    second = machine.submit("true", "--after 1 --array 1-50")
    third = machine.submit("true", "--after 2")
    clean_up = machine.submit("true", "--after-any 1,3")

    machine.release()

    assert clean_up.exit_code() == 0
    done = machine.attempt("wait", third.id)
    assert done.returncode == 130
    assert "It was to run after job 2, which did not succeed" in done.stderr
    assert (second["reason"]["kind"], second["tasks"]) == ("dependency-failed", {"cancelled": 50})
    assert machine.submit("true", f"--after {first.id}")["reason"]["kind"] == "dependency-failed"
    assert machine.submit("true", f"--after {clean_up.id} --after-any 1").exit_code() == 0


def test_a_job_waits_for_some_tasks_alone(machine):
    script = f"[ $GIVEWAY_TASK != 1 ] || {until('never')}"
    sweep = machine.serve(gpus=2).submit(script, "--array 1-9 --begin +1s")

    assert machine.submit("true", "--after 1.7-9 --gpus 0").exit_code() == 0
    assert Job(machine, "1.7-9")["tasks"] == {"done": 3}
    assert sweep["state"] == "running"


def test_a_job_does_not_age_while_it_waits_for_another(machine):
    machine.serve(gpus=1).hold()
    machine.hold("--gpus 0", name="prepared")
    dependent = machine.submit("echo dependent >> order", "--after 2")
    later = machine.submit("echo later >> order")

    machine.release("prepared")
    Job(machine, "2").reaches("done")
    machine.kill_server()
    machine.start_again().release()

    assert (dependent.exit_code(), later.exit_code()) == (0, 0)
    assert (machine.work / "order").read_text().split() == ["later", "dependent"]


def test_a_job_begins_at_its_time_and_forecasts_know_its_gate(machine):
    machine.serve()
    soon = machine.submit("true", "--begin +1s")
    tonight = machine.submit("true", "--begin +2h --time-limit 1h")
    after = machine.submit("true", f"--after {tonight.id}")

    assert soon.reaches("done")["runs"][0]["started_at"] >= soon["submitted_at"] + 0.5
    assert tonight["reason"]["kind"] == "not-before"
    assert round((after["outlook"]["start_at"] - time.time()) / 3600) == 3
    dry_run = machine.giveway("run", "--dry-run", "--after", tonight.id, "true").stdout
    assert "It waits for job 2 to succeed" in dry_run
    assert "in about 3h" in dry_run
    report = json.loads(machine.giveway("report", "--since=1h", "--json").stdout)
    assert report["total"]["longest_wait"] < 0.5


def test_a_held_job_is_passed_over_until_it_is_released(machine):
    machine.serve(gpus=1).hold()
    held, other = machine.submit("true"), machine.submit("true")

    machine.giveway("hold", held.id)
    machine.kill_server()
    machine.start_again().release()

    other.reaches("done")
    assert (held["state"], held["held"], held["reason"]["kind"]) == ("waiting", True, "on-hold")
    machine.giveway("release", held.id)
    assert held.exit_code() == 0
    assert_refused(machine.attempt("hold", held.id), "has ended", "giveway rerun 2")


def test_a_running_job_is_parked_by_hold_and_requeue_with_time_to_save(machine):
    script = """
        [ -e saved ] && exec cat saved
        trap 'echo step 7 > saved; exit' TERM
        echo ready; while :; do sleep 0.05; done
    """
    job = machine.serve(policy=SHORT_GRACE).submit(script, "--checkpoint on-notice --grace 5m")

    machine.giveway("hold", job.prints("ready").id)
    machine.kill_server()
    machine.start_again().giveway("requeue", job.id)

    assert job.reaches("waiting")["reason"]["kind"] == "on-hold"
    machine.giveway("release", job.id)
    logs = machine.giveway("logs", job.reaches("done").id)
    assert logs.stdout.endswith("step 7\n")
    assert "attempt 1 of job 1 ended: requeued by" in logs.stderr
    assert job["preemptions"] == 0
    assert_refused(machine.attempt("requeue", machine.hold("--no-requeue").id), "not run again")
