"""These are small trainings under each framework. They save at notice, and can be resumed.

Most take a function that they call in step SAVED_AT, and return their steps and last weights.
"""

import json
import tempfile
from pathlib import Path

import torch

from giveway.checkpoint.pytorch import Training
from tests.checkpoint.runs import outside_giveway

STEPS, SAVED_AT = 5, 3


def small_training(folder):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return Training({"model": model, "optimizer": optimizer}, folder=folder), model, optimizer


def keep_pytorch(folder):
    """Return the weights that were saved."""
    training, model, optimizer = small_training(folder)
    for batch in training.batches([torch.ones(2)] * STEPS):
        model(batch).sum().backward()
        optimizer.step()
        training.end_step()
        if training.step == SAVED_AT:
            training.save()
            weights = model.weight.tolist()
    return weights


def lightning(at_the_step):
    from lightning import LightningModule, Trainer

    from giveway.checkpoint.lightning import GiveWay

    steps = []

    class Model(LightningModule):
        """This model notes each of its steps."""

        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            steps.append(index + 1)
            if steps[-1] == SAVED_AT:
                at_the_step()
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    torch.manual_seed(0)
    model, callback = Model(), GiveWay()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer("cpu", max_epochs=1, callbacks=[callback], **quiet)
    loader = torch.utils.data.DataLoader(torch.arange(float(STEPS)).reshape(STEPS, 1))
    trainer.fit(model, loader, ckpt_path=callback.latest())
    return {"steps": steps, "weight": model.net.weight.item()}


def transformers(at_the_step):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from giveway.checkpoint.transformers import GiveWay

    steps = []

    class Model(torch.nn.Linear):
        """This model returns its loss, as a Trainer expects."""

        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().sum()}

    class Progress(TrainerCallback):
        """This callback notes each step."""

        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)
            if steps[-1] == SAVED_AT:
                at_the_step()

    torch.manual_seed(0)
    model, callback = Model(1, 1), GiveWay()
    options = {"max_steps": STEPS, "learning_rate": 0.1, "use_cpu": True, "disable_tqdm": True}
    data = [{"inputs": torch.ones(1)}] * 8 * STEPS
    trainer = Trainer(
        model,
        TrainingArguments("out", save_strategy="no", **options),
        train_dataset=data,
        callbacks=[Progress(), callback],
    )
    loss = trainer.train(resume_from_checkpoint=callback.latest("out")).training_loss
    return {"steps": steps, "weight": model.weight.item(), "loss": loss}


def deepspeed(folder, last_step=0):
    """This one runs in `folder`, and saves after `last_step`. It then returns nothing."""
    script = Path(__file__).with_name("train_deepspeed.py")
    with tempfile.NamedTemporaryFile("r") as result:
        outside_giveway(folder, script, result.name, last_step, ranks=1)
        return None if last_step else json.load(result)
