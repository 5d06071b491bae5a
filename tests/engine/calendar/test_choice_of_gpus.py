"""A reservation of a count gets GPUs that are together and easy to clear, and keeps to them."""

import pytest
from msgspec.structs import replace

from giveway._model import events
from giveway._model.constraints import Taint
from giveway._model.resources import Binding
from giveway._policy.schema import CalendarEntry


def test_a_count_takes_one_node_of_one_model_with_nobody_in_the_way(cluster):
    cluster.add_nodes(3, 4, model="A").add_nodes(1, 2, model="B")
    cluster.run("x", 3, tier="critical", models=["A"])
    cluster.run("x", 2, checkpoint="never", models=["A"])
    saver = cluster.run("x", 4)

    cluster.reserve(team="class", gpus=4)

    assert cluster.booking().devices == {saver.nodes[0]: (0, 1, 2, 3)}


def test_a_count_by_model(cluster):
    cluster.add_nodes(2, 4, model="NVIDIA H100").add_nodes(1, 4, model="NVIDIA L4")

    cluster.reserve(team="class", gpus={"H100": 6, "L4": 5})

    assert cluster.booking().gpus == {"NVIDIA H100": 6000, "NVIDIA L4": 4000}
    assert cluster.booking().missing == 1000


def test_a_count_moves_to_better_gpus_when_they_come_free_or_its_own_fail(cluster):
    cluster.add_nodes(3, 4)
    jobs = {job.nodes[0]: job for job in (cluster.run("x", 4, checkpoint="never") for _ in "123")}
    cluster.reserve(team="class", gpus=4, after="1d")
    cluster.advance("10m")
    assert list(cluster.booking().devices) == ["n0"]

    cluster.finish(jobs["n2"])
    assert list(cluster.booking().devices) == ["n2"]
    cluster.finish(jobs["n1"])
    cluster.set_cards("n2", {0})

    assert list(cluster.booking().devices) == ["n1"]


def test_counts_share_gpus_unless_their_times_overlap(cluster):
    cluster.add_nodes(3, 4)

    cluster.reserve("monday", team="a", gpus=4, after="1d")
    cluster.reserve("tuesday", team="b", gpus=4, after="2d")
    cluster.reserve("exam", team="c", gpus=4, after="49h")

    monday, tuesday, exam = (each.devices for each in cluster.engine.bookings())
    assert monday == tuesday != exam


def test_a_restart_finds_the_same_gpus_in_use_by_the_team(cluster):
    cluster.add_nodes(3, 4)
    cluster.run("x", 4, checkpoint="never", duration="15m")
    cluster.reserve(team="class", gpus=4, after=0)
    student = cluster.run("class", 2)
    before = cluster.booking()

    cluster.restart()

    assert cluster.booking() == before
    assert list(before.devices) == student.nodes


def test_a_pod_whose_devices_are_unknown_is_taken_to_be_off_the_reserved_ones(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4)
    pod = cluster.make("research", 4, checkpoint="never")
    placement = (Binding("n0", (), pod.job.request.tasks[0]),)
    cluster.engine.handle(cluster.now, [events.Adopted(pod.job, placement, cluster.now)])

    assert cluster.booking().devices == {"n0": (0, 1, 2, 3)}
    assert pod.view.placement[0].devices == (4, 5, 6, 7)


def test_a_pod_that_is_described_again_stays_on_its_devices(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="30m")
    pod = cluster.submit("research", 4)
    placement = (Binding("n0", (), pod.job.request.tasks[0]),)
    again = [events.Adopted(pod.job, placement, cluster.now)]

    for engine in (cluster.engine, cluster.auditor.twin):
        engine.handle(cluster.now, again)

    assert pod.view.placement[0].devices == (4, 5, 6, 7)


def test_a_count_takes_gpus_that_have_come_free_rather_than_stop_a_job(cluster):
    start = cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="1d")
    saver = cluster.submit("research", 4)
    assert cluster.booking().leaving == (saver.id,)

    cluster.advance(start - cluster.now)

    assert not saver.notices
    assert cluster.submit("class", 4).running


def test_a_short_drain_next_week_takes_nothing_from_a_count_today(cluster):
    cluster.add_nodes(2, 4).reserve(team="class", gpus=4, after=0, duration="14d")
    cluster.drain(patch=CalendarEntry(start=cluster.now + 10 * 86400, duration=1800))
    student = cluster.submit("class", 4)

    assert cluster.booking().missing == 0
    cluster.advance("11d")

    assert (len(student.notices), student.running) == (1, True)


def test_a_count_moves_ahead_of_rolling_maintenance(cluster):
    cluster.add_nodes(2, 4).reserve(team="class", gpus=4, after=0, duration="14d")
    cluster.reserve("first", nodes=["n0"], after="5d")
    cluster.reserve("second", nodes=["n1"], after="6d")

    assert list(cluster.advance("121h").booking().devices) == ["n1"]
    assert list(cluster.advance("24h").booking().devices) == ["n0"]


def test_the_count_with_the_fewest_nodes_chooses_first(cluster):
    cluster.add_nodes(2, 4).reserve("a", team="a", gpus=4, nodes=["n0", "n1"])

    cluster.reserve("b", team="b", gpus=4, nodes=["n0"])

    assert [booking.missing for booking in cluster.engine.bookings()] == [0, 0]


def test_a_count_avoids_a_node_whose_cpus_are_taken(cluster):
    hog = cluster.add_nodes(2, 4, cpus=32).submit("research", 0, cpus=32, checkpoint="never")

    cluster.reserve(team="class", gpus=4)

    assert list(cluster.booking().devices) != hog.nodes


def test_a_count_takes_a_node_as_soon_as_a_protected_job_has_left_it(cluster):
    cluster.add_nodes(2, 4)
    jobs = {job.nodes[0]: job for job in (cluster.run("r", 4, tier="critical") for _ in "12")}
    cluster.reserve(team="class", gpus=4)

    cluster.finish(jobs["n1"])

    assert cluster.submit("r", 4, tier="critical").waiting


def test_a_restart_during_the_period_stops_no_job(cluster):
    saver = cluster.add_nodes(2, 4).submit("research", 4)
    cluster.reserve("later", team="b", nodes=saver.nodes, after="3d")
    cluster.reserve(team="class", gpus=4, lend=False)

    cluster.advance("90m").restart()

    assert not saver.notices


@pytest.mark.parametrize("key", ["node.kubernetes.io/unschedulable", "dedicated"])
def test_a_count_leaves_an_empty_node_that_is_cordoned_or_more_tainted(cluster, key):
    cluster.add_nodes(1, 4).run("x", 4, checkpoint="never")
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    assert list(cluster.booking().devices) == ["n1"]

    cluster.set_node(replace(cluster.nodes["n1"], taints=(Taint(key),)))

    assert list(cluster.booking().devices) == ["n0"]


def test_a_cordoned_node_that_is_reserved_by_name_is_missing_and_not_unused(cluster):
    cluster.add_nodes(1, 4, taints=(Taint("node.kubernetes.io/unschedulable"),))

    cluster.reserve(team="class", nodes=["n0"], after=0)

    assert (cluster.booking().missing, cluster.booking().unused) == (4000, {})


def test_a_count_stays_with_a_job_of_the_team_that_came_a_little_early(cluster):
    cluster.add_nodes(2, 4).reserve(team="class", gpus=4, after="1m")
    student = cluster.submit("class", 4)

    cluster.restart()
    cluster.advance("2m")

    assert list(cluster.booking().devices) == student.nodes
