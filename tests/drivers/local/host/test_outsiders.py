"""Work that Giveway did not start takes a card, and a desktop's small processes do not."""

import getpass
import os

import pytest

from giveway._audit.readers.machine import ThisMachine
from giveway._drivers.local.host.external import ExternalProcesses
from giveway._drivers.local.host.machine import Machine
from giveway._policy.load import parse_policy
from giveway._sources.nvml.reader import GpuReading, NvmlReading
from tests.drivers.local.harness import QUICK
from tests.support import eventually

OURS, PARENT = os.getpid(), os.getppid()
ELSEWHERE = 2**32 - 1
"""A process of another PID namespace."""
OLD_RULE = "outside: {ignore_below: 0, compute_only: true}"


class Card:
    """A Card is a machine of one card, whose readings are made up."""

    def __init__(self, policy=""):
        self.machine = Machine(None, [])
        self.external = ExternalProcesses(self.machine)
        self.policy = parse_policy(policy)

    def taken_by(self, now=0, is_held=False, **fields):
        """Return the pids of each use of the card."""
        listed = fields.get("processes", {}) | fields.get("graphics", {})
        usual = {"name": "A", "memory_mib": 24576, "memory_used_mib": sum(listed.values())}
        self.machine.update(NvmlReading((GpuReading("GPU-1", **usual | fields),)))
        self.external.update({0: set()} if is_held else {}, self.policy, now)
        return list(self.external.pids.values())


@pytest.mark.parametrize(
    ("reading", "by_default", "by_the_old_rule"),
    [
        ({"processes": {OURS: 200}}, [], [[OURS]]),
        ({"processes": {ELSEWHERE: 200}}, [], [[ELSEWHERE]]),
        ({"processes": {OURS: 200, PARENT: 1024}}, [[PARENT]], [[OURS, PARENT]]),
        ({"processes": {OURS: 600, PARENT: 500}}, [[OURS]], [[OURS, PARENT]]),
        ({"processes": {OURS: 500}, "utilisation": 90}, [[OURS]], [[OURS]]),
        ({"processes": {OURS: 200}, "is_exclusive": True}, [[OURS]], [[OURS]]),
        ({"processes": {OURS: 0}, "memory_used_mib": 9000}, [[OURS]], [[OURS]]),
        ({"processes": {OURS: 0}, "memory_used_mib": None}, [[OURS]], [[OURS]]),
        ({"processes": {OURS: 0}, "memory_used_mib": 300}, [], [[OURS]]),
        ({"graphics": {OURS: 1200, PARENT: 700}, "utilisation": 30}, [], []),
        ({"graphics": {OURS: 300, PARENT: 9000}}, [[PARENT]], []),
        ({"graphics": {OURS: 300, PARENT: 900}, "utilisation": 99}, [[PARENT]], []),
        ({"memory_used_mib": 20000}, [[]], []),
        ({"utilisation": 99}, [[]], []),
        ({"memory_used_mib": 4500, "memory_reserved_mib": 900}, [], []),
        ({"memory_used_mib": 20000, "name": "NVIDIA GH200 480GB"}, [], []),
    ],
    ids=[
        "a daemon",
        "a daemon of another namespace",
        "a notebook beside a daemon",
        "small ones that add up",
        "a small training",
        "a daemon in exclusive mode",
        "no figure for a process on a full card",
        "no figure at all",
        "no figure for a process on an empty card",
        "a desktop",
        "a large scene",
        "a render",
        "another container's memory",
        "another container's work",
        "the driver's own memory",
        "the file cache",
    ],
)
def test_what_takes_a_card(reading, by_default, by_the_old_rule):
    assert Card().taken_by(**reading) == by_default
    assert Card(OLD_RULE).taken_by(**reading) == by_the_old_rule


def test_a_pause_in_outside_work_does_not_free_the_card_at_once():
    card = Card()

    taken = [
        card.taken_by(now, graphics={OURS: 500}, utilisation=utilisation)
        for now, utilisation in [(0, 90), (3, 0), (20, 0)]
    ]

    assert taken == [[[OURS]], [[OURS]], []]


def test_a_card_that_is_still_busy_is_its_last_users_for_a_moment_and_then_unknown():
    card = Card()

    def taken_by(now, **reading):
        card.taken_by(now, **reading)
        return [use.user for use in card.external.pids]

    assert taken_by(0, processes={OURS: 9000}, utilisation=90) == [getpass.getuser()]
    assert taken_by(1, utilisation=90) == taken_by(9, utilisation=0) == [getpass.getuser()]
    assert taken_by(12, utilisation=0) == []
    assert taken_by(13, utilisation=90) == ["unknown"]


def test_a_jobs_own_figures_are_not_laid_on_the_desktop():
    card = Card()
    busy = {"graphics": {OURS: 500}, "utilisation": 100, "memory_used_mib": 20000}

    assert card.taken_by(0, is_held=True, **busy) == []
    assert card.taken_by(1, **busy) == []
    assert card.taken_by(30, **busy) == [[OURS]]


def test_a_workstation_runs_jobs_beside_its_desktop_and_waits_for_a_render(machine, set_cards):
    set_cards(f"1 idle {OURS} mib=200")
    machine.serve(gpus=None, policy=QUICK)

    assert machine.submit("true").exit_code() == 0

    set_cards(f"1 idle {OURS} kind=graphics")
    [use] = eventually(lambda: machine.status()["gpus"][0]["outside"])
    assert (use["user"], use["pids"]) == (getpass.getuser(), [OURS])
    assert machine.submit("true")["state"] == "waiting"


def test_an_audit_prices_a_forgotten_notebook_and_not_a_desktop():
    def card(pid, mib):
        return GpuReading(f"GPU-{pid}", "A", memory_used_mib=mib, processes={pid: mib})

    reading = NvmlReading((card(ELSEWHERE, 200), card(OURS, 9000)))

    [job] = ThisMachine([reading], None).fleet(None).running

    assert job.id.startswith(f"process {OURS} ")
