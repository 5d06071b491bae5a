"""On a real server, deadlines and reservations reach reports and the webhook, and waits `why`."""

import contextlib
import json
import os
import time
from datetime import UTC, datetime

import pytest

from giveway._store.ledger.connection import Ledger
from tests.drivers.local.harness import QUICK, SHORT_GRACE
from tests.store.ledger.past_waits import write_past_waits
from tests.support import eventually

HOUR = 3600


def date(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def report(machine, by, *words):
    done = machine.giveway("report", "--since=1h", f"--by={by}", "--json", *words)
    return json.loads(done.stdout)


def deadlines(machine):
    lines = report(machine, "job")["lines"]
    return {line["job"]: (line["deadlines_met"], line["deadlines_missed"]) for line in lines}


def tiers_held(machine, job):
    lines = report(machine, "job,tier")["lines"]
    return {line["tier"] for line in lines if line["job"] == job.id and line["held_hours"]}


def test_deadlines_are_counted_and_announced_once_across_a_crash(machine, slack):
    machine.serve(gpus=1, flags=[f"--webhook={slack.url}"])
    far = "--time-limit 1h --deadline +5h"
    met = machine.submit("true", f"{far} --array 1-2").reaches("done")
    failed = machine.submit("false", far).reaches("failed")
    promoted = machine.hold("--tier experiment --time-limit 1h").reaches("running")
    cancelled = machine.submit("true", f"{far} --tier experiment")
    machine.giveway("cancel", cancelled.id)
    soon = "--tier experiment --time-limit 1h --deadline +5s"
    never_ran = machine.submit("true", soon)
    sweep = machine.submit("true", f"{soon} --array 1-500")
    machine.giveway("update", promoted.id, "--deadline=+30m", "--escalate=standard")

    slack.hears("is promoted to tier standard")
    assert "its deadline is in danger" in slack.hears(f"job {never_ran.id} of")
    eventually(lambda: sum("has missed its deadline" in line for line in slack.lines) == 2)
    # Time that a killed server had not yet written counts in the tier that the job has by then.
    eventually(lambda: "experiment" in tiers_held(machine, promoted))
    machine.kill_server()
    machine.start_again()
    machine.giveway("cancel", never_ran.id, sweep.id)
    machine.release()
    promoted.reaches("done")

    assert deadlines(machine) == {
        met.id: (2, 0),
        failed.id: (0, 0),
        promoted.id: (1, 0),
        never_ran.id: (0, 1),
        sweep.id: (0, 500),
    }
    assert tiers_held(machine, promoted) == {"experiment", "standard"}
    warnings = "".join(line for line in machine.log().splitlines() if "WARNING" in line)
    assert warnings.count("has missed its deadline") == 2
    assert warnings.count("is promoted to tier") == 1


@pytest.mark.slow
def test_jobs_that_end_while_no_server_runs_count_by_when_they_ended(machine):
    due_at = time.time() + 10
    options = f"--time-limit 1h --deadline {date(due_at)}"
    in_time = machine.serve(gpus=3).hold(options, name="first").reaches("running")
    late = machine.hold(f"{options} --array 1-2", name="second")
    eventually(lambda: late["tasks"].get("running") == 2)
    machine.kill_server()

    machine.release("first")
    eventually(lambda: time.time() > due_at)
    machine.release("second")
    machine.start_again()

    late.reaches("done")
    assert deadlines(machine) == {in_time.id: (1, 0), late.id: (0, 2)}


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_reservation_is_announced_and_charged_to_the_second(machine, slack, request, is_shared):
    postgres = request.getfixturevalue("postgres") if is_shared else None
    flags = [f"--webhook={slack.url}"]
    flags += [f"--database={postgres.new_database()}"] if postgres else []
    machine.serve(gpus=3, policy=SHORT_GRACE, flags=flags)
    protected = machine.hold("--tier critical").reaches("running")
    cleared = machine.hold().reaches("running")
    start = int(time.time()) + 6
    lab = {"team": "class", "cards": [0, 1, 2], "start": date(start), "duration": "3s"}
    machine.policy.write_text(f"{SHORT_GRACE}reservations: {json.dumps({'lab': lab})}")

    in_the_way = slack.hears(f"job {protected.id} of")
    if postgres:
        postgres.crash()
    try:
        assert "giving way to reservation lab" in slack.hears(f"job {cleared.id} of")
        cleared.reaches("running", attempt=2)
    finally:
        if postgres:
            postgres.start()
            eventually(lambda: "being written again" in machine.log())
    machine.giveway("stop")
    machine.start_again()

    found = report(machine, "team", "--price=3600")
    [line] = found["reservations"]
    assert "cannot be stopped, so it will not be giving way to reservation lab" in in_the_way
    assert len(slack.lines) == 2
    assert line["reserved_hours"] == pytest.approx(9 / HOUR, abs=1e-6)
    # The GPU that the protected job keeps is neither unused nor lent.
    assert line["unused_reserved_cost"] == pytest.approx(6, abs=0.01)
    assert line["lent_hours"] == 0
    assert (found["total"]["preemptions"], found["total"]["redone_hours"] > 0) == (0, True)


def test_why_and_a_dry_run_go_by_like_jobs(machine):
    machine.serve(gpus=1, policy=QUICK)
    source = f"machine {os.uname().nodename} {machine.home.path}"
    machine.hold("--team a").reaches("running")
    report(machine, "team")  # The server has made its ledger by now.
    with contextlib.closing(Ledger(str(machine.home.path / "ledger.db"))) as ledger:
        write_past_waits(ledger, source, team="a")

    job = machine.submit("true", "--team a --time-limit 1h --deadline +5h")

    assert job["outlook"]["like_jobs"]["jobs"] == 30
    assert job["outlook"]["deadline"]["verdict"] == "safe"
    assert "Of 30 recent jobs of its team, tier and size" in machine.giveway("why", job.id).stdout
    said = machine.giveway("run", "--dry-run", "--team=a", "true").stdout
    assert "and size that had to wait, 8 in 10 started within 2h." in said
    sweep = ["run", "--dry-run", "--team=a", "--array=1-99", "--time-limit=1h", "--deadline=+5h"]
    assert "cannot tell whether its deadline is safe" in machine.giveway(*sweep, "true").stdout


def test_a_job_that_waits_for_maintenance_is_told_its_end(machine):
    start = int(time.time()) + HOUR
    machine.serve(gpus=1).giveway("drain", "--all", f"--at={date(start)}", "--for=2h")

    job = machine.submit("true", "--time-limit 2h")

    assert job["outlook"]["start_at"] == pytest.approx(start + 2 * HOUR, abs=1)
    said = machine.giveway("run", "--dry-run", "--time-limit=1h", "true").stdout
    assert "Estimated start: in about 5h" in said
