"""Giveway works with a real Slurm. These steps share one cluster, and each leaves it empty."""

import pytest

from giveway._slurm import saved
from tests.slurm.cluster import SlurmCluster
from tests.support import eventually

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("slurm")]

AWKWARD = "\na|b \r\n\nJobId=1 JobName=x\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:7)\né"


@pytest.fixture(scope="module")
def slurm():
    with SlurmCluster(settings={"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE"}) as slurm:
        yield slurm


def test_jobs_and_nodes_are_read_whatever_users_call_them(slurm):
    cluster = slurm.cluster
    wide = slurm.submit("-N2", "--gpus-per-node=1", "-t5", script="srun sleep 600", user="nobody")
    failed = slurm.submit("--gpus=1", "-J", AWKWARD, f"--comment={AWKWARD}", script="exit 3")
    tasks = ",".join(map(str, [*range(0, 99, 3), 100]))
    array = slurm.submit("--hold", "--gres=gpu:a100:2", f"--array={tasks}%2")
    slurm.wait_for(failed, "FAILED")
    step = eventually(lambda: [step for step in cluster.steps([wide]) if step.id == f"{wide}.0"])

    jobs = {job.raw_id: job for job in cluster.jobs()}
    assert (jobs[wide].user, jobs[wide].tres.gpus, jobs[wide].time_limit) == ("nobody", 2, 300)
    assert jobs[wide].nodes == step[0].nodes == ["n1", "n2"]
    assert (jobs[failed].name, jobs[failed].comment, jobs[failed].exit_code) == (
        AWKWARD,
        AWKWARD,
        3,
    )
    assert (jobs[array].tasks, jobs[array].is_held, jobs[array].tres.gpus) == (34, True, 2)
    assert cluster.jobs(["999999"]) == []
    assert cluster.gpu_indexes([wide, "999999"]) == {wide: {"n1": (0,), "n2": (0,)}}
    # The record of so short a job may get its end before its name.
    [run] = eventually(lambda: [r for r in cluster.runs(0, ids=[failed]) if r.end and r.work_dir])
    assert (run.name, run.state, run.exit_code, run.tres.gpus) == (AWKWARD, "FAILED", 3, 1)
    nodes = cluster.nodes()
    assert [(n.gpus, n.used_indexes, n.is_available) for n in nodes] == [
        ({"a100": 2}, (0,), True)
    ] * 2
    assert [(p.name, p.nodes) for p in cluster.partitions()] == [("gpu", ["n1", "n2"])]
    cluster.config().require_gpu_accounting()

    def lines_of(command):
        return slurm.run("sh", "-c", command).splitlines()

    assert saved.read_nodes(lines_of(saved.SINFO_COMMAND), "sinfo") == nodes
    saved_jobs = saved.read_jobs(lines_of(saved.SQUEUE_COMMAND), "squeue")
    assert [(job.start, job.tres) for job in saved_jobs if job.id == wide] == [
        (jobs[wide].start, jobs[wide].tres)
    ]
    assert run._replace(name="", comment="", work_dir="", exit_code=0) in saved.read_runs(
        lines_of(saved.SACCT_COMMAND), "sacct"
    )
    slurm.cancel_all()
