"""This script is a small training under DeepSpeed, which needs a process of its own.

Its arguments are a file for its steps and its last weight, and a step after which to save and end.
"""

import json
import sys
from pathlib import Path

import deepspeed
import torch

from giveway.checkpoint.deepspeed import Training

STEPS = 5
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 16},
}


def train(last_step):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    # It would put two of its own source files into the checkpoint. Nothing reads them to resume.
    engine._copy_recovery_script = lambda folder: None
    training = Training(engine, folder="checkpoints")
    steps = []
    for batch in training.batches(list(torch.arange(float(STEPS)).reshape(STEPS, 1))):
        engine.backward(engine(batch).square().sum())
        engine.step()
        training.end_step()
        steps.append(training.step)
        if training.step == last_step:
            training.save()
            sys.exit()
    return {"steps": steps, "weight": model.weight.item()}


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__ = {}  # See tests/checkpoint/deepspeed_on_gloo.py.
    Path(sys.argv[1]).write_text(json.dumps(train(int(sys.argv[2]))))
