"""A team's limits on CPUs and memory hold as its limit on GPUs does."""

import pytest

from giveway._model import reasons
from giveway._service.reports import team_reports

GIB = 1024


@pytest.mark.parametrize(
    ("rules", "asks", "text"),
    [
        ({"cpu_limit": 10}, {"cpus": 4}, "team dept uses 8 of its limit of 10 CPUs"),
        (
            {"memory_limit": "10G"},
            {"memory": 4 * GIB},
            "team dept uses 8 GiB of its limit of 10 GiB of memory",
        ),
    ],
)
def test_a_parents_limit_covers_its_children_together(cluster, rules, asks, text):
    cluster.add_nodes(1, gpus=8).team("dept", **rules)
    cluster.team("x", parent="dept").team("y", parent="dept")
    first, _ = cluster.run("x", **asks), cluster.run("y", 0, **asks)

    third = cluster.submit("y", **asks)
    assert (third.reason.kind, third.reason.describe(0)) == ("at-limit", text)
    assert cluster.submit("other", **asks).running

    cluster.finish(first)
    assert third.running


def test_all_of_a_gangs_tasks_count(cluster):
    cluster.add_nodes(3, gpus=2).team("a", cpu_limit=10)

    gang = cluster.submit(tasks=3, cpus=4)

    assert gang.reason.describe(0) == "needs 12 CPUs, and team a is limited to 10 CPUs"
    assert cluster.engine.why_never(gang.job) == gang.reason


def test_a_job_preempts_as_soon_as_its_limit_has_room(cluster):
    cluster.add_nodes(1, gpus=2).team("a", cpu_limit=4)
    victim, blocker = cluster.run("b", 2, tier="experiment"), cluster.run("a", 0, cpus=4)
    job = cluster.submit("a", cpus=1)
    cluster.advance("2h").submit("c", 0)
    cluster.advance(1)
    assert cluster.evictions == []

    cluster.finish(blocker)

    assert victim.preempted_for is job


def test_a_team_at_its_limit_makes_room_among_its_own_lower_tiers(cluster):
    cluster.add_nodes(1, gpus=8).team("a", cpu_limit=8)
    cluster.run("b", cpus=8, tier="experiment")
    cluster.run("a", cpus=1, tier="experiment")
    large = cluster.run("a", 0, cpus=7, tier="experiment")

    urgent = cluster.submit("a", cpus=4, tier="critical")
    assert urgent.reason == reasons.AwaitingRelease((large.id,))
    cluster.settle()

    assert (cluster.evictions, urgent.running) == ([large], True)


def test_an_elastic_job_grows_without_counting_its_cpus_again(cluster):
    cluster.add_nodes(1, gpus=4).team("a", cpu_limit=4)

    assert len(cluster.submit(cpus=4, max_devices=4).devices) == 4


def test_a_new_job_has_to_state_what_is_limited(cluster):
    cluster.add_nodes(1, gpus=4).team("dept", cpu_limit=8, memory_limit="8G")
    cluster.team("a", parent="dept")

    def why_never(team, **asks):
        reason = cluster.engine.why_never(cluster.make(team, **asks).job)
        return reason and reason.describe(0)

    assert why_never("a") == "does not state its CPUs and memory, on which team dept has a limit"
    assert why_never("a", cpus=1) == "does not state its memory, on which team dept has a limit"
    assert (why_never("a", cpus=1, memory=1), why_never("b")) == (None, None)


def test_a_new_limit_stops_no_job_and_strands_none_that_stated_nothing(cluster):
    cluster.add_nodes(1, gpus=1)
    running, waiting = cluster.run(cpus=8, duration="1h"), cluster.submit()

    cluster.team("a", cpu_limit=4)
    cluster.settle()

    assert (running.outcome, waiting.running) == ("finished", True)


def test_the_status_has_what_each_subtree_holds(cluster):
    cluster.add_nodes(1, gpus=2).team("dept", cpu_limit=7.5).team("a", parent="dept")
    cluster.run("a", cpus=2, memory=GIB)
    cluster.run("dept", cpus=3, memory=GIB)
    cluster.submit("a", cpus=1, memory=GIB)

    keys = ("name", "cpus", "cpu_limit", "memory_mib", "memory_limit_mib")
    assert [[team[key] for key in keys] for team in team_reports(cluster.engine)] == [
        ["dept", 5, 7.5, 2 * GIB, None],
        ["a", 2, None, GIB, None],
    ]


def test_an_autoscaler_is_asked_for_no_nodes_past_a_limit(cluster):
    cluster.add_nodes(1, gpus=1).team("a", cpu_limit=8).run(cpus=4)

    jobs = [cluster.submit(cpus=2) for _ in range(3)]

    assert cluster.engine.short_of_nodes() == {job.id for job in jobs[:2]}
