"""What the rules promise over days, in the stories that once broke it and in random ones.

Set GIVEWAY_TEST_PROMISES to the number of random stories of each kind, to search further.
"""

import os
import random

import pytest

from giveway._model import events
from tests.engine.harness import Cluster

HOUR = 3600
DAY = 24 * HOUR
GRACE = 120
SEEDS = range(int(os.environ.get("GIVEWAY_TEST_PROMISES", "12")))
HABITS = ["never", "never", "on-notice", "30m"]


@pytest.fixture
def cluster():
    """These stories are long, so no auditor checks each step of them."""
    return Cluster(lambda engine: engine)


def gang(gpus, per_node):
    return {"gpus": min(gpus, per_node), "tasks": max(1, gpus // per_node)}


def gpu_time(cluster, team):
    jobs = [each for each in cluster.jobs.values() if each.job.team == team]
    return sum(
        each.job.request.gpus
        * (each.seconds_run + (cluster.now - each.starts[-1] if each.placement else 0))
        for each in jobs
    )


def shares_of(cluster, teams):
    times = [gpu_time(cluster, team) for team in teams]
    return [time / sum(times) for time in times]


# Teams with backlogs get GPU time by their weights, whatever sizes they submit.


@pytest.mark.parametrize("first", ["a", "b"])
def test_larger_jobs_get_a_team_no_more_than_its_share(cluster, first):
    cluster.add_nodes(1, gpus=2)
    for team in sorted("ab", key=lambda team: team != first):
        for _ in range(100):
            cluster.submit(team, 1 if team == "a" else 2, checkpoint="never", duration="1h")

    cluster.advance("2d")

    assert shares_of(cluster, "ab") == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize(
    ("habits", "hours"),
    [(HABITS, [0.5, 1, 3]), (["on-notice", "30m"], [10, 24, 120])],
    ids=["short", "long"],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_backlogs_of_any_sizes_share_by_weight(cluster, seed, habits, hours):
    chance = random.Random(seed)
    nodes, per_node = chance.choice([(1, 2), (1, 4), (1, 8), (2, 4), (2, 8), (4, 4)])
    fleet = nodes * per_node
    weights = {team: chance.choice([1, 1, 2, 3]) for team in chance.choice(["ab", "ab", "abc"])}
    cluster.add_nodes(nodes, gpus=per_node)
    backlog = []
    for team, weight in weights.items():
        cluster.team(team, weight=weight)
        sizes = chance.sample([size for size in (1, 2, 4, 8, 16) if size <= fleet], 2)
        sizes = sizes[: chance.randint(1, 2)]
        habit = chance.choice(habits)
        typical = chance.choice(hours) * HOUR
        work = 0
        while work < 2 * (DAY + typical) * fleet:
            size = chance.choice(sizes)
            duration = round(typical * chance.uniform(0.5, 1.5))
            work += size * duration
            shape = gang(size, per_node)
            backlog.append(cluster.make(team, checkpoint=habit, duration=duration, **shape))
    chance.shuffle(backlog)

    cluster.send(*(events.Submitted(each.job) for each in backlog))
    cluster.advance("2d")

    fair = [weight / sum(weights.values()) for weight in weights.values()]
    assert shares_of(cluster, weights) == pytest.approx(fair, abs=0.1)


@pytest.mark.parametrize(
    ("gpus", "habit", "weight"), [(8, "never", 1), (32, "on-notice", 1), (32, "on-notice", 3)]
)
def test_large_jobs_that_run_for_days_get_no_more_than_their_share(cluster, gpus, habit, weight):
    cluster.add_nodes(4, gpus=8).team("b", weight=weight)
    for _ in range(8):
        cluster.submit("a", checkpoint=habit, duration="5d", **gang(gpus, 8))
    cluster.advance("1m")
    for _ in range(500):
        cluster.submit("b", checkpoint=habit, duration="3h")

    cluster.advance("2d")

    assert shares_of(cluster, "ab")[0] == pytest.approx(1 / (1 + weight), abs=0.1)


@pytest.mark.parametrize("weights", [(1, 1), (1, 9), (1, 1, 1), (3, 2, 1)])
def test_backlogs_of_jobs_that_fill_the_fleet_for_days_take_turns(cluster, weights):
    teams = "abc"[: len(weights)]
    cluster.add_nodes(1, gpus=8)
    for team, weight in zip(teams, weights, strict=True):
        cluster.team(team, weight=weight)
        for _ in range(2):
            cluster.submit(team, 8, checkpoint="on-notice")

    cluster.advance("2d")

    fair = [weight / sum(weights) for weight in weights]
    assert shares_of(cluster, teams) == pytest.approx(fair, abs=0.1)
    assert len(cluster.settle().evictions) < 100


@pytest.mark.parametrize("seed", SEEDS)
def test_teams_with_deep_backlogs_throw_little_of_each_others_work_away(cluster, seed):
    chance = random.Random(seed)
    cluster.add_nodes(1, gpus=8)
    teams = "abcde"[: chance.choice([2, 3, 5])]
    jobs = [
        cluster.submit(
            chance.choice(teams),
            chance.choice([1, 1, 2, 4, 8]),
            checkpoint=chance.choice(["never", "on-notice"]),
            duration=chance.randint(1, 10) * HOUR,
        )
        for _ in range(60)
    ]
    work = sum(job.job.request.gpus * job.work_left for job in jobs)

    cluster.settle(most_steps=10_000)

    assert sum(gpu_time(cluster, team) for team in teams) <= 1.2 * work


def test_a_stream_of_short_gangs_cannot_live_on_head_starts(cluster):
    cluster.add_nodes(2, gpus=4)
    for _ in range(8):
        cluster.submit("a")
    for _ in range(300):
        cluster.submit("b", 4, tasks=2, duration="14m")

    cluster.advance("2d")

    assert shares_of(cluster, "ab")[1] <= 0.6


# Nothing that a job declares lifts it over a higher tier, or keeps an equal team out.

DECLARATIONS = [
    {"checkpoint": "never"},
    {"checkpoint": "never", "requeue": False},
    {"checkpoint": "on-notice", "interactive": True},
    {"checkpoint": "never", "time_limit": "40d"},
    {"checkpoint": "20d"},
    {"checkpoint": "never", "grace": "1h"},
]


@pytest.mark.parametrize("seed", SEEDS)
def test_an_experiment_gives_way_before_a_standard_job(cluster, seed):
    chance = random.Random(seed)
    cluster.add_nodes(2, gpus=2).guarantee(owner=1)
    declared = [chance.choice(DECLARATIONS) for _ in range(chance.randint(1, 3))]
    jobs = [{"tier": "experiment", **each} for each in declared]
    jobs += [{"checkpoint": chance.choice(HABITS)} for _ in range(4 - len(jobs))]
    chance.shuffle(jobs)
    for traits in jobs:
        cluster.run("b", since=chance.choice(["10m", "5h", "3d"]), **traits)

    claimant = cluster.submit("owner", tier=chance.choice(["critical", "standard"]))
    cluster.advance(DAY + 5 * GRACE)

    assert claimant.running
    assert [victim.job.tier for victim in cluster.evictions] == ["experiment"]


@pytest.mark.parametrize("tier", ["standard", "experiment"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_team_that_holds_everything_keeps_nobody_out_for_over_a_day(cluster, seed, tier):
    chance = random.Random(seed)
    cluster.add_nodes(2, gpus=4)
    size = chance.choice([1, 2, 4, 8])
    declared = chance.choice(DECLARATIONS)
    for _ in range(8 // size + chance.choice([0, 5])):
        cluster.submit("hog", tier=tier, duration="30d", **gang(size, 4), **declared)
    cluster.advance(chance.choice(["10m", "10h", "9d"]))

    shape = gang(chance.choice([1, 2, 4, 8]), 4)
    job = cluster.submit("me", checkpoint=chance.choice(HABITS), duration="10m", **shape)
    cluster.advance(DAY + 5 * GRACE)

    assert job.starts


@pytest.mark.parametrize("rules", [{"enabled": False}, {"victims": "saving-or-lower-tier"}])
def test_a_large_job_is_not_overtaken_by_jobs_that_it_could_not_stop(cluster, rules):
    cluster.add_nodes(1, gpus=8).policy(preemption=rules)
    for _ in range(24):
        cluster.submit("hog", checkpoint="never", duration="20h")
        cluster.advance("5m")
    job = cluster.submit("me", 8)

    cluster.advance("20h")

    assert job.starts


def test_the_day_is_counted_through_changes_of_policy(cluster):
    cluster.add_nodes(1, gpus=8).run("hog", 8, checkpoint="never")
    job = cluster.submit("me", 8)

    cluster.advance("20h").team("other", weight=2).advance(4 * HOUR + 5 * GRACE)

    assert job.starts


# GPUs that are reserved for a large job are lent meanwhile.


@pytest.mark.parametrize("seed", SEEDS)
def test_no_gpu_idles_for_hours_beside_a_job_that_fits(cluster, seed):
    chance = random.Random(seed)
    cluster.add_nodes(4, gpus=4)
    old = chance.choice(["a", "b"])
    cluster.run(old, duration="30d", **chance.choice(DECLARATIONS[:4]), since="20d")
    large = [cluster.submit(team, 4, tasks=4, duration="1h") for team in chance.choice(["b", "bd"])]

    small = []
    for _ in range(30):
        traits = {"checkpoint": chance.choice(HABITS), "duration": chance.choice(["1m", "2h"])}
        small.append(cluster.submit(chance.choice("abc"), **traits))
        cluster.advance(chance.randint(1, 2 * HOUR))
    cluster.advance("4h")

    # Beside the hour for which GPUs are held, the large jobs themselves may run.
    longest = HOUR + sum(job.seconds_run + GRACE for job in large)
    assert max(job.starts[0] - job.job.submitted_at for job in small) <= longest + GRACE


# Small claimants cannot make a job redo its work without end.


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stream_of_short_jobs_lets_a_long_one_finish(cluster, seed):
    chance = random.Random(seed)
    cluster.add_nodes(1, gpus=8).guarantee(a=chance.choice([0, 8]))
    duration = chance.choice([3, 10, 30, 70]) * HOUR
    # Checkpoints that are further apart than the claimants save nothing.
    habit = chance.choice(["never", "4d"])
    tier = chance.choice(["experiment", "standard"])
    long = cluster.run("b", 8, tier=tier, checkpoint=habit, duration=duration)

    gpus = chance.choice([1, 2, 8])
    gap = chance.choice([20 * 60, 2 * HOUR])
    while long.outcome is None and long.seconds_run <= 6 * duration:
        cluster.submit("a", gpus, duration="1m")
        cluster.advance(gap)

    assert long.outcome == "finished"
    assert long.seconds_run <= 6 * duration
