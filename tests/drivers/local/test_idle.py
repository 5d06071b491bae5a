"""Idle reclaim, budgets and the ledger on one machine, with a stand-in for NVIDIA's library."""

import json
import os
import shutil

import pytest

from tests.drivers.local.harness import SHORT_GRACE
from tests.support import assert_refused, eventually

IDLE = "idle: {after: 2s, warning: 2s}\ntiers: {standard: {reclaim_idle: true}}\n"
BUSY_CARD = f"ok {os.getpid()}"


def report(machine, *words):
    return json.loads(machine.giveway("report", "--json", "--since=1h", *words).stdout)


def test_an_idle_job_is_warned_and_reclaimed_and_a_busy_and_a_snoozed_one_are_kept(
    machine, set_cards, slack
):
    set_cards("1 ok 0", "2 ok 0", "3 ok 0", "4 ok 0", "5 mig 0")
    machine.environment["GIVEWAY_WEBHOOK"] = slack.url
    slack.refusals = 1
    machine.serve(gpus=None, policy=SHORT_GRACE + IDLE.replace("2s", "1h"))
    busy = machine.submit("echo $$ > pid; exec sleep 1000")
    pids = {busy["cards"][0]: machine.pid_in("pid")}
    set_cards(*(f"{n + 1} ok {pids.get(n, 0)}" for n in range(4)), "5 mig 0")
    snoozed, serving, unmeasured = map(machine.hold, ("", "--serving", "--mig 1g.10gb"))
    assert "not be reclaimed as idle for 1h" in machine.giveway("snooze", snoozed.id, "1h").stdout
    machine.kill_server()
    machine.serve(gpus=None, policy=SHORT_GRACE + IDLE)

    client = machine.start("run", "--name", "<!channel>", "--", "sleep", "1000")

    said = client.communicate()[1]
    assert client.returncode == 75
    assert said.index("is idle") < said.index("giveway snooze 5") < said.index("(reclaimed)")
    assert "giveway snooze 5 8h" in slack.hears("job 5 (&lt;!channel&gt;)")
    slack.hears("is being stopped in 1s: its GPUs are reclaimed")
    assert "hush" not in machine.log()
    kept = (busy, snoozed, serving, unmeasured)
    assert [(job["state"], bool(job["idle"])) for job in kept] == [
        ("running", is_flagged) for is_flagged in (False, True, True, False)
    ]
    assert "it is snoozed for" in machine.giveway("why", snoozed.id).stdout
    total = eventually(lambda: (found := report(machine)["total"])["saving"] and found)
    assert (total["reclaims"], total["runs"]) == (1, 5)
    assert 0 < total["used_hours"] < total["measured_hours"] < total["held_hours"]


@pytest.mark.slow
def test_a_reading_that_stands_still_reclaims_nothing(machine, set_cards):
    set_cards("1 ok 0")
    machine.serve(gpus=None, policy=SHORT_GRACE + IDLE.replace("warning: 2s", "warning: 6s"))
    job = machine.hold()
    eventually(lambda: job["idle"])

    set_cards("1 crash 0")

    eventually(lambda: job["idle"] is None)
    assert (job["state"], job["utilisation"] in (0, None)) == ("running", True)


@pytest.mark.usefixtures("within_one_day")
def test_a_budget_warns_once_and_then_stops_borrowing_also_after_a_restart(machine, slack):
    policy = "team_defaults: {budget: {gpu_hours: %s}}"
    machine.environment["GIVEWAY_WEBHOOK"] = slack.url
    machine.serve(gpus=8, policy=policy % 1000).submit("sleep 1", "--gpus 8").reaches("done")
    held = report(machine)["total"]["held_hours"]

    machine.policy.write_text(policy % (held / 0.855))
    slack.hears("has used 85% of this month's budget")
    assert "85% of this month's budget" in machine.giveway("status").stdout
    machine.policy.write_text(policy % (held / 1.005))
    slack.hears("has used 100% of this month's budget, and may not borrow")
    machine.kill_server()
    machine.environment["GIVEWAY_DATABASE"] = "/proc/none/ledger.db"

    machine.start_again()
    eventually(lambda: "Scheduling goes on" in machine.giveway("status").stdout)
    job = machine.submit("true")

    assert job["reason"]["kind"] == "over-budget"
    machine.policy.write_text(policy % 1000)
    assert (job.exit_code(), len(slack.lines)) == (0, 2)


@pytest.mark.parametrize("kept_in", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_the_ledger_has_every_run_to_the_second_though_the_server_is_killed(
    machine, request, kept_in
):
    if kept_in == "postgresql":
        machine.environment["GIVEWAY_DATABASE"] = request.getfixturevalue("postgres").new_database()
    machine.serve(gpus=4, policy=SHORT_GRACE)
    victim = machine.hold("--gpus 4 --tier experiment")
    eventually(lambda: machine.attempt("report").stdout.count("all"))
    quick = machine.submit("true", "--gpus 2 --tier critical").reaches("done")
    victim.reaches("running", attempt=2)
    machine.kill_server()
    machine.release()

    machine.start_again()
    victim.reaches("done")
    machine.giveway("stop")
    machine.server.wait()

    lines = {line["tier"]: line for line in report(machine, "--by=tier")["lines"]}
    machine.start_again()
    for job, tier in ((victim, "experiment"), (quick, "critical")):
        seconds = [run["ended_at"] - run["started_at"] for run in job["runs"]]
        assert lines[tier]["held_hours"] == pytest.approx(
            job["gpus"] * sum(seconds) / 3600, abs=1e-4
        )
        assert lines[tier]["runs"] == len(seconds)
    lost = victim["runs"][0]["ended_at"] - victim["runs"][0]["started_at"]
    assert lines["experiment"]["redone_hours"] == pytest.approx(4 * lost / 3600, abs=1e-5)
    assert lines["experiment"]["borrowed_hours"] == pytest.approx(
        lines["experiment"]["held_hours"], abs=1e-3
    )


def test_a_ledger_that_cannot_be_opened_stops_no_job_and_is_left_as_it_is(machine):
    machine.home.path.mkdir()
    machine.home.ledger.write_text("not a database" * 100)

    assert machine.serve().submit("true").exit_code() == 0

    eventually(lambda: "ledger" in "".join(machine.status()["problems"]))
    assert_refused(machine.attempt("report"), "cannot be used", exit_code=69)
    assert machine.home.ledger.read_text() == "not a database" * 100
    shutil.move(machine.home.ledger, machine.folder)
    eventually(lambda: not machine.status()["problems"])
    assert report(machine)["total"]["runs"] == 1


def test_this_machine_is_audited_with_or_without_a_server(machine, set_cards):
    set_cards(f"1 {BUSY_CARD}", f"2 idle {os.getppid()}", "3 ok 0")

    alone = json.loads(machine.giveway("audit", "--json").stdout)
    machine.serve(gpus=None, policy="idle: {after: 1s}")
    job = machine.hold("--name forgotten")
    eventually(lambda: job["idle"])
    served = json.loads(machine.giveway("audit", "--json", "--policy", machine.policy).stdout)

    [stray] = alone["findings"]
    assert stray["subject"].startswith(f"process {os.getppid()}")
    assert (stray["gpus"], stray["basis"], alone["held"]["gpus"]) == (1, "snapshot", 2)
    assert {each["subject"]: each["basis"] for each in served["findings"]} == {
        stray["subject"]: "snapshot",
        "job 1 (forgotten)": "history",
    }


def test_an_audit_takes_the_running_servers_prices(machine):
    machine.serve(gpus=2, policy="{prices: {default: 10}, currency: EUR}")

    found = json.loads(machine.giveway("audit", "--json").stdout)

    assert (found["fleet"]["monthly_cost"], found["currency"]) == (2 * 10 * 730, "EUR")
    assert "is wasted cannot be told" in machine.giveway("audit").stdout, "the GPUs are virtual"


def test_a_price_given_to_a_report_is_in_the_servers_currency(machine):
    machine.serve(gpus=1, policy="{currency: EUR}").submit("true").exit_code()
    eventually(lambda: report(machine)["currency"] == "EUR")

    assert json.loads(machine.giveway("report", "--price=3", "--json").stdout)["currency"] == "EUR"
