"""A gang stays within a rack or block, and a task gets well-connected GPUs."""

import pytest

from giveway._engine.cluster.links import best_connected
from giveway._model import reasons
from giveway._model.gpu_models import models_named
from giveway._model.resources import Topology

IN_A_RACK = Topology("rack")
CLOSE_TOGETHER = Topology(preferred=("rack", "block"))


def racks(cluster, **nodes):
    """A rack's block is the first letter of its name."""
    for rack, count in nodes.items():
        cluster.add_nodes(count, gpus=4, labels=(("block", rack[0]), ("rack", rack)))


def racks_of(cluster, job):
    return sorted(dict(cluster.nodes[node].labels)["rack"] for node in job.nodes)


def test_a_gang_takes_the_tightest_rack_that_holds_it(cluster):
    racks(cluster, a1=4, a2=1, a3=2)

    assert racks_of(cluster, cluster.submit("a", 4, tasks=2, topology=IN_A_RACK)) == ["a3"] * 2


def test_a_required_rack_is_waited_for(cluster):
    racks(cluster, a1=2)
    cluster.external("x", "n0", [0])
    racks(cluster, a2=1)

    gang = cluster.submit("a", 4, tasks=2, topology=IN_A_RACK)

    assert gang.reason == reasons.NoDomainFree("rack")


def test_the_last_of_many_racks_is_found(cluster):
    racks(cluster, **{f"a{n}": 2 for n in range(40)})
    for rack in range(39):
        cluster.external("x", f"n{2 * rack}", [0])
    low = cluster.run("b", 4, tasks=2, tier="experiment", topology=IN_A_RACK)

    gang = cluster.submit("a", 3, tasks=2, topology=IN_A_RACK)
    assert gang.running
    whole = cluster.submit("a", 4, tasks=2, topology=IN_A_RACK, tier="critical")

    assert low.preempted_for == whole


def test_victims_are_those_of_the_cheapest_rack(cluster):
    racks(cluster, a1=2, a2=2)
    jobs = [cluster.run("b", 4, checkpoint="never", tier="experiment") for _ in range(3)]
    cluster.run("b", 4, tier="experiment")
    assert racks_of(cluster, jobs[2]) == ["a2"]

    gang = cluster.submit("a", 4, tasks=2, topology=IN_A_RACK, tier="critical")
    cluster.settle()

    assert racks_of(cluster, gang) == ["a2", "a2"]
    assert len(cluster.evictions) == 2


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (3, ["b1"] * 3),
        (4, ["a1", "a1", "a2", "a2"]),
        (7, ["a1", "a1", "a2", "a2", "b1", "b1", "b1"]),
    ],
)
def test_a_preference_widens_to_the_block_and_then_to_the_fewest(cluster, tasks, expected):
    racks(cluster, c1=1, a1=2, b1=3, a2=2)

    gang = cluster.submit("a", 4, tasks=tasks, topology=CLOSE_TOGETHER)

    assert racks_of(cluster, gang) == expected


def test_a_preference_never_keeps_a_job_waiting(cluster):
    cluster.add_nodes(2, gpus=4)

    assert cluster.submit("a", 4, tasks=2, topology=CLOSE_TOGETHER).running


def test_a_late_task_joins_the_rack_of_its_gang(cluster):
    racks(cluster, a1=1, a2=3)

    task = cluster.submit("a", 4, topology=Topology("rack", beside="n2"))

    assert racks_of(cluster, task) == ["a2"]


@pytest.mark.parametrize(
    ("label", "said"),
    [
        ("rack", "needs 12 GPUs within one rack, and the largest has 8"),
        ("clique", "needs 12 GPUs within one clique, and no node that it could use has a clique"),
    ],
)
def test_a_domain_that_is_too_small_is_told_at_once(cluster, label, said):
    racks(cluster, a1=2, a2=2)

    gang = cluster.submit("a", 4, tasks=3, topology=Topology(label))

    assert gang.reason.describe(0) == said


def paired(count):
    """Cards 0 and 2, 1 and 3 and so on are bridged. Each four are on one socket."""
    return tuple(
        tuple(1000 * (one ^ other == 2) + 10 * (one // 4 == other // 4) for other in range(count))
        for one in range(count)
    )


def test_a_job_gets_the_best_connected_cards(cluster):
    cluster.add_nodes(1, gpus=8, links=paired(8))

    sizes = [cluster.submit("a", gpus).devices for gpus in (1, 2, 1, 4)]

    assert sizes == [[0], [1, 3], [2], [4, 5, 6, 7]], "single cards break up no further pair"


def test_a_preemptor_gets_the_best_connected_of_the_cards_that_are_freed(cluster):
    cluster.add_nodes(1, gpus=4, links=paired(4))
    cluster.run("b", 4, tier="experiment")

    urgent = cluster.submit("a", 2, tier="critical")

    cluster.settle()

    assert urgent.devices == [0, 2]


def test_many_cards_are_chosen_without_trying_every_set():
    cards = best_connected(paired(32), range(1, 32), 4)

    assert cards == (4, 5, 6, 7)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["h100"], ["NVIDIA H100 80GB HBM3", "NVIDIA-H100-NVL"]),
        (["A10"], ["A10"]),
        (["H100 NVL", "a100-sxm4"], ["NVIDIA-H100-NVL", "NVIDIA-A100-SXM4-40GB"]),
        (["-"], []),
    ],
)
def test_a_model_is_named_by_any_of_its_words(names, expected):
    known = ["NVIDIA H100 80GB HBM3", "NVIDIA-H100-NVL", "NVIDIA-A100-SXM4-40GB", "A10", "A10 x"]

    assert models_named(names, known) == expected


def test_a_victim_is_not_spared_by_leaving_the_rack(cluster):
    racks(cluster, a1=1, a2=1)
    wide = cluster.run("b", 4, tasks=2, tier="experiment")
    racks(cluster, a1=1)
    narrow = cluster.run("b", 4, tier="experiment", checkpoint="never")

    cluster.submit("a", 4, tasks=2, topology=IN_A_RACK, tier="critical")

    assert set(cluster.settle().evictions) == {wide, narrow}
