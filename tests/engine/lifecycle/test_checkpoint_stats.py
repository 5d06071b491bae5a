"""What a job has been seen to do counts for more than what it declares."""

import pytest

from giveway._model import events
from giveway._model.checkpoints import NoticeOutcome


@pytest.fixture(params=[0, 1])
def pair(cluster, request):
    """Two jobs that are alike, in either order of age."""
    cluster.add_nodes(1, gpus=2)
    jobs = [cluster.run(since="2h"), cluster.run(since="2h")]
    return jobs[request.param], jobs[1 - request.param]


def victim_of(cluster, **traits):
    cluster.submit("b", tier="critical", **traits)
    [victim] = cluster.evictions
    return victim


def test_the_job_that_saves_faster_gives_way(cluster, pair):
    quick, slow = pair
    cluster.report_saves(quick, took=40)
    cluster.report_saves(slow, took=90)

    assert victim_of(cluster) == quick


@pytest.mark.parametrize("lapse", [NoticeOutcome.UNHANDLED, NoticeOutcome.UNSAVED])
def test_a_job_that_did_not_save_on_notice_is_taken_to_lose_its_work(cluster, pair, lapse):
    honest, other = pair
    cluster.report_saves(honest, took=100, at_notice=NoticeOutcome.SAVED)
    cluster.report_saves(other, took=1, at_notice=lapse)

    assert victim_of(cluster) == honest


def test_a_job_that_reports_nothing_is_taken_at_its_word(cluster, pair):
    silent, slow = pair
    cluster.report_saves(silent, at_notice=NoticeOutcome.UNREPORTED)
    cluster.report_saves(slow, took=40)

    assert victim_of(cluster) == silent


def test_a_save_that_would_not_fit_the_grace_counts_from_the_last_checkpoint(cluster, pair):
    recent, stale = pair
    cluster.report_saves(recent, took=400)
    cluster.report_saves(stale, took=130)
    cluster.send(events.Saved(recent.id, cluster.now - 60))

    assert victim_of(cluster) == recent


@pytest.mark.parametrize(
    ("took", "stated", "tier", "grace"),
    [
        (10, None, "standard", 120),
        (200, None, "standard", 400),
        (500, None, "standard", 600),
        (200, None, "critical", 120),
        (200, 250, "standard", 250),
    ],
)
def test_a_slow_saver_gets_a_longer_grace_within_the_preemptors_cap(
    cluster, took, stated, tier, grace
):
    victim = cluster.add_nodes(1, gpus=1).run(tier="experiment", grace=stated)
    cluster.report_saves(victim, took=took)

    cluster.submit(tier=tier)
    while not victim.notices:
        cluster.advance(cluster.next_moment() - cluster.now)

    assert victim.notices[0].deadline - cluster.now == grace


def test_an_elastic_job_that_does_not_save_is_not_restarted_to_grow(cluster):
    cluster.add_nodes(1, gpus=2)
    other = cluster.run()
    elastic = cluster.run(max_devices=2)
    cluster.report_saves(elastic, at_notice=NoticeOutcome.UNSAVED)

    cluster.finish(other)
    cluster.settle()

    assert not elastic.notices
    cluster.report_saves(elastic, at_notice=NoticeOutcome.SAVED)
    assert len(cluster.settle().jobs[elastic.id].devices) == 2
