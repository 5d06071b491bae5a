"""What asking for notice costs a training step, beside looking for the file every time."""

import os
import tempfile
import timeit

from giveway.checkpoint import has_notice, scheduler

CALLS = 200_000

with tempfile.TemporaryDirectory() as folder:
    notice = os.environ["GIVEWAY_NOTICE_FILE"] = f"{folder}/notice"
    os.environ["GIVEWAY_WATCHING_FILE"] = f"{folder}/watching"

    def after_a_long_step():
        scheduler._next_look = 0.0
        has_notice()

    for name, call in {
        "has_notice(), steps under 10 ms": has_notice,
        "has_notice(), longer steps": after_a_long_step,
        "os.path.exists": lambda: os.path.exists(notice),
    }.items():
        best = min(timeit.repeat(call, number=CALLS, repeat=5))
        print(f"{name:34}{best / CALLS * 1e6:6.2f} microseconds")
