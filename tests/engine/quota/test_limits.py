"""Limits and lending limits hold, however many GPUs are free."""

import pytest

from giveway._model import reasons


def test_a_lowered_limit_admits_nothing_and_kills_nothing(cluster):
    cluster.add_nodes(1, gpus=8).team("a", limit=4)
    jobs = [cluster.run("a") for _ in range(4)]

    cluster.team("a", limit=2)
    late = cluster.submit("a")
    cluster.settle()

    assert all(job.running for job in jobs)
    assert late.reason == reasons.AtLimit("a", 2000, 4000)
    assert cluster.engine.teams()[0].over_limit == 2000


def test_a_job_that_fits_no_node_is_told_so_and_holds_nothing(cluster):
    cluster.add_nodes(2, gpus=4).team("a", limit=8)
    too_wide, small = cluster.submit("a", 8), cluster.submit("a", 1)
    cluster.advance("1d")

    assert isinstance(too_wide.reason, reasons.FitsNoNode)
    assert small.running
    assert cluster.submit("a", 1).running


def test_a_job_that_fitted_no_node_starts_when_one_is_added(cluster):
    cluster.add_nodes(2, gpus=4)
    wide = cluster.submit("a", 8)

    cluster.add_nodes(1, gpus=8)

    assert wide.running


def test_shares_of_cards_count_towards_a_limit(cluster):
    cluster.add_nodes(1, gpus=2).team("a", limit=1)

    job = cluster.submit("a", 2, share=0.6)

    assert job.reason == reasons.LargerThanLimit("a", 1000, 1200)


def test_a_parents_limit_covers_its_children_together(cluster):
    cluster.add_nodes(1, gpus=8).team("dept", limit=4)
    cluster.team("x", parent="dept").team("y", parent="dept")
    first = cluster.run("x", 3)

    second = cluster.submit("y", 3)
    assert second.reason == reasons.AtLimit("dept", 4000, 3000)

    cluster.finish(first)
    assert second.running


def test_a_limit_by_model_sends_a_job_to_another_model(cluster):
    cluster.add_nodes(1, gpus=4, model="H100").add_nodes(1, gpus=4, model="A100")
    cluster.team("a", limit={"H100": 1})

    jobs = [cluster.submit("a") for _ in range(6)]

    assert sorted(job.nodes for job in jobs) == [[], ["n0"], ["n1"], ["n1"], ["n1"], ["n1"]]


def test_a_team_at_its_limit_makes_room_among_its_own_lower_tiers(cluster):
    cluster.add_nodes(1, gpus=8).team("a", limit=4)
    low, bystander = cluster.run("a", 4, tier="experiment"), cluster.run("b", 2, tier="experiment")

    critical = cluster.submit("a", 2, tier="critical")
    assert critical.reason == reasons.AwaitingRelease((low.id,))
    cluster.settle()

    assert cluster.evictions == [low]
    assert critical.running
    assert bystander.running


def test_guarantee_above_the_lending_limit_is_closed_to_others(cluster):
    cluster.add_nodes(1, gpus=8).team("a", guarantee=6, lending_limit=2)

    jobs = [cluster.submit("b") for _ in range(5)]
    assert [job.running for job in jobs] == [True] * 4 + [False]
    assert jobs[-1].reason == reasons.NotLent(4000)

    assert cluster.submit("a", 4).running
    assert cluster.evictions == []


def test_a_higher_tier_evicts_a_borrower_instead_of_taking_closed_gpus(cluster):
    cluster.add_nodes(1, gpus=8).team("a", guarantee=4, lending_limit=0)
    low = cluster.run("b", 4, tier="experiment")

    high = cluster.submit("c", 2)
    cluster.settle()

    assert low.preempted_for == high
    assert low.reason == reasons.NotLent(4000)


def test_a_parent_does_not_hand_out_what_a_child_will_not_lend(cluster):
    cluster.add_nodes(1, gpus=8).team("dept")
    cluster.team("x", parent="dept", guarantee=4, lending_limit=1).team("y", parent="dept")

    first, second = cluster.run("y"), cluster.run("y")

    assert (first.quota_class, second.quota_class) == ("guaranteed", "borrowing")


def test_a_quota_can_name_a_model_by_some_of_its_words(cluster):
    cluster.team("a", limit={"h100": 1}).add_nodes(1, gpus=4, model="NVIDIA H100 80GB HBM3")

    assert [cluster.submit("a").running for _ in range(2)] == [True, False]


def owner(guarantee, lending_limit=None, **rules):
    return {"guarantee": guarantee, "lending_limit": lending_limit, **rules}


@pytest.mark.parametrize(
    ("teams", "lent"),
    [
        ({"a": owner({"H100": 4}, 0)}, [0, 4, 4]),
        ({"a": owner({"H100": 4}, 1)}, [1, 4, 4]),
        ({"a": owner({"H100": 4, "A100": 4}, 0)}, [0, 0, 4]),
        ({"a": owner({"H100": 4, "A100": 4}, 3)}, [3, 0, 4]),
        ({"a": owner({"H100": 4, "A100": 4}, 5)}, [4, 1, 4]),
        ({"a": owner({"H100": 9}, 0)}, [0, 4, 4]),
        ({"a": owner({"H100": 4}, {"H100": 0}), "b": owner(2, 0)}, [0, 4, 2]),
        ({"a": owner({"H100": 9}, 0), "b": owner(2, 0)}, [0, 4, 2]),
        ({"p": owner(None, 0), "a": owner({"H100": 4}, parent="p")}, [0, 4, 4]),
        ({"p": owner(6, 0), "a": owner({"H100": 4}, parent="p")}, [0, 4, 2]),
        ({"p": owner(6, 0), "a": owner({"H100": 4}, 0, parent="p")}, [0, 4, 2]),
        ({"p": owner({"H100": 4}, 0), "a": owner(2, 0, parent="p")}, [0, 4, 4]),
        (
            {"p": owner(None, 0), "a": owner({"H100": 4}, parent="p"), "b": owner(1, parent="p")},
            [0, 4, 3],
        ),
    ],
)
def test_amounts_by_model_and_in_all_withhold_the_right_gpus(cluster, teams, lent):
    models = ["H100", "A100", "L4"]
    for model in models:
        cluster.add_nodes(1, gpus=4, model=model)
    cluster.policy(teams=teams)

    jobs = [[cluster.submit("guest", models=[model]) for _ in range(4)] for model in models]

    assert [sum(job.running for job in of_model) for of_model in jobs] == lent


def test_a_parent_does_not_hand_out_a_model_that_a_child_lends_none_of(cluster):
    cluster.add_nodes(1, gpus=8, model="H100").team("dept")
    cluster.team("x", parent="dept", guarantee={"H100": 4}, lending_limit=1)
    cluster.team("y", parent="dept")

    first, second = cluster.run("y"), cluster.run("y")

    assert (first.quota_class, second.quota_class) == ("guaranteed", "borrowing")
