"""These tests replay histories so small that the results can be worked out by hand."""

import io

import pytest
from msgspec.structs import replace

from giveway._drivers.replay.metrics import Evaluator
from giveway._drivers.replay.outcome import outcome_of_replay
from giveway._drivers.replay.run_log import write_run_log
from giveway._drivers.replay.simulation import Simulation
from giveway._engine import Engine
from giveway._engine.baselines import ArrivalOrderScheduler, BaselineName, baseline
from giveway._policy.prices import Prices
from giveway._policy.schema import Victims
from giveway._protocol.errors import UserError

HEADER = "job,submit,duration,gpus"


def delays(played):
    return {each.job.id: each.delay for each in played}


def metrics_of(loaded, played):
    evaluator = Evaluator(loaded, Prices({"default": 3600}, "$"), (0, 200))
    return evaluator.metrics("", outcome_of_replay(played, loaded.fleet), loaded.fleet)


def run_log(played):
    write_run_log(file := io.StringIO(), played)
    return file.getvalue().split("\n")[1:-1]


def interrupted(checkpoint):
    return f"{HEADER},tier,checkpoint a,0,5000,8,standard,{checkpoint} b,1000,100,8,critical,"


@pytest.mark.parametrize(("checkpoint", "redone"), [("on-notice", 0), (300, 100), ("never", 1000)])
def test_victim_loses_the_save_the_wait_the_restart_and_unsaved_work(scenario, checkpoint, redone):
    loaded = scenario(interrupted(checkpoint))

    played = Simulation(loaded, Engine(loaded.policy)).run()

    assert delays(played) == {"a": 30 + 100 + 30 + redone, "b": 30}
    metrics = metrics_of(loaded, played)
    assert metrics.redone_work_pct == pytest.approx(100 * redone / 5100, abs=0.001)
    assert metrics.preemptions == 1


def test_limits_on_users_and_cpus_hold_and_jobs_that_escape_them_are_noted(scenario):
    jobs = f"{HEADER},user,cpus a,0,100,1,ana,4 b,0,100,1,ana,4 c,0,100,1,ben,4 d,0,100,1,cem,"
    policy = "team_defaults: {cpu_limit: 6}\nusers: {ben: {job_limit: 0}}"
    loaded = scenario(jobs, policy=policy)

    played = Simulation(loaded, Engine(loaded.policy)).run()

    assert delays(played) == {"a": 0, "b": 100, "c": None, "d": 0}
    assert any("miss 1 job that stated none" in note for note in loaded.notes)


def test_notice_that_is_withdrawn_costs_nothing(scenario):
    jobs = f"{HEADER},tier a,0,5000,8,experiment b,0,1010,8,critical c,1000,100,8,critical"
    loaded = scenario(jobs, nodes="node,gpus x,8 y,8")

    assert delays(Simulation(loaded, Engine(loaded.policy)).run()) == {"a": 0, "b": 0, "c": 10}


def test_policy_sets_the_cost_model(scenario):
    loaded = scenario(
        interrupted("on-notice"), policy="preemption: {save_time: 5m, restart_time: 7}"
    )

    played = Simulation(loaded, Engine(loaded.policy)).run()

    assert delays(played) == {"a": 300 + 100 + 7, "b": 300}


def test_run_log_has_a_row_for_each_node_of_each_attempt(scenario):
    loaded = scenario(f"{HEADER},tier a,10,5000,4, b,100,50,1,critical", nodes="node,gpus x,2 y,2")

    played = Simulation(loaded, Engine(loaded.policy)).run(until=200.5)

    rows = sorted(run_log(played))
    assert rows[:4] == [
        "a,1,x,0 1,10,130,preempted",
        "a,1,y,0 1,10,130,preempted",
        "a,2,x,0 1,180,200.5,running",
        "a,2,y,0 1,180,200.5,running",
    ]
    assert rows[4].endswith(",0,130,180,finished")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fifo", {"first": 0, "large": 99, "small": 198}),
        ("partitioned", {"first": 0, "large": 99, "small": 0}),
        ("pooled", {"first": 0, "large": 0, "small": 0}),
    ],
)
def test_baselines_differ_in_overtaking_and_pooling(scenario, name, expected):
    loaded = scenario(
        f"{HEADER},team first,0,100,4,a large,1,100,8,a small,2,10,1,a",
        nodes="node,gpus,owner x,8,a y,8,b",
    )

    played = Simulation(
        loaded, ArrivalOrderScheduler(BaselineName(name), loaded.fleet.owners)
    ).run()

    assert delays(played) == expected


def test_job_runs_in_a_lower_tier_if_its_team_may_not_use_its_own(scenario):
    loaded = scenario(interrupted("never"), policy="tiers: {critical: {teams: [fraud]}}")

    played = Simulation(loaded, Engine(loaded.policy)).run()

    assert delays(played) == {"a": 0, "b": 4000}
    assert "1 job ran in a lower tier" in loaded.notes[0]


RACKS = "node,gpus,rack,block a,8,r1,x b,8,r1,y c,8,r2,x d,8,r2,x"


@pytest.mark.parametrize("name", [None, BaselineName.POOLED])
def test_a_required_rack_is_honoured_and_racks_of_two_blocks_are_two(scenario, name):
    loaded = scenario(f"{HEADER},topology_required j,0,10,16,rack k,0,10,16,Rack", RACKS)

    played = Simulation(
        loaded, ArrivalOrderScheduler(name, {}) if name else Engine(loaded.policy)
    ).run()

    assert run_log(played)[2:] == [f"k,1,{node},0 1 2 3 4 5 6 7,10,20,finished" for node in "cd"]


def test_a_preferred_rack_widens_to_its_block(scenario):
    loaded = scenario(f"{HEADER},topology_preferred j,0,10,24,rack", RACKS)

    [played] = Simulation(loaded, Engine(loaded.policy)).run()

    assert sorted(binding.node for binding in played.runs[0].placement) == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("level", "said"),
    [
        ("rack", "line 2: job j needs 24 GPUs within one rack, and the largest has 16"),
        ("rakc", "'rack'"),
    ],
)
def test_a_topology_that_cannot_be_had_is_refused(scenario, level, said):
    with pytest.raises(UserError, match=said):
        scenario(f"{HEADER},topology_required j,0,10,24,{level}", RACKS)


def test_the_priority_baseline_stops_the_newest_at_once_whatever_it_loses(scenario):
    jobs = "old,0,9000,4,experiment,on-notice new,100,9000,4,experiment,never c,2100,50,4,standard,"
    loaded = scenario(f"{HEADER},tier,checkpoint {jobs}")

    usual = Simulation(loaded, baseline(BaselineName.PRIORITY, loaded.policy, {})).run()
    ours = Simulation(loaded, Engine(loaded.policy)).run()

    assert delays(usual) == {"old": 0, "new": 2000 + 30 + 50 + 30, "c": 30}
    assert delays(ours) == {"old": 30 + 50 + 30, "new": 0, "c": 60 + 30}


def test_allocation_idleness_and_fragmentation_by_hand(scenario):
    # For 100 s, 5 + 5 of 16 GPUs are held while 4 are waited for. Then 4 are held, for 100 s.
    loaded = scenario(f"{HEADER} a,0,100,5 b,0,100,5 c,0,100,4 d,200,1,1", "node,gpus x,8 y,8")

    metrics = metrics_of(
        loaded, Simulation(loaded, ArrivalOrderScheduler(BaselineName.FIFO, {})).run()
    )

    assert metrics.allocated_pct == 100 * (10 + 4) / 2 / 16
    assert metrics.idle_while_waiting_pct == 100 * 4 / 2 / 16
    assert metrics.fragmented_pct == 100 * (6 + 4) / 2 / 16
    assert (metrics.cost.fleet, metrics.cost.held, metrics.cost.idle_while_waiting) == (
        3200,
        1400,
        400,
    )
    assert metrics.gpus_held == [10] * 60 + [4] * 60
    assert metrics.gpus_waited_for == [4] * 60 + [0] * 60


@pytest.mark.parametrize("rules", [{"enabled": False}, {"victims": Victims.SAVING_OR_LOWER_TIER}])
def test_a_policy_spares_jobs_in_a_replay_and_the_priority_baseline_does_not(scenario, rules):
    jobs = "a1,0,9000,4,a,never a2,0,9000,4,a,never b,1000,50,4,b,never"
    loaded = scenario(f"{HEADER},team,checkpoint {jobs}")
    policy = replace(loaded.policy, preemption=replace(loaded.policy.preemption, **rules))

    ours = Simulation(loaded, Engine(policy)).run()
    usual = Simulation(loaded, baseline(BaselineName.PRIORITY, policy, {})).run()

    assert delays(ours) == {"a1": 0, "a2": 0, "b": 8000}
    assert delays(usual)["b"] == 30
