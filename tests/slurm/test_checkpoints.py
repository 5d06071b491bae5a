"""Scripts that use giveway.checkpoint, on a real Slurm with no Giveway server."""

import shlex
import shutil
import subprocess
import sys

import pytest

from giveway._slurm import notice
from tests.checkpoint.runs import EXAMPLES, HERE, need, outside_giveway, python, story
from tests.slurm import training
from tests.slurm.cluster import PREEMPTING, SlurmCluster
from tests.slurm.training import BY_THE_SCRIPT, ONE_NODE, SEVERAL_NODES
from tests.support import eventually, free_port

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.xdist_group("slurm checkpoints")]

COMMAND = "srun python train.py"


@pytest.fixture(scope="module")
def shared_slurm():
    with SlurmCluster(settings=PREEMPTING) as slurm:
        training.add_qos(slurm)
        yield slurm


@pytest.fixture
def slurm(shared_slurm):
    yield shared_slurm
    shared_slurm.cancel_all()


@pytest.fixture
def without_user_signal(slurm):
    slurm.configure({notice.OLD_PREEMPT_SETTING[0]: None})
    yield
    slurm.cancel_all()
    slurm.configure(PREEMPTING)


def running(command):
    return ONE_NODE.replace(COMMAND, command)


def test_a_job_requeues_itself_before_its_time_limit(slurm):
    job = training.submit(slurm)
    job.trains()

    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")

    job.prints("requeueing")

    slurm.wait_for(job.id, "PENDING")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.resumes_and_finishes()


@pytest.mark.parametrize("inherited", ["", "SLURM_STEP_ID=3"])
def test_a_script_that_srun_did_not_start_hears_too_and_its_next_line_waits(slurm, inherited):
    job = training.submit(slurm, script=running(f"{inherited} python train.py\necho next line"))
    job.listens()

    training.preempt(slurm)

    job.resumes_and_finishes()
    assert job.output().count("next line") == 1
    assert not list(job.folder.glob("checkpoints/*/.giveway-unsaved-*"))


@pytest.mark.parametrize("command", [COMMAND, "python train.py"])
def test_a_grace_that_starts_with_sigterm(slurm, without_user_signal, command):
    job = training.submit(slurm, script=running(command))
    job.trains()
    if command != COMMAND:
        job.listens()

    training.preempt(slurm)

    job.resumes_and_finishes()


def test_notice_by_hand_reaches_a_script_without_srun_and_harms_no_other_job(slurm):
    other = slurm.submit()
    job = training.submit(slurm, script=running("python train.py"))
    slurm.wait_for(other, "RUNNING")
    job.listens()

    slurm.run(*notice.notice_command(other))
    job.give_notice()

    job.resumes_and_finishes()
    assert (slurm.job(other).state, slurm.job(other).restarts) == ("RUNNING", 0)


def test_the_job_is_requeued_once_and_only_when_its_slowest_task_has_saved(slurm):
    script = running("srun --kill-on-bad-exit python train.py apart")
    job = training.submit(slurm, "-N2", "--gpus=2", script=script)
    job.trains(0)
    job.trains(1)

    job.give_notice()

    job.resumes_and_finishes(tasks=2)
    assert job.output().count("giveway: requeueing") == 1


def test_the_last_task_of_an_array_requeues_itself_alone_and_has_its_own_folder(slurm):
    array = training.submit(slurm, "--array=1-2")
    first, last = array.task(1), array.task(2)
    first.trains()
    last.trains()
    assert slurm.job(last.id).raw_id == array.id

    last.give_notice()

    last.resumes_and_finishes()
    assert first.ends("COMPLETED").restarts == 0
    assert len(list(array.folder.glob("checkpoints/test-*"))) == 2


def test_a_cancelled_job_saves_and_stays_cancelled_and_the_next_does_not_resume_it(slurm):
    job = training.submit(slurm)
    job.trains()

    slurm.run("scancel", job.id)

    assert job.ends("CANCELLED").restarts == 0
    assert list(job.folder.glob(f"checkpoints/test-{job.id}/save-*"))
    slurm.run(*notice.requeue_command(job.id))
    assert slurm.job(job.id).state == "CANCELLED"
    other = training.submit(slurm, folder=job.folder)
    other.prints("0 begins after 0")


def test_a_script_that_does_not_ask_for_notice_is_left_to_slurm(slurm, without_user_signal):
    script = "#!/bin/sh\n#SBATCH --gpus=1\nsrun python train.py\n"
    job = training.submit(slurm, script=script)
    job.trains()

    training.preempt(slurm)

    eventually(lambda: slurm.job(job.id).state != "RUNNING")
    assert "giveway" not in job.output()
    assert not (job.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("options", "signal", "cause"),
    [(["--no-requeue"], "URG", "without --requeue"), ([], "TERM", "no notice from Slurm")],
)
def test_a_job_that_is_not_to_be_requeued_saves_and_says_why(slurm, options, signal, cause):
    job = training.submit(slurm, *options)
    job.trains()

    slurm.run("scancel", f"--signal={signal}", job.id)

    eventually(lambda: slurm.job(job.id).has_ended, job.output)
    assert slurm.job(job.id).restarts == 0
    assert f"{cause}. Step " in job.output()


def test_an_interactive_job_saves_and_is_resumed_by_hand(slurm, tmp_path):
    words = ["srun", "--job-name=by-hand", sys.executable, training.SCRIPT]
    how = {"env": slurm.environment | {notice.VARIABLE: "1"}, "cwd": tmp_path, "text": True}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **how) as srun:
        assert "0 step 1\n" in srun.stdout
        [job] = [job for job in slurm.cluster.jobs() if job.name == "by-hand"]
        slurm.run(*notice.notice_command(job.id))
        _, warnings = srun.communicate()

    assert (srun.returncode, "it is not a batch job" in warnings) == (75, True), warnings
    [saved] = tmp_path.glob("checkpoints/save-*")
    (tmp_path / "finish").touch()
    again = subprocess.run(words, capture_output=True, **how)
    assert f"begins after {saved.name.rpartition('-')[2]}\n" in again.stdout


def test_a_job_that_gets_no_further_is_not_requeued_for_ever(slurm):
    job = training.submit(slurm, script=running(f"{COMMAND} stuck"))

    for attempt in (1, 2, 3):
        job.trains(attempt=attempt)
        job.give_notice()
        if attempt < 3:
            job.is_requeued()

    assert job.ends("FAILED").restarts == 2
    assert "2 attempts in a row have got no further than step 0" in job.output()


def test_without_slurms_commands_the_batch_script_can_requeue(slurm):
    line = BY_THE_SCRIPT.replace("python", f"env PATH=/nowhere {sys.executable}")
    job = training.submit(slurm, script=running(line))
    job.trains()

    job.give_notice()

    job.resumes_and_finishes()
    assert "Slurm's commands are not on PATH" in job.output()


def test_an_ordinary_user_may_requeue_their_own_job(slurm):
    # The checkout and its Python may be closed to other users.
    copy = slurm.folder / "source"
    shutil.copytree(EXAMPLES.parent / "src/giveway", copy / "giveway")
    command = f"PYTHONPATH={copy} srun /usr/bin/python3 train.py"
    job = training.submit(slurm, script=running(command), user="nobody")
    job.trains()

    job.give_notice()

    job.resumes_and_finishes()


TORCHRUN = SEVERAL_NODES.partition("NOTICE=1\n")[2]
ON_ONE_NODE = "torchrun --standalone --nproc-per-node=2 train.py"


@pytest.mark.parametrize(
    ("framework", "example", "launch"),
    [
        ("torch", EXAMPLES / "train_pytorch.py", TORCHRUN),
        ("torch", EXAMPLES / "train_pytorch.py", ON_ONE_NODE),
        (
            "lightning",
            EXAMPLES / "train_lightning.py",
            # Lightning would look up the node's name, which only Slurm knows here.
            "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 srun python train.py 2",
        ),
        ("transformers", EXAMPLES / "train_transformers.py", TORCHRUN),
        ("deepspeed", HERE / "deepspeed_on_gloo.py", TORCHRUN),
    ],
    ids=["torchrun", "torchrun without srun", "lightning", "transformers", "deepspeed"],
)
def test_two_ranks_are_preempted_and_end_bit_identical(slurm, tmp_path, framework, example, launch):
    need(framework)
    more = [2] if framework == "lightning" else []
    alone = story(outside_giveway(tmp_path, example, 3, *more, ranks=2).stdout)
    paced = shlex.join(map(str, [HERE / "paced.py", 8, example, 3]))
    variables = shlex.join(python()[1:-1])
    command = launch.replace("train.py", paced).replace("29500", str(free_port()))
    script = SEVERAL_NODES.replace(TORCHRUN, f"export {variables} PYTHONUNBUFFERED=1\n{command}")
    shape = ["-N1", "--ntasks-per-node=2"] if launch != TORCHRUN else ["--gpus-per-node=1"]
    job = training.submit(slurm, *shape, script=script)
    job.prints("holding at 8.")
    if launch == ON_ONE_NODE:
        job.listens()

    training.preempt(slurm)

    job.is_requeued()
    eventually(lambda: slurm.job(job.id).has_ended, job.output, patience=600)
    assert (slurm.job(job.id).state, story(job.output())) == ("COMPLETED", alone), job.output()
    assert job.output().count("giveway: requeueing") == 1
    assert "of this job" not in job.output()
