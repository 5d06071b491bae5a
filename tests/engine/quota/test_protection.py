"""A protected job is never preempted, within its team's cap."""

import pytest

from giveway._model import decisions, reasons
from giveway._model.reasons import PreemptionReason


def test_a_protected_job_waits_for_nothing_but_the_save(cluster):
    cluster.add_nodes(1, gpus=8)
    victim = cluster.run("b", 8, since="1s")

    critical = cluster.submit("a", 1, tier="critical")
    cluster.advance("30s")

    assert victim.preempted_for == critical
    assert critical.running


def test_protected_jobs_do_not_preempt_each_other(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(b=4)
    first = cluster.run("a", 4, tier="critical")

    second = cluster.submit("b", 4, tier="critical")
    cluster.advance("7d")

    assert first.running
    assert second.waiting


def test_a_guaranteed_job_that_saves_goes_sooner_than_days_of_a_borrowers_work(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(b=2)
    guaranteed = cluster.run("b", 2)
    cluster.run("c", 2, checkpoint="never", since="5d")

    cluster.submit("a", 2, tier="critical")

    assert cluster.evictions == [guaranteed]
    assert guaranteed.cause is PreemptionReason.LAST_RESORT


@pytest.mark.parametrize(
    ("order", "checkpoint"), [("lower-tiers-first", "on-notice"), ("borrowers-first", "never")]
)
def test_another_teams_guaranteed_job_goes_only_as_a_last_resort(cluster, order, checkpoint):
    cluster.add_nodes(1, gpus=4).guarantee(b=2).policy(preemption={"victim_order": order})
    cheap_but_guaranteed = cluster.run("b", 2, tier="experiment")
    dear_borrower = cluster.run("c", 2, checkpoint=checkpoint, since="5d")

    cluster.submit("a", 2, tier="critical")
    cluster.settle()
    assert cluster.evictions == [dear_borrower]

    cluster.submit("a", 2, tier="critical")
    assert cheap_but_guaranteed.cause is PreemptionReason.LAST_RESORT


def test_a_job_beyond_the_cap_runs_unprotected_and_says_so(cluster):
    cluster.add_nodes(1, gpus=4).team("a", protected=2)
    within, beyond = (cluster.run("a", 2, tier="critical") for _ in range(2))
    assert within.quota_class == "protected"
    assert beyond.reason.over_cap

    other = cluster.submit("b", 2, tier="critical")
    cluster.settle()

    assert beyond.preempted_for == other


def test_a_job_beyond_the_cap_is_protected_once_there_is_room(cluster):
    cluster.add_nodes(1, gpus=4).team("a", protected=2)
    within, beyond = (cluster.run("a", 2, tier="critical") for _ in range(2))

    cluster.finish(within)

    assert beyond.quota_class == "protected"
    assert isinstance(cluster.decisions[-1], decisions.Protect)


def test_a_serving_job_beyond_the_cap_waits(cluster):
    cluster.add_nodes(1, gpus=4).team("a", protected=2)
    within = cluster.run("a", 2, tier="critical")

    service = cluster.submit("a", 1, tier="critical", serving=True)
    assert service.reason == reasons.AtProtectedCap("a", 2000)

    cluster.finish(within)
    assert service.quota_class == "protected"


def test_a_lowered_cap_takes_no_protection_away(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 4, tier="critical")

    cluster.team("a", protected=0)

    assert job.quota_class == "protected"


def test_a_closed_cap_is_closed_to_jobs_without_gpus(cluster):
    cluster.add_nodes(1, gpus=4, cpus=8).policy(team_defaults={"protected": 0})
    cluster.guarantee(b=4).run("b", 4, cpus=8)

    cluster.submit("a", 0, cpus=8, tier="critical")
    cluster.settle()

    assert cluster.evictions == []


def test_a_parents_cap_covers_its_children_together(cluster):
    cluster.add_nodes(1, gpus=8).team("dept", protected=2)
    cluster.team("x", parent="dept").team("y", parent="dept")

    jobs = [cluster.run(team, 2, tier="critical") for team in "xy"]

    assert [job.quota_class for job in jobs] == ["protected", "borrowing"]


def test_raising_a_waiting_jobs_tier_lets_it_preempt(cluster):
    cluster.add_nodes(1, gpus=4)
    running, waiting = cluster.run("a", 4), cluster.submit("b", 4)

    cluster.update(waiting, tier="critical")

    assert running.preempted_for == waiting


def test_lowering_a_running_jobs_tier_ends_its_protection(cluster):
    cluster.add_nodes(1, gpus=4)
    first, second = cluster.run("a", 4, tier="critical"), cluster.submit("b", 4, tier="critical")

    cluster.update(first, tier="standard")

    assert first.preempted_for == second


def test_job_drops_a_tier_when_its_team_loses_the_right_to_it(cluster):
    cluster.add_nodes(1, gpus=1)
    first = cluster.run("fraud", tier="critical")
    queued = cluster.submit("a", tier="critical")

    cluster.policy(tiers={"critical": {"teams": ["fraud"]}})
    cluster.finish(first)

    assert (queued.view.tier, queued.quota_class) == ("standard", "borrowing")


def test_the_last_resort_takes_the_cheapest_jobs_and_not_the_fewest(cluster):
    cluster.add_nodes(4, gpus=4).guarantee(b=16)
    costly = cluster.run("b", 4, tasks=2, checkpoint="never", since="1d")
    cheap = [cluster.run("b", 4) for _ in range(2)]

    cluster.submit("a", 4, tasks=2, tier="critical")

    assert set(cluster.evictions) == set(cheap)
    assert costly.running


def test_a_protected_job_is_not_shown_as_borrowing_though_no_guarantee_covers_it(cluster):
    cluster.add_nodes(1, gpus=8).team("a", protected=2)
    protected = cluster.run("a", 2, tier="critical")
    cluster.run("a", 1)
    assert cluster.engine.teams()[0].borrowed == 1000

    cluster.finish(protected)

    assert cluster.engine.teams()[0].borrowed == 1000
