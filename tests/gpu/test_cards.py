"""A server finds the cards, gives each job its own, and measures what happens on them."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from giveway._sources.cuda.reader import cuda_uuid
from tests.drivers.local.harness import SHORT_GRACE, read_cards
from tests.support import eventually

WORK = [sys.executable, str(Path(__file__).with_name("work.py"))]


def start_work(machine, mode="idle", mib=64, options=""):
    """Return a job that holds memory on its device, the UUIDs that it sees, and its pid."""
    job = machine.submit(f"exec {shlex.join([*WORK, mode, str(mib)])}", options)

    def has_begun():
        output = job.output()
        assert job["ended_at"] is None, output
        return re.search(r"sees (.*) as pid (\d+)\.", output)

    seen = eventually(has_begun, job.output)
    return job, seen[1].split(), int(seen[2])


def uuids_given_to(job):
    gpus = job.machine.status()["gpus"]
    return [cuda_uuid(gpu["uuid"]) for gpu in gpus if job.id in gpu["jobs"]]


@pytest.mark.slow
def test_the_doctor_finds_no_fault(machine, cards):
    done = machine.attempt("doctor", "--json")

    checks = json.loads(done.stdout)["checks"]
    assert [check for check in checks if check["outcome"] == "failed"] == []
    tried = [check for check in checks if check["kind"] == "job" and check["gpu"] is not None]
    assert len(tried) == sum(1 if card.slices is None else len(card.slices) for card in cards)
    assert done.returncode == 0


def test_each_job_sees_the_very_cards_that_it_is_given(machine, whole_cards):
    machine.serve(gpus=None)
    listed = [gpu for gpu in machine.status()["gpus"] if not (gpu["mig_on"] or gpu["mig_profile"])]
    assert [(gpu["uuid"], gpu["model"]) for gpu in listed] == [
        (card.uuid, card.name) for card in whole_cards
    ]
    assert all(gpu["memory_mib"] > 1024 for gpu in listed)

    singles = [start_work(machine) for _ in whole_cards]

    for job, seen, _ in singles:
        assert seen == uuids_given_to(job)
    machine.giveway("cancel", *(job.id for job, _, _ in singles))
    together, seen, _ = start_work(machine, options=f"--gpus {len(whole_cards)}")
    assert sorted(seen) == sorted(uuids_given_to(together))
    assert len(seen) == len(whole_cards)


@pytest.mark.slow
def test_a_job_sees_the_very_slice_that_it_is_given(machine, cards):
    slices = [part for card in cards for part in card.slices or ()]
    if not slices:
        pytest.skip("needs a GPU with MIG slices")
    profile = slices[-1].name.rpartition("MIG ")[2]

    job, seen, _ = start_work(machine.serve(gpus=None), options=f"--mig {profile}")

    assert seen == uuids_given_to(job)
    assert seen[0] in [cuda_uuid(part.uuid) for part in slices]


@pytest.mark.slow
def test_two_jobs_share_a_card_and_the_greedy_one_is_named(machine, card):
    if card.is_exclusive:
        pytest.skip("needs a GPU in the default compute mode")
    machine.serve(gpus=None)

    _, seen_by_modest, pid = start_work(machine, options="--gpu-memory 1536M")
    greedy, seen_by_greedy, _ = start_work(machine, mib=1100, options="--gpu-memory 1G")

    assert seen_by_modest == seen_by_greedy == [cuda_uuid(card.uuid)]
    if not any(now.processes.get(pid) for now in read_cards().cards):
        pytest.skip("needs a driver that lists processes by the ids that they have here")
    [problem] = eventually(lambda: machine.status()["problems"])
    assert problem.startswith(f"job {greedy.id} uses ")


@pytest.mark.slow
def test_a_busy_job_is_measured_and_kept_and_an_idle_one_is_reclaimed(machine, card):
    # A desktop on the card must not pass for the job's work.
    idle = "idle: {below: 50, after: 2s, warning: 1s}\ntiers: {standard: {reclaim_idle: true}}"
    machine.serve(gpus=None)
    busy, _, _ = start_work(machine, "busy")
    eventually(lambda: (busy["utilisation"] or 0) > 80)

    machine.kill_server()
    machine.serve(gpus=None, policy=SHORT_GRACE + idle)
    started_at = machine.status()["server"]["now"]

    eventually(lambda: machine.status()["server"]["now"] > started_at + 5)
    assert (busy["state"], busy["idle"]) == ("running", None)
    machine.giveway("cancel", busy.id)
    machine.submit(f"exec {shlex.join([*WORK, 'idle', '64'])}").reaches("reclaimed")


@pytest.mark.slow
def test_a_card_that_an_outsider_uses_is_given_out_only_afterwards(machine, card):
    outsider = machine.start("idle", "5000", program=WORK)
    assert outsider.stdout.readline().startswith(f"sees {cuda_uuid(card.uuid)}")
    machine.serve(gpus=None)

    job = machine.submit("true")

    assert job["state"] == "waiting"
    assert machine.status()["gpus"][0]["outside"]
    outsider.kill()
    outsider.wait()
    assert job.exit_code() == 0
