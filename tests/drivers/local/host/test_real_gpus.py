"""Discovery through NVIDIA's own bindings, with a stand-in for the driver's library."""

import asyncio
import getpass
import os

import pytest

from giveway._sources.nvml import reader as nvml
from tests.drivers.local.harness import QUICK, until
from tests.support import assert_refused, eventually

SHOW_CARDS = 'echo "cards=$CUDA_VISIBLE_DEVICES"'


def test_cards_are_numbered_in_pci_order(machine, set_cards):
    set_cards("200 ok 0", "3 ok 0", "4 ok 0")
    machine.serve(gpus=None)

    gpus = machine.status()["gpus"]
    pair = machine.submit(SHOW_CARDS, "--gpus 2").reaches("done")

    assert [gpu["model"] for gpu in gpus] == ["Stand-in A", "Stand-in A", "Stand-in B"]
    assert (gpus[0]["virtual"], gpus[0]["memory_mib"]) == (False, 81920)
    assert pair.output() == "cards=0,1\n"
    assert "virtual" not in machine.giveway("status").stdout


def test_card_in_outside_use_is_left_alone_and_counted(machine, set_cards):
    user = getpass.getuser()
    set_cards(f"1 ok {os.getpid()}", "2 ok 0", "3 ok 0")
    machine.serve(gpus=None, policy=f"{QUICK}teams: {{lab: {{users: [{user}], limit: 2}}}}")

    first = machine.submit(f"{SHOW_CARDS}; {until('go')}", "--tier critical").prints("cards=1")
    second = machine.submit(SHOW_CARDS, "--tier critical")

    assert f"{user} outside Giveway (pid {os.getpid()})" in machine.giveway("status").stdout
    assert second["reason"]["text"].startswith(
        f"team lab uses 2 of its limit of 2 GPUs; GPU 0 is held by {user} outside Giveway"
    )
    set_cards("1 ok 0", "2 ok 0", "3 ok 0")
    assert second.exit_code() == 0
    assert first["state"] == "running"


def test_why_names_the_outside_process_that_a_job_waits_for(machine, set_cards):
    set_cards(f"1 ok {os.getpid()}")
    job = machine.serve(gpus=None).submit("true")

    story = machine.giveway("why", job.id).stdout

    assert f"GPU 0 is held by {getpass.getuser()} outside Giveway (pid {os.getpid()})" in story
    assert "busy with jobs" not in story


def test_jobs_own_process_is_no_outsider_unless_it_strays(machine, set_cards):
    set_cards("1 ok 0", "2 ok 0")
    machine.serve(gpus=None).submit("setsid sleep 1000 & echo $! > worker; wait")
    worker = machine.pid_in("worker")

    set_cards(f"1 ok {worker}", f"2 ok {worker}")

    eventually(lambda: machine.status()["gpus"][0]["utilisation"] == 93)
    given, strayed_to = machine.status()["gpus"]
    assert (given["jobs"], given["outside"]) == (["1"], [])
    assert strayed_to["outside"][0]["pids"] == [worker]
    warning = "job 1 uses GPU 1, which it was not given"
    assert warning in " ".join(machine.giveway("status").stdout.split())


@pytest.mark.parametrize(
    ("buses", "cards"), [((16, 17, 18, 19), "0,2"), ((3, 4, 5, 8), "1,2")], ids=["NVLink", "NUMA"]
)
def test_a_job_gets_the_best_connected_cards(machine, set_cards, buses, cards):
    set_cards(*(f"{bus} ok 0" for bus in buses))
    machine.serve(gpus=None)

    assert machine.submit(SHOW_CARDS, "--gpus 2").reaches("done").output() == f"cards={cards}\n"


def test_a_job_can_name_its_model(machine, set_cards):
    set_cards("1 ok 0", "200 ok 0")
    machine.serve(gpus=None)

    assert machine.submit(SHOW_CARDS, "--gpu-model b").reaches("done").output() == "cards=1\n"
    refused = machine.attempt("run", "--gpu-model", "H100", "true")
    assert_refused(refused, "of model H100", "Stand-in A, 80 GiB", "Change --gpu-model")
    assert_refused(machine.attempt("run", "--gpu-model=b", "--gpus=2", "true"), "1 or fewer")


def test_a_lost_card_takes_no_job(machine, set_cards):
    set_cards("1 ok 0", "2 ok 0")
    machine.serve(gpus=None)

    set_cards("1 lost 0", "2 ok 0")

    eventually(lambda: machine.status()["gpus"][0]["state"] == "failed")
    assert machine.submit(SHOW_CARDS).reaches("done").output() == "cards=GPU-2\n"


def test_server_outlives_a_crash_in_the_driver(machine, set_cards):
    set_cards("1 ok 0")
    machine.serve(gpus=None)

    set_cards("1 crash 0")

    assert eventually(lambda: machine.status()["problems"]) == [
        "GPUs cannot be read: the process that reads NVML died."
    ]
    assert machine.submit("true").exit_code() == 0
    set_cards("1 ok 0")
    eventually(lambda: not machine.status()["problems"])


def test_child_that_hangs_is_killed_and_replaced(set_cards, monkeypatch):
    monkeypatch.setattr(nvml, "ANSWER_WITHIN", 0.5)

    async def readings():
        reader = nvml.Nvml()
        found = []
        for state in ("ok", "hang", "ok"):
            set_cards(f"1 {state} 0")
            found.append(await reader.read())
        await reader.aclose()
        return found

    before, hung, after = asyncio.run(readings())

    assert hung.error == "NVML did not answer within 0.5 s"
    assert before == after
    assert after.cards[0].uuid == "GPU-1"


def test_serve_with_no_card_offers_virtual_ones(machine, set_cards):
    set_cards()

    assert_refused(machine.attempt("serve"), "no NVIDIA GPU", "--virtual-gpus")
