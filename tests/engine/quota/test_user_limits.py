"""A user's limits cover their jobs in all teams, and hold up nobody else."""

import pytest

from giveway._model import reasons

NO_PREEMPTION = {"enabled": False, "max_overtake": 600}


@pytest.mark.parametrize(
    ("limits", "text"),
    [
        ({"limit": 2}, "2 of their limit of 2 GPUs"),
        ({"limit": {"h100": 2}}, "2 of their limit of 2 NVIDIA H100 GPUs"),
        ({"cpu_limit": 5}, "4 of their limit of 5 CPUs"),
        ({"memory_limit": "2G"}, "2 GiB of their limit of 2 GiB of memory"),
        ({"job_limit": 2}, "2 of their limit of 2 running jobs"),
    ],
)
def test_a_limit_holds_across_teams_until_a_job_ends(cluster, limits, text):
    cluster.add_nodes(1, gpus=8, model="NVIDIA H100").policy(user_defaults=limits)
    first, _, third = (cluster.submit(team, user="ana", cpus=2, memory=1024) for team in "abc")
    assert (third.reason.kind, third.reason.describe(0)) == (
        "at-user-limit",
        f"user ana uses {text}",
    )

    cluster.finish(first)

    assert third.running


def test_an_exception_changes_only_the_limits_that_it_states(cluster):
    cluster.add_nodes(1, gpus=32)
    cluster.policy(user_defaults={"limit": 2, "job_limit": 3}, users={"ana": {"limit": 16}})

    def running(user):
        return sum(cluster.submit(user=user, gpus=2).running for _ in range(5))

    assert (running("ana"), running("ben")) == (3, 1)


def test_a_job_larger_than_a_limit_can_never_run(cluster):
    cluster.add_nodes(1, gpus=8).policy(users={"ana": {"limit": 2}, "ben": {"job_limit": 0}})

    large, banned = cluster.submit(user="ana", gpus=4), cluster.submit(user="ben")

    assert cluster.engine.why_never(large.job) == large.reason
    assert large.reason.describe(0) == "needs 4 GPUs, and user ana is limited to 2 GPUs"
    assert banned.reason == reasons.LargerThanUserLimit("ben", 0, 1, "jobs")


def test_a_user_at_a_limit_does_not_block_a_teammates_equal_job(cluster):
    cluster.add_nodes(1, gpus=8).policy(users={"ana": {"limit": 1}})
    anas = [cluster.submit(user="ana") for _ in range(3)]

    bens = [cluster.submit(user="ben") for _ in range(7)]

    assert [job.running for job in anas + bens] == [True, False, False] + [True] * 7


def test_nothing_is_kept_for_a_user_at_a_limit_however_long_they_wait(cluster):
    cluster.add_nodes(1, gpus=8).policy(users={"ana": {"limit": 4}}, preemption=NO_PREEMPTION)
    cluster.run(user="ana")
    large = cluster.submit(user="ana", gpus=4)
    cluster.run(user="ben", since="2d")

    assert all(cluster.submit(user="ben").running for _ in range(6))
    assert large.view.starving_at is None


def test_a_reservation_ends_when_its_user_reaches_a_limit(cluster):
    cluster.add_nodes(1, gpus=4).policy(users={"ana": {"job_limit": 1}}, preemption=NO_PREEMPTION)
    cluster.run(user="cem")
    large = cluster.submit(user="ana", gpus=4)
    small = cluster.advance("1h").submit(user="ben")
    assert small.reason == reasons.ReservedForAnother(large.id)

    other = cluster.submit("b", user="ana", gpus=0)
    assert small.running

    cluster.finish(other)
    assert isinstance(large.reason, reasons.Starving)


def test_nothing_is_kept_for_a_gang_that_would_pass_its_users_limit_on_one_model(cluster):
    cluster.add_nodes(1, gpus=4, model="A").add_nodes(1, gpus=4, model="B")
    cluster.policy(users={"ana": {"limit": {"A": 4}}}, preemption=NO_PREEMPTION)
    cluster.run(user="ana", models=["A"])
    cluster.submit(user="ana", gpus=4, tasks=2)

    assert cluster.advance("1h").submit(user="ben").running


def test_a_user_at_a_limit_leaves_being_overdue_to_a_teammate(cluster):
    cluster.add_nodes(1, gpus=4).policy(users={"ana": {"job_limit": 1}}, preemption=NO_PREEMPTION)
    cluster.run(user="cem")
    cluster.submit(user="ana", gpus=4)
    cluster.submit(user="ana", gpus=0)

    bens = cluster.submit(user="ben", gpus=4)
    cluster.advance("1h")

    assert isinstance(bens.reason, reasons.Starving)


def test_nobody_is_preempted_for_a_job_that_its_limit_keeps_out(cluster):
    cluster.add_nodes(1, gpus=2).policy(user_defaults={"job_limit": 1})
    own, victim = cluster.run(user="ana", gpus=0, tier="critical"), cluster.run("b", 2)

    urgent = cluster.submit(user="ana", tier="critical")
    cluster.settle()
    assert (cluster.evictions, urgent.reason.kind) == ([], "at-user-limit")

    cluster.finish(own)
    assert victim.preempted_for is urgent


def test_a_job_that_backs_off_is_woken_when_its_limit_has_room(cluster):
    cluster.add_nodes(1, gpus=2).policy(user_defaults={"job_limit": 1})
    own, victim = cluster.run(user="ana", gpus=0), cluster.run("b", 2, tier="experiment")
    job = cluster.submit(user="ana")
    cluster.advance("2h").submit("c", 0)

    cluster.advance(1).finish(own)

    assert victim.preempted_for is job


def test_a_users_higher_tier_takes_the_room_of_their_own_lower_one(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"job_limit": 1})
    cluster.run(user="ben", tier="experiment")
    own = cluster.run(user="ana", tier="experiment", checkpoint="30m")

    job = cluster.submit(user="ana")
    cluster.settle()

    assert (cluster.evictions, job.running) == ([own], True)


def test_a_users_jobs_without_gpus_do_not_preempt_each_other_after_a_day(cluster):
    cluster.add_nodes(1, gpus=1).policy(user_defaults={"job_limit": 1}).run("b")

    cluster.submit(gpus=0, array=2, duration="3d")
    cluster.settle()

    assert cluster.evictions == []


def test_a_sweeps_tasks_count_one_by_one_and_a_gated_job_not_at_all(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"job_limit": 3})
    cluster.submit(begin="1d")

    sweep = cluster.submit(array=100)

    assert sum(task.running for task in sweep.tasks) == 3


def test_an_elastic_job_is_one_job_and_grows_only_to_the_limit(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"limit": 3, "job_limit": 1})

    assert len(cluster.submit(max_devices=8).devices) == 3


def test_a_job_does_not_grow_if_a_lowered_limit_would_keep_it_from_restarting(cluster):
    cluster.add_nodes(1, gpus=3).run()
    other, elastic = cluster.run("b"), cluster.run(max_devices=2)

    cluster.policy(user_defaults={"job_limit": 1}).finish(other)
    cluster.settle()

    assert elastic.notices == []


def test_a_process_outside_counts_by_its_gpus_but_is_no_job(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"limit": 3, "job_limit": 2})
    cluster.external("a", "n0", [0])

    assert [cluster.submit().running for _ in range(3)] == [True, True, False]


def test_the_rest_of_a_running_gang_is_not_another_job(cluster):
    cluster.add_nodes(2, gpus=4).policy(user_defaults={"job_limit": 1}).run()

    assert cluster.submit(completes_gang=True).running


def test_raising_a_limit_starts_jobs_and_lowering_it_stops_none(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"limit": 1})
    jobs = [cluster.submit() for _ in range(4)]

    cluster.policy(user_defaults={"limit": 3})
    cluster.policy(user_defaults={"limit": 1})
    cluster.settle()

    assert [job.running for job in jobs] == [True, True, True, False]
    assert jobs[3].reason == reasons.AtUserLimit("a", 1000, 3000)
