"""These tests train two models in one job, with Lightning and with Transformers."""

import gc

import pytest

from giveway.checkpoint import CheckpointError
from tests.checkpoint.exact.test_tables import load

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def job_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("GIVEWAY_CHECKPOINT_DIR", str(tmp_path / "job"))


def lightning_fit(job, give_way, epochs, asked=None):
    table = load("lightning_table")
    model = table.Model(job, batch_size=6)
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = table.lightning.Trainer(
        "cpu", callbacks=[give_way], max_epochs=epochs, **options | table._QUIET
    )
    trainer.fit(model, ckpt_path=(asked or give_way).latest())
    return model.state_dict()


def transformers_fit(job, give_way, epochs, asks_first=False):
    table = load("transformers_table")
    gc.freeze()  # The Trainer collects garbage at each start, and would walk all that is imported.
    args = table.TrainingArguments(
        "out", num_train_epochs=epochs, per_device_train_batch_size=2, use_cpu=True
    )
    samples = [{"inputs": table.torch.rand(2), "labels": table.torch.ones(1)} for _ in range(4)]
    early = asks_first and give_way.latest("out")
    trainer = table.Trainer(table.Model(job), args, None, samples, callbacks=[give_way])
    trainer.train(resume_from_checkpoint=early or give_way.latest("out"))
    return trainer.model.state_dict()


FITS = {"lightning": lightning_fit, "transformers": transformers_fit}


def steps_of(job):
    return [facts for facts in job.story if facts[0] != "epoch"]


@pytest.mark.slow
@pytest.mark.parametrize("shares_callback", [False, True])
@pytest.mark.parametrize("framework", FITS)
def test_each_fold_trains_and_resumes_its_own_model(
    give_notice, monkeypatch, tmp_path, framework, shares_callback
):
    new_callback = load(f"{framework}_table").GiveWay

    def folds(job):
        shared = new_callback() if shares_callback else None
        return [FITS[framework](job, shared or new_callback(), epochs=1) for _ in range(2)]

    alone = load("trial").Job(give_notice)
    expected = alone.finish(folds)
    assert len(steps_of(alone)) == 4

    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    monkeypatch.setenv("GIVEWAY_CHECKPOINT_DIR", str(tmp_path / "second/job"))
    job = load("trial").Job(give_notice, notice_at=[len(alone.story) // 2])
    assert job.finish(folds) == expected
    assert (job.story, job.preemptions) == (alone.story, 1)


@pytest.mark.parametrize("framework", FITS)
def test_a_trainer_with_more_epochs_goes_on_from_the_last(give_notice, framework):
    give_way = load(f"{framework}_table").GiveWay()
    job = load("trial").Job(give_notice)

    job.finish(lambda job: [FITS[framework](job, give_way, epochs) for epochs in (1, 2)])

    assert len(steps_of(job)) == 4


def test_lightning_may_ask_another_callback_for_the_latest_checkpoint(give_notice):
    new_callback = load("lightning_table").GiveWay
    job = load("trial").Job(give_notice, notice_at=[0])

    job.finish(lambda job: lightning_fit(job, new_callback(), 1, asked=new_callback()))

    assert (len(steps_of(job)), job.preemptions) == (2, 1)
    assert new_callback().latest().endswith("step-2/trainer.ckpt")


def test_transformers_refuses_the_checkpoint_of_an_earlier_fold(give_notice):
    new_callback = load("transformers_table").GiveWay

    def folds(job):
        return [transformers_fit(job, new_callback(), 1, asks_first=True) for _ in range(2)]

    with pytest.raises(CheckpointError, match="belongs to an earlier training of this job"):
        load("trial").Job(give_notice).finish(folds)
