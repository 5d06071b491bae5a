"""What the engine keeps up to date step by step is what it would work out afresh."""

import pytest

from giveway._engine import Timers
from giveway._engine.base.rank import rank_of
from tests.engine.harness import Cluster
from tests.engine.random_stories import play


class AccountsCheck:
    """An AccountsCheck stands in a story's `Cluster` where the auditor would."""

    def __init__(self, engine):
        self.engine = engine

    def handle(self, now, batch):
        decisions = self.engine.handle(now, batch)
        check_free_gpus(self.engine._state.cluster)
        for job in self.engine._state.planned:
            if not job.is_replica:
                assert job.rank == rank_of(job.team, job.tier, job.protected, job.guarantor)
        return decisions

    def set_policy(self, now, policy):
        return self.engine.set_policy(now, policy)


def check_free_gpus(cluster):
    free_now = free_as_planned = 0
    for node in cluster.nodes.values():
        free = node.free_as_planned.min(node.free_as_allocated)
        assert node.free == free
        assert node.node_class == node.class_with(free)
        assert (node in cluster.free.reserved_nodes) == bool(node.reservations)
        assert (node in cluster.free.vacating_nodes) == (free != node.free_as_planned)
        free_now += sum(amount for _, amount in node.open_devices(free))
        free_as_planned += sum(amount for _, amount in node.open_devices(node.free_as_planned))
    assert (cluster.free.gpus, cluster.free.gpus_as_planned) == (free_now, free_as_planned)


@pytest.mark.parametrize("seed", range(12))
def test_the_index_of_free_gpus_and_the_ranks_stay_true(seed):
    cluster = Cluster(AccountsCheck)

    play(cluster, seed)

    assert cluster.decisions


@pytest.mark.parametrize("moves_of_another", [0, 500])
def test_timers_of_one_moment_come_in_the_order_they_were_set(moves_of_another):
    timers = Timers()
    timers.set("moved", 5)
    timers.set("first", 10)
    timers.set("cleared", 10)
    timers.set("moved", 10)
    timers.set("cleared", None)
    for moment in range(moves_of_another):
        timers.set("another", 100 + moment)

    assert timers.earliest() == 10
    assert list(timers.pop_due(10)) == ["first", "moved"]
