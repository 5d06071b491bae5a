"""A PyTorch loop that gives way, in one process or under torchrun. Argument: epochs.

giveway run --checkpoint on-notice -- python train_pytorch.py 500
giveway run --gpus 2 --checkpoint on-notice -- \\
    torchrun --standalone --nproc-per-node 2 train_pytorch.py 500
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toy import fingerprint, make_data, make_model

from giveway.checkpoint.pytorch import Training

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model, data = make_model().to(device), make_data()
if size > 1:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = DistributedDataParallel(model)
torch.manual_seed(rank)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, size, rank))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.999)
scaler = torch.amp.GradScaler(device, growth_interval=5)

training = Training(
    {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler},
    save_every=1000,
)
for _ in range(training.epoch, int(sys.argv[1])):
    for inputs, targets in training.batches(loader):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if rank == 0:
            print(f"step {training.step + 1} loss {loss.item():.6f}")
        training.end_step()
training.save()

if rank == 0:
    print(f"finished with weights {fingerprint(model)}")
if size > 1:
    dist.destroy_process_group()
