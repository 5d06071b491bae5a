"""This plain loop trains until the file `finish` appears. Its arguments name faults to have."""

import os
import sys
import time
from pathlib import Path

from giveway.checkpoint import Checkpoints, give_way, has_notice

task = os.environ["SLURM_PROCID"]
checkpoints = Checkpoints(f"task-{task}" if "apart" in sys.argv else None)
last = checkpoints.latest()
step = last.step if last else 0
print(f"{task} begins after {step}", flush=True)
while not Path("finish").exists():
    if has_notice():
        time.sleep(2 * int(task))  # Every task but the first is slow to save.
        with checkpoints.save(0 if "stuck" in sys.argv else step) as folder:
            (folder / "state").write_text(task)
        print(f"{task} saved {step}", flush=True)
        give_way()
    step += 1
    print(f"{task} step {step}", flush=True)
    time.sleep(0.05)
print(f"{task} finished", flush=True)
