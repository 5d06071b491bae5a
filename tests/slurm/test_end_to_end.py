"""Giveway works with a real Slurm. These steps share one cluster, and each leaves it empty."""

import pytest

from giveway._sources.slurm.allocations import SACCT_COMMAND
from giveway._sources.slurm.nodes import SINFO_COMMAND
from giveway._sources.slurm.queue import SQUEUE_COMMAND
from tests.audit.test_slurm import doubts_of, found_in, json_of
from tests.drivers.slurm.site import runs_in
from tests.slurm import exporting, training
from tests.slurm.cluster import PREEMPTING, SlurmCluster
from tests.slurm.login import Login
from tests.slurm.serving import Site
from tests.support import eventually
from tests.whatif.export.policies import EXAMPLE

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("slurm")]

AWKWARD = "\na|b \r\n\nJobId=1 JobName=x\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:7)\né"


@pytest.fixture(scope="module")
def slurm():
    with SlurmCluster(settings=PREEMPTING) as slurm:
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
    slurm.cancel_all()


def test_an_audit_is_the_same_live_and_from_saved_files(slurm, tmp_path):
    hog = slurm.submit("--gpus=1", "-c8", "-w", "n1", "-J", AWKWARD)
    slurm.wait_for(hog, "RUNNING")
    slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=fan | noise")
    waiting = slurm.submit("--gpus=1", "-c1")
    eventually(lambda: slurm.job(waiting).reason)
    # For its first seconds, the record of a job may have a start and no GPUs.
    eventually(
        lambda: [run for run in slurm.cluster.runs(0, ids=[hog]) if run.tres.gpus and run.start]
    )
    commands = {"sacct": SACCT_COMMAND, "squeue": SQUEUE_COMMAND, "sinfo": SINFO_COMMAND}
    for name, command in commands.items():
        (tmp_path / name).write_text(slurm.run("sh", "-c", command))

    live = json_of("audit", "--slurm", env=slurm.environment)
    saved = json_of("audit", *(tmp_path / name for name in commands))
    report = json_of("report", "--slurm", "--since=1h", "--by=job", env=slurm.environment)

    assert found_in(live) == found_in(saved) == {waiting: ("stranded", 1), "n2": ("drained", 2)}
    assert "fan | noise" in saved["findings"][0]["evidence"]
    assert live["past"]["runs"] == saved["past"]["runs"] > 0
    assert [line["name"] for line in report["lines"] if line["job"] == hog] == [AWKWARD]
    slurm.cancel_all()
    slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_the_manuals_script_saves_when_preempted_and_resumes_with_no_server(slurm):
    training.add_qos(slurm)
    job = training.submit(slurm)
    job.trains()

    training.preempt(slurm)

    job.resumes_and_finishes()
    assert job.output().count(f"giveway: requeueing job {job.id}.") == 1
    assert [path.name for path in (job.folder / "checkpoints").iterdir()] == [f"test-{job.id}"]


def test_a_user_runs_a_pipeline_whose_words_arrive_intact(slurm):
    me = Login(slurm, "nobody")
    words = [AWKWARD.replace("\r", ""), "'\"$(x) %j, :", "\n#SBATCH --hold\n", ":"]
    script = 'printf "%s|" "$@"; echo "$GIVEWAY_NODE_RANK of $PET_NNODES" >&2; exit 3'
    sweep = me.submit("--gpus", "0", "--each", "x=a b,c", "--", "echo", "{x}")

    done = me("run", "--after", sweep, "--gpus", "4", "--", "sh", "-c", script, "-", *words)

    assert done.returncode == 3, done
    assert "|".join(words) in done.stdout
    assert " of 2\n" in done.stderr
    assert me.ok("logs", f"{sweep}.1") == "a b\n"
    slurm.cancel_all()


def test_an_idle_job_is_warned_and_requeued_and_a_snoozed_one_is_kept(slurm):
    with Site(slurm) as site:
        idle, kept = (slurm.submit("--gpus=1", "-wn1", "--open-mode=append") for _ in range(2))
        assert site.giveway("snooze", kept).returncode == 0
        server = site.serve(f"--publish={site.published}").says(f"job {idle} has been requeued")

        eventually(
            lambda: (idle, "reclaimed") in [(r.job, r.ending) for r in runs_in(server.ledger)]
        )
        assert f"To keep it: giveway snooze --slurm {idle}" in slurm.output(idle)
        assert (slurm.job(idle).restarts, slurm.job(kept).restarts) == (1, 0)
        assert "it is snoozed for" in site.giveway("status", user="nobody").stdout
        assert "its GPUs are reclaimed" in site.giveway("why", idle, user="nobody").stdout
        assert "token" not in site.published.read_text()
        assert "?token=" in site.giveway("dashboard", GIVEWAY_HOME=str(server.home)).stdout
        server.stop()
        home = {"GIVEWAY_HOME": str(server.home)}
        words = ("report", "--slurm", "--since=1h", "--by=job")
        report = json_of(*words, env=slurm.environment | home)
        assert {line["job"]: line["reclaims"] for line in report["lines"]}[idle] == 1
        assert "The ledger of Slurm cluster test begins at" in doubts_of(report)
    slurm.cancel_all()


# This step stays the last: from here on, Slurm refuses the jobs of users who have no account.
def test_under_an_exported_policy_an_experiment_gives_way_to_critical_work(slurm):
    slurm.configure(exporting.settings_in(exporting.run_export(slurm, EXAMPLE)))
    # The example names no members, and the script says to add them so.
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=fraud,research")
    experiment = training.submit(slurm, "--account=research", "--qos=experiment")
    experiment.trains()

    every_gpu = ("-N2", "--gpus-per-node=2")
    critical = slurm.submit("--account=fraud", "--qos=critical", *every_gpu, script="true")

    slurm.wait_for(critical, "COMPLETED")
    experiment.resumes_and_finishes()
    assert exporting.unlisted_changes(EXAMPLE, exporting.read_back(slurm)) == {
        "teams.fraud.users": ([], ["root"]),
        "teams.research.users": ([], ["root"]),
    }
