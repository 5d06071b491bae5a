"""A gang that fits is placed, whatever the order of its pods and of the nodes."""

import gc
import itertools
import random

import pytest
from msgspec.structs import replace

from giveway._engine import BaselineName, baseline
from giveway._engine.placement import backtracking, free_gpus
from giveway._engine.placement.backtracking import Backtracking
from giveway._engine.placement.scenario import Scenario
from giveway._engine.preemption import whole_gang
from giveway._model import events
from giveway._model.resources import Request, Task
from tests.engine.constraints import constraints, in_zone, pods_of
from tests.engine.harness import Cluster
from tests.engine.placement import exhaustive

UNEQUAL = [Task(gpus) for gpus in (4, 3, 3, 2, 2, 2)]


def submit(cluster, request, **traits):
    if not isinstance(request, Request):
        request = Request(tuple(request), one_per_node=False)
    story = cluster.make(**traits)
    story.job = replace(story.job, request=request)
    cluster.send(events.Submitted(story.job))
    return story


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize(("zones", "picky_one"), list(itertools.product(["ab", "ba"], [0, 1])))
def test_a_pod_leaves_a_node_to_the_one_that_can_use_no_other(cluster, zones, picky_one, busy):
    for zone in zones:
        cluster.add_nodes(1, 8, labels=in_zone(zone))
    for _ in range(2 * busy):
        cluster.run(gpus=8, tier="experiment")
    tasks = [Task(8), Task(8)]
    tasks[picky_one] = Task(8, constraints=constraints(zone="a"))
    gang = submit(cluster, tasks, tier="critical")
    cluster.advance("1m")
    assert gang.running


@pytest.mark.parametrize("times", [1, 41])
def test_unequal_pods_fill_nodes_exactly(cluster, times):
    cluster.add_nodes(2 * times, 8)
    assert submit(cluster, UNEQUAL * times).running


def test_a_baseline_places_the_gangs_that_the_engine_does(cluster):
    """Otherwise a replay would compare the two on different jobs."""
    job = submit(cluster.add_nodes(2, 8), UNEQUAL).job
    pooled = baseline(BaselineName.POOLED, cluster.engine.policy, {})
    pooled.handle(0, map(events.NodeChanged, cluster.nodes.values()))
    [start] = pooled.handle(0, [events.Submitted(job)])
    devices = {(binding.node, device) for binding in start.placement for device in binding.devices}
    assert len(devices) == 16


def test_a_gang_that_backtracks_preempts_only_the_cheapest_jobs_in_its_way(cluster):
    cluster.add_nodes(4, 8)
    # The later a job started, the less it has to lose.
    jobs = [cluster.run(gpus=8, tier="experiment", checkpoint="never") for _ in range(4)]
    cluster.set_node(replace(cluster.nodes[jobs[3].nodes[0]], labels=in_zone("a")))
    gang = submit(cluster, [Task(8), Task(7, constraints=constraints(zone="a"))], tier="critical")
    cluster.advance("10m")
    assert gang.running
    assert set(cluster.evictions) == set(jobs[2:])


def test_a_gang_preempts_a_job_that_keeps_it_out_of_a_whole_zone(cluster):
    cluster.add_nodes(2, 8, labels=in_zone("a"))
    loner = cluster.run(tier="experiment", constraints=constraints(apart=[pods_of("p", "zone")]))
    gang = cluster.submit(gpus=4, tasks=2, constraints=constraints("p"), tier="critical")
    cluster.advance("1m")
    assert gang.running
    assert cluster.evictions == [loner]


def test_a_gang_that_backtracks_keeps_to_disruption_budgets(cluster):
    cluster.add_nodes(2, 8)
    for _ in range(2):
        cluster.run(gpus=8, tier="experiment", disruption_budgets=(("b", 1),))
    cluster.send(events.DisruptionBudgetChanged("b", 1))
    gang = submit(cluster, UNEQUAL)
    cluster.advance("1h")
    assert gang.waiting
    assert not cluster.evictions
    cluster.send(events.DisruptionBudgetChanged("b", 2))
    cluster.advance("10m")
    assert gang.running


def test_a_gang_with_affinity_for_itself_finds_the_one_zone_of_many_that_holds_it(cluster):
    for zone in range(40):
        cluster.add_nodes(3, 3, labels=in_zone(f"scattered-{zone}"))
    cluster.add_nodes(2, 6, labels=in_zone("whole"))
    together = constraints("p", affinity=[pods_of("p", "zone")])
    gang = submit(cluster, [Task(2, constraints=together)] * 4)
    assert set(gang.nodes) == {"n120", "n121"}


def test_a_nomination_holds_though_its_pods_pass_the_filters_in_one_order_only(cluster):
    cluster.add_nodes(1, 8)
    cluster.run(gpus=8, tier="experiment")
    chain = [
        Task(4, constraints=constraints("a", affinity=[pods_of("b")])),
        Task(2, constraints=constraints("b", affinity=[pods_of("c")])),
        Task(1, constraints=constraints("c")),
    ]
    gang = submit(cluster, chain, tier="critical")
    nominated = cluster.engine._state.jobs[gang.id].placement
    cluster.add_nodes(1, 1)
    assert cluster.engine._state.jobs[gang.id].placement is nominated
    cluster.advance("1m")
    assert gang.running


def test_equal_pods_with_no_constraints_never_backtrack(cluster, monkeypatch):
    cluster.add_nodes(4, 8)
    for node in cluster.nodes:
        cluster.external("b", node, [0])
    cluster.run(gpus=4, tier="experiment")
    gang = cluster.make(gpus=4, tasks=5, apart=False, tier="critical")
    monkeypatch.delattr(free_gpus, "Backtracking")
    monkeypatch.delattr(whole_gang, "Backtracking")
    cluster.send(events.Submitted(gang.job))
    assert gang.waiting


def test_a_hopeless_search_gives_up_after_as_many_tries_in_any_fleet(monkeypatch):
    """The CPUs are as many as the pods want, but no node's odd last one can be used."""
    tasks = [Task(1, cpu=2000 * cpus) for cpus in range(11, 35)]
    monkeypatch.setattr(backtracking, "_MOST_STEPS", 5000)
    place = Scenario.place
    tries = []

    def counting(*arguments):
        tries[-1] += 1
        place(*arguments)

    monkeypatch.setattr(Scenario, "place", counting)
    for small_nodes in (0, 200):
        cluster = Cluster().add_nodes(8, 8, cpus=135).add_nodes(small_nodes, 8, cpus=1)
        tries.append(0)
        assert submit(cluster, tasks).waiting
    assert 100 < tries[0] == tries[1] < 2000


def test_scenarios_leave_nothing_to_the_garbage_collector(cluster):
    cluster.add_nodes(2, 8).run(gpus=8, tier="experiment")
    gc.collect()
    gc.disable()
    try:
        submit(cluster, UNEQUAL, tier="critical")
        assert cluster.evictions
        assert not any(isinstance(each, Scenario | Backtracking) for each in gc.get_objects())
    finally:
        gc.enable()


def place_in(world, chance, *, preempting):
    """Shuffle the nodes and pods, and check the engine's place. Say whether it found one."""
    cluster = Cluster()
    for node in chance.sample(world.nodes, len(world.nodes)):
        cluster.set_node(node)
    others = []
    for binding, may_go in world.running:
        story = cluster.make(tier="experiment", preemptible=preempting and may_go, movable=False)
        story.job = replace(story.job, request=Request((binding.task,)))
        story.placement = (binding,)
        cluster.send(events.Adopted(story.job, story.placement, cluster.now - 3600))
        others.append(story)
    tasks = chance.sample(world.gang.tasks, len(world.gang.tasks))
    gang = submit(cluster, replace(world.gang, tasks=tuple(tasks)), tier="critical")
    cluster.advance("1m")
    if gang.running:
        staying = [story.placement[0] for story in others if story not in cluster.evictions]
        placed = [(cluster.nodes[binding.node], binding.task) for binding in gang.placement]
        assert exhaustive.allowed(world, staying, placed)
    else:
        assert not cluster.evictions
    return gang.running


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 6000), marks=pytest.mark.slow)]
)
def test_a_gang_is_placed_whenever_an_exhaustive_search_can_place_it(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        world = exhaustive.random_world(chance)
        wanted = [term for task in world.gang.tasks for term in task.constraints.affinity]
        staying = [
            binding
            for binding, may_go in world.running
            if not may_go or any(exhaustive.selects(term, binding.task) for term in wanted)
        ]
        fits_now = exhaustive.fits(world, [binding for binding, _ in world.running])
        for _ in range(2):
            assert place_in(world, chance, preempting=False) == fits_now, seed
        if not fits_now and exhaustive.fits(world, staying):
            for _ in range(2):
                assert place_in(world, chance, preempting=True), seed
