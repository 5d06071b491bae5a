"""Node filters, pod affinity and spread hold, on free GPUs and when preempting."""

from msgspec.structs import replace

from giveway._model import events
from giveway._model.reasons import DisruptionBudgetForbids, NominationFailed
from tests.engine.constraints import constraints, in_zone, pods_of


def test_node_rule_constrains_placement_and_victims(cluster):
    cluster.add_nodes(1, gpus=1).add_nodes(1, gpus=1, labels=in_zone("z"))
    there = cluster.run("b", constraints=constraints(zone="z"))
    cluster.run("b", tier="experiment")

    cluster.submit("a", tier="critical", constraints=constraints(zone="z"))

    assert cluster.evictions == [there]


def test_gang_members_placed_earlier_count_for_affinity(cluster):
    cluster.add_nodes(3, gpus=4)

    gang = cluster.run(tasks=3, apart=False, constraints=constraints("x", apart=[pods_of("x")]))

    assert gang.nodes == ["n0", "n1", "n2"]


def test_gang_that_keeps_together_preempts_in_a_zone_that_can_hold_it(cluster):
    cluster.add_nodes(2, gpus=2, labels=in_zone("p")).add_nodes(2, gpus=2, labels=in_zone("q"))
    cluster.run(gpus=2, tier="critical", constraints=constraints(zone="p"))
    low = [cluster.run(gpus=2, constraints=constraints(zone="q")) for _ in range(2)]

    together = constraints("x", affinity=[pods_of("x", "zone")])
    gang = cluster.submit(gpus=2, tasks=2, tier="critical", constraints=together)
    cluster.settle()

    assert gang.nodes == ["n2", "n3"]
    assert set(cluster.evictions) == set(low)


def test_a_job_that_the_preemptor_has_affinity_for_is_never_its_victim(cluster):
    cluster.add_nodes(1, gpus=2)
    cluster.run(tier="experiment", constraints=constraints("db"))
    other = cluster.run(constraints=constraints("other"))

    cluster.submit(tier="critical", constraints=constraints(affinity=[pods_of("db")]))

    assert cluster.evictions == [other]


def test_preemptor_waits_until_the_job_that_it_clashes_with_has_gone(cluster):
    cluster.add_nodes(1, gpus=8)
    low = cluster.run(tier="experiment", constraints=constraints("x"))

    urgent = cluster.submit(tier="critical", constraints=constraints(apart=[pods_of("x")]))

    assert urgent.reason.leaving == (low.id,)
    cluster.settle()
    assert urgent.running
    assert low.waiting


def test_victims_together_stay_within_a_budget(cluster):
    cluster.add_nodes(1, gpus=3).send(events.DisruptionBudgetChanged("b", 1))
    covered = [cluster.run(disruption_budgets=(("b", 1),), checkpoint="never") for _ in range(3)]

    pair = cluster.submit(gpus=2, tier="critical")
    assert pair.reason == DisruptionBudgetForbids("b")
    first, second = (cluster.submit(tier="critical") for _ in range(2))

    assert sum(job.preempted_for is first for job in covered) == len(cluster.evictions) == 1
    assert second.reason == DisruptionBudgetForbids("b")


def test_override_is_a_last_resort_and_names_the_budget(cluster):
    cluster.policy(tiers={"critical": {"overrides_budgets": True}})
    cluster.add_nodes(1, gpus=2).send(events.DisruptionBudgetChanged("b", 0))
    covered, free = cluster.run(tier="experiment", disruption_budgets=(("b", 1),)), cluster.run()

    for _ in range(2):
        cluster.submit(tier="critical")

    assert cluster.evictions == [free, covered]
    assert [job.notices[0].reason.despite_budget for job in cluster.evictions] == [None, "b"]


def test_preemptor_that_loses_its_place_pauses_for_longer_each_time(cluster):
    cluster.add_nodes(4, gpus=1)
    for _ in range(4):
        cluster.run(checkpoint="never")
    urgent = cluster.submit(tier="critical")

    for pause in (60, 120):
        [node] = cluster.evictions[-1].nodes
        cluster.external("stranger", node, [0])
        assert urgent.reason == NominationFailed(cluster.now + pause)
        cluster.advance(pause)

    assert len(cluster.evictions) == 3


def test_a_nomination_on_a_node_that_goes_is_planned_again(cluster):
    cluster.add_nodes(2, gpus=1)
    for _ in range(2):
        cluster.run(checkpoint="never")
    urgent = cluster.submit(tier="critical")
    [victim] = cluster.evictions
    [node] = victim.nodes

    cluster.remove_node(node)
    cluster.settle()

    assert urgent.running
    assert urgent.nodes != [node]


def test_job_that_is_slow_to_come_back_is_the_dearer_victim(cluster):
    cluster.add_nodes(1, gpus=2)
    quick = cluster.run()
    cluster.run(return_delay=600)

    cluster.submit(tier="critical")

    assert cluster.evictions == [quick]


def test_replicas_that_arrive_in_batches_are_spread_evenly(cluster):
    apart = replace(constraints("x"), preferred_pods=((-1, pods_of("x")),))
    cluster.add_nodes(4, gpus=8)

    for count in (3, 5):
        batch = [cluster.make(constraints=apart) for _ in range(count)]
        cluster.send(*(events.Submitted(story.job) for story in batch))

    nodes = [story.nodes[0] for story in cluster.jobs.values()]
    assert [nodes.count(name) for name in cluster.nodes] == [2, 2, 2, 2]
