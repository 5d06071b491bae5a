"""A team that has spent its month's budget borrows no more."""

import pytest

from giveway._model import events, reasons


def spend(cluster, **hours):
    cluster.send(events.Spent({team: {"H100": held} for team, held in hours.items()}))


@pytest.mark.parametrize("budget", [{"gpu_hours": 100}, {"money": 400}])
def test_past_its_budget_a_team_keeps_its_guarantee_and_what_runs(cluster, budget):
    cluster.add_nodes(1, gpus=8, model="H100").policy(prices={"H100": 4})
    cluster.team("a", guarantee=2, budget=budget)
    spend(cluster, a=99.9)
    own, borrower = cluster.run(gpus=2), cluster.run(gpus=3)

    spend(cluster, a=100)

    late = cluster.submit(gpus=1)
    assert (borrower.running, late.reason) == (True, reasons.OverBudget("a"))
    assert cluster.submit(tier="critical").running
    assert cluster.submit(gpus=0).running
    cluster.finish(own)
    assert late.running


def test_a_new_month_or_a_larger_budget_lets_it_borrow_again(cluster):
    cluster.add_nodes(1, gpus=8, model="H100").team("a", budget={"gpu_hours": 10})
    spend(cluster, a=10)
    first = cluster.submit()
    assert cluster.settle().jobs[first.id].waiting

    cluster.team("a", budget={"gpu_hours": 20})
    spend(cluster, a=20)
    second = cluster.submit()

    assert (first.running, second.running) == (True, False)
    spend(cluster)
    assert second.running


def test_a_parents_budget_covers_its_children_together_and_holds_up_nobody_else(cluster):
    cluster.add_nodes(1, gpus=2, model="H100").team("lab", budget={"gpu_hours": 10})
    cluster.team("a", parent="lab").team("b", parent="lab")
    spend(cluster, a=6, b=5)

    held = cluster.submit("a", gpus=2)
    cluster.advance("1d")

    assert held.reason == reasons.OverBudget("lab")
    assert cluster.submit("c", gpus=2, tier="experiment").running
    assert not cluster.settle().evictions


def test_an_elastic_job_does_not_grow_past_the_budget(cluster):
    cluster.add_nodes(1, gpus=4, model="H100").team("a", guarantee=1, budget={"gpu_hours": 1})
    spend(cluster, a=1)

    job = cluster.run(max_devices=4)

    assert len(cluster.settle().jobs[job.id].devices) == 1
