"""A waiting job is tried again only when something could help it, however large the fleet is."""

import random

import pytest

from giveway._engine.admission.planner import Planner
from giveway._engine.preemption import node_selection
from giveway._model import events, reasons
from tests.engine.harness import Cluster
from tests.engine.random_stories import TIERS


def counted(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call."""
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *words: calls.append(words) or original(*words))
    return calls


@pytest.fixture
def cluster():
    """The auditor has an engine of its own, whose work would be counted too."""
    return Cluster(lambda engine: engine)


def come_and_go(cluster, times):
    for _ in range(times):
        cluster.submit("c", gpus=0, duration="1s")
        cluster.advance("2s")


def test_changes_that_cannot_help_a_job_cost_it_few_searches(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=2).run("a", 2)
    cluster.submit("a", 2)
    searches = counted(monkeypatch, Planner, "plan_preemption")

    come_and_go(cluster, 500)

    assert len(searches) == 2, "after 160 and 320 s"


def test_in_a_quiet_cluster_nothing_is_tried(cluster):
    cluster.add_nodes(1, gpus=2).run("a", 2)
    cluster.submit("a", 2)

    assert cluster.engine.next_wake() is None


def test_a_back_off_does_not_keep_a_job_from_a_lower_tier(cluster):
    cluster.add_nodes(1, gpus=4).policy(preemption={"max_overtake": "9d"})
    low, equal = cluster.run("a", 2, tier="experiment"), cluster.run("a", 2)
    waiting = cluster.submit("a", 4)
    come_and_go(cluster, 200)

    cluster.finish(equal)

    assert low.preempted_for == waiting


def test_a_back_off_does_not_keep_a_job_from_its_guarantee(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(a=4).policy(preemption={"max_overtake": "9d"})
    own, borrower = cluster.run("a", 2), cluster.run("b", 6)
    waiting = cluster.submit("a", 4)
    come_and_go(cluster, 200)

    cluster.finish(own)

    assert borrower.preempted_for == waiting


def test_a_plan_that_does_not_pay_yet_is_kept(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=2)
    low = cluster.run("b", 2, tier="experiment")
    waiting = cluster.submit("a")
    assert waiting.reason == reasons.NotYetWorthIt((low.id,), cluster.now + 120)
    searches = counted(monkeypatch, Planner, "plan_preemption")

    come_and_go(cluster, 60)

    assert len(searches) == 1
    assert low.preempted_for == waiting


def test_a_kept_plan_goes_ahead_when_its_victim_saves(cluster):
    cluster.add_nodes(1, gpus=1)
    low = cluster.run("b", tier="experiment", checkpoint="never", since="10h")
    waiting = cluster.submit("a")
    cluster.advance("2m")

    cluster.send(events.Saved(low.id, cluster.now))

    assert low.preempted_for == waiting


@pytest.mark.parametrize("limit", [None, 1600])
def test_a_search_looks_at_few_nodes_and_finds_the_cheapest_of_all(cluster, monkeypatch, limit):
    cluster.add_nodes(200, gpus=8).team("a", **{"limit": limit} if limit else {})
    saver = cluster.submit("a", tier="experiment")
    others = [cluster.make("a", tier="experiment", checkpoint="never") for _ in range(1599)]
    cluster.send(*(events.Submitted(each.job) for each in others))
    cluster.advance("1h")
    looks = counted(monkeypatch, node_selection, "_choose_victims")

    cluster.submit("a", tier="critical")

    assert cluster.evictions == [saver]
    assert len(looks) <= 2


def test_a_crowd_on_other_gpus_changes_no_decision():
    """The crowd is a thousand running jobs, on 250 nodes."""

    def starts_beside(crowd):
        cluster = Cluster(lambda engine: engine).add_nodes(4, gpus=4, model="A").guarantee(x=8)
        cluster.add_nodes(crowd // 4, gpus=4, model="Z").guarantee(others={"Z": crowd})
        others = [cluster.make("others", models=["Z"]) for _ in range(crowd)]
        cluster.send(*(events.Submitted(each.job) for each in others))
        chance = random.Random(1)
        jobs = []
        for _ in range(80):
            team, gpus = chance.choice("xyz"), chance.choice([1, 2, 4])
            traits = {"tier": chance.choice(TIERS), "duration": chance.choice([600, 5000])}
            jobs.append(cluster.submit(team, gpus, models=["A"], **traits))
            cluster.advance(chance.randint(1, 300))
        assert len(cluster.evictions) > 10
        return [job.starts for job in jobs]

    assert starts_beside(1000) == starts_beside(4)


def test_borrowers_that_wake_together_take_turns_to_search(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=8)
    low = cluster.run("b", 8, tier="experiment", checkpoint="never", since="9h")
    jobs = [cluster.make(f"t{number}") for number in range(60)]
    searches = counted(monkeypatch, Planner, "_search")

    cluster.send(*(events.Submitted(each.job) for each in jobs))
    assert len(searches) == 6

    cluster.advance("9s")
    assert {each.reason.victims for each in jobs} == {(low.id,)}


def test_a_team_keeps_its_order_when_its_jobs_are_woken_for_two_reasons_at_once(cluster):
    """GPUs that come free are offered as such, and also as what the jobs were short of."""
    running = cluster.add_nodes(1, 1).run(user="heavy", since="1h")
    again = cluster.submit(user="heavy", time_limit="1h")
    first_time = cluster.submit(user="light", time_limit="2h")

    cluster.finish(running)

    assert (first_time.running, again.running) == (True, False)
