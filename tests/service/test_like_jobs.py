"""Where no time limit tells, like jobs say how much longer a job is likely to wait."""

import random

import pytest

from giveway._service.start_estimates.like_jobs import FEWEST_LIKE_JOBS, LikeJobs
from giveway._store.ledger.rows import Wait

MINUTE = 60


def wait(minutes=0, gpus=1, team="a", tier="standard"):
    return Wait(team, tier, round(gpus * 1000), minutes * MINUTE)


def one_to(most, **traits):
    return [wait(minutes, **traits) for minutes in range(1, most + 1)]


def test_it_says_what_it_rests_on():
    like_jobs = LikeJobs(one_to(50), [])

    assert like_jobs.range_for(wait()) == {
        "within": 41 * MINUTE,
        "jobs": 50,
        "text": "Of 50 recent jobs of its team, tier and size that had to wait, "
        "8 in 10 started within 41m.",
    }
    assert like_jobs.range_for(wait(20))["text"] == (
        "Of 30 recent jobs of its team, tier and size that had to wait as long, "
        "8 in 10 started within another 25m."
    )


def test_too_few_say_nothing():
    assert LikeJobs(one_to(FEWEST_LIKE_JOBS - 1), []).range_for(wait()) is None
    assert LikeJobs(one_to(FEWEST_LIKE_JOBS), []).range_for(wait())
    assert LikeJobs(one_to(50), []).range_for(wait(40)) is None


@pytest.mark.parametrize(
    ("others", "likeness"),
    [
        ({"gpus": 3}, "of its team, tier and size that"),
        ({"gpus": 4, "team": "b"}, "of its tier and size that"),
        ({"gpus": 5}, "of its tier that"),
        ({"gpus": 0.5}, "of its tier that"),
        ({"gpus": 0}, None),
        ({"gpus": 4, "tier": "critical"}, None),
    ],
)
def test_the_circle_widens_and_says_so(others, likeness):
    found = LikeJobs(one_to(30, **others), []).range_for(wait(gpus=4))

    assert (likeness in found["text"]) if likeness else found is None


def test_jobs_that_still_wait_lengthen_the_range_or_take_it_away():
    def within(still_waiting):
        found = LikeJobs(one_to(50) + one_to(50, team="b"), still_waiting).range_for(wait())
        return found and found["within"] / MINUTE

    assert within([wait(0)] * 100) == 41
    assert within([wait(90)] * 5) == 45
    assert within([wait(90)] * 15) is None


def test_it_finds_the_true_range_though_the_longest_waits_have_not_ended():
    draw = random.Random(1)
    pairs = [(draw.uniform(0, 50), draw.uniform(0, 60)) for _ in range(20_000)]
    ended = [wait(needs) for needs, age in pairs if needs <= age]
    going_on = [wait(age) for needs, age in pairs if needs > age]

    assert LikeJobs(ended, going_on).range_for(wait())["within"] / MINUTE in (40, 41)
    assert LikeJobs(ended, []).range_for(wait())["within"] / MINUTE < 35
