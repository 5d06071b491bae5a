"""This script pretends to train. It saves on SIGTERM, and resumes from what it saved.

Its arguments are the number of steps and the seconds that each takes.
"""

import os
import signal
import sys
import time
from pathlib import Path


def log(event: str, step: int) -> None:
    print(f"{time.time()} {event} {step}", flush=True)


def main() -> None:
    steps = int(sys.argv[1])
    seconds_per_step = float(sys.argv[2])
    checkpoint = Path(os.environ["GIVEWAY_CHECKPOINT_DIR"], "step")
    notices: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: notices.append(number))
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    log("start", step)
    while step < steps and not notices:
        time.sleep(seconds_per_step)
        step += 1
        log("step", step)
    if step < steps:
        checkpoint.write_text(str(step))
        log("saved", step)
        # This comes last, since the job may be stopped as soon as it reports its save.
        Path(os.environ["GIVEWAY_SAVED_FILE"]).touch()


if __name__ == "__main__":
    main()
