"""These tests check that sizing on several cores finds what it finds on one."""

import json
import random
import subprocess
import sys

import pytest

from giveway import whatif
from giveway.whatif import _sizing as sizing
from giveway.whatif._pool import usable_cores


@pytest.fixture
def history(file):
    draw = random.Random(0).randrange
    rows = (f"{n * 50},{n * 50 + 60},{draw(100, 900)},{2 ** draw(4)}" for n in range(60))
    return file("\n".join(["submit,start,duration,gpus", *rows]))


def test_the_number_of_cores_changes_nothing_in_the_report(history, monkeypatch):
    alone = whatif.simulate(history, nodes="20x8")
    monkeypatch.setattr(sizing, "_MIN_JOBS_FOR_PROCESSES", 0)
    monkeypatch.setattr(sizing, "usable_cores", lambda: 5)

    assert whatif.simulate(history, nodes="20x8") == alone
    assert [each["matches"] for each in alone["smallest_fleet"]["giveway"]["tried"]].count(False)


def test_a_script_needs_no_main_guard_and_may_have_a_pool_of_its_own(history, file):
    script = f"""
import json, multiprocessing
import loky
from giveway import whatif

print("once")
loky.cpu_count = lambda: 2
whatif._sizing._MIN_JOBS_FOR_PROCESSES = 0

def spare(_):
    return whatif.simulate({history!r}, nodes="20x8")["smallest_fleet"]["giveway"]["spare_gpus"]

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps([spare(0), *pool.map(spare, [0])]))
"""

    done = subprocess.run([sys.executable, file(script, "script.py")], capture_output=True)

    once, results = done.stdout.splitlines()
    here, in_its_pool = json.loads(results)
    assert (once, done.stderr) == (b"once", b"")
    assert here == in_its_pool > 0


def test_no_more_cores_are_used_than_there_is_memory_for(monkeypatch):
    import psutil

    little = psutil.virtual_memory()._replace(available=1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)

    assert usable_cores() == 1
