"""Teams share borrowed GPUs by their weights."""

import pytest

from giveway._engine import Engine
from giveway._model import events
from giveway._model.reasons import PreemptionReason


def running(jobs):
    return sum(job.running for job in jobs)


def test_a_flood_of_jobs_gets_half_beside_a_steady_team(cluster):
    cluster.add_nodes(1, gpus=4)
    flood = [cluster.submit("a", duration="2h") for _ in range(100)]
    steady = []
    for _ in range(96):
        steady.append(cluster.submit("b", duration="2h"))
        cluster.advance("30m")

    a, b = (sum(job.seconds_run for job in jobs) for jobs in (flood, steady))
    assert a / (a + b) == pytest.approx(0.5, abs=0.05)
    for job in flood + steady:
        cluster.cancel(job)


def test_two_whole_machine_jobs_do_not_take_turns(cluster):
    cluster.add_nodes(1, gpus=8)
    a, b = (cluster.submit(team, 8, duration="1d") for team in "ab")

    cluster.settle()

    assert cluster.evictions == []
    assert b.starts == [a.ended_at]


@pytest.mark.parametrize(("weight", "share"), [(1, 4), (3, 6)])
def test_borrowers_are_preempted_until_shares_are_even(cluster, weight, share):
    cluster.add_nodes(1, gpus=8).team("b", weight=weight)
    first = [cluster.submit("a") for _ in range(8)]
    second = [cluster.submit("b") for _ in range(8)]

    cluster.settle()

    assert (running(first), running(second)) == (8 - share, share)
    assert len(cluster.evictions) == share
    assert all(victim.cause is PreemptionReason.FAIR_SHARE for victim in cluster.evictions)


def test_a_department_gets_no_more_for_having_more_teams(cluster):
    cluster.add_nodes(1, gpus=8).team("dept")
    for name in ("x", "y", "idle"):
        cluster.team(name, parent="dept")
    jobs = {team: [cluster.submit(team) for _ in range(8)] for team in "xyz"}

    cluster.settle()

    assert [running(own) for own in jobs.values()] == [2, 2, 4]


def test_weights_by_model(cluster):
    cluster.add_nodes(1, gpus=8, model="H100").team("b", weight={"H100": 3, "T4": 1})
    jobs = {team: [cluster.submit(team) for _ in range(8)] for team in "ab"}

    cluster.settle()

    assert [running(own) for own in jobs.values()] == [2, 6]


@pytest.mark.parametrize(("over_time", "evicted_after"), [(True, [6 * 3600]), (False, [])])
def test_an_equal_gets_help_from_max_overtake_and_not_patience(cluster, over_time, evicted_after):
    cluster.add_nodes(1, gpus=2).policy(fair_share={"over_time": over_time})
    for _ in range(2):
        cluster.run("a", checkpoint="never", since="1h")

    waiting = cluster.submit("b")
    cluster.settle()

    noticed = [victim.notices[0].deadline - 120 for victim in cluster.evictions]
    assert [at - waiting.job.submitted_at for at in noticed] == evicted_after


def test_a_team_that_makes_up_for_the_past_is_left_alone_until_it_has(cluster):
    cluster.add_nodes(1, gpus=2)
    cluster.run("a", 2, duration="12h", since="12h")
    for _ in range(2):
        cluster.submit("b")
    again = cluster.submit("a")

    cluster.advance("6h")
    assert again.waiting

    cluster.advance("3h")
    assert again.running


def test_patience_still_holds_against_a_lower_tier_when_an_equal_is_cheaper(cluster):
    cluster.add_nodes(1, gpus=3).policy(preemption={"patience": "1h"})
    low = cluster.run("c", tier="experiment", checkpoint="never", since="30d")
    for _ in range(2):
        cluster.run("a", checkpoint="never")

    cluster.submit("b")
    cluster.advance("1h")

    assert cluster.evictions == [low]


def test_past_use_sends_a_team_to_the_back(cluster):
    cluster.add_nodes(1, gpus=1)
    used = cluster.run("a", since="1d")
    again, newcomer = cluster.submit("a"), cluster.submit("b")

    cluster.finish(used)

    assert newcomer.running
    assert again.waiting


def test_past_use_fades(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.run("a", duration="3d", since="20d")
    recent = cluster.run("b", since="1h")
    b, a = cluster.submit("b"), cluster.submit("a")

    cluster.finish(recent)

    assert a.running
    assert b.waiting


def test_past_use_survives_a_policy_change_and_a_new_engine(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.run("a", duration="1d", since="1d")
    cluster.team("other", weight=2)

    engine = Engine(cluster.engine.policy)
    a, b = cluster.make("a").job, cluster.make("b").job
    batch = [events.NodeChanged(cluster.nodes["n0"]), events.Submitted(a), events.Submitted(b)]
    engine.handle(cluster.now, [*batch, cluster.engine.persistent_state(cluster.now)])

    assert engine.job(b.id).phase == "running"


def test_users_of_one_team_take_turns(cluster):
    cluster.add_nodes(1, gpus=2).guarantee(lab=2)
    for _ in range(10):
        cluster.submit("lab", user="early", duration="1h")
    late = cluster.submit("lab", user="late", duration="1h")

    cluster.settle()

    assert late.starts[0] - late.job.submitted_at == 3600
    assert cluster.evictions == []
