"""A service gives up what it has borrowed to a guarantee, and may run past its team's cap."""

import pytest

SERVICE = {"serving": True, "preemptible": False, "yields_to_guarantees": True}


@pytest.mark.parametrize(("rules", "tier"), [({"guarantee": 4}, "standard"), ({}, "critical")])
def test_a_borrowing_service_gives_way_however_long_it_has_run(cluster, rules, tier):
    cluster.add_nodes(1, gpus=8).team("a", guarantee=4).team("b", **rules)
    guaranteed = cluster.run("a", 4, **SERVICE)
    borrowing = cluster.run("a", 4, since="30d", **SERVICE)

    claimant = cluster.submit("b", 4, tier=tier)
    cluster.advance("10m")

    assert claimant.running
    assert borrowing.notices
    assert not guaranteed.notices


def test_a_guaranteed_service_is_no_last_resort(cluster):
    cluster.add_nodes(1, gpus=8).team("a", guarantee=8)
    service = cluster.run("a", 8, **SERVICE)
    urgent = cluster.submit("b", 8, tier="critical")
    cluster.advance("2d")
    assert not service.notices

    cluster.team("a", guarantee=0)
    cluster.advance("10m")
    assert urgent.running


def test_no_borrower_preempts_such_a_service(cluster):
    cluster.add_nodes(1, gpus=8).team("b", protected=0)
    services = [cluster.run("a", 2, **SERVICE) for _ in range(4)]

    cluster.submit("b", 2, tier="critical")
    cluster.submit("c", 2)
    cluster.advance("3d")

    assert not any(service.notices for service in services)


def test_the_other_jobs_of_its_tier_go_first(cluster):
    cluster.add_nodes(1, gpus=8)
    training = cluster.run("a", 4, since="5h")
    service = cluster.run("a", 4, **SERVICE)

    cluster.submit("b", 4, tier="critical")

    assert training.notices
    assert not service.notices


def test_a_replica_past_the_cap_runs_unprotected_if_its_tier_allows(cluster):
    cluster.add_nodes(1, gpus=4).team("a", protected=2)
    cluster.policy(tiers={"critical": {"serve_past_cap": True}})
    within = cluster.run("a", 2, tier="critical", serving=True)

    beyond = cluster.submit("a", 2, tier="critical", serving=True)
    assert (beyond.running, beyond.quota_class) == (True, "borrowing")

    cluster.finish(within)
    assert beyond.quota_class == "protected"
