"""This script saves on two ranks whose disk fills, and then on two that share no folder.

Its argument is a small disk.
"""

import ctypes
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from giveway.checkpoint import CheckpointError
from giveway.checkpoint.pytorch import Training

CLONE_NEWNS = 0x20000

dist.init_process_group("gloo")
rank = dist.get_rank()
disk = Path(sys.argv[1])
notes = {}
model = torch.nn.Linear(2, 2)
training = Training({"model": model, "notes": notes}, folder=disk, save_every=1)
training.end_step()

# Too much in one rank's own file, and then in the tensors that they share.
notes["large"] = torch.zeros(1 << 20 if rank else 1)
training.end_step()
notes.clear()
small = model.bias
model.bias = torch.nn.Parameter(torch.zeros(1 << 20))
training.end_step()
model.bias = small
resumed = Training({"model": model, "notes": notes}, folder=disk)
training.end_step()
if rank == 0:
    print("finished", resumed.step, *sorted(path.name for path in disk.glob("save*")))

dist.barrier()
if rank:
    # The same path, on a disk of its own.
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == libc.mount(b"tmpfs", bytes(disk), b"tmpfs", 0, None) == 0
for attempt in (training.save, lambda: Training({"model": model, "notes": notes}, folder=disk)):
    try:
        attempt()
    except CheckpointError as error:
        sys.stdout.write(f"refused: {error}\n")
assert rank or not list(disk.glob("*damaged"))
dist.destroy_process_group()
