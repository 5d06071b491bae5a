"""What asking for notice costs a training step, beside looking for the file every time.

Under torchrun, it gives what the ranks' agreement costs, beside a barrier.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit

from giveway.checkpoint import _notice as notice
from giveway.checkpoint import has_notice


def show(name, call, calls):
    best = min(timeit.repeat(call, number=calls, repeat=5))
    if os.environ.get("RANK", "0") == "0":
        print(f"{name:40}{best / calls * 1e6:8.2f} microseconds")


def after_a_long_step(call):
    """Within 10 ms of one look, the next is left out."""

    def look():
        notice.watcher.next_poll = 0.0
        call()

    return look


def import_time(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(11)]
    print(f"{'import ' + module:40}{statistics.median(runs) * 1e3:8.2f} milliseconds")


def main(folder):
    for name in ("notice", "watching", "saved"):
        os.environ[f"GIVEWAY_{name.upper()}_FILE"] = f"{folder}/{name}"
    import torch.distributed as dist

    from giveway.checkpoint.pytorch import Training

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        end_step = after_a_long_step(Training({}, folder=folder).end_step)
        show(f"Training.end_step(), {dist.get_world_size()} ranks", end_step, 2000)
        show("torch.distributed.barrier()", dist.barrier, 2000)
        dist.destroy_process_group()
        return
    show("has_notice(), steps under 10 ms", has_notice, 200_000)
    show("has_notice(), longer steps", after_a_long_step(has_notice), 200_000)
    end_step = after_a_long_step(Training({}, folder=folder).end_step)
    show("Training.end_step(), longer steps", end_step, 200_000)
    show("os.path.exists", lambda: os.path.exists(f"{folder}/notice"), 200_000)
    import_time("giveway.checkpoint")
    import_time("logging")


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
