"""This table has a training for each stateful callback of Lightning, and each shape of its loop."""

from functools import partial
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn, optim
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from giveway.checkpoint.lightning import GiveWay
from tests.checkpoint.in_process import Noisy

_QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def step_schedule(optimizer):
    return optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def plateau(optimizer, monitor, interval="epoch"):
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, threshold=100)
    return {"scheduler": schedule, "monitor": monitor, "interval": interval}


class Model(lightning.LightningModule):
    """This model tells its job of each batch, validation and epoch."""

    def __init__(self, job, norm=nn.Identity, schedule=step_schedule, batch_size=4, loader=None):
        super().__init__()
        self.note = lambda *facts: job.note(*facts)  # A copy of the model must not copy the job.
        self.make_schedule = schedule
        self.make_loader = loader or partial(DataLoader, Noisy())
        self.batch_size = batch_size
        self.lr = 0.05
        self.backbone = nn.Sequential(nn.Linear(2, 4), norm(4), nn.Dropout(0.2))
        self.head = nn.Linear(4, 1)
        self.mean_loss = torchmetrics.MeanMetric()
        self.register_buffer("batches_ended", torch.zeros(()))

    def loss(self, batch):
        return (self.head(self.backbone(batch)) - 1).square().mean()

    def is_searching(self):
        return not any(isinstance(callback, GiveWay) for callback in self.trainer.callbacks)

    def training_step(self, batch, index):
        loss = self.loss(batch)
        if not self.is_searching():
            rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
            self.note(self.current_epoch, index, self.global_step, rates, loss)
        self.mean_loss(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        self.batches_ended += 1

    def validation_step(self, batch, index):
        loss = self.loss(batch)
        if not (self.trainer.sanity_checking or self.is_searching()):
            self.note("validation", loss)
        self.log("val_loss", loss)

    def on_train_epoch_end(self):
        if not self.is_searching():
            self.note("epoch", dict(self.trainer.callback_metrics))

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = optim.SGD(trained, lr=self.lr, momentum=0.5)
        return [optimizer], [self.make_schedule(optimizer)]

    def train_dataloader(self):
        return self.make_loader(batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return self.make_loader(batch_size=12)


class Sampled(Model):
    """This model validates on a sample, which a generator of its own draws."""

    def __init__(self, job, shared=False):
        super().__init__(job)
        self.shared = torch.Generator().manual_seed(1) if shared else None

    def train_dataloader(self):
        return DataLoader(Noisy(), 4, shuffle=True, generator=self.shared)

    def val_dataloader(self):
        generator = self.shared or torch.Generator().manual_seed(2)
        return DataLoader(Noisy(), 2, shuffle=True, generator=generator)


class Manual(Model):
    """This model steps its optimizer and its scheduler itself."""

    automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()
        self.lr_schedulers().step()


def train(job, *makers, kind=Model, model_options=None, logs=False, tune=False, **options):
    model = kind(job, **model_options or {})
    give_way = GiveWay(folder="saves")
    others = [make() for make in makers]
    keeps_best = logs or any(isinstance(each, callbacks.ModelCheckpoint) for each in others)
    trainer = lightning.Trainer(
        "cpu",
        callbacks=[give_way, *others],
        logger=logs and CSVLogger("logs"),
        enable_checkpointing=keeps_best,
        **_QUIET | {"max_epochs": 3} | options,
    )
    if tune:
        Tuner(trainer).lr_find(model, min_lr=0.001, max_lr=0.1, num_training=15)
    trainer.fit(model, ckpt_path=give_way.latest())
    best = keeps_best and Path(trainer.checkpoint_callback.best_model_path).name
    kept = sorted(str(path) for path in Path().rglob("*.ckpt") if path.parts[0] != "saves")
    settings = (trainer.global_step, model.lr, model.batch_size, best, kept)
    if shared := getattr(model, "shared", None):
        settings += (shared.get_state(),)  # A validation after the fit would draw from it.
    return model.state_dict(), dict(trainer.callback_metrics), settings


def case(*makers, **options):
    return lambda job: train(job, *makers, **options)


def stopping(monitor="val_loss", **options):
    """No result improves by 9, so this stops at the third check."""
    return partial(callbacks.EarlyStopping, monitor, 9, 2, **options)


class StepTimer(callbacks.Timer):
    """This timer's time is up after five steps, so that the test reads no clock."""

    def on_train_batch_end(self, trainer, *_):
        self._offset += 1
        super().on_train_batch_end(trainer)

    def time_elapsed(self, stage=None):
        return self._offset


class EpochAveraging(callbacks.WeightAveraging):
    """This callback averages the weights once in each epoch."""

    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def on_plateau(monitor, interval="epoch"):
    return {"schedule": partial(plateau, monitor=monitor, interval=interval)}


def lasting_workers(**options):
    return DataLoader(Noisy(0), num_workers=1, persistent_workers=True, **options)


SWA = partial(callbacks.StochasticWeightAveraging, 0.01, 2, annealing_epochs=2)
PRUNING = partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2)
BEST = partial(callbacks.ModelCheckpoint, monitor="val_loss", mode="max")
SMALL_BATCHES = {"model_options": {"batch_size": 2}}
WITH_NORM = {"norm": nn.BatchNorm1d}
SAMPLED = {"kind": Sampled, "limit_val_batches": 1}

TRAININGS = {
    "plain": case(),
    "manual optimization": case(kind=Manual),
    "accumulated gradients": case(accumulate_grad_batches=2),
    "one step in an epoch": case(model_options={"batch_size": 12}, max_epochs=5),
    "validation after each batch": case(val_check_interval=1),
    "validation across epochs": case(val_check_interval=2, check_val_every_n_epoch=None),
    "sampled validation": case(partial(BEST, "best"), **SAMPLED),
    "sampled validation in some epochs": case(check_val_every_n_epoch=2, max_epochs=4, **SAMPLED),
    "sampled validation that is reloaded": case(
        reload_dataloaders_every_n_epochs=1, val_check_interval=1, **SAMPLED
    ),
    "one generator for both loaders": case(model_options={"shared": True}, **SAMPLED),
    "no validation": case(limit_val_batches=0),
    "max_steps in mid-epoch": case(max_steps=7),
    "limited batches": case(limit_train_batches=2),
    "reloaded data": case(reload_dataloaders_every_n_epochs=1),
    "a stateful loader": case(model_options={"loader": partial(StatefulDataLoader, Noisy())}),
    "lasting workers": case(model_options={"loader": lasting_workers}, max_epochs=2),
    "mixed precision": case(precision="bf16-mixed"),
    "a plateau of validation": case(model_options=on_plateau("val_loss"), val_check_interval=2),
    "a plateau of the epoch's loss": case(model_options=on_plateau("loss_epoch")),
    "a plateau at each step": case(model_options=on_plateau("loss_step", "step")),
    "EarlyStopping": case(stopping(), max_epochs=5),
    "EarlyStopping in mid-epoch": case(stopping(), val_check_interval=1),
    "EarlyStopping before min_epochs": case(
        stopping(stopping_threshold=99), min_epochs=2, max_epochs=5
    ),
    "EarlyStopping on a torchmetric": case(stopping("mean_loss"), max_epochs=5),
    "StochasticWeightAveraging": case(SWA, max_epochs=4),
    "StochasticWeightAveraging with batch norm": case(SWA, model_options=WITH_NORM),
    "WeightAveraging": case(EpochAveraging),
    "EMAWeightAveraging": case(
        partial(callbacks.EMAWeightAveraging, decay=0.5), model_options=WITH_NORM
    ),
    "ModelCheckpoint": case(partial(BEST, "best", save_top_k=2, save_last=True)),
    "ModelCheckpoint by steps": case(
        partial(callbacks.ModelCheckpoint, "best", every_n_train_steps=2)
    ),
    "ModelCheckpoint in the logger's folder": case(BEST, logs=True),
    "Timer": case(partial(StepTimer, {"seconds": 5})),
    "GradientAccumulationScheduler": case(
        lambda: callbacks.GradientAccumulationScheduler({1: 2}), **SMALL_BATCHES
    ),
    "BackboneFinetuning": case(
        partial(callbacks.BackboneFinetuning, 1, train_bn=False), model_options=WITH_NORM
    ),
    "ModelPruning": case(PRUNING),
    "ModelPruning that keeps its masks": case(
        partial(PRUNING, make_pruning_permanent=False, use_lottery_ticket_hypothesis=False)
    ),
    "LearningRateFinder": case(
        partial(callbacks.LearningRateFinder, 0.001, 0.1, 15), **SMALL_BATCHES
    ),
    "BatchSizeFinder": case(partial(callbacks.BatchSizeFinder, max_trials=1)),
    "Tuner": case(tune=True, **SMALL_BATCHES),
    "SpikeDetection": case(partial(callbacks.SpikeDetection, atol=99)),
    "LearningRateMonitor": case(callbacks.LearningRateMonitor, logs=True),
}

COSTLY = {
    "plain",
    "manual optimization",
    "validation across epochs",
    "a plateau of validation",
    "EarlyStopping in mid-epoch",
    "ModelCheckpoint",
    "ModelPruning that keeps its masks",
    "lasting workers",
    "BatchSizeFinder",
    "Tuner",
    "LearningRateMonitor",
    "mixed precision",
    "limited batches",
    "reloaded data",
    "no validation",
    "sampled validation in some epochs",
    "sampled validation that is reloaded",
    "one generator for both loaders",
    "WeightAveraging",
    "ModelCheckpoint by steps",
    "EarlyStopping on a torchmetric",
}
