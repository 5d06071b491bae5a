"""The cheapest victims are preempted, once that is worthwhile."""

import pytest

from giveway._model import decisions, events, reasons


def test_nobody_is_evicted_until_the_whole_gang_can_be_placed(cluster):
    cluster.add_nodes(2, gpus=4).guarantee(a=8)
    old, recent = cluster.run("b", 4), cluster.run("b", 4, since="1m")

    gang = cluster.submit("a", 4, tasks=2)
    cluster.advance("3m59s")
    assert cluster.evictions == []
    assert gang.reason == reasons.WithinMinRuntime((recent.id,), recent.starts[0] + 300)

    cluster.advance("31s")
    assert set(cluster.evictions) == {old, recent}
    assert gang.running


def test_a_stream_of_new_jobs_does_not_keep_an_owner_out(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(a=8)
    cluster.run("b", 4, tier="experiment", duration="6m", since="1m")
    owner = cluster.submit("a", 8)
    cluster.advance("2m")

    for _ in range(10):
        cluster.submit("b", 4, tier="experiment", duration="6m")
        cluster.advance("3m")

    assert owner.starts[0] - owner.job.submitted_at <= 6 * 60


def test_a_victim_that_never_exits_leads_to_a_new_plan(cluster):
    cluster.add_nodes(2, gpus=4)
    lows = [cluster.run("b", 4, tier="experiment", exits=False) for _ in range(2)]

    high = cluster.submit("a", 4, tier="critical")
    [stuck] = cluster.evictions
    [other] = set(lows) - {stuck}
    other.exits = True
    cluster.advance("2m")
    assert cluster.evictions == [stuck]

    cluster.settle()
    assert cluster.evictions == [stuck, other]
    assert high.running
    assert high.nodes != stuck.nodes
    assert other.waiting


def test_a_job_waits_for_a_stopping_one_instead_of_evicting(cluster):
    cluster.add_nodes(2, gpus=8)
    stopping = cluster.run("a", 8, exits=False)
    cluster.cancel(stopping)

    b = cluster.submit("b", 8, tier="experiment")
    c = cluster.submit("c", 8, tier="critical")
    assert b.running
    assert c.reason == reasons.AwaitingRelease((stopping.id,))

    cluster.send(events.RunEnded(stopping.id, interrupted=True))
    assert c.running
    assert cluster.evictions == []
    assert stopping.outcome == "cancelled"


def test_failed_gpus_under_a_running_job_crash_nothing(cluster):
    cluster.add_nodes(1, gpus=8)
    a = cluster.run("a", 8)

    cluster.set_cards("n0", {2, 5})
    b, whole = cluster.submit("b", 6), cluster.submit("c", 8)
    cluster.advance("2h")
    assert b.waiting
    assert whole.reason == reasons.DevicesUnavailable(2000)

    cluster.finish(a)
    assert b.placement[0].devices == (0, 1, 3, 4, 6, 7)


def test_a_nomination_on_a_card_that_fails_is_planned_again(cluster):
    cluster.add_nodes(2, gpus=2)
    cheap, dear = cluster.run("b", 2, tier="experiment"), cluster.run("b", 2)
    critical = cluster.submit("a", 2, tier="critical")

    cluster.set_cards(cheap.nodes[0], {0})
    cluster.advance("1m")

    assert cluster.evictions == [cheap, dear]
    assert critical.running


@pytest.mark.parametrize(
    ("cheap", "dear"),
    [
        ({"checkpoint": "on-notice"}, {"checkpoint": "never"}),
        ({"checkpoint": "10m"}, {"checkpoint": "never"}),
        ({"tier": "experiment"}, {"tier": "standard"}),
        ({"checkpoint": "never"}, {"interactive": True}),
        ({"checkpoint": "never"}, {"requeue": False}),
        ({"tier": "experiment", "checkpoint": "never"}, {"tier": "standard"}),
        ({"tier": "experiment", "requeue": False}, {"tier": "standard"}),
    ],
)
@pytest.mark.parametrize("cheap_first", [True, False])
def test_the_cheapest_victim_goes(cluster, cheap, dear, cheap_first):
    cluster.add_nodes(1, gpus=2)
    order = (cheap, dear) if cheap_first else (dear, cheap)
    jobs = [cluster.run("b", since="1h", **traits) for traits in order]

    cluster.submit("a", tier="critical")

    assert cluster.evictions == [jobs[0 if cheap_first else 1]]


def test_a_reported_checkpoint_makes_a_victim_cheap(cluster):
    cluster.add_nodes(1, gpus=2)
    older, _ = (cluster.run("b", checkpoint="never", since="1h") for _ in range(2))

    cluster.send(events.Saved(older.id, cluster.now))
    cluster.submit("a", tier="critical")

    assert cluster.evictions == [older]


def test_a_job_that_was_preempted_is_spared_the_next_time(cluster):
    cluster.add_nodes(1, gpus=2)
    jobs = [cluster.run("b"), cluster.run("b")]

    for _ in range(2):
        cluster.submit("a", tier="critical", duration="1m")
        cluster.settle()

    assert set(cluster.evictions) == set(jobs)


def test_victims_that_turn_out_not_to_be_needed_are_put_back(cluster):
    cluster.add_nodes(1, gpus=5)
    cluster.run("b", 1)
    large = cluster.run("b", 4, checkpoint="never")

    cluster.submit("a", 4, tier="critical")

    assert cluster.evictions == [large]


def test_one_gang_goes_in_place_of_a_gang_and_a_single_job(cluster):
    cluster.add_nodes(3, gpus=4)
    cluster.run("b", 4)
    gang = cluster.run("b", 4, tasks=2, checkpoint="never")

    cluster.submit("a", 4, tasks=2, tier="critical")

    assert cluster.evictions == [gang]


def test_a_large_preemptor_evicts_no_more_than_it_needs(cluster):
    cluster.add_nodes(12, gpus=4)
    cluster.send(*(events.Submitted(cluster.make("b").job) for _ in range(48)))

    gang = cluster.submit("a", 4, tasks=5, tier="critical")
    cluster.settle()

    assert len(cluster.evictions) == 20
    assert gang.running


@pytest.mark.parametrize("need", [{"cpus": 12}, {"memory": 900}])
def test_cpu_and_memory_are_reclaimed_like_gpus(cluster, need):
    cluster.add_nodes(1, gpus=4, cpus=16, memory=1000)
    hog, _ = cluster.run("b", **need), cluster.run("b", tier="experiment")
    assert cluster.submit("b", **need).reason == reasons.ShortOfCpuOrMemory()

    cluster.submit("a", tier="critical", **need)

    assert cluster.evictions == [hog]


def test_a_preemptor_waits_until_its_wait_pays_for_the_loss(cluster):
    cluster.add_nodes(1, gpus=8)
    low = cluster.run("b", 8, tier="experiment")

    high = cluster.submit("a", 2)
    assert high.reason == reasons.NotYetWorthIt((low.id,), cluster.now + 8 * 60 / 2)
    cluster.advance("239s")
    assert low.running

    cluster.advance("1s")
    assert low.preempted_for == high


def test_a_victim_is_allowed_to_reach_its_next_checkpoint(cluster):
    cluster.add_nodes(1, gpus=4)
    low = cluster.run("b", 4, tier="experiment", checkpoint="30m", since="20m")

    cluster.submit("a", 4)
    cluster.advance("599s")
    assert low.running

    cluster.advance("1s")
    assert cluster.evictions == [low]


def test_not_checkpointing_buys_no_more_than_a_stated_patience(cluster):
    cluster.add_nodes(1, gpus=8).policy(preemption={"patience": "1h"})
    low = cluster.run("b", 8, tier="experiment", checkpoint="never", since="5d")

    cluster.submit("a", 1)
    cluster.advance("59m59s")
    assert low.running

    cluster.advance("1s")
    assert cluster.evictions == [low]


def test_no_back_off_outlasts_a_stated_patience(cluster):
    cluster.add_nodes(1, gpus=8).add_nodes(1, gpus=1).guarantee(b=8)
    cluster.policy(preemption={"patience": "1m"})
    blocker = cluster.run("a", 8, tier="critical")
    job = cluster.submit("b", 8)
    for _ in range(40):
        cluster.submit("x", 1, duration="1m")
        cluster.advance("4m")

    cluster.update(blocker, tier="experiment")
    cluster.advance("2m")

    assert job.running


def test_a_guarantee_that_a_new_policy_gives_gains_little_from_the_wait_before_it(cluster):
    cluster.add_nodes(1, gpus=8)
    old = cluster.run("a", 8, checkpoint="never", since="100h")
    cluster.submit("b", 1, tier="experiment")
    cluster.advance("25h")

    cluster.guarantee(b=1).advance("23h")

    assert not old.notices


@pytest.mark.parametrize(
    ("guarantee", "gpus", "ran", "waits"),
    [
        (8, 8, "2h", 3600),
        (8, 8, "14h", (14 * 3600 + 60) / 8),
        (0, 8, "2h", 3600),
        (0, 8, "6h", (6 * 3600 + 60) / 4),
        (0, 1, "5m", 3600),
        (8, 1, "5d", 86400),
    ],
)
def test_by_default_a_job_waits_longer_for_a_larger_loss(cluster, guarantee, gpus, ran, waits):
    cluster.add_nodes(1, gpus=8).guarantee(a=guarantee)
    low = cluster.run("b", 8, tier="experiment", checkpoint="never", since=ran)

    high = cluster.submit("a", gpus)
    assert high.reason.until == pytest.approx(cluster.now + waits, abs=1)
    cluster.advance(waits - 1)
    assert low.running

    cluster.advance(2)
    assert cluster.evictions == [low]


def test_a_long_wait_as_a_borrower_does_not_count_in_full_for_a_guarantee(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=2)
    own, other = cluster.run("a", 1), cluster.run("b", 3, checkpoint="never")
    cluster.submit("a", 2)
    cluster.advance("20h")

    cluster.finish(own)

    assert other.running


def test_with_borrowers_first_a_job_that_would_not_come_back_goes_last_of_all(cluster):
    cluster.add_nodes(1, gpus=2).policy(preemption={"victim_order": "borrowers-first"})
    _, standard = cluster.run("b", tier="experiment", requeue=False), cluster.run("b")

    cluster.submit("a", tier="critical")

    assert cluster.evictions == [standard]


def test_freed_gpus_are_reserved_for_the_preemptor(cluster):
    cluster.add_nodes(1, gpus=4)
    quick, slow = cluster.run("b", 2), cluster.run("b", 2, checkpoint="never")
    critical = cluster.submit("a", 4, tier="critical")

    cluster.advance("1m")
    small = cluster.submit("c", 1)
    assert quick.waiting
    assert small.waiting
    assert critical.reason == reasons.AwaitingRelease((slow.id,))

    cluster.advance("1m")
    assert critical.running


def test_a_preemptor_takes_gpus_that_come_free_elsewhere(cluster):
    cluster.add_nodes(2, gpus=4)
    other, _ = cluster.run("b", 4, tier="critical"), cluster.run("b", 4, checkpoint="never")
    critical = cluster.submit("a", 4, tier="critical")

    cluster.finish(other)

    assert critical.running


def test_a_higher_rank_takes_over_a_nomination_and_shortens_the_grace(cluster):
    cluster.add_nodes(1, gpus=4).policy(preemption={"patience": 0})
    victim = cluster.run("b", 4, tier="experiment", checkpoint="never", grace="10m")
    standard = cluster.submit("c", 4)
    assert victim.notices[0].deadline == cluster.now + 600

    critical = cluster.submit("a", 4, tier="critical")
    cluster.advance("2m")

    assert critical.running
    assert standard.starts == []
    assert cluster.evictions == [victim]


@pytest.mark.parametrize(("asked", "given"), [(None, 120), ("10s", 10), ("4m", 240), ("1h", 300)])
def test_the_preemptors_tier_caps_the_grace(cluster, asked, given):
    cluster.add_nodes(1, gpus=1).policy(tiers={"critical": {"max_grace": "5m"}})
    victim = cluster.run("b", grace=asked)

    cluster.submit("a", tier="critical")

    assert victim.notices[0].deadline == cluster.now + given


def test_a_victim_that_has_saved_is_stopped_at_once(cluster):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", checkpoint="never")
    cluster.submit("a", tier="critical")

    cluster.send(events.Saved(victim.id, cluster.now, since_notice=True))

    assert cluster.decisions[-1] == decisions.Stop(victim.id, victim.notices[0].reason)


def test_a_victim_keeps_its_age(cluster):
    cluster.add_nodes(1, gpus=1)
    victim, later = cluster.run("b"), cluster.submit("b")

    cluster.submit("a", tier="critical", duration="1m")
    cluster.settle()

    assert victim.running
    assert later.starts == []


@pytest.mark.parametrize("traits", [{"interactive": True}, {"requeue": False}])
def test_some_victims_are_not_queued_again(cluster, traits):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", **traits)

    cluster.submit("a", tier="critical", duration="1m")
    cluster.settle()

    assert victim.outcome == "preempted"


def test_a_victim_that_finishes_in_its_grace_is_done(cluster):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", checkpoint="never")
    critical = cluster.submit("a", tier="critical")

    cluster.finish(victim)

    assert victim.outcome == "finished"
    assert critical.running


def test_a_victim_cancelled_in_its_grace_does_not_come_back(cluster):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", checkpoint="never")
    cluster.submit("a", tier="critical")

    cluster.cancel(victim)
    cluster.settle()

    assert victim.outcome == "cancelled"


def test_a_time_limit_gives_notice_and_ends_the_job(cluster):
    cluster.add_nodes(1, gpus=1)
    job = cluster.run("a", tier="critical", time_limit="1h", since="30m")
    cluster.update(job, time_limit="2h")

    cluster.settle()

    assert job.notices[0].reason == reasons.TimeLimitReached(7200)
    assert job.outcome == "timed-out"
    assert job.ended_at == job.starts[0] + 7200 + 30


def test_in_a_large_cluster_the_one_job_that_comes_back_is_still_found(cluster):
    cluster.add_nodes(101, gpus=8)
    returning = cluster.submit(gpus=8)
    bare = [cluster.make(requeue=False) for _ in range(800)]
    cluster.send(*(events.Submitted(story.job) for story in bare))

    cluster.submit(gpus=8, tier="critical")

    assert cluster.evictions == [returning]


def test_a_borrower_waits_longer_to_hit_a_job_again(cluster):
    cluster.add_nodes(1, gpus=1)
    low = cluster.run("b", tier="experiment")

    waits = []
    for _ in range(3):
        preemptor = cluster.submit("a", duration="1m")
        cluster.advance("30m")
        waits.append(preemptor.starts[0] - preemptor.job.submitted_at - 30)

    assert (waits, len(low.notices)) == ([60, 143, 255], 3)


def test_hits_are_spread_to_a_dearer_job_before_one_takes_them_all(cluster):
    cluster.add_nodes(2, gpus=1)
    cheap, dear = cluster.run("b"), cluster.run("b", return_delay="1h")

    for _ in range(40):
        cluster.submit("a", tier="critical", duration="1m")
        cluster.advance("10m")

    assert 0 < len(dear.notices) < len(cheap.notices), "its loss is 61 times the other's"
