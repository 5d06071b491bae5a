"""A job goes where it leaves the most room for later ones."""

import copy

from giveway._engine.cluster.node_info import CHEAP, NodeInfo
from giveway._engine.placement.packing import Packing
from giveway._model import reasons
from giveway._model.resources import Device, DeviceState, Node, Request, Task


def test_small_jobs_pack_and_leave_whole_nodes_whole(cluster):
    cluster.add_nodes(3, gpus=4)

    jobs = [cluster.submit("a", 1) for _ in range(4)]

    assert len({job.nodes[0] for job in jobs}) == 1


def test_a_node_is_chosen_to_leave_room_for_the_shapes_that_keep_coming(cluster):
    cluster.add_nodes(2, gpus=4)
    for _ in range(15):
        cluster.finish(cluster.submit("a", 2))
    cluster.external("x", "n0", [0, 1])
    cluster.external("x", "n1", [0])

    assert cluster.submit("a", 1).nodes == ["n1"], "the fullest node would strand a pair"


def test_cpu_heavy_work_does_not_strand_gpus(cluster):
    cluster.add_nodes(1, gpus=4, cpus=8).add_nodes(1, gpus=1, cpus=64)
    for _ in range(7):
        cluster.finish(cluster.submit("a", 1, cpus=2))

    assert cluster.submit("a", 0, cpus=8).nodes == ["n1"]


def test_a_gang_starts_whole_or_not_at_all(cluster):
    cluster.add_nodes(3, gpus=4)
    blocker = cluster.run("a", 1)

    gang = cluster.submit("a", 4, tasks=3)
    assert gang.waiting

    cluster.finish(blocker)
    assert gang.nodes == ["n0", "n1", "n2"]


def test_tasks_that_may_share_a_node_do(cluster):
    cluster.add_nodes(2, gpus=4)
    low = cluster.run("b", 4, tasks=2)

    gang = cluster.submit("a", 2, tasks=4, apart=False, tier="critical")
    cluster.advance("30s")

    assert low.preempted_for == gang
    assert gang.nodes == ["n0", "n0", "n1", "n1"]


def test_scattered_gpus_are_named_as_the_cause(cluster):
    cluster.add_nodes(2, gpus=4)
    cluster.run("a", 3, tasks=2)

    assert cluster.submit("a", 2).reason == reasons.Fragmented()


def test_a_job_mixes_models_only_if_no_one_model_can_hold_it(cluster):
    cluster.add_nodes(1, gpus=4, model=["A", "B", "A", "B"])

    pair = cluster.submit("a", 2)
    assert pair.placement[0].devices == (0, 2)

    cluster.finish(pair)
    assert cluster.submit("a", 3).running


def test_shares_never_pass_a_card(cluster):
    cluster.add_nodes(1, gpus=1)

    jobs = [cluster.submit("a", 1, share=0.044) for _ in range(24)]

    assert sum(job.running for job in jobs) == 22


def test_a_drained_card_finishes_its_job_and_takes_no_other(cluster):
    cluster.add_nodes(1, gpus=1)
    first, second = cluster.run("a"), cluster.submit("a")

    cluster.set_cards("n0", {0}, DeviceState.DRAINED)
    assert first.running
    cluster.finish(first)
    assert second.reason == reasons.DevicesUnavailable(1000)

    cluster.set_cards("n0", {0}, DeviceState.OPEN)
    assert second.running


def test_a_job_that_is_hard_to_stop_joins_others_that_are(cluster):
    cluster.add_nodes(3, gpus=4)
    for _ in range(3):
        cluster.finish(cluster.submit("a", 4))
    loose = cluster.run("a", 3)
    fixed = cluster.run("a", 2, tier="critical")

    for traits in ({"interactive": True}, {"checkpoint": "never"}):
        job = cluster.submit("a", 1, **traits)
        assert job.nodes == fixed.nodes != loose.nodes
        cluster.finish(job)


def test_the_last_empty_node_is_kept_for_a_shape_that_has_not_come_yet(cluster):
    cluster.add_nodes(2, gpus=8)

    assert [cluster.submit("a", gpus).nodes for gpus in (4, 1, 8)] == [["n0"], ["n0"], ["n1"]]


def test_a_copy_for_a_forecast_scores_as_the_original_does():
    packing = Packing()
    for gpus in (1, 1, 2, 8):
        packing.observe(Request((Task(gpus),)))
    node = NodeInfo(Node("n", (Device("H100"),) * 8), serial=0)
    node_class = node.class_with(node.free)

    original, copied = (
        each.fragmentation(Task(1), node.models, CHEAP)[node_class]
        for each in (packing, copy.copy(packing))
    )

    assert copied == original > 0
