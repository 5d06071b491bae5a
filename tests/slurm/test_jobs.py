"""The commands on jobs mean on a real Slurm what they do on one machine."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from giveway._slurm.notice import OLD_PREEMPT_SETTING
from tests.manual.pages import block
from tests.slurm import exporting, training
from tests.slurm.cluster import SlurmCluster
from tests.slurm.login import Login
from tests.support import assert_refused, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-jobs")]

SAVER = """
import os, signal, sys, time
path = os.environ["GIVEWAY_CHECKPOINT_DIR"] + "/saved-" + os.environ["GIVEWAY_NODE_RANK"]
if os.path.exists(path):
    sys.exit(print("resumed"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(open(path, "w").close()))
print("training on", os.environ["GIVEWAY_NODE_RANK"])
time.sleep(600)
"""
SAVING = ["--checkpoint", "on-notice", "--", sys.executable, "-c", SAVER]


@pytest.fixture(scope="module")
def shared_cluster():
    settings = {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE"}
    with SlurmCluster(settings=settings | dict([OLD_PREEMPT_SETTING])) as slurm:
        slurm.run("sacctmgr", "-i", "add", "qos", "experiment", "GraceTime=3000")
        slurm.run("sacctmgr", "-i", "add", "qos", "critical", "Preempt=experiment", "Priority=10")
        slurm.run("sacctmgr", "-i", "add", "qos", "small", "MaxTRESPerUser=gres/gpu=1")
        slurm.run("sacctmgr", "-i", "add", "account", "vision")
        slurm.run("sacctmgr", "-i", "add", "user", "root", "Account=vision")
        eventually(lambda: "QOS=small" in slurm.run("scontrol", "show", "assoc_mgr", "flags=qos"))
        yield slurm


@pytest.fixture
def slurm(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_all()


@pytest.fixture
def me(slurm):
    return Login(slurm)


def test_options_reach_slurm_and_a_waiting_job_is_explained_and_changed(slurm, me):
    hog = me.submit("--gpus", "4", "--time-limit", "1h", "--", "sleep", "600")
    me.reaches(hog, "running")
    options = ["--gpus", "2", "--gpu-model", "A100", "--cpus", "3", "--memory", "1G"]
    options += ["--tier", "experiment", "--team", "vision", "--time-limit", "2h"]
    name = "a, 'b' %j $(c)"
    plan = me.ok("run", "--dry-run", *options, "--", "true")
    first = me.submit(*options, "--name", name, "--", "true")
    second = me.submit("--", "true")
    later = me.submit("--begin", "+2h", "--", "true")

    assert "--gres=gpu:a100:2" in plan
    assert re.search(r"Slurm would start it in (59m|1h)", plan), plan
    job = slurm.job(first)
    assert (job.name, job.qos, job.account, job.time_limit) == (name, "experiment", "vision", 7200)
    assert (job.tres.gpus, job.tres.cpus, job.tres.memory) == (2, 3, 1024)
    eventually(lambda: me.why(second)["reason"]["kind"] == "behind", lambda: me.why(second))
    assert "It is 2nd of 2 in line." in me.ok("why", second)
    assert me.why(later)["reason"]["kind"] == "not-before"
    assert "4 GPUs on 2 nodes, 0 free. Slurm cluster: test." in me.ok("status")

    me.ok("hold", first)
    assert me.why(first)["reason"]["kind"] == "on-hold"
    me.ok("update", first, "--tier", "small", "--time-limit", "30m")
    me.ok("release", first)
    job = slurm.job(first)
    assert (job.qos, job.time_limit, job.is_held) == ("small", 1800, False)
    assert me.ok("cancel", "--state", "waiting").count("is cancelled") == 3
    assert (me("wait", first).returncode, me.why(hog)["state"]) == (130, "running")


def test_what_slurm_lacks_is_refused_by_name(me):
    for options, phrase in [
        (["--tier", "critcal"], "Did you mean 'critical'?"),
        (["--team", "nobody"], "you are in no account 'nobody'"),
        (["--gpu-model", "H100"], "It names: a100"),
        (["--gpus", "3"], "cannot be divided evenly"),
        (["--memory", "1T"], "Memory specification can not be satisfied"),
        (["--array", "1-5000"], "MaxArraySize"),
        (["--after", "99999"], "there is no job 99999"),
    ]:
        assert_refused(me("run", *options, "--", "true"), phrase)
    assert not list(me.home.glob("state/*/jobs/*"))
    assert "Slurm refused it, and it never ran" in me.ok("status")


def test_what_an_exported_policy_refuses_is_explained():
    policy = """
        tiers: {critical: {teams: [fraud]}, experiment: {max_time_limit: 3d}}
        teams: {fraud: {}, vision: {users: [root], limit: 1}}
    """
    with SlurmCluster(nodes=1) as slurm:
        slurm.configure(exporting.settings_in(exporting.run_export(slurm, textwrap.dedent(policy))))
        me = Login(slurm)
        run = ["run", "--team", "vision"]
        rights = "--team vision with --tier experiment or standard"

        for words, phrase in [
            ([*run, "--tier", "critical"], rights),
            ([*run, "--tier", "critical", "--dry-run"], rights),
            ([*run, "--tier", "experiment", "--time-limit", "5d"], "experiment 3-00:00:00"),
            ([*run, "--gpus", "2"], "its account past its limit on GPUs"),
        ]:
            assert_refused(me(*words, "--", "true"), phrase)
        assert_refused(Login(slurm, "nobody")("run", "--", "true"), "You are in no account")


def test_a_sweep_is_repeated_in_part_and_its_dependents_wait_again(slurm, me):
    script = 'echo "$1"; test "$GIVEWAY_TASK" != 2 || test -e mended'
    values = "v=a b,50%\\,x,$c"
    command = ["sh", "-c", script, "-", "{v}"]
    sweep = me.submit("--each", values, "--at-once", "1", "--output", "out/{id}", "--", *command)
    after = me.submit("--after", sweep, "--", "true")
    last = me.submit("--after", after, "--", "true")
    of_task = me.submit("--after", f"{sweep}.3", "--", "true")
    anyway = me.submit("--after-any", sweep, "--", "true")

    assert me("wait", sweep).returncode == 1
    assert me("wait", of_task, anyway).returncode == 0
    assert me("wait", last).returncode == 130
    assert me.why(after)["reason"]["kind"] == "dependency-failed"
    assert me.why(sweep)["task_numbers"] == {"done": "1,3", "failed": "2"}
    assert (me.home / f"out/{sweep}.2").read_text() == me.ok("logs", f"{sweep}.2") == "50%,x\n"
    assert me("run", "--after", sweep, "--", "true").returncode == 130

    (me.home / "mended").touch()
    again = me("rerun", "--failed", sweep)
    assert me.ok("logs", "-f", again.stdout.strip()).endswith(".2 v=50%,x <==\n50%,x\n")
    [line] = [line for line in again.stderr.splitlines() if f"job {last} was" in line]
    me.ok("wait", line.split()[-1])
    assert_refused(me("resume", sweep), "has been run again")


def test_some_tasks_are_held_and_cancelled(me):
    sweep = me.submit("--array", "0-18:2", "--begin", "+1h", "--", "true")
    after = me.submit("--after", sweep, "--", "true")

    me.ok("hold", f"{sweep}.0-8")
    me.ok("cancel", f"{sweep}.16-18")
    me.ok("update", f"{sweep}.10", "--time-limit", "5m")

    tasks = json.loads(me.ok("status", sweep, "--json"))["jobs"]
    assert [task["held"] for task in tasks] == [True] * 5 + [False] * 5
    assert [task["state"] for task in tasks] == ["waiting"] * 8 + ["cancelled"] * 2
    assert [task["id"] for task in tasks if task["time_limit"]] == [f"{sweep}.10"]
    me.ok("cancel", f"{sweep}.0-14")
    assert me.reaches(sweep, "cancelled")["tasks"] == {"cancelled": 10}
    assert me("wait", after).returncode == 130


def test_a_failure_is_tried_again_and_the_hook_runs_once_at_the_end(slurm, me):
    hook = "sh -c 'echo $GIVEWAY_JOB_STATE $GIVEWAY_EXIT_CODE $GIVEWAY_ATTEMPT >> told'"
    script = "echo try $GIVEWAY_ATTEMPT; exit 3"
    job = me.submit("--retries", "1", "--on-exit", hook, "--", "sh", "-c", script)
    sweep = me.submit(
        "--array", "1", "--retries", "1", "--", "sh", "-c", "exit $((GIVEWAY_ATTEMPT - 2 & 1))"
    )
    after = me.submit("--after", sweep, "--", "true")

    for each in (job, f"{sweep}_1"):
        eventually(lambda each=each: me.why(each)["reason"]["kind"] == "back-off")
        slurm.release_requeued(each)

    assert me("wait", job).returncode == 3
    assert me.ok("logs", job) == "try 1\ntry 2\n"
    assert [run["exit_code"] for run in me.why(job)["runs"]] == [3, 3]
    told = me.home / "told"
    assert eventually(lambda: told.exists() and told.read_text()) == "failed 3 2\n"
    me.ok("wait", after)


def test_the_task_that_has_the_sweeps_number_is_tried_again_alone(slurm, me):
    script = "until [ -e fail-$GIVEWAY_TASK ]; do sleep 0.1; done; exit 3"
    sweep = me.submit("--array", "1-2", "--retries", "1", "--", "sh", "-c", script)
    for task in (1, 2):
        slurm.wait_for(f"{sweep}_{task}", "RUNNING")
    assert slurm.job(f"{sweep}_2").raw_id == sweep

    (me.home / "fail-2").touch()

    assert slurm.wait_for(f"{sweep}_2", "PENDING").restarts == 1
    other = slurm.job(f"{sweep}_1")
    assert (other.state, other.restarts) == ("RUNNING", 0)


def test_each_node_saves_when_preempted_and_resumes(slurm, me):
    job = me.submit("--gpus", "4", "--tier", "experiment", *SAVING)
    for rank in "01":
        me.prints(job, f"training on {rank}")

    me.ok("run", "--tier", "critical", "--", "true")
    slurm.release_requeued(job)

    me.ok("wait", job)
    assert me.ok("logs", job).count("resumed") == 2
    story = me.why(job)
    assert (story["preemptions"], story["attempts"]) == (1, 2)


def test_a_preempted_job_that_cannot_save_comes_back(slurm, me):
    slurm.run("sacctmgr", "-i", "add", "qos", "brief", "GraceTime=3")
    slurm.run("sacctmgr", "-i", "modify", "qos", "critical", "set", "Preempt+=brief")
    script = me.home / "job.sbatch"
    script.write_text("#!/bin/sh\n#SBATCH --gpus=1\nsrun sh -c 'echo up; sleep 600'\n")
    commands = [["--sbatch", script], ["--", "sh", "-c", "echo up; sleep 600"]]
    jobs = [me.submit("--tier", "brief", *command) for command in commands]
    for job in jobs:
        me.prints(job, "up")

    me.ok("run", "--tier", "critical", "--gpus", "4", "--", "true")

    assert [slurm.wait_for(job, "PENDING").restarts for job in jobs] == [1, 1]


def test_a_job_that_dies_of_slurms_own_notice_comes_back():
    settings = {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE"}
    with SlurmCluster(settings=settings) as slurm:
        training.add_qos(slurm)
        me = Login(slurm)
        command = ["sh", "-c", "echo up; sleep 600"]
        starts = [["--", "srun"], ["--gpus", "2", "--nodes", "2", "--"]]
        jobs = [me.submit("--tier", "yielding", *start, *command) for start in starts]
        for job in jobs:
            me.prints(job, "up")

        training.preempt(slurm)

        assert [slurm.wait_for(job, "PENDING").restarts for job in jobs] == [1, 1]
        assert [me.why(job)["preemptions"] for job in jobs] == [1, 1]


def test_requeue_gives_notice_and_a_hold_outlasts_it(slurm, me):
    job = me.submit(*SAVING)
    me.prints(job, "training")

    me.ok("hold", job)
    me.ok("requeue", job)

    assert me.reaches(job, "waiting")["held"]
    me.ok("release", job)
    slurm.release_requeued(job)
    assert me.ok("logs", "-f", job) == "training on 0\nresumed\n"


def test_a_job_saves_before_its_time_limit_and_does_not_count_as_done(slurm, me):
    limit = ["--time-limit", "1m", "--grace", "55s"]
    job = me.submit(*limit, *SAVING)
    turns = me.submit("--requeue-at-limit", *limit, *SAVING)
    after = me.submit("--after", job, "--", "true")

    assert (me("wait", job).returncode, me("wait", after).returncode) == (124, 130)
    assert me.ok("logs", "-f", me.ok("resume", job).strip()) == "resumed\n"
    eventually(lambda: slurm.job(turns).restarts)
    slurm.release_requeued(turns)
    assert me.ok("logs", "-f", turns) == "training on 0\nresumed\n"


def test_a_job_that_never_saves_is_stopped_at_its_limit_or_requeued(slurm, me):
    ended = me.submit("--time-limit", "1m", "--", "sleep", "600")
    turns = me.submit("--time-limit", "1m", "--requeue-at-limit", "--", "sleep", "600")

    assert me("wait", ended).returncode == 124
    story = me.why(turns)
    assert (story["state"], story["runs"][0]["reason"]["kind"]) == ("waiting", "time-limit")


def test_a_script_with_the_checkpoint_helpers_saves_and_resumes(slurm, me):
    job = me.submit("--checkpoint", "on-notice", "--", sys.executable, training.SCRIPT)
    me.prints(job, "0 step")

    me.ok("requeue", job)
    slurm.release_requeued(job)
    eventually(lambda: me.why(job)["attempts"] == 2)
    (me.home / "finish").touch()

    me.ok("wait", job)
    steps = re.findall(r"step (\d+)", me.ok("logs", job))
    assert list(map(int, steps)) == list(range(1, len(steps) + 1))
    assert me.why(job)["at_notice"] == "saved"


def test_old_records_go_but_not_those_of_waiting_jobs_nor_checkpoints(me):
    saved = me.submit("--", "sh", "-c", 'touch "$GIVEWAY_CHECKPOINT_DIR/model"')
    plain = me.submit("--", "true")
    waiting = me.submit("--begin", "+1h", "--", "true")
    me.ok("wait", saved, plain)
    root = me.home / "state/giveway-slurm"
    me.slurm.configure({"MinJobAge": 2})
    eventually(
        lambda: me.slurm.run("scontrol", "reconfigure") or not me.slurm.cluster.jobs([saved, plain])
    )
    me.slurm.configure({"MinJobAge": 3600})
    for path in [*root.glob("jobs/*"), *root.glob("cleaned-*")]:
        os.utime(path, (0, 0))

    new = me.submit("--", "true")

    assert {os.readlink(path / "id") for path in root.glob("jobs/*")} == {waiting, new}
    assert len(list(root.glob("checkpoints/*/model"))) == 1


def test_one_failing_node_ends_the_others(me):
    script = 'test "$GIVEWAY_NODE_RANK" = 1 && exit 7; sleep 600'
    assert me("run", "--gpus", "2", "--nodes", "2", "--", "sh", "-c", script).returncode == 7


@pytest.mark.frameworks
def test_torchrun_meets_on_two_nodes_with_no_options(me):
    pytest.importorskip("torch")
    (me.home / "sum.py").write_text(
        "import torch, torch.distributed as d\n"
        "d.init_process_group('gloo'); x = torch.ones(1); d.all_reduce(x); print('sum', x.item())\n"
        "d.destroy_process_group()"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "sum.py"]
    assert me.ok("run", "--gpus", "2", "--nodes", "2", "--", *torchrun).count("sum 2.0") == 2


def test_ctrl_c_cancels_and_a_signal_is_reported(me):
    with me.start("run", "--", "sh", "-c", "echo up; sleep 600", stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == "up\n"
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    killed = me("run", "--", "sh", "-c", "kill -SEGV $$")
    assert killed.returncode == 139
    assert "killed by SIGSEGV" in killed.stderr


def test_a_terminal_is_sruns(me):
    ours, theirs = pty.openpty()
    command = ["sh", "-c", 'test -t 0 && echo "$GIVEWAY_GPUS $1" > seen; exit 4', "-", ":"]
    done = me("run", "-it", "--", *command, stdin=theirs, stdout=theirs)
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, (me.home / "seen").read_text()) == (4, "1 :\n"), done


def test_a_batch_script_is_slurms_own_and_options_win_over_its_lines(slurm, me):
    script = me.home / "job.sbatch"
    script.write_text(
        '#!/bin/bash\n#SBATCH -J "a \\"b\\" #c" --gpus=2 -t 5\n#SBATCH -o out-%A-%a -a 3-4\n'
        f"#SBATCH -D {slurm.folder}\n"
        'srun echo "$SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID $SLURM_GPUS_ON_NODE $1"\n'
    )
    plain = me.submit("--sbatch", script, "--", "x")
    retried = me.submit("--gpus", "1", "--retries", "1", "--sbatch", script, "--", "y")
    script.unlink()

    me.ok("wait", plain, retried)
    for job, line in ((plain, 'a "b" #c 4 2 x\n'), (retried, 'a "b" #c 4 1 y\n')):
        assert (slurm.folder / f"out-{job}-4").read_text() == me.ok("logs", f"{job}.4") == line
    assert me.ok("logs", "-f", me.ok("rerun", f"{plain}.3").strip()).endswith("3 2 x\n")


def test_a_job_of_sbatch_itself_is_followed_and_requeued(slurm, me):
    job = slurm.submit("--open-mode=append", script="echo in $SLURM_RESTART_COUNT; sleep 600")
    me.prints(job, "in\n")

    me.ok("requeue", job)
    slurm.release_requeued(job)

    me.prints(job, "in 1\n")
    assert me.ok("logs", job).count("in\n") == 1
    assert [run["reason"] and run["reason"]["kind"] for run in me.why(job)["runs"]] == [
        "requeued",
        None,
    ]
    story = me.why(job)
    first, second = story["runs"]
    earlier = first["ended_at"] - first["started_at"]
    assert story["ran"] == pytest.approx(earlier + story["now"] - second["started_at"])
    assert story["checkpoint"] == "unknown"
    assert_refused(me("rerun", job), "no record")


def test_a_user_has_only_their_own_rights(slurm, me):
    nobody = Login(slurm, "nobody")
    roots = me.submit("--array", "1-2", "--", "sleep", "600")
    own = nobody.submit("--time-limit", "5m", "--", "sleep", "600")
    nobody.reaches(own, "running")
    me.reaches(roots, "running")

    for command in ("cancel", "hold", "requeue", "rerun"):
        assert_refused(nobody(command, roots), "root's", exit_code=77)
    assert_refused(nobody("update", own, "--time-limit", "1h"), "operators", exit_code=77)
    assert_refused(nobody("update", own, "--tier", "critical"), "operators", exit_code=77)
    assert_refused(nobody("drain", "n1"), "scontrol failed", exit_code=77)
    assert nobody.why(roots)["command"] is None
    assert_refused(nobody("logs", f"{roots}.1"), "root", exit_code=77)
    nobody.ok("cancel", "--mine")
    assert (nobody("wait", own).returncode, me.why(roots)["state"]) == (130, "running")


def test_a_drain_is_undone_but_not_that_of_another(slurm, me):
    slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad card")

    assert "--slurm --undo --all" in me.ok("drain", "--all", "--reason", "new driver")
    assert [node.reason for node in slurm.cluster.nodes()] == [
        "new driver (giveway drain)",
        "bad card",
    ]
    me.ok("drain", "--undo", "--all")
    assert ["drain" in node.states for node in slurm.cluster.nodes()] == [False, True]
    me.ok("drain", "--undo", "n2")
    eventually(lambda: all(node.is_available for node in slurm.cluster.nodes()))


def with_sbatch(me, script):
    """Put a script before the real sbatch, which it has as $real."""
    path = me.home / "bin/sbatch"
    path.parent.mkdir()
    timeout = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    path.write_text(f"#!/bin/sh\nreal={shutil.which('sbatch')}\n{script}\n{timeout}\n")
    path.chmod(0o755)
    me.environment["PATH"] = f"{path.parent}:{me.environment['PATH']}"


def test_a_submission_whose_answer_is_lost_is_found(me):
    with_sbatch(me, '$real "$@" > /dev/null')
    me.ok("run", "--", "sh", "-c", "echo ran >> runs")
    assert (me.home / "runs").read_text() == "ran\n"


def test_a_submission_that_arrives_after_it_was_given_up_runs_nothing(slurm, me):
    with_sbatch(me, 'for last; do :; done; cp "$last" late.sh')

    assert_refused(me("run", "--", "touch", me.home / "ran"), "withdrawn", exit_code=75)

    slurm.wait_for(slurm.submit(script=(me.home / "late.sh").read_text()), "FAILED")
    assert not (me.home / "ran").exists()


def test_following_outlasts_the_controller(slurm, me):
    script = "echo up; until test -e go; do sleep 0.1; done; exit 5"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with me.start("run", "--", "sh", "-c", script, **pipes) as run:
        assert run.stdout.readline() == "up\n"
        slurm.stop("slurmctld")
        while "waiting for Slurm to answer again" not in (line := run.stderr.readline()):
            assert line
        slurm.start("slurmctld")
        (me.home / "go").touch()
        assert run.wait() == 5


def test_functions_run_through_the_shared_folder(me):
    program = """
        import os, pickle
        from giveway import jobs
        def square(x):
            return x * x, "SLURM_JOB_ID" in os.environ
        job = jobs.submit(lambda: 1 / 0, slurm=True, gpus=0)
        with jobs.Executor(slurm=True) as executor:
            print(list(executor.map(square, range(3))))
        try:
            pickle.loads(pickle.dumps(job)).result(timeout=100)
        except ZeroDivisionError:
            print(job.state)
    """
    environment = me.environment | {"GIVEWAY_BACKEND": ""}
    words = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(words, env=environment, cwd=me.home, capture_output=True, text=True)
    assert done.stdout == "[(0, True), (1, True), (4, True)]\nfailed\n", done.stderr


@pytest.mark.parametrize("accounting", [True, False])
def test_jobs_that_the_controller_has_forgotten(accounting):
    with SlurmCluster(nodes=1, accounting=accounting, settings={"MinJobAge": 2}) as slurm:
        me = Login(slurm)
        done = me.submit("--", "echo", "hello")
        sweep = me.submit("--array", "0-2", "--", "sh", "-c", "exit {task}")
        assert me("wait", done, sweep).returncode == 1

        def are_forgotten():
            slurm.run("scontrol", "reconfigure")  # It purges them, which is otherwise done rarely.
            return not slurm.cluster.jobs()

        eventually(are_forgotten)

        assert me.ok("logs", done) == "hello\n"
        assert me.why(sweep)["task_numbers"] == {"done": "0", "failed": "1-2"}
        assert me("wait", f"{sweep}.2").returncode == 2
        me.ok("run", "--after", done, "--after", f"{sweep}.0", "--after-any", sweep, "--", "true")
        assert me("run", "--after", sweep, "--", "true").returncode == 130
        assert sum(me.why(me.ok("resume", sweep).strip())["tasks"].values()) == 2
        if not accounting:
            assert_refused(me("run", "--tier", "critical", "--", "true"), "needs slurmdbd")
            assert_refused(me("why", "999"), "keeps no accounts")


def test_the_small_labs_settings_give_one_queue(tmp_path):
    text = block("slurm/small-lab", "ClusterName", "ini")
    accounting = block("slurm/small-lab", "AccountingStorageType", "ini")
    (tmp_path / "slurm.conf").write_text(text + accounting)
    stated = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    of_machines = "SlurmctldHost|SlurmUser|.*(Location|Dir|File)|ProctrackType|TaskPlugin|NodeName"
    settings = {key: value for key, value in stated.items() if not re.fullmatch(of_machines, key)}
    assert stated["NodeName"] == "n[1-3] CPUs=32 RealMemory=250000 Gres=gpu:a100:4"

    with SlurmCluster(3, 4, accounting=False, settings=settings, cpus=32, memory=250000) as slurm:
        # This reads the whole file, and asks no daemon.
        parse = ["env", f"SLURM_CONF={tmp_path}/slurm.conf", "scontrol", "show", "hostnames", "a"]
        assert slurm.run(*parse) == "a\n"
        me = Login(slurm)
        assert me.ok("use", "--slurm").startswith("Commands use Slurm, in cluster lab.")
        del me.environment["GIVEWAY_BACKEND"]
        seen = me.ok("run", "--gpus", "8", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
        assert seen == "0,1,2,3\n" * 2
        sweep = me.submit("--array", "1-13", "--", "sleep", "600")
        eventually(lambda: me.why(sweep)["tasks"] == {"running": 12, "waiting": 1})
