"""This script trains two ranks under the older FSDP. One layer has fewer rows than ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from giveway.checkpoint.pytorch import Training


def train(folder, until):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    training = Training({"model": model, "optimizer": optimizer}, folder=folder, save_every=2)
    while training.step < until:
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        training.end_step()
    return model(torch.ones(4)).item()


dist.init_process_group("gloo")
after_two = train("cut", 2)
resumed = train("cut", 5)
whole = train("whole", 5)
assert after_two != resumed == whole
dist.destroy_process_group()
