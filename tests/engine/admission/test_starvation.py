"""Small jobs may overtake a large one, but only until it is starving."""

import pytest

from giveway._model import reasons
from giveway._model.reasons import PreemptionReason


def keep_arriving(cluster, span_hours, team, **traits):
    jobs = []
    for _ in range(span_hours * 6):
        jobs.append(cluster.submit(team, 1, duration="25m", **traits))
        cluster.advance("10m")
    return jobs


@pytest.mark.parametrize("checkpoint", ["on-notice", "never"])
@pytest.mark.parametrize(
    ("small_team", "guarantee"), [("a", 0), ("a", 2), ("a", 3), ("a", 4), ("b", 0)]
)
def test_a_large_job_starts_soon_after_max_overtake(cluster, small_team, guarantee, checkpoint):
    cluster.add_nodes(1, gpus=4).guarantee(a=guarantee)
    keep_arriving(cluster, 1, small_team, checkpoint=checkpoint)
    big = cluster.submit("a", 4, duration="1h")

    small = keep_arriving(cluster, 9, small_team, checkpoint=checkpoint)

    assert small[0].starts == [small[0].job.submitted_at], "small jobs fill gaps"
    assert big.starts[0] - big.job.submitted_at <= 6.5 * 3600
    assert big.outcome == "finished"
    assert big.notices == []


def test_an_overdue_job_that_cannot_come_to_fit_holds_nothing(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(service=1)
    service = cluster.run("service", 1)
    big = cluster.submit("a", 8)

    small = keep_arriving(cluster, 8, "a")

    assert all(job.starts == [job.job.submitted_at] for job in small)
    assert big.reason == reasons.StarvingBlocked((service.id,))


@pytest.fixture
def overdue(cluster):
    """A large job is overdue, and waits for an equal that was there before it."""
    cluster.add_nodes(1, gpus=4)
    earlier = cluster.run("b", 1, time_limit="10h", preemptible=False, since=0)
    big = cluster.submit("a", 4)
    overtaker = cluster.run("c", 1, since="6h")
    return big, earlier, overtaker


def test_gpus_are_reserved_and_nobody_is_evicted_until_it_can_be_placed(cluster, overdue):
    big, earlier, overtaker = overdue
    assert big.reason == reasons.Starving((earlier.id,))
    for team in "ac":
        assert cluster.submit(team, 1, checkpoint="never").reason == reasons.ReservedForAnother(
            big.id
        )
    assert overtaker.running

    cluster.finish(earlier)
    cluster.advance("30s")

    assert overtaker.cause is PreemptionReason.STARVATION
    assert big.running


def test_reserved_gpus_are_lent_to_work_that_will_be_gone_in_time(cluster, overdue):
    assert cluster.submit("c", 1, checkpoint="never", time_limit="5h").waiting
    assert cluster.submit("c", 1, checkpoint="never", time_limit="3h").running


def test_reserved_gpus_are_lent_at_once_to_a_job_that_saves_and_later_to_any(cluster, overdue):
    big, earlier, _ = overdue
    saver, other = cluster.submit("c", 1), cluster.submit("c", 1, checkpoint="never")
    assert saver.running
    cluster.advance("59m")
    assert other.waiting
    cluster.advance("1m")
    assert other.running
    cluster.advance("2h")

    cluster.finish(earlier)
    cluster.advance("2m")

    assert big.running


@pytest.mark.parametrize(
    "rules",
    [{"enabled": False}, {"victims": "saving-or-lower-tier"}, {"overdue": "before-fair-share"}],
)
def test_gpus_that_could_not_be_taken_back_are_not_lent(cluster, overdue, rules):
    cluster.policy(preemption=rules)

    kept_out = cluster.submit("c", 1, checkpoint="never")
    cluster.advance("2h")

    assert kept_out.reason == reasons.ReservedForAnother(overdue[0].id)


def test_nothing_is_reserved_against_a_team_that_has_had_no_more(cluster, overdue):
    assert cluster.submit("d", 1, checkpoint="never").running


def test_before_fair_share_an_overdue_job_holds_back_everyone(cluster, overdue):
    cluster.policy(preemption={"overdue": "before-fair-share"})

    assert cluster.submit("d", 1).reason == reasons.ReservedForAnother(overdue[0].id)
    assert cluster.submit("a", 1).reason == reasons.HeldBack(overdue[0].id)


def test_the_rest_of_a_running_gang_is_not_held_back(cluster, overdue):
    assert cluster.submit("a", 1, checkpoint="never", completes_gang=True).running


def test_an_overdue_job_takes_the_gpus_of_a_team_that_has_had_more(cluster):
    cluster.add_nodes(2, gpus=4).policy(preemption={"head_start": 0})
    old = cluster.run("b", 1, since=0)
    big = cluster.submit("a", 4, tasks=2, checkpoint="never")
    cluster.submit("c", 1, duration="1m")

    cluster.advance("6h1m")

    assert old.cause is PreemptionReason.STARVATION
    assert big.running


def test_nothing_is_reserved_against_a_higher_rank(cluster, overdue):
    cluster.guarantee(owner=1)

    assert cluster.submit("owner", 1, tier="experiment", checkpoint="never").running


def test_cancelling_an_overdue_job_releases_what_was_reserved(cluster, overdue):
    kept_out, held_back = (cluster.submit(team, 1, checkpoint="never") for team in "ca")
    assert kept_out.waiting

    cluster.cancel(overdue[0])

    assert kept_out.running
    assert held_back.running


def test_fair_share_does_not_undo_an_overdue_start(cluster):
    cluster.add_nodes(1, gpus=4).team("b", weight=100)
    keep_arriving(cluster, 1, "b")
    big = cluster.submit("a", 4)
    keep_arriving(cluster, 8, "b")

    assert len(big.starts) == 1
    assert big.running


def test_small_jobs_do_not_keep_a_large_one_behind_its_teams_limit(cluster):
    cluster.add_nodes(2, gpus=4).team("a", limit=4)
    keep_arriving(cluster, 1, "a")
    big = cluster.submit("a", 4, duration="1h")

    keep_arriving(cluster, 7, "a")

    assert big.starts[0] - big.job.submitted_at <= 6.5 * 3600


def test_jobs_on_another_model_neither_overtake_nor_are_held_back(cluster):
    cluster.add_nodes(1, gpus=4, model="H100").add_nodes(1, gpus=4, model="T4")
    cluster.run("b", 1, models=["H100"])
    big = cluster.submit("a", 4, models=["H100"])

    small = keep_arriving(cluster, 8, "a", models=["T4"])

    assert big.view.starving_at is None
    assert all(job.starts == [job.job.submitted_at] for job in small)


def test_two_overdue_jobs_do_not_deadlock(cluster):
    cluster.add_nodes(3, gpus=2)
    for _ in range(3):
        cluster.submit("c", 1, duration="8h")
    gangs = [cluster.submit(team, 2, tasks=3, duration="1h") for team in "ab"]

    keep_arriving(cluster, 11, "c")

    assert [gang.outcome for gang in gangs] == ["finished", "finished"]


def test_large_jobs_that_were_passed_over_together_go_one_after_another(cluster):
    cluster.add_nodes(1, gpus=4)
    keep_arriving(cluster, 1, "a")
    large = [cluster.submit("a", 4, duration="1m") for _ in range(3)]

    keep_arriving(cluster, 7, "a")

    assert [job.outcome for job in large] == ["finished"] * 3


def test_the_room_reserved_is_that_which_time_limits_free_first(cluster):
    cluster.add_nodes(3, gpus=4)
    limits = [None, "9h", "20h"]
    earlier = [
        cluster.run("a", 3, time_limit=limit, checkpoint="never", since=0) for limit in limits
    ]
    big = cluster.submit("a", 4)
    cluster.run("a", 1, duration="1m", since="6h")
    assert big.reason == reasons.Starving((earlier[1].id,))

    short = [cluster.submit("a", 1, time_limit="2h") for _ in range(3)]
    cluster.advance("3h3m")

    assert all(job.starts == [job.job.submitted_at] for job in short)
    assert big.starts == [big.job.submitted_at + 9 * 3600 + 120]


def test_an_older_job_that_returns_does_not_keep_an_overtaken_one_from_being_overdue(cluster):
    cluster.add_nodes(1, gpus=4)
    older = cluster.run("a", 4)
    cluster.add_nodes(1, gpus=2)
    passed = cluster.submit("a", 4, duration="1m")
    keep_arriving(cluster, 5, "a")
    cluster.submit("b", 3, tier="critical", duration="20m")

    keep_arriving(cluster, 2, "a")

    assert older.notices
    assert passed.outcome == "finished"
