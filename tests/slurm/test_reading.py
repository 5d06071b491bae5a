"""What Slurm's releases print is read alike, and a failure names its cause."""

import pytest

from giveway._protocol.errors import UserError
from giveway._slurm import cells, commands
from giveway._slurm.cluster import Cluster
from giveway._slurm.config import Config
from giveway._slurm.gres import gpu_counts, gpu_indexes
from giveway._slurm.jobs import JOB_FIELDS, job_from
from giveway._slurm.placements import gpu_indexes_in
from giveway._slurm.runs import RUN_FIELDS, run_from
from giveway._sources.files.text_file import TextFile
from giveway._sources.slurm.queue import read_queue

QUEUE_HEADER = "JOBID|STATE|TRES_ALLOC|NODELIST|PARTITION|REASON|START_TIME"


@pytest.mark.parametrize(
    ("gres", "counts", "indexes"),
    [
        ("gpu:a100:4(S:0-1),tmp:7T", {"a100": 4}, ()),
        ("gpu:a100:3(IDX:0,2-3),gpu:1g.5gb:1(IDX:5)", {"a100": 3, "1g.5gb": 1}, (0, 2, 3, 5)),
        ("gpu:(null):2(IDX:0-1),shard:(null):0(0/4)", {"": 2}, (0, 1)),
        ("gpu:a100:0(IDX:N/A)", {}, ()),
        ("gres:gpu", {"": 1}, ()),
        ("gres:gpu:a100", {"a100": 1}, ()),
        ("gres/gpu:2", {"": 2}, ()),
        ("cpu=4,gres/gpu:3090=2", {"3090": 2}, ()),
        ("gres/gpumem:10G,gres/shard:2", {}, ()),
        ("gpu:a100:no_consume:2,GPU:1", {"a100": 2, "": 1}, ()),
        ("gpu:0.5,gpu:a100:", {}, ()),
        ("N/A", {}, ()),
    ],
)
def test_gpus_among_generic_resources(gres, counts, indexes):
    assert (gpu_counts(gres), gpu_indexes(gres)) == (counts, indexes)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("768", (3, 0)), ("9", (0, 9)), ("3:0", (3, 0)), ("0:15", (0, 15)), ("", (0, 0))],
)
def test_exit_statuses_of_old_and_new_releases(cell, expected):
    assert cells.exit_code_and_signal(cell) == expected


def jobs_in(rows):
    return read_queue(TextFile("queue.txt", "".join(f"{row}\n" for row in rows).encode())).jobs


def test_gpus_are_counted_from_the_request_if_they_are_not_accounted():
    table = [
        "JOBID|STATE|TRES_ALLOC|TRES_PER_JOB|TRES_PER_NODE|TRES_PER_TASK|TASKS|NODELIST|PARTITION|"
        "START_TIME|REASON",
        "1|RUNNING|cpu=2,node=2|N/A|gres:gpu:a100:4|N/A|2|n[1-2]|gpu|N/A|None",
        "2_[1,5-9:2%2]|PENDING|cpu=3,node=1|N/A|N/A|cpu=1,gres/gpu=1|3||gpu|N/A|Priority",
        "3+1|COMPLETING|cpu=3,node=3|gres/gpu:5|N/A|N/A|3|n[1-3]|gpu|N/A|None",
    ]

    jobs = jobs_in(table)

    assert [(job.tres.gpus, job.tres.models, job.tasks, job.is_running) for job in jobs] == [
        (8, ("a100",), 1, True),
        (3, (), 4, False),
        (5, (), 1, True),
    ]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (["JOBID|STATE"], "queue.txt, line 1: no column 'TRES_ALLOC'"),
        ([QUEUE_HEADER, "1|RUNNING"], "do not match the header .1, first at line 2"),
        ([QUEUE_HEADER, "1|RUNNING||n1|gpu|None|noon"], "line 2.*'noon' is not a real date"),
        ([QUEUE_HEADER, "1|PD|||gpu|None|N/A"], "line 2: job 1: its state is not written in full"),
    ],
)
def test_a_damaged_table_is_refused(table, problem):
    with pytest.raises(UserError, match=f"{problem}.*Save it with: .*squeue"):
        jobs_in(table)


def test_a_later_releases_job_and_run():
    # These cells have the forms that the source of 26.05 prints.
    tres = "billing=6,cpu=4,gres/gpu:h100=2,gres/gpu=2,gres/gpumem=0,mem=65536M,node=1"
    of_squeue = {
        "JobArrayID": "7_2", "JobID": "9", "State": "RUNNING", "Reason": "None", "exit_code": "0:0",
        "StartTime": "1790000000", "PreemptTime": "N/A", "TimeLimit": "1-00:00:00", "Requeue": "1",
        "NodeList": "gpu-03", "tres-alloc": tres, "tres-per-node": "gres/gpu:h100:2",
    }  # fmt: skip
    of_sacct = {
        "JobID": "7_2", "JobIDRaw": "9", "State": "CANCELLED by 1001", "Start": "1790000000",
        "End": "Unknown", "Timelimit": "Partition_Limit", "AllocTRES": tres, "ExitCode": "0:15",
    }  # fmt: skip

    job = job_from([of_squeue.get(field, "") for field in JOB_FIELDS])
    run = run_from([of_sacct.get(field, "") for field in RUN_FIELDS])

    assert (job.task_id, job.time_limit, job.preempt_time, job.reason) == (2, 86400, None, "")
    assert (run.state, run.end, run.time_limit, run.signal) == ("CANCELLED", None, None, 15)
    assert job.tres == run.tres == (2, ("h100",), 4, 65536, 1, False)


def test_a_name_that_looks_like_a_job_misplaces_none():
    def job(number, name, index):
        node = f"     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:{index})"
        return f"\nJobId={number} JobName={name}\n{node}\n"

    details = job(1, "a", 0) + job(2, job(1, "b", 5), 1) + job(3, "c", 2)

    assert gpu_indexes_in(details) == {"3": {"n1": (2,)}}


def cluster_with(folder, program, script, timeout=60):
    (folder / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / program).chmod(0o755)
    environment = {"PATH": str(folder), "SQUEUE_USERS": "ada"}
    return Cluster(commands.Commands(environment, timeout))


@pytest.mark.parametrize(
    ("script", "kind", "phrase"),
    [
        (
            "echo Unable to contact slurm controller >&2; exit 1",
            "UnreachableError",
            "scontrol ping",
        ),
        ("echo error: Problem talking to the database >&2", "UnreachableError", "slurmdbd"),
        ("echo Access/permission denied; exit 1", "RefusedError", "permission denied"),
        ("echo $SQUEUE_USERS; exit 4", "SlurmError", "exit status was 4"),
        ("echo 12", "SlurmError", "cut short"),
    ],
)
def test_a_failure_never_looks_like_an_empty_queue(tmp_path, script, kind, phrase):
    with pytest.raises(getattr(commands, kind), match=phrase):
        cluster_with(tmp_path, "squeue", script).jobs()


def test_a_command_that_hangs_or_is_missing_is_named(tmp_path):
    cluster = cluster_with(tmp_path, "squeue", "exec /bin/sleep 600", timeout=0.05)

    with pytest.raises(commands.UnreachableError, match="did not answer squeue"):
        cluster.jobs()
    with pytest.raises(commands.MissingCommandError, match="sinfo is not on PATH"):
        cluster.nodes()


@pytest.mark.parametrize(
    ("storage", "advice"),
    [("(null)", "needs slurmdbd"), ("accounting_storage/slurmdbd", "Add gres/gpu")],
)
def test_a_cluster_that_records_no_gpus_is_told_how_to(storage, advice):
    config = Config(
        f"AccountingStorageTRES   = cpu,gres/gpumem\nAccountingStorageType   = {storage}\n"
    )

    with pytest.raises(commands.NoAccountingError, match=advice):
        config.require_gpu_accounting()
