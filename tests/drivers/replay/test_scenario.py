"""These tests check how a history's rows become jobs, and how broken files are refused."""

import re
from collections import Counter

import pytest

from giveway._model.resources import Task
from giveway._protocol.errors import UserError

HEADER = "submit,duration,gpus"


def test_large_job_is_a_gang_of_whole_nodes_and_a_remainder(scenario):
    loaded = scenario(f"{HEADER},cpus,memory_mib 0,1,20,40,1000", "node,gpus a,8 b,8 c,8")

    parts = loaded.jobs[0].job.request.tasks

    assert parts == (Task(8, 1000, 16000, 400),) * 2 + (Task(4, 1000, 8000, 200),)


def test_gang_is_cut_to_the_nodes_that_it_may_use(scenario):
    loaded = scenario(f"{HEADER},gpu_model 0,1,4,T4", "node,gpus,model a,8,V100 b,2,T4 c,2,T4")

    assert loaded.jobs[0].job.request.tasks == (Task(2), Task(2))


def test_share_and_cpu_only_jobs(scenario):
    share, cpu_only = scenario(f"{HEADER},cpus 0,1,0.25, 0,1,0,2").jobs

    assert share.job.request.tasks == (Task(1, 250),)
    assert cpu_only.job.request.tasks == (Task(0, cpu=2000),)


def test_jobs_of_one_second_keep_their_order_in_the_file(scenario):
    loaded = scenario(f"job,{HEADER} z,5,1,1 a,5,1,1 m,0,1,1")

    assert [traced.job.id for traced in loaded.jobs] == ["m", "z", "a"]


def test_owner_is_guaranteed_its_gpus_unless_the_policy_names_it(scenario):
    nodes = "node,gpus,owner a,8,x b,4,x c,8,y"

    policy = scenario(f"{HEADER} 0,1,1", nodes, "teams: {y: {guarantee: 2}}").policy

    assert (policy.guarantee("x"), policy.guarantee("y")) == ({"*": 12000}, {"*": 2000})


def test_accents_name_one_team_however_they_are_stored(scenario):
    loaded = scenario(f"{HEADER},team 0,1,1,caf\u00e9 0,1,1,cafe\u0301")

    assert {traced.job.team for traced in loaded.jobs} == {"caf\u00e9"}


@pytest.mark.parametrize(
    ("jobs", "phrase"),
    [
        ("submit,duraton,gpus 0,1,1", "line 1: no column 'duration'"),
        (f"{HEADER},gpus 0,1,1,1", "line 1: there are two columns 'gpus'"),
        (HEADER, "there are no jobs"),
        (f"{HEADER} 0,1,1 0,1", "line 3: the row has 2 cells"),
        (f"{HEADER} 0,1,000,1", "line 2: the row has 4 cells"),
        (f'{HEADER} 0,"1,1', "Check the quotes"),
        (f"{HEADER} 0,,1", "line 2, column 'duration': it is empty"),
        (f"{HEADER} 0,-5,1", "line 2, column 'duration': '-5' is not a number"),
        (f"{HEADER} nan,1,1", "line 2, column 'submit'"),
        (f"{HEADER} 0,1,1.5", "neither whole nor a share"),
        (f"{HEADER} 0,1,9", "needs 9 GPUs, and the nodes have 8"),
        (f"{HEADER},cpus 0,1,1,65", "line 2: job line-2 needs 1 GPU with 65 CPUs"),
        (f"{HEADER},tier 0,1,1,critcal", "Did you mean 'critical'?"),
        (f"{HEADER},checkpoint 0,1,1,yes", "Write on-notice, never"),
        (f"{HEADER},gpu_model 0,1,1,H10", "Did you mean 'H100'?"),
        (f"job,{HEADER} a,0,1,1 a,0,1,1", "line 3, column 'job': 'a' is also on line 2"),
        (f"job,{HEADER} a,0,1,1 Total,0,1,1", "line 3: this looks like a row of totals"),
        (b"\x1f\x8b\x08\x00", "cut short"),
    ],
)
def test_broken_jobs_file_is_refused_with_its_place(scenario, jobs, phrase):
    with pytest.raises(UserError, match=f"jobs.csv.*{re.escape(phrase)}"):
        scenario(jobs, "node,gpus,model,cpus n,8,H100,64")


@pytest.mark.parametrize(
    ("nodes", "phrase"),
    [
        ("node,gpus", "there are no nodes"),
        ("node,gpus a,1.5", "line 2, column 'gpus'"),
        ("node,gpus a,1 a,1", "also on line 2"),
        ("node,gpus ,1", "column 'node': it is empty"),
    ],
)
def test_broken_nodes_file_is_refused_with_its_place(scenario, nodes, phrase):
    with pytest.raises(UserError, match=f"nodes.csv.*{re.escape(phrase)}"):
        scenario(f"{HEADER} 0,1,1", nodes)


def test_a_line_break_in_a_bad_cell_stays_out_of_the_message(scenario):
    with pytest.raises(UserError, match=r"no tier 'a\\nb'"):
        scenario(b'submit,duration,gpus,tier\n0,1,1,"a\nb"\n')


def test_a_job_keeps_the_number_of_nodes_that_it_had(scenario):
    loaded = scenario(f"{HEADER},num_nodes 0,1,7,3", "node,gpus a,8 b,8 c,8")

    assert [part.devices for part in loaded.jobs[0].job.request.tasks] == [3, 2, 2]


def test_a_job_that_really_ran_is_fitted_to_todays_nodes(scenario):
    jobs = f"{HEADER},start,cpus,gpu_model 0,1,1,0,99,K80 0,1,16,0,1,"

    [traced] = scenario(jobs, "node,gpus,cpus,model a,8,64,H100").jobs

    assert (traced.job.request.tasks, traced.job.request.models) == ((Task(1, cpu=64_000),), ())


@pytest.mark.parametrize("misfit", ["9,1,", "1,65,", "1,1,K80"], ids=["GPUs", "CPUs", "model"])
def test_a_job_that_fits_no_node_is_left_out(scenario, misfit):
    jobs = f"job,{HEADER},cpus,gpu_model old,0,1,{misfit} new,5,1,1,1,"

    loaded = scenario(jobs, "node,gpus,model,cpus n,8,H100,64")

    assert [traced.job.id for traced in loaded.jobs] == ["new"]


def test_tiers_come_from_the_flag_then_the_history_then_the_policy(scenario):
    jobs = f"{HEADER},tier,qos,partition " + " ".join(
        f"0,1,1,{cells}" for cells in ("critical,a,", "critical,b,", ",b,p", ",c,p", ",c,q")
    )
    policy = "tiers: {critical: {priority_classes: [p]}, experiment: {priority_classes: [b]}}"

    loaded = scenario(jobs, policy=policy, tier_of={"a": "experiment", "typo": "critical"})

    tiers = [traced.job.tier for traced in loaded.jobs]
    assert tiers == ["experiment", "critical", "experiment", "critical", "standard"]
    assert "1 standard (assumed, since the history does not say)" in loaded.assumptions[0]
    assert "1 name that no job has: typo" in loaded.notes[0]


def test_drawn_tiers_and_checkpoint_modes_follow_the_mix_and_the_seed(scenario):
    def drawn(seed):
        mixes = {"tiers": {"critical": 20}, "checkpoints": {"on-notice": 50, "30m": 50}}
        loaded = scenario(HEADER + " 0,1,1" * 2000, seed=seed, **mixes)
        return [(traced.job.tier, str(traced.job.checkpointing)) for traced in loaded.jobs]

    counts = Counter(drawn(0))

    expected = {"critical": 200, "standard": 800}
    assert counts == pytest.approx(
        {(tier, habit): n for tier, n in expected.items() for habit in ("on-notice", "1800s")},
        abs=60,
    )
    assert drawn(0) == drawn(0) != drawn(1)
