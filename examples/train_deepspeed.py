"""A DeepSpeed loop that gives way, with ZeRO stage 2. Argument: epochs.

giveway run --gpus 2 --checkpoint on-notice -- \\
    torchrun --standalone --nproc-per-node 2 train_deepspeed.py 500
"""

import sys

import deepspeed
import torch
from torch.utils.data import DataLoader, DistributedSampler
from toy import fingerprint, make_data, make_model

from giveway.checkpoint.deepspeed import Training

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
model, data = make_model(), make_data()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))

training = Training(engine, save_every=1000)
for _ in range(training.epoch, int(sys.argv[-1])):
    for inputs, targets in training.batches(loader):
        outputs = engine(inputs.to(engine.device))
        loss = torch.nn.functional.mse_loss(outputs, targets.to(engine.device))
        engine.backward(loss)
        if engine.is_gradient_accumulation_boundary() and engine.global_rank == 0:
            print(f"step {engine.global_steps + 1} loss {loss.item():.6f}")
        engine.step()
        training.end_step()
training.save()

if engine.global_rank == 0:
    print(f"finished with weights {fingerprint(model)}")
