"""A server keeps to the CUDA_VISIBLE_DEVICES of whoever started it."""

import asyncio
import json

import pytest

from giveway._drivers.local.host.visibility import Visibility
from giveway._sources.nvml.reader import GpuReading
from tests.drivers.local.harness import QUICK, read_cards, until
from tests.support import assert_refused, eventually

SLICES = (GpuReading("MIG-aa11", instance="1/0"), GpuReading("MIG-aa22", instance="2/0"))
CARDS = (
    GpuReading("GPU-5e1f-01"),
    GpuReading("GPU-5e2f-02"),
    GpuReading("GPU-c0de-03"),
    GpuReading("GPU-d00d-04", slices=SLICES),
)


def seeing(devices):
    return {"environment": {"CUDA_VISIBLE_DEVICES": devices}}


@pytest.mark.parametrize(
    ("devices", "expected", "left_out"),
    [
        ("2,0", {0, 2}, None),
        (" 1, 2,", {1, 2}, None),
        ("1,1", {1}, None),
        ("GPU-c0de-03,GPU-5e1", {0, 2}, None),
        ("GPU-C0DE,1", {1, 2}, None),
        ("MIG-aa2", {"MIG-aa22"}, None),
        ("MIG-GPU-d00d-04/1/0", {"MIG-aa11"}, None),
        ("", set(), None),
        ("-1", set(), None),
        ("NoDevFiles", set(), None),
        ("0,2,-1,1", {0, 2}, "-1"),
        ("1,4,2", {1}, "4"),
        ("0,,1", {0}, ""),
        ("GPU-5e,2", set(), "GPU-5e"),
        ("0-2", set(), "0-2"),
        ("all", set(), "all"),
        ("9" * 5000, set(), "9" * 100),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_variable_is_read_as_cuda_reads_it(devices, expected, left_out):
    visible = Visibility(devices).resolve(CARDS)

    assert visible.gpus | visible.slices == expected
    assert visible.problem is None if left_out is None else f": {left_out!r} " in visible.problem


def resolved(visibility):
    return asyncio.run(visibility.resolve_as_cuda_does(read_cards().cards))


@pytest.mark.parametrize(
    ("cards", "visibility", "expected"),
    [
        (["1 ok 0", "200 ok 0"], Visibility("0"), {1}),
        (["1 ok 0", "200 ok 0"], Visibility("0", is_in_pci_order=True), {0}),
        (["1 lost 0", "2 ok 0", "3 ok 0"], Visibility("1", is_in_pci_order=True), {2}),
    ],
    ids=["the fastest first", "in PCI order", "past a lost card"],
)
def test_an_index_means_what_it_does_to_cuda(set_cuda_cards, cards, visibility, expected):
    set_cuda_cards(*cards)

    assert resolved(visibility) == (expected, set(), None)


def test_an_index_in_doubt_is_reported_if_cuda_cannot_be_asked(set_cuda_cards, set_variables):
    set_cuda_cards("1 ok 0", "200 ok 0")
    set_variables(STAND_IN_CUDA_INIT=999)

    visible = resolved(Visibility("0"))

    assert visible.gpus == {0}
    assert "(cuInit gave CUDA_ERROR_UNKNOWN). Name them by UUID" in visible.problem


def test_a_server_that_run_starts_keeps_to_its_cards_and_so_does_the_next(machine, set_cards):
    set_cards(*(f"{bus} ok 0" for bus in range(1, 9)))

    started = machine.giveway("run", "-d", "--", "sh", "-c", until("go"), **seeing("6,7"))
    machine.hold(**seeing("6,7"))
    other = machine.giveway("run", "-d", "true", **seeing("0,7"))
    wider = machine.giveway("run", "-d", "true", **seeing("5,6,7"))

    assert "started a server for 2 GPUs of CUDA_VISIBLE_DEVICES='6,7'" in started.stderr
    assert "'0,7' is not kept to" in other.stderr
    assert "such as GPU 6" in other.stderr
    assert wider.stderr == ""
    assert_refused(
        machine.attempt("run", "--gpus=3", "true"), "keeps to CUDA_VISIBLE_DEVICES='6,7'"
    )
    assert_refused(machine.attempt("drain", "0"), "there is no GPU 0")

    machine.giveway("stop")
    machine.submit("true")

    status = machine.status()
    assert [gpu["index"] for gpu in status["gpus"]] == [6, 7]
    assert (status["server"]["gpus"], status["server"]["visible_devices"]) == (2, "6,7")
    assert sorted(job["cards"] for job in status["jobs"]) == [[], [], [], [6], [7]]

    machine.release()
    eventually(lambda: all(job["state"] == "done" for job in machine.status()["jobs"]))
    machine.giveway("stop")
    assert machine.submit("true", "--gpus 8").exit_code() == 0


@pytest.mark.slow
def test_a_job_that_restarts_the_server_does_not_narrow_it_to_its_own_cards(machine, set_cards):
    set_cards("1 ok 0", "2 ok 0")
    machine.serve(gpus=None).submit(f"env -0 > new; mv new environment; {until('go')}")
    saved = machine.work / "environment"
    eventually(saved.exists)
    machine.kill_server()

    environment = dict(line.split("=", 1) for line in saved.read_text().split("\0") if line)
    done = machine.giveway("run", "--gpus=1", "true", environment=environment)

    assert "warning" not in done.stderr
    assert machine.status()["server"]["gpus"] == 2


def test_one_slice_can_be_all_that_a_server_has(machine, set_cards):
    set_cards("1 mig 0", "2 mig 0")
    machine.environment["CUDA_VISIBLE_DEVICES"] = "MIG-2-2,MIG-7"
    machine.serve(gpus=None, policy=QUICK)

    job = machine.submit(f"echo $CUDA_VISIBLE_DEVICES; {until('go')}", "--isolated")

    job.prints("MIG-2-2")
    assert machine.submit("true", "--isolated")["state"] == "waiting"
    status = machine.status()
    assert [gpu["uuid"] for gpu in status["gpus"]] == ["GPU-2", "MIG-2-2"]
    assert "'MIG-7' names no single GPU or slice" in status["problems"][0]
    assert json.loads(machine.attempt("mig-plan", "--busy", "--json").stdout)["nodes"] == []


@pytest.mark.slow
def test_with_no_card_visible_a_server_says_why_it_has_none(machine, set_cards):
    set_cards("1 ok 0")

    assert_refused(machine.attempt("serve", **seeing("")), "CUDA_VISIBLE_DEVICES='' names none")
    machine.giveway("run", "--gpus=0", "true", **seeing(""))
    assert_refused(machine.attempt("run", "true"), "has no GPU", "CUDA_VISIBLE_DEVICES=''")
