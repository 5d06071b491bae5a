"""Queues so long that searches for victims are paced. Here, any is."""

import pytest

from giveway._engine import pacing, victims
from giveway._engine.trial import Trial
from giveway._model.events import Submitted


@pytest.fixture(autouse=True)
def crowded(monkeypatch):
    monkeypatch.setattr(pacing, "_CROWD", 1)


def test_a_job_that_comes_under_its_guarantee_does_not_rest_on_as_a_borrower(cluster):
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


def test_searches_that_are_put_off_are_all_made_in_the_end(cluster, monkeypatch):
    monkeypatch.setattr(pacing, "_MOST_STEPS", 1)
    monkeypatch.setattr(pacing, "_MOST_STEPS_IN_A_CROWD", 1)
    cluster.add_nodes(5, gpus=8)
    for _ in range(40):
        cluster.run("b", tier="experiment", since="10s")
    cluster.advance("1h")
    jobs = [cluster.make("a", user=f"u{user}") for user in range(40)]

    cluster.send(*(Submitted(each.job) for each in jobs))
    cluster.advance("10m")

    assert all(each.running for each in jobs)


@pytest.mark.parametrize("since", [10, 60, 200])
def test_in_a_large_cluster_a_young_victim_still_goes_when_it_comes_of_age(
    cluster, monkeypatch, since
):
    monkeypatch.setattr(pacing, "_LARGE_CLUSTER", 0)
    cluster.add_nodes(1, gpus=8).guarantee(a=8)
    young = cluster.run("b", 8, since=f"{since}s")
    owner = cluster.submit("a", 8)

    cluster.advance(f"{299 - since}s")
    assert cluster.evictions == []
    cluster.advance("1s")
    assert cluster.evictions == [young]
    cluster.advance("1m")
    assert owner.running


def test_a_team_at_its_limit_looks_past_its_young_jobs_for_a_victim(cluster, monkeypatch):
    monkeypatch.setattr(victims, "_JOBS_COMPARED", 2)
    cluster.add_nodes(1, gpus=8).team("a", limit=6)
    old = cluster.run("a", tier="experiment")
    for _ in range(5):
        cluster.run("a", tier="experiment", since="1s")

    claimant = cluster.submit("a")
    cluster.advance("3m")

    assert cluster.evictions == [old]
    assert claimant.running


def test_a_team_at_its_limit_does_not_price_all_its_jobs(cluster, monkeypatch):
    monkeypatch.setattr(victims, "_JOBS_COMPARED", 8)
    cluster.add_nodes(20, gpus=8).team("a", limit=160)
    for _ in range(160):
        cluster.submit("a", tier="experiment")
    cluster.advance("1h")
    priced, price = set(), Trial.price
    monkeypatch.setattr(Trial, "price", lambda trial, job: priced.add(job) or price(trial, job))

    cluster.submit("a", tier="critical")

    assert len(cluster.evictions) == 1
    assert 0 < len(priced) < 80
