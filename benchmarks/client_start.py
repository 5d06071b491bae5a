"""How long `giveway run` takes against a running server, beside a Python that does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from giveway._demo.server import temporary_server

ROUNDS = 50
GIVEWAY = str(Path(sys.executable).with_name("giveway"))
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "giveway run -d true": [GIVEWAY, "run", "-d", "true"],
    "giveway run true": [GIVEWAY, "run", "true"],
}


def main():
    times = {name: [] for name in COMMANDS}
    with temporary_server(virtual_gpus=8, policy="") as server:
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                began = time.perf_counter()
                subprocess.run(command, env=server.environment, check=True, capture_output=True)
                times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians["python -c pass"]
        print(f"{name:<22}{seconds * 1000:5.0f} ms (median of {ROUNDS}), ratio {ratio:.1f}")


if __name__ == "__main__":
    main()
