"""Small jobs are moved so that free GPUs come together."""

import pytest
from msgspec.structs import replace

from giveway._model import events, reasons
from giveway._model.progress import JobProgress
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Topology
from tests.engine.constraints import in_zone


def scatter(cluster, *jobs, size=4):
    """Each job gets a node of its own."""
    placed, fillers = [], []
    for traits in jobs:
        cluster.add_nodes(1, gpus=size)
        placed.append(cluster.run(**traits, since=0))
        if left := size - traits.get("gpus", 1):
            fillers.append(cluster.run("filler", left, since=0))
    for filler in fillers:
        cluster.finish(filler)
    cluster.advance("1h")
    return placed


def test_the_cheapest_job_moves_so_that_a_large_one_fits(cluster):
    small, larger = scatter(cluster, {"gpus": 1}, {"gpus": 2})

    big = cluster.submit("a", 4)
    cluster.settle()

    assert (big.nodes, small.nodes) == (["n0"], ["n1"])
    assert (small.preempted_for, small.cause) == (big, PreemptionReason.CONSOLIDATION)
    assert small.starts[-1] == big.starts[0], "it starts again as soon as it has saved"
    assert cluster.evictions == [small]
    assert larger.running


@pytest.mark.parametrize(
    "traits",
    [
        {"checkpoint": "never"},
        {"checkpoint": "10m"},
        {"tier": "critical"},
        {"interactive": True},
        {"movable": False},
    ],
)
def test_only_unprotected_jobs_that_save_on_notice_and_return_are_moved(cluster, traits):
    scatter(cluster, traits, traits)

    big = cluster.submit("a", 4)
    cluster.settle()

    assert big.reason == reasons.Fragmented()
    assert cluster.evictions == []


def test_nobody_moves_unless_each_has_somewhere_to_go(cluster):
    scatter(cluster, {"gpus": 3}, {"gpus": 3}, {"gpus": 3}, {"gpus": 3})

    big = cluster.submit("a", 4)
    cluster.settle()

    assert big.reason == reasons.Fragmented()
    assert cluster.evictions == []


def test_a_move_waits_until_it_pays(cluster):
    mover, _ = scatter(cluster, {"gpus": 2}, {"gpus": 2, "checkpoint": "never"})

    big = cluster.submit("a", 4)

    assert big.reason == reasons.NotYetWorthIt((mover.id,), cluster.now + 2 * 60 / 4)
    assert cluster.advance(29).evictions == []
    assert cluster.advance(1).evictions == [mover]


def test_the_destination_is_reserved_against_newcomers(cluster):
    mover, _ = scatter(cluster, {"gpus": 2}, {"gpus": 2, "checkpoint": "never"})
    big = cluster.submit("a", 4)
    cluster.advance(31)

    newcomer = cluster.submit("a", 2)
    cluster.settle()

    assert (big.running, mover.running, newcomer.running) == (True, True, False)


def test_the_destination_is_freed_if_the_job_ends_instead(cluster):
    mover, _ = scatter(cluster, {"gpus": 2}, {"gpus": 2, "checkpoint": "never"})
    cluster.submit("a", 4)
    cluster.advance(31)
    newcomer = cluster.submit("a", 2)

    cluster.finish(mover)

    assert newcomer.nodes == ["n1"]


@pytest.mark.parametrize("comes", [True, False])
def test_the_destination_is_reserved_for_a_replacement_for_a_while(cluster, comes):
    mover, _ = scatter(cluster, {"gpus": 2, "owner_key": "x"}, {"gpus": 2, "checkpoint": "never"})
    cluster.submit("a", 4)
    cluster.advance(31)
    mover.gone_at = None
    # On Kubernetes a pod that is terminating is described again, with no owner.
    going = replace(mover.job, owner_key=None)
    notice = events.Stopping(reasons.Deleted(), cluster.now + 1)
    cluster.send(events.Adopted(going, mover.placement, 0, stopping=notice, external=True))
    cluster.send(events.JobRemoved(mover.id))
    newcomer = cluster.submit("a", 2)
    cluster.advance("1m")
    assert newcomer.waiting

    if comes:
        replacement = cluster.make("a", 2, owner_key="x")
        cluster.send(events.Submitted(replacement.job, JobProgress(attempts=1, preemptions=1)))
        assert replacement.nodes == ["n1"]
    cluster.settle()

    assert newcomer.running != comes


def test_a_team_collects_a_guarantee_that_is_free_but_scattered(cluster):
    cluster.guarantee(a=4, b=4)
    theirs = scatter(cluster, {"team": "b", "gpus": 2}, {"team": "b", "gpus": 2})

    ours = cluster.submit("a", 4)
    cluster.settle()

    assert ours.running
    assert all(job.running for job in theirs)
    assert len(cluster.evictions) == 1


@pytest.mark.parametrize(("guarantee", "tier"), [(4, "standard"), (0, "experiment")])
def test_no_job_is_moved_for_a_lower_rank(cluster, guarantee, tier):
    cluster.guarantee(b=guarantee)
    scatter(cluster, {"team": "b"}, {"team": "b"})

    cluster.submit("a", 4, tier=tier)

    assert cluster.settle().evictions == []


def test_a_protected_job_moves_a_guaranteed_one_sooner_than_stop_it(cluster):
    cluster.guarantee(b=4)
    first, second = scatter(cluster, {"team": "b"}, {"team": "b", "checkpoint": "never"})

    cluster.submit("a", 4, tier="critical")
    cluster.settle()

    assert first.cause is PreemptionReason.CONSOLIDATION
    assert first.nodes == second.nodes


def test_shares_are_moved_together_to_free_a_card(cluster):
    cluster.add_nodes(1, gpus=2)
    halves = [cluster.run("a", share=0.5) for _ in range(4)]
    cluster.finish(halves[0])
    cluster.finish(halves[3])

    whole = cluster.submit("a", 1)
    cluster.settle()

    assert halves[1].devices == halves[2].devices != whole.devices != []


def test_a_whole_node_job_moves_out_of_the_rack_that_a_gang_needs(cluster):
    cluster.add_nodes(2, gpus=4, labels=in_zone("p"))
    mover = cluster.run("a", 4)
    cluster.add_nodes(1, gpus=4, labels=in_zone("q"))

    gang = cluster.submit("a", 4, tasks=2, topology=Topology("zone"))
    cluster.settle()

    assert (gang.nodes, mover.nodes) == (["n0", "n1"], ["n2"])


def test_a_move_does_not_get_a_team_past_its_limit(cluster):
    scatter(cluster, {}, {})
    cluster.team("a", limit=5)

    assert isinstance(cluster.submit("a", 4).reason, reasons.AtLimit)
    assert cluster.settle().evictions == []


def test_a_job_is_not_moved_to_another_model(cluster):
    scatter(cluster, {}, {"checkpoint": "never"})
    node = cluster.nodes["n1"]
    cluster.add_nodes(1, gpus=2, model="other")
    cluster.set_node(replace(node, unschedulable="for repair"))

    cluster.submit("a", 4)

    assert cluster.settle().evictions == []


def test_the_policy_can_turn_it_off(cluster):
    cluster.policy(preemption={"consolidate": False})
    scatter(cluster, {}, {})

    cluster.submit("a", 4)

    assert cluster.settle().evictions == []
