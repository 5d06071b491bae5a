"""These tests check what a run says when it resumes, has nothing to train, or cannot be exact."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from giveway.checkpoint import CheckpointError
from tests.checkpoint.exact.test_tables import load

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

TRAINERS = ["lightning", "transformers"]
STOPS_EARLY = {"lightning": "EarlyStopping", "transformers": "early stopping by steps"}
LONGER = {"lightning": {"max_epochs": 4}, "transformers": {"num_train_epochs": 4}}


@pytest.fixture
def new_job(give_notice, monkeypatch, tmp_path):
    """Return a function that makes a job, each with its own files but all in one folder."""
    jobs = []

    def new_job(notice_at=()):
        monkeypatch.setenv("GIVEWAY_SAVED_FILE", str(tmp_path / f"saved-{len(jobs)}"))
        jobs.append(load("trial").Job(give_notice, notice_at))
        return jobs[-1]

    return new_job


def our_lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("giveway:")]


@pytest.mark.parametrize("framework", ["pytorch", *TRAINERS])
def test_resuming_prints_one_line_and_so_does_having_nothing_to_train(new_job, capsys, framework):
    train = load(f"{framework}_table").train
    job = new_job(notice_at=[0])

    job.finish(train)
    gave_way, resumed = our_lines(capsys)
    job.finish(train)

    assert "step 1 is saved" in gave_way
    assert "resuming after step 1, from " in resumed
    assert "nothing" in our_lines(capsys)[-1]


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_new_job_in_a_finished_folder_fails_unless_it_has_more_to_train(new_job, framework):
    train = load(f"{framework}_table").train
    new_job().finish(train)

    with pytest.raises(CheckpointError, match="training had already ended at step 9, in "):
        new_job().finish(train)

    longer = new_job()
    longer.finish(partial(train, **LONGER[framework]))
    assert sum(facts[0] == "epoch" for facts in longer.story) == 1


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_new_job_trains_on_where_another_was_stopped_early(new_job, framework):
    train = load(f"{framework}_table").TRAININGS[STOPS_EARLY[framework]]
    new_job().finish(train)

    second = new_job()
    second.finish(train)

    assert second.story


def test_transformers_stays_stopped_in_a_checkpoint_of_the_first_release(new_job):
    train = load("transformers_table").TRAININGS[STOPS_EARLY["transformers"]]
    job = new_job()
    ended = job.finish(train)
    [added_since] = Path("out").glob("*/giveway-ended")
    shutil.rmtree(added_since)

    assert job.finish(train) == ended


def test_lightning_says_at_the_start_what_it_cannot_resume(new_job, capsys):
    table = load("lightning_table")
    from tests.checkpoint.in_process import Stream

    class Annealed(table.Model):
        """This model sets something at each epoch's start."""

        def on_train_epoch_start(self):
            self.temperature = self.current_epoch

    def stream(batch_size, **_):
        return table.DataLoader(Stream(), batch_size)

    options = {"kind": Annealed, "model_options": {"loader": stream}, "max_epochs": 1}
    new_job().finish(table.case(reload_dataloaders_every_n_epochs=2, **options))

    of_data, of_reloading, of_hook = our_lines(capsys)
    assert "may not end exactly as one left alone: Lightning reads an IterableDataset" in of_data
    assert "reload_dataloaders_every_n_epochs" in of_reloading
    assert "skips Annealed.on_train_epoch_start" in of_hook


def test_transformers_says_at_the_start_what_it_cannot_resume(new_job, capsys):
    table = load("transformers_table")

    class Masked(list):
        """This dataset draws random numbers, as the masking of words does."""

        def __getitem__(self, index):
            return {"inputs": table.torch.rand(2), "labels": table.torch.ones(1)}

    new_job().finish(table.case(data=Masked(range(12)), ignore_data_skip=True, max_steps=2))

    of_skipping, of_drawing = our_lines(capsys)
    assert "with ignore_data_skip" in of_skipping
    assert "random numbers that loading the data draws" in of_drawing
