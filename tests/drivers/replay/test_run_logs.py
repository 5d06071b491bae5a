"""Pinned digests of whole run logs, so that no scheduling decision changes unnoticed.

A change that is meant to alter decisions pins new digests, and measures docs/benchmarks.md again.
"""

import hashlib
import random

import pytest

from tests.drivers.replay.test_command import EXAMPLES
from tests.drivers.replay.venus import needs_venus
from tests.support import giveway

CONTENDED_NODES = """\
node,gpus,model,cpus,rack,count
big-a,8,H100,96,r1,5
big-b,8,H100,96,r2,4
small,4,A100,32,r3,6
"""
CONTENDED_POLICY = """\
tiers:
  critical: {teams: [fraud, search]}
teams:
  product: {guarantee: 48}
  fraud: {parent: product, guarantee: 16, protected: 16}
  search: {parent: product, guarantee: 24, protected: 8, weight: 2}
  research: {guarantee: {H100: 16, A100: 8}, limit: 64}
  students: {guarantee: 8, lending_limit: 4, weight: 0.5}
preemption: {max_overtake: 2h}
"""


def contended_history():
    """A day of jobs that ask for more GPU time than the fleet has."""
    chance = random.Random(13)
    rows = ["job,team,user,tier,submit,duration,gpus,cpus,gpu_model,checkpoint,topology_required"]
    for number in range(400):
        team = chance.choice(["fraud", "search", "research", "research", "students", "guests"])
        tiers = ["standard"] * 4 + ["experiment"] * 5
        if team in ("fraud", "search"):
            tiers.append("critical")
        gpus = chance.choice([0.25, 0.5, 1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 24])
        cells = [
            f"j{number}",
            team,
            f"{team}-{chance.randint(1, 3)}",
            chance.choice(tiers),
            chance.randrange(86400),
            chance.choice([60, 600, 1800, 3600, 7200, 14400]) + chance.randrange(600),
            gpus,
            chance.choice([1, 2, 6]) * max(1, int(gpus)),
            chance.choice(["", "", "", "H100"]),
            chance.choice(["on-notice", "on-notice", "1800", "never"]),
            chance.choice(["", "rack"]) if gpus > 8 else "",
        ]
        rows.append(",".join(map(str, cells)))
    return "\n".join(rows)


def run_log(folder, *words):
    runs = folder / "runs.csv"
    done = giveway("simulate", *words, "--no-sizing", "--runs", runs)
    assert done.returncode == 0, done.stderr
    return runs.read_bytes()


def digest(log):
    return hashlib.sha256(log).hexdigest()[:32]


def test_the_example(tmp_path):
    files = ["--nodes", EXAMPLES / "nodes.csv", "--policy", EXAMPLES / "policy.yaml"]

    log = run_log(tmp_path, EXAMPLES / "jobs.csv", *files)

    assert digest(log) == "3efe055a9c39e82fc27b4052dfc281a5"


def test_a_contended_history(tmp_path):
    jobs, nodes, policy = (tmp_path / name for name in ("jobs.csv", "nodes.csv", "policy.yaml"))
    jobs.write_text(contended_history())
    nodes.write_text(CONTENDED_NODES)
    policy.write_text(CONTENDED_POLICY)

    log = run_log(tmp_path, jobs, "--nodes", nodes, "--policy", policy)

    assert log.count(b"preempted") > 100, "the history is not contended"
    assert digest(log) == "278b503391639cdbe6822cce936525d2"


@needs_venus
@pytest.mark.long
@pytest.mark.parametrize(
    ("nodes", "pinned"),
    [
        ("nodes.csv", "327e1c756e9693aa9bb321438c87263e"),
        pytest.param("nodes-tight.csv", "63755e0c30a6b2915449f38f025dea15", marks=pytest.mark.slow),
    ],
)
def test_venus(venus_on, nodes, pinned):
    assert digest(venus_on(nodes).runs.read_bytes()) == pinned
