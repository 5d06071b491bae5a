"""The ledger, the dashboard and the metrics show what Slurm runs and queues."""

import asyncio
import contextlib
import json
import time

import pytest

from giveway._service.metering.usage_report import usage_report
from giveway._slurm.commands import UnreachableError
from giveway._slurm.tres import parse_tres
from giveway._sources.slurm.gpus import sizes_of
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import get_value, hours_held
from giveway._store.ledger.rows import UNSEEN
from giveway._web.view_model import build_scene
from tests.drivers.slurm.site import FakeSlurm, in_a_loop, runs_in, serving, until
from tests.web.viewer import Viewer, commands_in


@pytest.fixture
def slurm():
    return FakeSlurm()


@in_a_loop
async def test_each_second_counts_once_through_requeues_restarts_and_outages(slurm, tmp_path):
    ledger = tmp_path / "ledger.db"
    async with serving(slurm, tmp_path, "{}", interval=0.05) as server:
        now = time.time()
        first = slurm.add("7", gpus=2, submit=now - 5, start=now)
        await until(lambda: runs_in(ledger))
        slurm.error = UnreachableError("away")
        await until(lambda: server.driver.problem)
        ended_at = time.time()
        await asyncio.sleep(0.2)
    [run] = runs_in(ledger)
    assert run.ending is None
    assert run.counted_until <= ended_at

    slurm.error = None
    slurm.account_for(first, "PREEMPTED", ended_at)
    short = slurm.add("8", submit=ended_at, start=ended_at)
    del slurm.by_id["8"]
    slurm.account_for(short, "FAILED", ended_at + 0.125)
    slurm.change("7", submit=ended_at + 1, start=ended_at + 0.1, restarts=1)
    for _ in range(2):
        async with serving(slurm, tmp_path, "{}", interval=0.05):
            await until(lambda: len(runs_in(ledger)) == 3)

    runs = runs_in(ledger)
    assert [(run.job, run.ending, run.gpus) for run in runs] == [
        ("7", "preempted", {"a100": 2000}),
        ("8", "exited", {"a100": 1000}),
        ("7", None, {"a100": 2000}),
    ]
    assert [run.counted_until for run in runs[:2]] == [ended_at, ended_at + 0.125]
    held = sum((run.counted_until - run.started_at) * run.gpus["a100"] / 1000 for run in runs)
    assert hours_in(ledger) * 3600 == pytest.approx(held)


def hours_in(path):
    ledger = Ledger(str(path))
    hours = hours_held(ledger, 0)
    ledger.close()
    return hours["vision"]["a100"]


@in_a_loop
async def test_the_queue_is_slurms_with_its_reasons(slurm, tmp_path):
    slurm.add("1", gpus=6, nodelist="n[1-2]", name="train")
    slurm.add("2_[1-40%4]", "PENDING", gpus=2, reason="Priority")
    slurm.add("3", "PENDING", reason="AssocGrpGRES", priority=9, account="speech")
    slurm.add("4", "PENDING", gpus=0)
    async with serving(slurm, tmp_path, "{}") as server:
        scene = build_scene(server.monitoring)
        groups = server.monitoring.waiting_groups()

    assert (scene["gpus"], scene["held"], scene["waiting"]) == (8, 6, 41)
    assert scene["jobs"][0]["name"] == "1 train"
    assert "account speech past its limit on GPUs" in scene["queue"][0]["reason"]
    assert "higher priority" in scene["queue"][1]["reason"]
    assert [group[:4] for group in groups] == [
        ("vision", "standard", 40, 80_000),
        ("speech", "standard", 1, 1000),
    ]


@in_a_loop
async def test_the_dashboard_lists_slurms_jobs_with_their_places(slurm, tmp_path):
    secrets = {"command": "train hush", "comment": "hush", "stdout": "hush", "work_dir": "hush"}
    soon = time.time() + 600
    slurm.add("2_1", raw_id="5", **secrets)
    slurm.add("2_[2-40%4]", "PENDING", raw_id="2", reason="Priority", start=None, **secrets)
    slurm.add("3", "PENDING", reason="Resources", priority=9, start=soon, **secrets)
    slurm.add("4", "PENDING", reason="JobHeldUser", priority=0)
    slurm.add("6", "PENDING", reason="Resources", partition="other")

    def look():
        viewer = Viewer(json.loads((tmp_path / "status.json").read_text())["dashboard"])
        rows = viewer.rows_when(lambda rows: rows, open="2")
        stories = {key: viewer.json("/job.json", id=key) for key in (*rows, "2.1")}
        return rows, stories

    async with serving(slurm, tmp_path, "{}"):
        await until((tmp_path / "status.json").exists)
        rows, stories = await asyncio.to_thread(look)

    places = {key: row["outlook"]["place"] for key, row in rows.items() if row["outlook"]}
    assert places == {"3": 1, "6": 1, "2": 2, "2_[2-40%4]": 2}
    assert rows["2"]["tasks"] == {"waiting": 39, "running": 1}
    assert (stories["3"]["outlook"]["start_at"], stories["3"]["outlook"]["waiting"]) == (soon, 40)
    assert "giveway cancel --slurm '2_[2-40]'" in commands_in(stories["2_[2-40%4]"])
    assert "giveway release --slurm 4" in commands_in(stories["4"])
    assert stories["2.1"]["job"] == stories["2_1"]["job"]
    assert "hush" not in json.dumps([rows, stories])


@in_a_loop
async def test_nodes_may_shrink_and_leave_under_their_jobs(slurm, tmp_path):
    slurm.add("1", gpus=8, nodelist="n[1-2]")
    slurm.add("2", gpus=2, state="SUSPENDED")
    async with serving(slurm, tmp_path, "{}") as server:
        for sizes, held in (({"n1": 2, "n2": 4}, 8), ({"n2": 4}, 4), ({"n1": 4, "n2": 4}, 10)):
            slurm.sizes = sizes
            await server.poll()

            assert build_scene(server.monitoring)["held"] == held


@pytest.mark.parametrize(
    ("of_slurmdbd", "mode"),
    [
        ("PrivateData = none", 0o644),
        ("PrivateData = events,usage", 0o640),
        (UnreachableError("away"), 0o640),
    ],
)
@in_a_loop
async def test_what_slurmdbd_hides_is_not_published_to_all(slurm, tmp_path, of_slurmdbd, mode):
    slurm.of_slurmdbd = of_slurmdbd
    shared, own = tmp_path / "shared.json", tmp_path / "status.json"
    async with serving(slurm, tmp_path, "{}", publish=shared):
        await until(lambda: shared.exists() and own.exists())

    assert (shared.stat().st_mode & 0o777, own.exists()) == (mode, False)


@in_a_loop
async def test_a_run_that_requeues_itself_in_its_grace_was_preempted(slurm, tmp_path):
    ledger = tmp_path / "ledger.db"
    async with serving(slurm, tmp_path, "{}", interval=0.05):
        now = time.time()
        slurm.add("7", submit=now, start=now, preempt_time=now)
        slurm.add("8", submit=now, start=now)
        await until(lambda: len(runs_in(ledger)) == 2)

        slurm.requeue("7")
        slurm.requeue("8")

        await until(lambda: not {None, UNSEEN} & {run.ending for run in runs_in(ledger)})
    assert {run.job: run.ending for run in runs_in(ledger)} == {"7": "preempted", "8": "requeued"}


@in_a_loop
async def test_a_mig_instance_is_a_part_of_a_card(slurm, tmp_path):
    slurm.add("7", tres=parse_tres("node=1,gres/gpu:a100_3g.20gb=1"))
    async with serving(slurm, tmp_path, "{}"):
        pass

    [run] = runs_in(tmp_path / "ledger.db")
    assert run.gpus == sizes_of({"a100_3g.20gb": 1}) != {"a100_3g.20gb": 1000}


@in_a_loop
async def test_a_report_names_the_times_at_which_no_server_followed_slurm(slurm, tmp_path):
    async with serving(slurm, tmp_path, "{}"):
        ledger = Ledger(str(tmp_path / "ledger.db"))
        await until(lambda: get_value(ledger, "recorded until slurm test"))
    now = time.time()

    def doubts(since, until):
        report = usage_report(ledger, now + since, now + until, now + until, ["team"])
        return " ".join(doubt["text"] for doubt in report["doubts"])

    with contextlib.closing(ledger):
        assert "ledger of Slurm cluster test begins at" in doubts(-86400, 0)
        assert doubts(1000, 2000) == ""
        assert "is whole only up to" in doubts(1000, 86400)
