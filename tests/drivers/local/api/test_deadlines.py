"""Deadlines and escalation on a real server."""

import shlex

import pytest

from giveway._store.job_store import JobStore
from tests.drivers.local.harness import QUICK, Job, until
from tests.support import assert_refused, eventually

HOUR = 3600
URGENT = "--tier experiment --time-limit 1h --deadline +5h --escalate standard"


def run(machine, options, script="true"):
    done = machine.giveway("run", "-d", *shlex.split(options), "--", "sh", "-c", script)
    return Job(machine, done.stdout.strip()), done.stderr


def actions(job):
    return [decision["action"] for decision in job["decisions"]]


def test_job_is_promoted_when_it_must_be_and_stays_so_after_a_crash(machine, set_date):
    other = machine.serve(gpus=1).train("--tier experiment --team other")
    job, said = run(machine, URGENT, until("done"))
    assert "Its latest start is " in said
    assert "Its deadline looks safe" in said
    assert "It will be promoted to tier standard on " in said
    assert "promotion to standard in 3h 4" in machine.giveway("status").stdout

    set_date(job["deadline"]["promote_at"] - job["now"] + 0.5)

    job.reaches("running")
    machine.kill_server()
    machine.start_again()
    assert (job["tier"], other["state"]) == ("standard", "waiting")
    assert actions(job).count("promote") == 1
    assert "promoted from tier experiment to tier standard" in machine.giveway("why", "2").stdout
    machine.release("done")
    assert job.reaches("done")["deadline"]["state"] == "met"


def test_owner_hears_once_of_danger_and_of_a_miss_which_stops_nothing(
    machine, set_date, standing_hook
):
    machine.serve(gpus=1).hold(environment={"GIVEWAY_HOOK": ""}).reaches("running")
    follower = machine.start("run", "--time-limit", "1h", "--deadline", "+5h", "true")
    job = Job(machine, "2")
    assert any("cannot tell whether its deadline is safe" in line for line in follower.stderr)
    assert any("is waiting" in line for line in follower.stderr)

    set_date(4.5 * HOUR)
    assert "is likely to miss its deadline" in follower.stderr.readline()
    eventually(standing_hook)
    assert "in danger" in machine.giveway("why", job.id).stdout
    machine.kill_server()
    machine.start_again()
    set_date(6 * HOUR)
    eventually(lambda: job["deadline"]["state"] == "missed")
    machine.release()

    assert follower.wait() == 0
    assert "job 2 has missed its deadline" in follower.stderr.read()
    eventually(lambda: len(standing_hook()) >= 3)
    events = sorted(line.split()[0] for line in standing_hook())
    assert events == ["deadline-at-risk", "deadline-missed", "ended"]
    machine.giveway("stop")
    assert "deadline missed" in machine.giveway("status").stdout


@pytest.mark.slow
def test_danger_by_the_forecast_reaches_the_hook_unasked_and_can_pass(machine, standing_hook):
    machine.serve(gpus=1)
    quiet = {"GIVEWAY_HOOK": ""}
    ahead = machine.hold("--time-limit 1h", environment=quiet).reaches("running")
    run(machine, "--time-limit 1h --deadline +5h")

    def states():
        return [job["deadline"]["state"] for job in machine.status()["jobs"][1:]]

    assert states() == ["on-track"]
    machine.giveway("update", ahead.id, "--time-limit", "9h")
    assert "is in danger: it ends too late" in eventually(standing_hook)[0]
    assert states() == ["at-risk"]
    machine.giveway("update", ahead.id, "--time-limit", "1h")
    eventually(lambda: states() == ["on-track"])
    _, said = run(machine, "--time-limit 1h --deadline +90m")
    assert ("is in danger" in said, states()[1]) == (True, "at-risk")


def test_escalation_to_the_jobs_own_tier_is_only_a_warning(machine):
    job, said = run(
        machine.serve(), "--time-limit 6h --deadline +2d --escalate standard", until("go")
    )

    again = machine.giveway("update", job.id, "--escalate", "standard").stderr
    for text in (said, again):
        assert "--escalate will promote nothing" in text
        assert "--tier experiment --escalate standard" in text
    assert (job["deadline"]["state"], job["deadline"]["escalate_to"]) == ("on-track", None)


def test_begin_is_shown_as_typed_and_holds_back_the_promotion(machine):
    options = ["--time-limit", "6h", "--deadline", "2099-01-15 17:00", "--escalate", "critical"]

    done = machine.serve().giveway(
        "run", "--dry-run", "--begin", "2099-01-15 14:00", *options, "true"
    )

    assert "years away. Check the year." in done.stderr
    assert "(Jan 15 14:00)" in done.stdout
    assert "its --begin is after its latest start" in done.stdout
    assert "promoted to tier critical on Thu 2099-01-15 14:00" in done.stdout


def test_saved_work_moves_the_latest_start_even_after_a_crash(machine):
    machine.serve(gpus=1)
    job = machine.train("--time-limit 1h --deadline +5h")
    machine.giveway("hold", job.id)
    machine.giveway("requeue", job.id)
    before = job.reaches("waiting")["deadline"]

    machine.kill_server()
    saved = JobStore(machine.home.database, as_copy=True).job(job.id).progress.time_saved
    machine.start_again()

    assert 0 < saved == job["saved_at"] - job["runs"][0]["started_at"]
    assert abs(before["latest_start"] - (before["at"] - HOUR + saved)) < 0.1
    assert abs(job["deadline"]["latest_start"] - before["latest_start"]) < 0.1


def test_refused_promotion_is_explained(machine):
    machine.serve(gpus=1, policy=f"{QUICK}team_defaults: {{protected: 1}}")
    machine.hold("--tier critical").reaches("running")

    _, said = run(machine, "--time-limit 2h --deadline +1h --escalate critical")

    assert "The job meets it only if it ends early" in said
    assert "It cannot be promoted to tier critical as things stand: team" in said
    assert "not promoted: team" in machine.giveway("status").stdout


def test_run_says_how_it_read_the_date(machine):
    machine.serve().environment["TZ"] = "America/New_York"
    options = ["--time-limit", "6h", "--deadline", "2099-01-15 17:00", "--escalate", "critical"]

    done = machine.giveway("run", "--dry-run", *options, "true")

    assert "is read as Thu 2099-01-15 17:00 EST" in done.stderr
    assert "Its latest start is Thu 2099-01-15 11:00 EST" in done.stdout
    assert "It would be promoted to tier critical" in done.stdout
    assert "Its deadline looks safe" in done.stdout
    options[3] = "+1h"
    hurried = machine.giveway("run", "--dry-run", *options, "true").stdout
    assert "in danger" in hurried
    assert "It would be promoted to tier critical as soon as" in hurried
    assert machine.status()["jobs"] == []


def test_update_sets_and_drops_a_deadline_for_a_whole_sweep(machine):
    machine.serve(gpus=1)
    sweep = machine.hold("--array 1-500 --time-limit 1h --tier experiment")
    first, last = Job(machine, "1.1").reaches("running"), Job(machine, "1.500")

    said = machine.giveway("update", "1", "--deadline", "+9h", "--escalate", "standard").stdout
    assert "Each task's latest start is" in said
    assert [each["deadline"]["escalate_to"] for each in (sweep, first, last)] == ["standard"] * 3

    machine.giveway("update", last.id, "--tier", "standard")
    machine.giveway("update", first.id, "--escalate", "none")
    assert [each["deadline"]["escalate_to"] for each in (sweep, first, last)] == [
        *("standard", None, None)
    ]
    machine.giveway("update", "1", "--deadline", "none")
    assert [each["deadline"] for each in (sweep, first, last)] == [None] * 3


def test_repeat_goes_back_to_the_first_tier_and_drops_a_past_deadline(machine, set_date):
    machine.serve(gpus=1)
    job, _ = run(machine, URGENT.replace("+5h", "+30m"), "false")
    assert (job.reaches("failed")["tier"], job["deadline"]["state"]) == ("standard", "void")

    machine.giveway("resume", job.id)
    assert actions(job.reaches("failed", attempt=2)).count("promote") == 2

    set_date(HOUR)
    assert "has passed, so it is dropped" in machine.giveway("rerun", job.id).stderr
    assert (job.reaches("failed", attempt=3)["tier"], job["deadline"]) == ("experiment", None)


TIERS = """
tiers:
  closed: {teams: [other]}
  short: {max_time_limit: 1h}
  standard: {}
  experiment: {default_time_limit: 2h}
teams: {other: {}}
"""
MISTAKES = {
    "run --deadline +5h true": "needs a time limit",
    "run --escalate short true": "Add --deadline",
    "run --time-limit 1h --deadline '2020-01-01 08:00Z' true": "is in the past",
    "run --time-limit 1h --deadline now true": "has passed",
    "run --time-limit 1h --deadline soon true": "is not a time",
    "run --time-limit 1h --deadline '2099-03-29 02:30 Europe/Berlin' true": "does not exist",
    "run --time-limit 1h --deadline +5h --escalate experiment true": "--tier experiment --esc",
    "run --time-limit 1h --deadline +5h --escalate shrot true": "Did you mean 'short'?",
    "run --time-limit 2h --deadline +5h --escalate short true": "a time limit of only 1h",
    "update 1 --tier standard": "needs a time limit",
    "update 1 --escalate short": "a time limit of only 1h",
    "update 1 --deadline none --escalate standard": "Add --deadline",
}


def test_mistakes_change_nothing(machine):
    job = machine.serve(policy=TIERS).hold("--tier experiment --deadline +5h")
    before = job.reaches("running")["deadline"]["at"]

    for words, message in MISTAKES.items():
        assert_refused(machine.attempt(*shlex.split(words)), message)
    assert machine.attempt("update", "1", "--escalate", "closed").returncode == 77

    assert [each["id"] for each in machine.status()["jobs"]] == ["1"]
    assert (job["tier"], job["deadline"]["at"]) == ("experiment", before)
