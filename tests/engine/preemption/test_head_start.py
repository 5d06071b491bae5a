"""A new gang may displace smaller borrowers that save, for its first minutes alone."""

import pytest

from giveway._model.reasons import PreemptionReason


@pytest.fixture
def small(cluster):
    cluster.add_nodes(2, gpus=2)
    return [cluster.run("b", 2) for _ in range(2)]


def test_a_short_gang_runs_at_once_and_nobody_loses_work(cluster, small):
    gang = cluster.submit("a", 2, tasks=2, duration="5m")

    cluster.advance("7m")

    assert gang.outcome == "finished"
    assert [job.cause for job in small] == [PreemptionReason.HEAD_START] * 2
    assert all(job.running for job in small)


def test_a_long_gang_gives_the_gpus_back(cluster, small):
    gang = cluster.submit("a", 2, tasks=2, checkpoint="never")

    cluster.advance("5h")

    assert gang.cause is PreemptionReason.HEAD_START_OVER
    assert gang.seconds_run == 900 + 120
    assert len(gang.starts) == 1
    assert all(job.running for job in small)


@pytest.mark.parametrize("limited", ["team", "user"])
def test_a_gang_at_a_limit_does_not_displace_a_guaranteed_teammate_for_ever(cluster, limited):
    cluster.add_nodes(2, gpus=2, model="A").add_nodes(1, gpus=1, model="B")
    cluster.team("a", guarantee={"B": 1}, **({"limit": 4} if limited == "team" else {}))
    cluster.policy(user_defaults={"limit": 4} if limited == "user" else {})
    teammate = cluster.run("a", 1, models=["B"])
    cluster.submit("a", 2, tasks=2, checkpoint="10m")

    cluster.settle()

    assert len(teammate.starts) <= 17


def test_a_team_gets_only_a_few_in_a_row(cluster, small):
    cluster.team("a", weight=0.001)
    gangs = [cluster.submit("a", 2, tasks=2, duration="14m") for _ in range(20)]

    cluster.advance("3h")

    assert 3 <= sum(bool(gang.starts) for gang in gangs) <= 5


@pytest.mark.parametrize(
    ("running", "rules"),
    [
        ({"checkpoint": "10m"}, {}),
        ({"tier": "standard"}, {}),
        ({"requeue": False}, {}),
        ({}, {"head_start": 0}),
    ],
)
def test_who_is_not_displaced(cluster, running, rules):
    cluster.add_nodes(2, gpus=2).policy(preemption=rules)
    for _ in range(2):
        cluster.run("b", 2, **{"tier": "experiment"} | running)

    cluster.submit("a", 2, tasks=2, tier="experiment")

    assert cluster.advance("5h").evictions == []


def test_two_gangs_of_a_size_do_not_displace_each_other(cluster):
    cluster.add_nodes(2, gpus=2)
    for team in "ab":
        cluster.submit(team, 2, tasks=2, duration="1d")

    assert cluster.settle().evictions == []


@pytest.mark.parametrize(("duration", "outcome"), [("10m", "finished"), ("9h", None)])
def test_a_new_gang_goes_before_a_team_that_has_had_less_but_not_for_long(
    cluster, duration, outcome
):
    cluster.add_nodes(2, gpus=2)
    first = cluster.run("a", 2, tasks=2, since="2h")
    passed = cluster.submit("b", 2, checkpoint="never")
    cluster.advance("1m")
    gang = cluster.submit("a", 2, tasks=2, duration=duration)

    cluster.finish(first)
    assert gang.running

    cluster.advance("16m")
    assert passed.running
    assert gang.outcome == outcome


def test_a_burst_of_short_gangs_preempts_once_whichever_user_it_is_from(cluster):
    """The gang that may displace others also goes before them, or they would restart in between."""
    cluster.add_nodes(2, gpus=2)
    cluster.finish(cluster.run("a", 2, tasks=2, user="heavy", since="5h"))
    small = [cluster.run("b", 2) for _ in range(2)]
    cluster.submit("a", 2, tasks=3, user="light")  # It never fits, and its user has had nothing.
    burst = [cluster.submit("a", 2, tasks=2, user="heavy", duration=5) for _ in range(100)]

    cluster.advance("30m")

    assert all(gang.outcome for gang in burst)
    assert [len(job.notices) for job in small] == [1, 1]
