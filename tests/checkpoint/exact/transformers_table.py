"""This table has a training for each way in which a Transformers Trainer saves, judges or stops."""

from pathlib import Path

import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from giveway.checkpoint.transformers import GiveWay


class Model(nn.Module):
    """This model has a dropout and a batch norm, and tells its job of each batch."""

    def __init__(self, job):
        super().__init__()
        self.job = job
        self.net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    def forward(self, inputs, labels):
        loss = (self.net(inputs) - labels).square().mean()
        self.job.note(self.training, loss)
        return {"loss": loss}


class Epochs(TrainerCallback):
    """This callback tells its job of each epoch's end."""

    def __init__(self, job):
        self.job = job

    def on_epoch_end(self, args, state, control, **_):
        self.job.note("epoch", state.epoch)


def train(job, patience=(), rows=12, added_later=False, data=None, **options):
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.05}
    settings["logging_steps"] = 4
    args = TrainingArguments("out", use_cpu=True, disable_tqdm=True, **settings | options)
    samples = [{"inputs": torch.rand(2), "labels": torch.ones(1)} for _ in range(rows)]
    give_way = GiveWay()
    # No result improves by 9, so each of these stops when its patience is used up.
    stoppers = [EarlyStoppingCallback(evaluations, 9) for evaluations in patience]
    callbacks = [Epochs(job), *stoppers]
    if not added_later:
        callbacks.insert(0, give_way)
    trainer = Trainer(
        Model(job), args, None, data or samples, eval_dataset=samples[:4], callbacks=callbacks
    )
    if added_later:
        trainer.add_callback(give_way)
    output = trainer.train(resume_from_checkpoint=give_way.latest("out"))
    state = trainer.state
    best = (state.best_metric, state.best_global_step, state.best_model_checkpoint)
    logged = [(entry["step"], entry["loss"]) for entry in state.log_history if "loss" in entry]
    kept = sorted(path.name for path in Path("out").glob("checkpoint-*"))
    return trainer.model.state_dict(), state.global_step, best, output.training_loss, logged, kept


def case(**options):
    return lambda job: train(job, **options)


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
BY_EPOCHS = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
BEST_BY_STEPS = BY_STEPS | {"load_best_model_at_end": True, "save_steps": 2}
BEST_BY_EPOCHS = BY_EPOCHS | {"load_best_model_at_end": True, "save_strategy": "epoch"}
WORSENING = {"greater_is_better": True}

TRAININGS = {
    "plain": case(),
    "accumulated gradients": case(gradient_accumulation_steps=2),
    "max_steps in mid-epoch": case(max_steps=5),
    "one step in an epoch": case(rows=4, save_steps=1, **BY_EPOCHS),
    "a save at each epoch's last step": case(save_steps=3, **BY_EPOCHS),
    "no saves of its own": case(save_strategy="no"),
    "save_total_limit": case(save_total_limit=1, **BEST_BY_STEPS | WORSENING),
    "save_total_limit by epochs": case(
        save_strategy="epoch", save_total_limit=2, logging_strategy="epoch"
    ),
    "a best that is neither saved nor loaded": case(
        save_steps=4, save_total_limit=2, **BY_STEPS | WORSENING
    ),
    "the best by steps": case(**BEST_BY_STEPS),
    "the best by epochs": case(**BEST_BY_EPOCHS | WORSENING),
    "a best that is not saved": case(num_train_epochs=2, **BEST_BY_STEPS | {"save_steps": 4}),
    "saving only the best": case(**BEST_BY_STEPS | WORSENING | {"save_strategy": "best"}),
    "saving only the best epoch": case(**BEST_BY_EPOCHS | WORSENING | {"save_strategy": "best"}),
    "early stopping by steps": case(patience=[2], num_train_epochs=4, **BEST_BY_STEPS),
    "early stopping in mid-epoch": case(patience=[3], num_train_epochs=4, **BY_STEPS),
    "early stopping by epochs": case(patience=[2], num_train_epochs=5, **BEST_BY_EPOCHS),
    "early stopping with no saves": case(patience=[1], save_strategy="no", **BY_EPOCHS),
    "early stopping that the Trainer restores": case(
        patience=[2], restore_callback_states_from_checkpoint=True, **BEST_BY_STEPS
    ),
    "two early stoppers": case(patience=[9, 2], added_later=True, **BY_STEPS),
    "eval_on_start": case(patience=[3], eval_on_start=True, **BY_STEPS),
    "a plateau": case(
        lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs={"patience": 0}, **BY_STEPS
    ),
    "warm-up and restarts": case(lr_scheduler_type="cosine_with_restarts", warmup_steps=3),
    "Adafactor": case(optim="adafactor"),
}

COSTLY = {
    "plain",
    "the best by epochs",
    "a plateau",
    "no saves of its own",
    "the best by steps",
    "saving only the best epoch",
    "early stopping by epochs",
    "warm-up and restarts",
    "Adafactor",
    "a best that is neither saved nor loaded",
}
