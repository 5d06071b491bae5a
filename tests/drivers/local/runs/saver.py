"""This is a training script that is hard to save: `saver.py HOW NAME`.

Its save prints more than a pipe holds, and needs its worker. It writes what happened to
files whose names start with NAME. HOW is `helpers`, or the signal that its own handler takes.
"""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

how, name = sys.argv[-2:]
rank = os.environ.get("RANK", "0")
signals = []


def has_signal():
    return bool(signals)


def save():
    time.sleep(0.3)
    print("saving " * 20_000, flush=True)
    print("saving " * 20_000, file=sys.stderr, flush=True)
    assert worker.poll() is None, "the worker has died"
    worker.kill()
    Path(f"{name}.saved{rank}").write_text(f"after {len(signals)} signals")
    print("all is saved", flush=True)


if how == "helpers" and "RANK" in os.environ:
    import torch.distributed

    from giveway.checkpoint._gloo import current_ranks
    from giveway.checkpoint._notice import give_way_together, has_notice, watcher

    torch.distributed.init_process_group("gloo")
    ranks = current_ranks()
    watcher.watch(ranks)
    give_way = functools.partial(give_way_together, ranks)
elif how == "helpers":
    from giveway.checkpoint import give_way, has_notice
else:
    give_way, has_notice = sys.exit, has_signal
    signal.signal(signal.Signals[f"SIG{how}"], lambda signum, _: signals.append(signum))

worker = subprocess.Popen(["sleep", "1000"])
has_notice()
Path(f"{name}.ready{rank}").touch()
while not has_notice():
    time.sleep(0.05)
save()
give_way()
