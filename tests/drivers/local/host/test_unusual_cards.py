"""A card is read as far as its driver allows, and is given only to jobs that it can run."""

import os

import psutil
import pytest

from tests.drivers.local.harness import read_cards
from tests.support import assert_refused

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, RESET_REQUIRED = 3, 4, 15, 16
OPTIONAL_CALLS = [
    "nvmlDeviceGetName",
    "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetMemoryInfo",
    "nvmlDeviceGetUtilizationRates",
    "nvmlDeviceGetComputeMode",
    "nvmlDeviceGetMigMode",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetMPSComputeRunningProcesses_v3",
]
LINK_CALLS = ["nvmlDeviceGetNvLinkState", "nvmlDeviceGetTopologyCommonAncestor"]


@pytest.mark.parametrize("code", [NOT_SUPPORTED, NO_PERMISSION])
def test_a_refused_call_fails_no_card(set_cards, code):
    calls = OPTIONAL_CALLS + LINK_CALLS
    set_cards(*(f"{bus} ok 0 {call}={code}" for bus, call in enumerate(calls, start=10)))

    reading = read_cards()

    assert [card.uuid for card in reading.cards] == [f"GPU-{10 + n}" for n in range(len(calls))]
    assert reading.links["GPU-17"]["GPU-19"] == (2, 40)


@pytest.mark.parametrize("code", [GPU_IS_LOST, RESET_REQUIRED])
def test_any_call_can_show_that_a_card_has_failed(set_cards, code):
    set_cards(*(f"{bus} ok 0 {call}={code}" for bus, call in enumerate(OPTIONAL_CALLS)), "50 ok 0")

    *failed, sound = read_cards().cards

    assert [bool(card.fault) for card in failed] == [True] * len(OPTIONAL_CALLS)
    assert sound.uuid == "GPU-50"


def test_what_unusual_drivers_say_is_understood(set_cards):
    set_cards(
        "1 ok 0 name=\udcf8\udc95\udca0\udc81\udc8e",
        "2 ok 0 name=GeForce\udcae_\x1bRTX",
        f"3 ok 7 name=NVIDIA_GB10 mib=300 nvmlDeviceGetMemoryInfo={NOT_SUPPORTED}",
        "4 mig 0 forbidden_slice=2",
        "5 ok 7 kind=mps",
    )

    garbled, marked, spark, partitioned, under_mps = read_cards().cards

    assert (garbled.name, marked.name) == ("unnamed GPU", "GeForce RTX")
    assert (spark.memory_mib, spark.memory_used_mib) == (psutil.virtual_memory().total >> 20, 300)
    assert [part.uuid for part in partitioned.slices] == ["MIG-4-1", "MIG-4-3"]
    assert under_mps.processes == {7: 10240}


def test_compute_modes_are_kept_to(machine, set_cards):
    set_cards("1 ok 0 mode=2", "2 ok 0 mode=3")
    machine.serve(gpus=None)
    mps = machine.folder / "mps"
    mps.mkdir()
    machine.environment["CUDA_MPS_PIPE_DIRECTORY"] = str(mps)

    for share in ("--gpus=0.5", "--gpu-memory=8G"):
        done = machine.giveway("run", share, "printenv", "GIVEWAY_GPU_SHARE")
        assert done.stdout == "1\n"
        assert "the compute mode of GPU 1 admits only one process" in done.stderr
    os.mkfifo(mps / "control")
    assert machine.giveway("run", "--gpus=0.5", "printenv", "GIVEWAY_GPU_SHARE").stdout == "0.5\n"
    prohibited, _ = machine.status()["gpus"]
    assert prohibited["fault"] == "its compute mode is Prohibited"
    assert machine.submit("true", "--gpus 2")["state"] == "waiting"


def test_a_card_of_unknown_memory_is_shared_by_fraction(machine, set_cards):
    unknown = f"nvmlDeviceGetMemoryInfo={NOT_SUPPORTED}"
    set_cards(f"1 ok 0 {unknown}")
    machine.serve(gpus=None)

    assert_refused(machine.attempt("run", "--gpu-memory=8G", "true"), "do not report their memory")
    assert machine.submit("true", "--gpus 0.5").exit_code() == 0


def test_a_job_gets_one_slice_at_most(machine, set_cards):
    set_cards("1 mig 0", "2 mig 0", "3 ok 0", "4 ok 0")
    machine.serve(gpus=None)

    for gpus in ("2", "1-2"):
        words = ["--gpus", gpus, "--mig", "1g.10gb", "--checkpoint", "on-notice", "true"]
        assert_refused(machine.attempt("run", *words), "only one MIG slice", "NCCL")
    assert machine.hold("--gpus 2 --isolated --gpu-memory 8G")["cards"] == [2, 3]
