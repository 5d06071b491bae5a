"""These tests check the `slurm` baseline, on histories whose results can be worked out by hand.

benchmarks/slurm_fidelity.py compares it with a real Slurm.
"""

import itertools
import json
import subprocess
import sys
from collections import defaultdict

import pytest
from msgspec.structs import replace

from giveway._drivers.replay.simulation import Simulation
from giveway._engine import BaselineName, baseline
from tests.drivers.replay.test_run_logs import CONTENDED_NODES, CONTENDED_POLICY, contended_history
from tests.drivers.replay.venus import SHARED, VENUS, needs_venus
from tests.support import giveway

HEADER = "job,submit,duration,gpus"
TWO_NODES = "node,gpus x,8 y,8"


def replay(loaded):
    return Simulation(loaded, baseline(BaselineName.SLURM, loaded.policy, {})).run()


def starts(loaded):
    return {sim.job.id: [run.start for run in sim.runs] for sim in replay(loaded)}


@pytest.mark.parametrize(("limit", "start"), [(600, 100), (3000, 1100), ("", 1100)])
def test_a_job_is_backfilled_only_if_its_limit_ends_before_the_planned_start(
    scenario, limit, start
):
    jobs = f"{HEADER},time_limit a,0,1000,4,1200 whole,50,100,8,120 small,100,60,1,{limit}"

    assert starts(scenario(jobs)) == {"a": [0], "whole": [1000], "small": [start]}


@pytest.mark.parametrize("limit", ["", 2 * 86400])
def test_no_nodes_are_kept_for_a_job_that_cannot_start_within_a_day(scenario, limit):
    jobs = f"{HEADER},time_limit a,0,1000,4,{limit} whole,50,100,8, small,100,5000,1,"

    assert starts(scenario(jobs)) == {"a": [0], "whole": [5100], "small": [100]}


def test_a_job_behind_one_that_waits_starts_at_the_next_pass_of_backfill(scenario):
    jobs = f"{HEADER} a,0,1000,4 whole,5,100,8 small,10,60,1"

    assert starts(scenario(jobs))["small"] == [30]


def test_the_team_that_has_used_less_for_its_weight_goes_first(scenario):
    jobs = f"{HEADER},team a1,0,1000,6,a b1,0,1000,2,b a2,10,100,8,a b2,20,100,8,b"

    assert starts(scenario(jobs))["b2"] == [1000]
    assert starts(scenario(jobs, policy="teams: {a: {weight: 4}}"))["a2"] == [1000]


@pytest.mark.parametrize(("begin", "first"), [(300, "a2"), (250, "b2")])
def test_past_use_counts_only_from_the_next_calculation_of_priorities(scenario, begin, first):
    """They are calculated at 300 s, when one job runs and none waits, and next at 600 s."""
    rows = f"early,0,1,1,c a1,{begin},{500 - begin},8,a a2,400,50,8,a b2,410,50,8,b"

    assert starts(scenario(f"{HEADER},team {rows}"))[first] == [500]


def test_a_team_is_ranked_by_what_its_parent_has_used(scenario):
    jobs = f"{HEADER},team a1,0,1000,6,a c1,0,1000,2,c b1,10,100,8,b c2,20,100,8,c"
    siblings = "teams: {lab: {}, a: {parent: lab}, b: {parent: lab}}"

    assert starts(scenario(jobs))["b1"] == [1000]
    assert starts(scenario(jobs, policy=siblings))["c2"] == [1000]


def test_a_tier_outweighs_past_use_and_age(scenario):
    jobs = f"{HEADER},team,tier a,0,9e5,8,a,critical old,1,9,8,b,experiment new,8e5,9,8,a,standard"

    assert starts(scenario(jobs))["new"] == [9e5]


def test_a_victim_gets_its_grace_and_cannot_start_again_for_two_minutes(scenario):
    jobs = f"{HEADER},tier low,0,5000,8,experiment high,1000,10,8,critical"

    assert starts(scenario(jobs)) == {"low": [0, 1030 + 121], "high": [1030]}


def test_the_lowest_tier_is_preempted_and_no_job_that_is_not_in_the_way(scenario):
    rows = "mid,0,5000,8,standard low1,1,5000,4,experiment low2,2,5000,4,experiment"
    played = starts(scenario(f"{HEADER},tier {rows} high,1000,10,4,critical", TWO_NODES))

    assert len(played["mid"]) == 1
    assert sorted([len(played["low1"]), len(played["low2"])]) == [1, 2]


def test_youngest_first_takes_no_account_of_the_victims_tiers(scenario):
    rows = "low,0,5000,4,experiment mid,500,5000,4,standard high,1000,10,4,critical"
    loaded = scenario(f"{HEADER},tier {rows}")

    played = Simulation(loaded, baseline(BaselineName.SLURM_YOUNGEST, loaded.policy, {})).run()

    assert [sim.job.id for sim in played if len(sim.runs) > 1] == ["mid"]


def test_nothing_is_preempted_by_its_own_tier_or_if_the_policy_forbids_it(scenario):
    jobs = f"{HEADER},tier a,0,5000,8,standard b,1000,10,8,"

    assert starts(scenario(jobs + "standard"))["b"] == [5000]
    assert starts(scenario(jobs + "critical", policy="preemption: {enabled: false}"))["b"] == [5000]


def test_a_job_that_cannot_start_again_is_not_preempted(scenario):
    loaded = scenario(f"{HEADER},tier server,0,5000,8,experiment high,1000,10,8,critical")
    loaded.jobs[0] = replace(loaded.jobs[0], job=replace(loaded.jobs[0].job, preemptible=False))

    assert starts(loaded) == {"server": [0], "high": [5000]}


def test_a_job_at_its_teams_limit_blocks_nobody_and_one_past_it_is_refused(scenario):
    jobs = f"{HEADER},team a1,0,100,4,a a2,1,100,2,a huge,2,100,8,a b,3,100,4,b"

    played = starts(scenario(jobs, policy="teams: {a: {limit: 4}}"))

    assert played == {"a1": [0], "a2": [100], "huge": [], "b": [3]}


def test_a_job_is_ended_at_its_time_limit(scenario):
    [sim] = replay(scenario(f"{HEADER},time_limit a,0,5000,8,600"))

    assert [(run.end, run.outcome) for run in sim.runs] == [(630, "timed-out")]


@pytest.mark.parametrize("has_limits", [False, True])
def test_a_contended_history_keeps_to_the_nodes_the_topology_and_the_limits(scenario, has_limits):
    loaded = scenario(contended_history(), CONTENDED_NODES, CONTENDED_POLICY)
    if has_limits:
        loaded.jobs[:] = (
            replace(each, job=replace(each.job, time_limit=2 * each.record.duration))
            for each in loaded.jobs
        )
    nodes = {node.name: node for node in loaded.fleet.nodes}

    played = replay(loaded)

    assert all(sim.last_outcome == "finished" for sim in played)
    assert sum(len(sim.runs) > 1 for sim in played) > 10
    changes = defaultdict(list)
    for sim, run in ((each, run) for each in played for run in each.runs):
        request = sim.job.request
        assert sum(binding.task.gpus for binding in run.placement) == request.gpus
        assert run.outcome == "finished" or sim.job.tier != "critical"
        racks = {dict(nodes[binding.node].labels)["rack"] for binding in run.placement}
        assert len(racks) == 1 or not request.topology
        held = [("research", 64_000, request.gpus)] if sim.job.team == "research" else []
        for binding in run.placement:
            node = nodes[binding.node]
            for index in binding.devices:
                assert node.devices[index].model in request.models or not request.models
                held.append(((node.name, index), 1000, min(1000, binding.task.gpus)))
        for what, most, amount in held:
            changes[what, most] += [(run.start, amount), (run.end, -amount)]
    for (what, most), steps in changes.items():
        assert max(itertools.accumulate(step for _, step in sorted(steps))) <= most, what


@needs_venus
@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["nodes.csv", "nodes-tight.csv"])
def test_venus_passes_the_independent_checker(tmp_path, nodes):
    files = [VENUS / "jobs.csv", VENUS / nodes, tmp_path / "runs.csv"]
    options = ["--nodes", files[1], "--runs", files[2], "--baseline", "slurm", "--json"]
    [ours] = json.loads(giveway("simulate", files[0], *options).stdout)["results"]

    checker = [sys.executable, SHARED / "tools" / "check_runs.py", *files]
    theirs = json.loads(subprocess.run(checker, capture_output=True, check=True).stdout)

    assert theirs["finished"] == theirs["jobs"]
    assert ours["delay_s"]["mean"] == theirs["delay_s"]["mean"]
    assert ours["preemptions"] == theirs["preemptions"] > 0
