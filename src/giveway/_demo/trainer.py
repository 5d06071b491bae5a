"""A pretend training run that saves on SIGTERM and resumes. Arguments: steps, seconds for each."""

import os
import signal
import sys
import time
from pathlib import Path


def main() -> None:
    steps, step_time = int(sys.argv[1]), float(sys.argv[2])
    checkpoint = Path(os.environ["GIVEWAY_CHECKPOINT_DIR"], "step")
    notices: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: notices.append(number))
    done = int(checkpoint.read_text()) if checkpoint.exists() else 0
    print(f"{time.time()} start {done}", flush=True)
    while done < steps and not notices:
        time.sleep(step_time)
        done += 1
        print(f"{time.time()} step {done}", flush=True)
    if done < steps:
        checkpoint.write_text(str(done))
        print(f"{time.time()} saved {done}", flush=True)
        Path(os.environ["GIVEWAY_SAVED_FILE"]).touch()  # Last, since it may be stopped at once.


if __name__ == "__main__":
    main()
