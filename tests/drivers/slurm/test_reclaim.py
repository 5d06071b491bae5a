"""An idle job is warned, given notice and stopped, unless anything is in doubt."""

import asyncio
import json
import logging
import time

import pytest

from giveway._drivers.slurm import reclaimer
from giveway._slurm import marks
from giveway._slurm.commands import UnreachableError
from tests.drivers.slurm.site import FakeSlurm, in_a_loop, runs_in, serving, until
from tests.support import giveway

POLICY = """
tiers: {critical: {protected: true, reclaim_idle: true}, standard: {reclaim_idle: true}}
idle: {warning: 0s%s}
preemption: {grace: %s}
"""
AT_ONCE = POLICY % ("", "0s")
SLOWLY = POLICY % ("", "1h")
SIGNAL = "scancel --signal=URG 7"


@pytest.fixture
def slurm(monkeypatch):
    monkeypatch.setattr(reclaimer, "_MARK_SETTLES_IN", 0.05)
    return FakeSlurm()


async def reclaims(server, job_id="7"):
    await server.poll()
    server.measure(job_id)
    await server.has_acted()
    server.driver.loop.step()  # A grace of 0 is over.
    await server.has_acted()


@in_a_loop
async def test_a_job_is_requeued_once_and_then_cancelled_even_by_the_next_server(slurm, tmp_path):
    slurm.add("7", comment="mine\n $(x) ")
    async with serving(slurm, tmp_path, AT_ONCE) as server:
        await reclaims(server)
    assert slurm.stops() == [SIGNAL, "scontrol requeue Incomplete 7"]
    assert slurm.by_id["7"].comment.startswith("mine\n $(x)  giveway-reclaim=")

    slurm.change("7", state="RUNNING")
    async with serving(slurm, tmp_path, AT_ONCE) as server:
        await reclaims(server)
        await server.poll()
        ledger = tmp_path / "ledger.db"
        await until(lambda: [run.ending for run in runs_in(ledger)] == ["reclaimed"] * 2)
    assert slurm.stops()[2:] == [SIGNAL, "scancel 7"]


@pytest.mark.parametrize("fields", [{"may_requeue": False}, {"is_batch": False}])
@in_a_loop
async def test_what_cannot_be_requeued_is_cancelled_and_a_task_alone(slurm, tmp_path, fields):
    slurm.add("7_2", raw_id="7", **fields)
    async with serving(slurm, tmp_path, AT_ONCE) as server:
        await reclaims(server, "7_2")

    assert slurm.stops() == [f"{SIGNAL}_2", "scancel 7_2"]


@in_a_loop
async def test_a_script_that_requeues_itself_at_its_last_notice_is_cancelled(slurm, tmp_path):
    slurm.add("7")
    async with serving(slurm, tmp_path, POLICY % (", requeues: 0", "1h")) as server:
        await reclaims(server)
        slurm.requeue("7")
        await server.poll()
        await server.has_acted()

    assert slurm.stops() == [SIGNAL, "scancel 7"]


SINCE_THE_POLL = {
    "another run": lambda slurm: slurm.requeue("7", "RUNNING"),
    "snoozed": lambda slurm: slurm.change("7", comment=marks.with_snooze("", time.time() + 999)),
    "protected": lambda slurm: slurm.change("7", qos="critical"),
    "suspended": lambda slurm: slurm.change("7", state="SUSPENDED"),
    "no controller": lambda slurm: setattr(slurm, "error", UnreachableError("away")),
}


@pytest.mark.parametrize("change", SINCE_THE_POLL)
@pytest.mark.parametrize("commands_before", [[], [SIGNAL]])
@in_a_loop
async def test_each_command_follows_a_fresh_look(slurm, tmp_path, change, commands_before):
    slurm.add("7")
    run = slurm.run

    def change_after_the_signal(*words):
        run(*words)
        if words[1] == "--batch":
            SINCE_THE_POLL[change](slurm)

    slurm.run = change_after_the_signal
    async with serving(slurm, tmp_path, AT_ONCE) as server:
        if not commands_before:
            SINCE_THE_POLL[change](slurm)
        server.measure("7")
        await server.has_acted()
        server.driver.loop.step()
        await server.has_acted()
        await until(lambda: server.driver.engine.job("7").phase.name == "RUNNING")

    assert slurm.stops() == commands_before


@in_a_loop
async def test_a_job_that_works_again_runs_on_and_gets_its_comment_back(slurm, tmp_path):
    slurm.add("7", comment="mine")
    async with serving(slurm, tmp_path, SLOWLY) as server:
        await reclaims(server)
        server.measure("7", peak=80)
        await server.has_acted()
        await server.poll()
        await server.has_acted()

    assert (slurm.stops(), slurm.by_id["7"].comment) == ([SIGNAL], "mine")
    assert "will not be stopped" in slurm.changes[-2][-1]


@in_a_loop
async def test_of_two_servers_that_share_only_the_cluster_one_acts(slurm, tmp_path):
    slurm.add("7")
    async with (
        serving(slurm, tmp_path / "a", SLOWLY) as first,
        serving(slurm, tmp_path / "b", SLOWLY) as second,
    ):
        await asyncio.gather(reclaims(first), reclaims(second))

    assert slurm.stops() == [SIGNAL]


@pytest.mark.parametrize(("ahead", "acts"), [(0, False), (-9000, True), (9e6, True)])
@in_a_loop
async def test_another_servers_mark_holds_only_for_a_while(slurm, tmp_path, ahead, acts):
    slurm.add("7", comment=marks.with_reclaim("", marks.Reclaim(time.time() + ahead, "other")))
    async with serving(slurm, tmp_path, SLOWLY) as server:
        await reclaims(server)

    assert slurm.stops() == [SIGNAL] * acts


@in_a_loop
async def test_nothing_but_idleness_stops_a_job(slurm, tmp_path):
    calendar = "reservations: {work: {nodes: [n1], start: 2020-01-01T00:00:00Z, repeat: daily, "
    slurm.add("1", gpus=2, time_limit=60)
    slurm.add("2", qos="critical")
    slurm.add("3+0")
    slurm.add("4", "PENDING", gpus=8, qos="critical", reason="Resources")
    async with serving(slurm, tmp_path, AT_ONCE + calendar + "duration: 23h}}") as server:
        await reclaims(server, "2")
        await reclaims(server, "3+0")

    assert [words[1] for words in slurm.changes] == ["notify", "notify"]


@in_a_loop
async def test_only_when_waiting_goes_by_slurms_queue(slurm, tmp_path):
    slurm.add("7")
    slurm.add("8", "PENDING", reason="Dependency")
    slurm.add("9", "PENDING", reason="Resources", partition="other")
    slurm.add("10", "PENDING", reason="AssocGrpGRES", account="speech")
    async with serving(slurm, tmp_path, POLICY % (", only_when_waiting: true", "1h")) as server:
        await reclaims(server)
        assert slurm.stops() == []

        slurm.change("9", partition="other,gpu")
        await reclaims(server)

    assert slurm.stops() == [SIGNAL]


@in_a_loop
async def test_shadow_mode_says_once_what_it_would_do(slurm, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    slurm.add("7")
    async with serving(slurm, tmp_path, AT_ONCE, shadow=True) as server:
        await reclaims(server)
        await reclaims(server)

    assert slurm.changes == []
    assert caplog.text.count("would warn the owner of job 7 of ann") == 1
    assert caplog.text.count("would give notice to job 7 of ann, team vision, and have it req") == 1


@in_a_loop
async def test_shadow_mode_reports_a_run_while_it_stays_idle(slurm, tmp_path):
    slurm.add("7")
    slurm.add("8")
    async with serving(slurm, tmp_path, AT_ONCE + "prices: {a100: 3600}", shadow=True) as server:
        await reclaims(server, "7")
        await reclaims(server, "8")
        await until(lambda: server.monitoring.gpus_under_verdict["idle"] == 2000)
        await asyncio.sleep(0.1)
        server.server.shadow_recorder.look(time.time())

        server.measure("7", peak=90)
        server.monitoring.set_utilisation({"7": 90})
        slurm.requeue("8")
        await server.poll()
        await until(lambda: not server.monitoring.gpus_under_verdict["idle"])

    words = ("report", "--shadow", "--json", "--database", tmp_path / "ledger.db")
    report = json.loads(giveway(*words).stdout)
    assert sorted(line["job"] for line in report["idle"]) == ["7", "8"]
    assert [line["job"] for line in report["woke"]] == ["7"]
    idle = report["totals"]["idle"]
    assert 0.2 <= idle["cost"] == pytest.approx(idle["seconds"], abs=0.01)
    assert "preemption stay Slurm's" in report["limits"][0]
    assert slurm.changes == []


@pytest.mark.parametrize("comment", ["", "mine", " a\n b ", "x=giveway-snooze=1", "é $(x)"])
def test_marks_leave_the_rest_of_a_comment_as_it_is(comment):
    reclaim = marks.Reclaim(2e9, "abc")
    marked = marks.with_snooze(marks.with_reclaim(marks.with_snooze(comment, 5), reclaim), 1e9)

    assert (marks.snoozed_until(marked), marks.reclaim_in(marked)) == (1e9, reclaim)
    assert marks.with_snooze(marks.with_reclaim(marked, None), None) == comment
    assert marks.snoozed_until(f"{comment} giveway-snooze=tomorrowZ") == 0
