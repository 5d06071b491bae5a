"""Shares of a card, and MIG slices. The cards are virtual, or the stand-in's."""

import json
import os

from ruamel.yaml import YAML

from tests.drivers.local.harness import QUICK, until
from tests.support import assert_refused, eventually, giveway

TELL = 'echo "$CUDA_VISIBLE_DEVICES $GIVEWAY_GPU_SHARE $GIVEWAY_GPU_MEMORY_MIB."'
TELL_AND_HOLD = f"{TELL}; {until('go')}"


def test_shares_fill_a_card_and_each_is_told_its_allowance(machine):
    machine.serve(gpus=1)

    machine.submit(TELL_AND_HOLD, "--gpus 0.5").prints("0 0.5 40960.")
    machine.submit(TELL_AND_HOLD, "--gpu-memory 20G").prints("0 0.25 20480.")
    whole = machine.submit(TELL)
    too_much = machine.submit(TELL, "--gpus .3")

    assert (whole["state"], too_much["state"]) == ("waiting", "waiting")
    assert "job 1, job 2, 0.25 free to share" in machine.giveway("status").stdout
    assert "allowed 20 GiB of GPU memory" in machine.giveway("why", "2").stdout
    machine.release()
    assert whole.reaches("done").output() == "0 1 81920.\n"


def test_a_share_keeps_its_size_across_a_restart(machine):
    machine.serve(gpus=1).hold("--gpu-memory 60G").prints("holding")

    machine.kill_server()
    machine.start_again()

    assert machine.submit("true", "--gpus 0.3")["state"] == "waiting"
    assert machine.submit("true", "--gpus 0.25").exit_code() == 0


def test_a_tier_can_share_by_default(machine):
    machine.serve(gpus=1, policy=f"{QUICK}tiers: {{experiment: {{share: 0.25}}}}")

    machine.submit(TELL, "--tier experiment").prints("0 0.25 20480.")
    machine.submit(TELL, "--tier experiment --gpus 1").prints("0 1 81920.")


def test_status_names_a_job_that_passes_its_allowance(machine, set_cards):
    set_cards("1 ok 0")
    machine.serve(gpus=None).submit(f"echo $$ > pid; {until('go')}", "--gpu-memory 8G")

    set_cards(f"1 ok {machine.pid_in('pid')}")

    [problem] = eventually(lambda: machine.status()["problems"])
    assert problem.startswith("job 1 uses 10 GiB of GPU 0, and is allowed 8 GiB.")


def test_slices_go_by_uuid_to_those_that_ask(machine, set_cards):
    set_cards("1 mig 0", "2 ok 0")
    machine.serve(gpus=None)

    machine.submit(TELL_AND_HOLD).prints("GPU-2 1 81920.")
    plain = machine.submit(TELL, "--gpus 0.1")
    machine.submit(TELL_AND_HOLD, "--gpu-memory 12G --isolated").prints("MIG-1-3 1 19968.")
    machine.submit(TELL_AND_HOLD, "--mig 1g.10gb").prints("MIG-1-2 1 9728.")

    assert plain["state"] == "waiting"
    assert machine.status()["teams"][0]["used"] == 1.427
    assert "2 GPUs, 0 free; 3 MIG slices, 1 free" in machine.giveway("status").stdout
    machine.kill_server()
    assert machine.start_again().submit(TELL, "--mig 2g.20gb")["state"] == "waiting"


def test_an_outsider_takes_only_its_own_slice(machine, set_cards):
    set_cards(f"1 mig {os.getpid()}")
    machine.serve(gpus=None)

    reason = machine.submit(TELL, "--mig 3g.40gb")["reason"]["text"]
    assert reason.endswith(f"outside Giveway (pid {os.getpid()})")
    assert machine.submit(TELL, "--mig 2g.20gb").exit_code() == 0


def test_slices_come_and_go_as_a_card_is_cut(machine, set_cards):
    set_cards("1 mig 0")
    machine.serve(gpus=None)
    assert_refused(machine.attempt("run", "true"), "needs", "--isolated or --mig")

    set_cards("1 ok 0")

    eventually(lambda: len(machine.status()["gpus"]) == 1)
    machine.submit(TELL).prints("0 1 81920.")


def test_a_profile_that_is_not_there_is_refused_at_once(machine, set_cards):
    set_cards("1 mig 0")
    machine.serve(gpus=None)

    for profile, advice in [
        ("4g.40gb", "giveway mig-plan --want 4g.40gb (on a cluster, add --kubernetes)"),
        ("1g.5gb", "profiles are: 1g.10gb, 1g.10gb+me, 1g.20gb"),
        ("small", "is not a MIG profile"),
    ]:
        assert_refused(machine.attempt("run", "--mig", profile, "true"), advice)


def test_the_planner_cuts_an_idle_card_for_the_jobs_that_wait(machine, set_cards):
    set_cards("1 mig 0", "2 mig 0")
    machine.serve(gpus=None)
    machine.giveway("drain", "1")
    for _ in range(3):
        machine.hold("--mig 3g.40gb")

    [config] = YAML().load(machine.giveway("mig-plan").stdout)["mig-configs"].values()

    assert config == [
        {
            "devices": [0],
            "mig-enabled": True,
            "mig-devices": {"3g.40gb": 1, "1g.10gb": 1, "2g.20gb": 1},
        },
        {"devices": [1], "mig-enabled": True, "mig-devices": {"3g.40gb": 2}},
    ]


def test_the_planner_works_without_a_server():
    done = giveway(
        "mig-plan", "--model=A30", "--gpus=2", "--want=10G=2", "--want=3g.40gb", "--json"
    )

    report = json.loads(done.stdout)
    assert list(report["config"]["mig-configs"].values()) == [
        [
            {"devices": [0], "mig-enabled": True, "mig-devices": {"2g.12gb": 2}},
            {"devices": [1], "mig-enabled": False},
        ]
    ]
    assert report["unserved"][0]["why"].startswith("no card has such a profile (A30 has 1g.6gb")
