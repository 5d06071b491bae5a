"""A policy can turn preemption off, spare the jobs that cannot save, and skip an unused grace."""

import pytest

from giveway._model import events, reasons
from giveway._model.checkpoints import NoticeOutcome
from tests.engine.harness import Cluster
from tests.engine.random_stories import play

OFF = {"enabled": False}
SPARING = {"victims": "saving-or-lower-tier"}


@pytest.mark.parametrize(
    ("holder", "claimant"),
    [
        ({"team": "b", "tier": "experiment"}, {"team": "b", "tier": "critical"}),
        ({"team": "b", "tier": "experiment"}, {"team": "b"}),
        ({"team": "b"}, {"team": "a"}),
        ({"team": "b"}, {"team": "c"}),
    ],
    ids=["protected", "tier", "guarantee", "fair share"],
)
def test_with_preemption_off_a_job_waits_until_it_is_turned_on(cluster, holder, claimant):
    cluster.add_nodes(1, gpus=2).guarantee(a=1).policy(preemption=OFF)
    holders = [cluster.run(**holder) for _ in range(2)]

    waiting = cluster.submit(**claimant)
    cluster.advance("30d")

    assert not any(job.notices for job in holders)
    assert waiting.reason.describe(cluster.now) == (
        "it needs 1 GPU, and all are busy; "
        "preemption is turned off in the policy, so it waits for jobs to end"
    )

    cluster.policy(preemption={}).advance("1h")
    assert waiting.running


def test_with_preemption_off_the_higher_tier_still_starts_first(cluster):
    cluster.add_nodes(1, gpus=1).policy(preemption=OFF)
    holder = cluster.run(tier="experiment")
    earlier = cluster.submit(tier="experiment")
    later = cluster.submit(tier="critical")

    cluster.finish(holder)

    assert later.running
    assert earlier.waiting


@pytest.mark.parametrize("enabled", [True, False])
def test_a_job_is_moved_only_with_preemption_on(cluster, enabled):
    cluster.add_nodes(2, gpus=2).policy(preemption={"enabled": enabled})
    jobs = [cluster.run() for _ in range(4)]
    for job in {job.nodes[0]: job for job in jobs}.values():
        cluster.finish(job)

    wide = cluster.submit(gpus=2)
    cluster.advance("1h")

    assert wide.running == enabled
    assert bool(cluster.evictions) == enabled


def test_with_preemption_off_a_large_job_is_not_overtaken_for_ever(cluster):
    cluster.add_nodes(1, gpus=2).policy(preemption=OFF)
    cluster.run(duration="2h")
    large = cluster.submit("b", 2)

    for _ in range(24):
        cluster.submit(duration="2h")
        cluster.advance("1h")

    assert large.starts
    assert not cluster.evictions


def test_with_preemption_off_an_elastic_job_still_gives_back_its_spare_gpus(cluster):
    cluster.add_nodes(1, gpus=4).policy(preemption=OFF)
    elastic = cluster.run("a", 1, max_devices=4)
    assert len(elastic.devices) == 4

    other = cluster.submit("b", 3)
    last = cluster.submit("c", 1, tier="critical")
    cluster.advance("1h")

    assert elastic.running
    assert len(elastic.devices) < 4
    assert [other.running, last.running].count(True) == 1


@pytest.mark.parametrize(
    ("traits", "stats", "is_stopped"),
    [
        ({"checkpoint": "on-notice"}, {}, True),
        ({"checkpoint": "30m"}, {}, True),
        ({"checkpoint": "never", "tier": "experiment"}, {}, True),
        ({"checkpoint": "never"}, {}, False),
        ({"checkpoint": "on-notice", "requeue": False}, {}, False),
        ({"checkpoint": "30m", "interactive": True}, {}, False),
        ({"checkpoint": "on-notice"}, {"took": 3600}, False),
        ({"checkpoint": "on-notice"}, {"at_notice": NoticeOutcome.UNSAVED}, False),
    ],
)
def test_only_a_job_that_can_save_or_is_of_a_lower_tier_is_stopped(
    cluster, traits, stats, is_stopped
):
    cluster.add_nodes(1, gpus=1).guarantee(a=1).policy(preemption=SPARING)
    borrower = cluster.run("b", **traits)
    cluster.report_saves(borrower, **stats)

    owner = cluster.submit("a")
    cluster.advance("30d")

    assert owner.running == is_stopped
    if not is_stopped:
        assert owner.reason.describe(cluster.now) == (
            f"it needs 1 GPU, and all are busy; job {borrower.id} cannot save, "
            "and the policy stops such a job only for a higher tier"
        )


def test_a_spared_job_is_preempted_once_it_shows_that_it_saves_in_time(cluster):
    cluster.add_nodes(1, gpus=1).guarantee(a=1).policy(preemption=SPARING)
    borrower = cluster.run("b")
    cluster.report_saves(borrower, took=3600)
    owner = cluster.submit("a")
    cluster.advance("1d")

    cluster.report_saves(borrower, took=5)
    cluster.advance("5m")

    assert owner.running


def test_the_policy_is_not_blamed_for_a_job_that_the_order_spares_anyway(cluster):
    cluster.add_nodes(1, gpus=1).guarantee(a=1).policy(preemption=SPARING)
    cluster.run("a", checkpoint="never")

    assert isinstance(cluster.submit("b").reason, reasons.InsufficientGpus)


@pytest.mark.parametrize(
    ("skips", "traits", "stats", "is_stopped"),
    [
        (True, {}, {}, True),
        (False, {}, {}, False),
        (True, {"checkpoint": "on-notice"}, {}, False),
        (True, {"checkpoint": "30m"}, {}, False),
        (True, {"interactive": True}, {}, False),
        (True, {"grace": "1m"}, {}, False),
        (True, {}, {"at": 1.0}, False),
    ],
)
def test_a_grace_is_skipped_only_if_the_victim_cannot_use_it(
    cluster, skips, traits, stats, is_stopped
):
    cluster.add_nodes(1, gpus=1).policy(preemption={"skip_unused_grace": skips})
    victim = cluster.run(**{"checkpoint": "never", **traits})
    cluster.report_saves(victim, **stats)
    claimant = cluster.submit(tier="critical")

    cluster.send(events.NoticeUnwatched(victim.id))
    cluster.advance(1)

    assert claimant.running == is_stopped


def test_the_grace_after_a_time_limit_is_not_skipped(cluster):
    cluster.add_nodes(1, gpus=1).policy(preemption={"skip_unused_grace": True})
    job = cluster.run(checkpoint="never", time_limit="10m")

    cluster.send(events.NoticeUnwatched(job.id))
    cluster.advance(1)

    assert job.notices
    assert job.outcome is None


@pytest.mark.parametrize("rules", [OFF, SPARING], ids=["off", "sparing"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_no_random_story_stops_a_job_that_is_spared(rules, seed):
    cluster = Cluster()

    play(cluster, seed, **rules)  # Its auditor checks each notice against the policy.

    assert cluster.decisions
