import contextlib
import json

import pytest

from giveway._store.ledger.connection import Ledger
from giveway.whatif._ledger import read_ledger
from tests.drivers.local.harness import SHORT_GRACE
from tests.support import eventually


def test_the_servers_own_ledger_is_replayed_with_its_preemption(machine):
    sweep = machine.serve(policy=SHORT_GRACE).hold("--gpus 4 --tier experiment").reaches("running")
    assert machine.submit("true", "--gpus 2 --tier critical").exit_code() == 0
    sweep.reaches("running", attempt=2)
    machine.release()
    assert sweep.exit_code() == 0

    def really():
        done = machine.attempt("simulate", "--ledger", "--nodes=1x4", "--no-sizing", "--json")
        report = json.loads(done.stdout or '{"assumptions": ["still running"]}')
        return "still running" not in str(report["assumptions"]) and report["results"][1]

    actual = eventually(really)

    assert (actual["scheduler"], actual["jobs"], actual["preemptions"]) == ("actual", 2, 1)
    assert set(actual["delay_s_by_tier"]) == {"critical", "experiment"}


def test_each_task_of_a_sweep_keeps_its_own_attempts_in_a_history(machine):
    sweep = machine.serve().submit("[ $GIVEWAY_TASK$GIVEWAY_ATTEMPT != 31 ]", "--array 1-3%1")
    machine.giveway("rerun", "--failed", sweep.reaches("failed").id)
    sweep.reaches("done")
    machine.giveway("stop")

    with contextlib.closing(Ledger(str(machine.home.ledger))) as ledger:
        history = read_ledger(ledger, 0)

    assert [record.id for record in history.records if record.spans] == ["1.3"]


def idle_policy(reclaims):
    return (
        "preemption: {grace: 1s, save_time: 1s, restart_time: 1s}\nidle: {after: 2s, warning: 1s}\n"
        f"tiers: {{standard: {{reclaim_idle: {reclaims}}}}}"
    )


def replay_of(machine, file, policy, nodes="1x3"):
    words = ["--ledger", f"--nodes={nodes}", "--no-sizing", "--json"]
    report = json.loads(machine.giveway("simulate", *words, "--policy", file(policy)).stdout)
    return report | {result["scheduler"]: result for result in report["results"]}


def start_a_busy_job_and_an_idle_service(machine, set_cards, policy):
    set_cards("1 ok 0", "2 ok 0", "3 ok 0")
    machine.serve(gpus=None, policy=policy)
    busy = machine.submit("echo $$ > pid; exec sleep 1000")
    pids = {busy["cards"][0]: machine.pid_in("pid")}
    set_cards(*(f"{n + 1} ok {pids.get(n, 0)}" for n in range(3)))
    return busy, machine.hold("--serving")


def test_a_replay_reclaims_the_job_that_the_server_did_and_no_other(machine, set_cards, file):
    kept = start_a_busy_job_and_an_idle_service(machine, set_cards, idle_policy("true"))
    idle = machine.submit("exec sleep 1000").reaches("reclaimed")
    machine.giveway("cancel", *(job.id for job in kept))
    for job in kept:
        job.reaches("cancelled")
    machine.giveway("stop")

    report = replay_of(machine, file, idle_policy("true"))

    [replayed] = report["giveway"]["idle"]["reclaimed"]
    assert (replayed["job"], replayed["submitted_again_s"]) == (idle.id, None)
    assert report["giveway"]["idle"]["jobs_flagged"] == 2
    assert (report["actual"]["idle"]["reclaims"], report["pooled"]["idle"]["reclaims"]) == (1, 0)
    assert [result["jobs"] - result["finished"] for result in report["results"]] == [1] * 5
    assert report["history"]["use"]["already_reclaimed"] == 1


def test_an_idle_job_that_the_server_only_recorded_is_reclaimed_in_a_replay(
    machine, set_cards, file
):
    set_cards("1 ok 0")
    job = machine.serve(gpus=None, policy=idle_policy("false")).submit("sleep 8")
    eventually(lambda: job["idle"])
    job.reaches("done")
    machine.giveway("stop")
    with contextlib.closing(Ledger(str(machine.home.ledger))) as ledger:
        [record] = read_ledger(ledger, 0).records

    as_it_was = replay_of(machine, file, idle_policy("false"))["giveway"]
    stricter = replay_of(machine, file, idle_policy("true"))["giveway"]

    assert (as_it_was["finished"], as_it_was["idle"]["jobs_flagged"]) == (1, 1)
    assert (stricter["finished"], stricter["idle"]["reclaims"]) == (0, 1)
    # It is stopped after 2 s of idleness, 1 s of warning and 1 s of grace.
    [(since, until, peak)] = record.use.stretches
    taken_back = stricter["idle"]["taken_back_gpu_hours"] * 3600
    assert (peak, taken_back) == (0, pytest.approx(until - since - 4, abs=0.2))


def test_a_share_by_memory_grows_on_smaller_cards(machine, set_cards, file):
    set_cards("1 ok 0")
    machine.serve(gpus=None).submit("true", "--gpu-memory 20G").reaches("done")
    machine.giveway("stop")
    with contextlib.closing(Ledger(str(machine.home.ledger))) as ledger:
        [record] = read_ledger(ledger, 0).records

    report = replay_of(machine, file, "", file("node,gpus,gpu_memory\nn,1,24G", "nodes.csv"))

    assert record.gpu_memory == 20 * 1024
    assert record.request.gpus < 0.5
    assert "The share of 1 job is enlarged to hold its GPU memory." in report["assumptions"]
