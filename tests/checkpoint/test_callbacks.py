"""These tests run the frameworks' callbacks in one process, with files in place of a server."""

import importlib
import shutil

import pytest

from giveway.checkpoint import CheckpointError
from tests.checkpoint.runs import need

pytestmark = pytest.mark.frameworks


def gives_way(run, give_notice):
    with pytest.raises(SystemExit) as stopped:
        run()
    give_notice.clear()
    return stopped.value.code == 75


def fit(package, log, at_batch=None, then=None, resume=True, loading=None, **options):
    need("lightning")
    import torch
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import BatchSampler, RandomSampler

    from giveway.checkpoint.lightning import GiveWay

    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        """This model logs each batch that it is given."""

        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            log.append((self.current_epoch, index, batch.item()))
            if (self.current_epoch, index) == at_batch:
                then()
            return self.net(batch).sum()

        def validation_step(self, batch, index):
            log.append(f"validation after {self.global_step}")

        def on_train_epoch_end(self):
            log.append("the epoch is over")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = GiveWay()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        "cpu", max_epochs=2, callbacks=[callback], num_sanity_val_steps=0, **quiet, **options
    )
    torch.manual_seed(0)
    data = torch.arange(8.0).reshape(8, 1)
    ranked = torch.utils.data.DistributedSampler(data, 1, 0)
    wrapped = DistributedSamplerWrapper(RandomSampler(data), 1, 0)  # As Lightning does for DDP.
    loader = {
        None: lambda: torch.utils.data.DataLoader(data, shuffle=True),
        "workers": lambda: torch.utils.data.DataLoader(data, shuffle=True, num_workers=1),
        "stateful": lambda: StatefulDataLoader(data, shuffle=True),
        "wrapped": lambda: StatefulDataLoader(data, batch_sampler=BatchSampler(wrapped, 1, False)),
        "by epoch": lambda: StatefulDataLoader(data, sampler=ranked),
    }[loading]()
    trainer.fit(Model(), loader, [[0]], ckpt_path=callback.latest() if resume else None)


@pytest.mark.parametrize(
    ("package", "how", "at_batch", "options"),
    [
        ("pytorch_lightning", "file", (0, 2), {}),
        ("lightning", "sigterm", (0, 2), {"accumulate_grad_batches": 2}),
        ("lightning", "file", (0, 3), {"val_check_interval": 4}),
        ("lightning", "sigterm", (0, 7), {}),
        ("lightning", "file", (0, 2), {"loading": "workers"}),
        ("lightning", "file", (1, 2), {"loading": "workers"}),
        ("lightning", "file", (0, 2), {"loading": "stateful"}),
        ("lightning", "file", (1, 2), {"loading": "by epoch"}),
        ("lightning", "file", (1, 2), {"loading": "wrapped"}),
        ("lightning", "file", (0, 5), {"val_check_interval": 6, "accumulate_grad_batches": 3}),
    ],
)
def test_lightning_repeats_and_skips_nothing(give_notice, package, how, at_batch, options):
    whole = []
    cut = []
    fit(package, whole, **options)
    shutil.rmtree("checkpoints")

    assert gives_way(
        lambda: fit(package, cut, at_batch, lambda: give_notice(how), **options), give_notice
    )
    fit(package, cut, **options)

    assert cut == whole


def test_lightning_finishes_if_notice_comes_in_its_last_step_and_need_not_train_again(give_notice):
    fit("lightning", log := [], (1, 7), give_notice)

    assert log[-1] == "the epoch is over"
    give_notice.clear()
    fit("lightning", again := [])
    assert again == []


def test_lightning_that_would_start_over_is_refused(give_notice):
    assert gives_way(lambda: fit("lightning", [], (0, 2), give_notice), give_notice)

    with pytest.raises(CheckpointError, match=r"starts from step 0\. Pass ckpt_path"):
        fit("lightning", [], resume=False)


def train(
    log,
    at_step=None,
    then=None,
    resume=True,
    callback=True,
    batches=10,
    stops_early_at=None,
    saves=None,
    **options,
):
    saves = [] if saves is None else saves
    need("transformers")
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from giveway.checkpoint.transformers import GiveWay

    class Model(torch.nn.Linear):
        """This model returns its loss, as a Trainer expects."""

        def forward(self, inputs):
            return {"loss": super().forward(inputs).sum()}

    class Progress(TrainerCallback):
        """This callback logs each step, and acts at one of them."""

        def on_step_end(self, args, state, control, **_):
            log.append(state.global_step)
            if state.global_step == at_step:
                then()

        def on_save(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stops_early_at
            saves.append(state.global_step)

    give_way = GiveWay()
    args = TrainingArguments("out", max_steps=8, use_cpu=True, disable_tqdm=True, **options)
    data = [{"inputs": torch.ones(1)}] * 8 * batches
    callbacks = [Progress(), *[give_way] * callback]
    trainer = Trainer(Model(1, 1), args, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=give_way.latest("out") if resume else None)
    return args


def test_transformers_passes_over_saves_that_are_damaged_or_cut_short(
    give_notice, tmp_path, capsys
):
    assert gives_way(
        lambda: train([], 6, lambda: give_notice("sigterm"), save_steps=2), give_notice
    )
    (tmp_path / "out/checkpoint-6/giveway-checkpoint.json").unlink()
    (tmp_path / "out/checkpoint-4/optimizer.pt").write_text("other")

    args = train(log := [], save_steps=2, save_total_limit=2)

    assert (log, args.save_total_limit) == ([3, 4, 5, 6, 7, 8], 2)
    assert "optimizer.pt is not as it was written" in capsys.readouterr().err
    kept = sorted(path.name for path in tmp_path.glob("out/checkpoint-*"))
    assert kept == ["checkpoint-6", "checkpoint-8"]


def test_transformers_never_saves_over_a_whole_checkpoint(give_notice):
    saves = []

    assert gives_way(
        lambda: train([], 4, give_notice, batches=4, saves=saves, save_steps=4), give_notice
    )

    assert saves == [4, 5]


def test_transformers_that_stops_early_at_its_notice_is_finished(give_notice):
    train(log := [], 3, give_notice, stops_early_at=3)

    assert log == [1, 2, 3]


def test_transformers_resumes_a_run_from_before_the_callback(give_notice, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train([], 5, lambda: 1 / 0, callback=False, save_steps=2)
    (tmp_path / "out/checkpoint-4/trainer_state.json").unlink()

    train(log := [])

    assert log == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"resume": False}, "starts from step 0"),
        ({"save_only_model": True}, "save_only_model"),
        ({"enable_jit_checkpoint": True}, "look finished"),
    ],
)
def test_transformers_that_would_lose_its_progress_is_refused(give_notice, options, said):
    assert gives_way(lambda: train([], 3, give_notice, save_strategy="no"), give_notice)

    with pytest.raises((CheckpointError, ValueError), match=said):
        train([], **options)
