"""A team can always get its guarantee back."""

import pytest

from giveway._model import reasons
from giveway._model.reasons import PreemptionReason
from giveway._policy.advice import fleet_warnings


def test_owner_gets_lent_gpus_back(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(fraud=8)
    sweep = cluster.run("research", 8, since="1h")
    assert sweep.quota_class == "borrowing"

    retrain = cluster.submit("fraud", 8)
    cluster.settle()

    assert retrain.running
    assert sweep.preempted_for == retrain
    assert sweep.cause is PreemptionReason.GUARANTEE


def test_a_job_larger_than_its_guarantee_does_not_fight_back(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(a=3, b=5)
    a1, b1 = cluster.run("a", 4), cluster.run("b", 1)

    b2 = cluster.submit("b", 4)
    cluster.settle()

    assert cluster.evictions == [a1]
    assert b1.running
    assert b2.running
    assert a1.waiting


def test_one_teams_equal_jobs_do_not_evict_each_other(cluster):
    cluster.add_nodes(1, gpus=2)
    jobs = [cluster.submit("a", 1) for _ in range(4)]
    cluster.advance("2d")

    assert [job.running for job in jobs] == [True, True, False, False]
    assert cluster.evictions == []


def test_only_what_is_beyond_a_guarantee_is_taken(cluster):
    cluster.add_nodes(1, gpus=6).guarantee(r=2, x=2, p=2)
    p, x1, x2 = (cluster.run(team, 2, tier="experiment") for team in "pxx")

    r = cluster.submit("r", 2)
    cluster.settle()

    assert cluster.evictions == [x2]
    assert all(job.running for job in (p, x1, r))
    assert fleet_warnings(cluster.engine.policy, cluster.engine.capacity) == []


def test_guarantees_past_capacity_warn_and_change_nothing(cluster):
    cluster.add_nodes(1, gpus=6).guarantee(r=2, x=2, p=4)
    p, _, x2 = (cluster.run(team, 2, tier="experiment") for team in "pxx")

    cluster.submit("r", 2)
    cluster.settle()

    assert cluster.evictions == [x2]
    assert p.running
    [warning] = fleet_warnings(cluster.engine.policy, cluster.engine.capacity)
    assert "8 GPUs, which exceeds the capacity of 6" in warning


def test_a_parents_guarantee_is_not_counted_twice(cluster):
    cluster.add_nodes(1, gpus=2).guarantee(parent=1)
    cluster.team("x", parent="parent", guarantee=1).team("y", parent="parent", guarantee=0)
    y, x = cluster.run("y", tier="experiment"), cluster.run("x", tier="experiment")

    z = cluster.submit("z")
    cluster.settle()

    assert cluster.evictions == [y]
    assert x.running
    assert z.running


def test_siblings_have_first_call_on_an_unused_guarantee(cluster):
    cluster.add_nodes(1, gpus=4).team("dept")
    cluster.team("x", parent="dept", guarantee=4).team("y", parent="dept")
    stranger = cluster.run("z", 4)

    sibling = cluster.submit("y", 4, tier="experiment")
    cluster.settle()
    assert stranger.preempted_for == sibling
    assert sibling.reason.guarantor == "dept"

    owner = cluster.submit("x", 4, tier="experiment")
    cluster.settle()
    assert sibling.preempted_for == owner


def test_a_higher_tier_takes_a_parents_remainder_from_a_sibling(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(dept=4)
    cluster.team("x", parent="dept").team("y", parent="dept")
    low = cluster.run("x", 4, tier="experiment")

    high = cluster.submit("y", 4)
    cluster.settle()

    assert low.preempted_for == high


def test_own_lower_tier_under_a_nearer_guarantee_stays(cluster):
    """Were it preempted as a lower tier, it would come straight back as the nearer guarantee."""
    cluster.add_nodes(1, gpus=4).guarantee(dept=8).team("x", parent="dept", guarantee=1)
    low = cluster.run("x", 1, tier="experiment")

    high = cluster.submit("x", 4)
    cluster.settle()

    assert cluster.evictions == []
    assert low.running
    assert high.waiting


def test_a_guaranteed_job_preempts_its_own_teams_lower_tier(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=4)
    low = cluster.run("a", 4, tier="experiment")

    high = cluster.submit("a", 4)
    cluster.settle()

    assert low.preempted_for == high
    assert low.cause is PreemptionReason.TIER


def test_a_borrower_of_a_higher_tier_leaves_a_guaranteed_job_alone(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=4)
    cluster.run("a", 4, tier="experiment")

    borrower = cluster.submit("b", 1)
    cluster.settle()

    assert cluster.evictions == []
    assert borrower.reason == reasons.InsufficientGpus(1000, 0, "borrowing")


def test_a_reason_does_not_count_gpus_that_others_have_taken_since(cluster):
    cluster.add_nodes(1, gpus=4)
    borrower = cluster.run("a", 4, tier="experiment")
    cluster.submit("a", 2, tier="critical")
    cluster.settle()
    assert borrower.reason == reasons.InsufficientGpus(4000, 2000, "borrowing")

    assert cluster.submit("a", 1).running

    assert borrower.reason == reasons.InsufficientGpus(4000, 1000, "borrowing")


@pytest.mark.parametrize("preempts", [True, False])
def test_a_reason_follows_the_free_gpus_all_through_a_back_off(cluster, preempts):
    def shortage():
        return borrower.reason if preempts else borrower.reason.shortage

    cluster.add_nodes(2, gpus=2).guarantee(a=4).policy(preemption={"enabled": preempts})
    jobs = [cluster.run("a", 1) for _ in range(4)]
    borrower = cluster.submit("b", 2)
    first, second = {job.nodes[0]: job for job in jobs}.values()

    cluster.finish(first)
    assert shortage() == reasons.InsufficientGpus(2000, 1000, "borrowing")
    cluster.finish(second)
    assert shortage() == reasons.Fragmented()
    cluster.run("a", 1)
    cluster.run("a", 1)
    assert shortage() == reasons.InsufficientGpus(2000, 0, "borrowing")


def test_a_limit_that_has_room_again_is_no_longer_the_reason(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=3).team("b", limit=2)
    cluster.run("a", 3)
    own = cluster.run("b", 1)
    waiting = cluster.submit("b", 2)
    assert (waiting.reason.kind, cluster.engine.short_of_nodes()) == ("at-limit", set())

    cluster.finish(own)

    assert waiting.reason == reasons.InsufficientGpus(2000, 1000, "borrowing")
    assert cluster.engine.short_of_nodes() == {waiting.id}


def test_a_borrower_becomes_guaranteed_when_an_older_job_ends(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=2)
    first, second = cluster.run("a", 2), cluster.run("a", 2)
    assert second.quota_class == "borrowing"

    cluster.finish(first)

    assert second.quota_class == "guaranteed"


def test_a_guarantee_by_model_reclaims_only_that_model(cluster):
    cluster.add_nodes(1, gpus=4, model="A100").add_nodes(1, gpus=4, model="H100")
    cluster.guarantee(a={"H100": 4})
    on_a100, on_h100 = cluster.run("b", 4, models=["A100"]), cluster.run("b", 4, models=["H100"])

    any_model = cluster.submit("a", 4)
    cluster.settle()

    assert on_h100.preempted_for == any_model
    assert on_a100.running


def test_free_gpus_of_another_model_are_borrowed_before_anyone_is_evicted(cluster):
    cluster.add_nodes(1, gpus=4, model="A100").add_nodes(1, gpus=4, model="H100")
    cluster.guarantee(a={"H100": 4})
    cluster.run("b", 4, models=["H100"])

    any_model = cluster.submit("a", 4)

    assert any_model.quota_class == "borrowing"
    assert cluster.evictions == []


def test_outside_work_uses_up_its_teams_guarantee_and_is_never_evicted(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=2)
    cluster.external("a", "n0", [0, 1])
    job = cluster.run("a", 2)
    assert job.quota_class == "borrowing"

    critical = cluster.submit("b", 4, tier="critical")
    cluster.settle()

    assert critical.waiting
    assert cluster.evictions == []


def test_outside_work_ends_with_no_decision_on_it(cluster):
    cluster.add_nodes(1, gpus=1)
    stranger = cluster.external("a", "n0", [0])
    job = cluster.submit("b")

    cluster.finish(stranger)

    assert job.running
    assert {decision.job_id for decision in cluster.decisions} == {job.id}


@pytest.mark.parametrize("tier", ["standard", "experiment"])
@pytest.mark.parametrize("checkpoint", ["never", "on-notice"])
def test_a_gap_in_a_guarantee_does_not_stop_the_teams_own_larger_job(cluster, tier, checkpoint):
    cluster.add_nodes(1, gpus=4).guarantee(a=3)
    retrain = cluster.run("a", 4, checkpoint=checkpoint, since="1d")

    cluster.submit("a", 1, tier=tier)

    assert cluster.settle().evictions == []
    assert retrain.running


@pytest.mark.parametrize(("order", "covered"), [("unsaved-first", 2), ("oldest-first", 0)])
def test_a_guarantee_covers_the_job_that_would_lose_the_most(cluster, order, covered):
    cluster.add_nodes(1, gpus=3).guarantee(a=1).policy(preemption={"guarantee_order": order})

    jobs = [cluster.run("a", checkpoint=habit) for habit in ("on-notice", "30m", "never")]

    assert [job for job in jobs if job.quota_class == "guaranteed"] == [jobs[covered]]


def test_saying_that_it_never_saves_gives_a_job_no_claim_on_a_full_guarantee(cluster):
    cluster.add_nodes(1, gpus=2).guarantee(a=1)
    cluster.run("a", tier="experiment")
    cluster.run("b")

    cluster.submit("a", tier="experiment", checkpoint="never")

    assert cluster.settle().evictions == []
