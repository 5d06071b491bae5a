"""Searches back off, and are cut short, in large clusters and long queues.

These tests lower the limits, to reach with a few jobs what would take thousands.
"""

import pytest

from giveway._engine.base.effort_limits import EffortLimits
from giveway._model.events import Submitted
from tests.engine.harness import Cluster


def cluster_with_long_queue(**limits):
    return Cluster(limits=EffortLimits(long_queue=1, **limits))


def test_a_job_that_comes_under_its_guarantee_does_not_back_off_as_a_borrower():
    cluster = cluster_with_long_queue()
    cluster.add_nodes(1, gpus=8).guarantee(a=4).policy(preemption={"max_overtake": "9d"})
    own = cluster.run("a", 2)
    cluster.run("b", 6)
    waiting = cluster.submit("a", 4)
    for user in range(60):
        cluster.submit("b", 8, user=f"u{user}")
    cluster.advance("1h")
    cluster.send()

    cluster.finish(own)
    cluster.advance("3m")

    assert waiting.running


def test_searches_that_are_postponed_are_all_made_in_the_end():
    cluster = cluster_with_long_queue(cycle_steps=1, cycle_steps_in_long_queue=1)
    cluster.add_nodes(5, gpus=8)
    for _ in range(40):
        cluster.run("b", tier="experiment", since="10s")
    cluster.advance("1h")
    jobs = [cluster.make("a", user=f"u{user}") for user in range(40)]

    cluster.send(*(Submitted(each.job) for each in jobs))
    cluster.advance("10m")

    assert all(each.running for each in jobs)


@pytest.mark.parametrize("since", [10, 60, 200])
def test_in_a_large_cluster_a_victim_still_goes_when_its_min_runtime_ends(since):
    cluster = cluster_with_long_queue(large_cluster=0)
    cluster.add_nodes(1, gpus=8).guarantee(a=8)
    borrower = cluster.run("b", 8, since=f"{since}s")
    owner = cluster.submit("a", 8)

    cluster.advance(f"{299 - since}s")
    assert cluster.evictions == []
    cluster.advance("1s")
    assert cluster.evictions == [borrower]
    cluster.advance("1m")
    assert owner.running


def test_a_team_at_its_limit_looks_past_its_newest_jobs_for_a_victim():
    cluster = cluster_with_long_queue(jobs_compared=2)
    cluster.add_nodes(1, gpus=8).team("a", limit=6)
    old = cluster.run("a", tier="experiment")
    for _ in range(5):
        cluster.run("a", tier="experiment", since="1s")

    preemptor = cluster.submit("a")
    cluster.advance("3m")

    assert cluster.evictions == [old]
    assert preemptor.running


def test_a_team_at_its_limit_does_not_compare_all_its_jobs():
    cluster = cluster_with_long_queue(jobs_compared=8)
    cluster.add_nodes(20, gpus=8).team("a", limit=160)
    for _ in range(160):
        cluster.submit("a", tier="experiment")
    cluster.advance("1h")

    cluster.submit("a", tier="critical")

    assert len(cluster.evictions) == 1
    assert 0 < cluster.engine.steps < 80
