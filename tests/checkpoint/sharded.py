"""This script trains a model that is sharded when it has several ranks."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from giveway.checkpoint.pytorch import Training


class Slow:
    """This state takes longer to save than torchrun waits for a rank that it has told to stop."""

    def state_dict(self):
        time.sleep(3 * int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 0)))
        return {}

    def load_state_dict(self, state):
        pass


rank = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 2)).double()
data = torch.randn(48, 4, dtype=torch.float64)
if size > 1:
    dist.init_process_group("gloo")
    fully_shard(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
loader = DataLoader(data, 8 // size, sampler=DistributedSampler(data, size, rank))

training = Training({"model": model, "optimizer": optimizer, "slow": Slow()})
for _ in range(training.epoch, 3):
    for batch in training.batches(loader):
        optimizer.zero_grad()
        (model(batch) - batch[:, :2]).square().mean().backward()
        optimizer.step()
        if rank == 0:
            print(f"step {training.step + 1} on {size}")
        training.end_step()
outputs = model(data[:4])
if rank == 0:
    print("finished", *outputs.flatten().tolist())
if size > 1:
    dist.destroy_process_group()
