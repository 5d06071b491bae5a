"""What a job decides under Slurm, without a cluster. tests/slurm has the real one."""

import os
import subprocess
import sys

import pytest

from giveway._slurm import notice
from giveway.checkpoint import CheckpointError, Checkpoints
from giveway.checkpoint import _discovery as discovery
from giveway.checkpoint._client import Save
from giveway.checkpoint._on_slurm.progress import note_attempt
from giveway.checkpoint._on_slurm.unsaved import Unsaved
from tests.support import ROOT

JOB = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "lab", notice.VARIABLE: "1"}
BATCH = JOB | {"ENVIRONMENT": "BATCH", "SLURM_SUBMIT_DIR": "/home/ada"}


def test_the_manual_gives_the_options_that_get_a_job_notice():
    page = (ROOT / "docs/slurm/checkpoints.md").read_text()

    signal = f"--signal={notice.SIGNAL}@{notice.SECONDS_BEFORE_LIMIT}"
    assert f"#SBATCH {signal}\n#SBATCH --requeue\n#SBATCH --open-mode=append\n" in page
    assert f"export {notice.VARIABLE}=1\n" in page


@pytest.mark.parametrize(
    ("variables", "folder", "hears"),
    [
        (BATCH, "/home/ada/checkpoints/lab-7", True),
        (BATCH | {"SLURM_RESTART_COUNT": "2"}, "/home/ada/checkpoints/lab-7", True),
        (BATCH | {"GIVEWAY_CHECKPOINT_DIR": "/scratch/a"}, "/scratch/a", True),
        (JOB, "checkpoints", True),
        (BATCH | {notice.VARIABLE: "0"}, "checkpoints", False),
        # These are what `run --sbatch` sets, and a server that itself runs in a Slurm job.
        (BATCH | {"SLURM_CLUSTER_NAME": ""}, "checkpoints", False),
        (BATCH | {"GIVEWAY_SAVED_FILE": "saved"}, "checkpoints", False),
    ],
)
def test_only_a_real_batch_job_gets_a_folder_of_its_own(
    give_notice, monkeypatch, tmp_path, variables, folder, hears
):
    monkeypatch.delenv("GIVEWAY_SAVED_FILE")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert Checkpoints().folder == tmp_path / folder
    assert discovery.find_client().requeues_itself == hears


def test_a_misspelt_request_for_notice_is_refused(give_notice, monkeypatch):
    monkeypatch.delenv("GIVEWAY_SAVED_FILE")
    monkeypatch.setenv(notice.VARIABLE, "yes")

    with pytest.raises(CheckpointError, match="is 'yes', and must be 1 or 0"):
        Checkpoints()


OF_THE_FIRST_RELEASE = """
import signal
from giveway.checkpoint import Checkpoints, has_notice

checkpoints = Checkpoints()
last = checkpoints.latest()
step = last.step + 1 if last else 1
signal.raise_signal(signal.SIGURG)
print(step, has_notice(), signal.getsignal(signal.SIGTERM).name)
with checkpoints.save(step) as folder:
    (folder / "state").touch()
"""


@pytest.mark.parametrize("named", [{}, {"GIVEWAY_CHECKPOINT_DIR": "checkpoints"}])
def test_a_job_that_asks_for_no_notice_resumes_from_the_last_and_keeps_its_signals(tmp_path, named):
    (tmp_path / "train.py").write_text(OF_THE_FIRST_RELEASE)
    for step in (1, 2):
        job = BATCH | named | {"SLURM_JOB_ID": str(step), "SLURM_SUBMIT_DIR": str(tmp_path)}
        del job[notice.VARIABLE]
        words = [sys.executable, "train.py"]

        done = subprocess.run(words, env=job, cwd=tmp_path, capture_output=True, text=True)

        assert (done.stdout, done.stderr) == (f"{step} False SIG_DFL\n", "")
    assert len(list(tmp_path.glob("checkpoints/save-*"))) == 2


@pytest.mark.parametrize(
    ("saves", "attempts"),
    [
        ([("a", 5), ("a", 9), ("a", 9), ("a", 12), ("a", 12), ("a", 13)], None),
        ([("a", 5), ("a", 5), ("a", 5)], 3),
        ([("a", 50), ("a", 51), ("a", 49), ("a", 50)], 4),
        ([("a", 50), ("training-2", 9), ("training-3", 8), ("training-4", 7)], None),
        ([("at-noon", 50), ("at-one", 51), ("at-two", 52)], 3),
        ([None] * 20, 20),
    ],
)
def test_a_job_ends_when_its_attempts_get_no_further(tmp_path, saves, attempts):
    causes = [
        note_attempt(tmp_path, "lab-7", save and Save(tmp_path / save[0], save[1]))
        for save in saves
    ]

    assert next((number for number, cause in enumerate(causes, 1) if cause), None) == attempts


def test_named_trainings_get_further_if_each_saves_again_before_the_next(tmp_path):
    for number, name in enumerate("abcd"):
        (tmp_path / name).mkdir()
        assert note_attempt(tmp_path, "lab-7", Save(tmp_path / name, 5)) is None
        os.utime(tmp_path / name, (number, number))


def test_one_process_requeues_once_all_have_saved(tmp_path, monkeypatch):
    first = Unsaved(tmp_path / "unsaved")
    monkeypatch.setattr(os, "getpid", lambda: 1)
    second = Unsaved(tmp_path / "unsaved")
    first.join()
    second.join()

    first.leave()
    assert first.claim() is None
    second.leave()
    assert (second.claim(), first.claim()) == (True, False)


def test_a_batch_job_names_the_checkpoints_that_it_leaves_alone_until_it_is_given_them(tmp_path):
    def train(steps, **variables):
        words = [sys.executable, ROOT / "examples/train_loop.py", str(steps)]
        return subprocess.run(words, env=variables, cwd=tmp_path, capture_output=True, text=True)

    with Checkpoints(tmp_path / "checkpoints").save(2) as folder:
        (folder / "total").write_text("3")
    in_a_step = BATCH | {"SLURM_SUBMIT_DIR": str(tmp_path), "SLURM_STEP_ID": "0"}

    apart = train(1, **in_a_step)
    given = train(3, **in_a_step, GIVEWAY_CHECKPOINT_DIR="checkpoints")

    assert apart.stdout == "step 1\ntotal 1\n"
    assert "To do so, set GIVEWAY_CHECKPOINT_DIR=checkpoints." in apart.stderr
    assert (given.stdout, given.stderr) == ("step 3\ntotal 6\n", "")
