"""One machine with 8 GPUs, beside Slurm. Run from the repository's root, as root:

python -m benchmarks.one_machine
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

from benchmarks import slurm
from giveway._demo.server import temporary_server
from giveway._protocol.client import ask
from tests.support import eventually

GPUS, ROUNDS, JOBS, TASKS = 8, 20, 300, 1000
ARRAY = f"--array=1-{TASKS}"
GIVEWAY = str(Path(sys.executable).with_name("giveway"))


def by_command(environment, *words):
    return lambda script: subprocess.run(
        [*words, script], env=environment, check=True, capture_output=True
    )


def by_socket(home, script):
    job = {"command": ["sh", "-c", script], "folder": "/", "environment": dict(os.environ)}
    ask(home, "submit", token=uuid.uuid4().hex, **job)


def stamps(path, count):
    """The times at which jobs began, by their own word."""
    eventually(lambda: path.exists() and path.read_text().count("\n") >= count, patience=600)
    return [float(line) for line in path.read_text().split()]


def milliseconds_to_start(submit, path):
    """The pauses vary, or a scheduler that works in cycles would be met at one point of them."""
    waits, chance = [], random.Random(1)
    for number in range(1, ROUNDS + 1):
        time.sleep(chance.uniform(0.2, 1.2))
        began = time.time()
        submit(f"date +%s.%N >> {path}")
        waits.append(stamps(path, number)[-1] - began)
    return 1000 * statistics.median(waits)


def jobs_a_second(submit, path):
    began = time.time()
    for _ in range(JOBS):
        submit(f"date +%s.%N >> {path}")
    return JOBS / (max(stamps(path, JOBS)) - began)


def tasks_a_second(submit, path):
    began = time.time()
    submit(f"date +%s.%N >> {path}")
    return TASKS / (max(stamps(path, TASKS)) - began)


def measure(*cases):
    with tempfile.TemporaryDirectory() as folder:
        return [how(submit, Path(folder, str(n))) for n, (how, submit) in enumerate(cases)]


def of_giveway():
    with temporary_server(virtual_gpus=GPUS, policy="") as server:
        detached = by_command(server.environment, GIVEWAY, "run", "-d", "sh", "-c")
        sweep = by_command(server.environment, GIVEWAY, "run", "-d", ARRAY, "sh", "-c")
        return measure(
            (milliseconds_to_start, detached),
            (milliseconds_to_start, by_command(server.environment, GIVEWAY, "run", "sh", "-c")),
            (jobs_a_second, partial(by_socket, server.home)),
            (jobs_a_second, detached),
            (tasks_a_second, sweep),
        )


def of_slurm():
    with slurm.running_slurm(GPUS) as environment:
        words = ["sbatch", "--gres=gpu:1", "--output=/dev/null"]
        sbatch = by_command(environment, *words, "--wrap")
        to_start, in_front, rate, array_rate = measure(
            (milliseconds_to_start, sbatch),
            (milliseconds_to_start, by_command(environment, "srun", "--gres=gpu:1", "sh", "-c")),
            (jobs_a_second, sbatch),
            (tasks_a_second, by_command(environment, *words, ARRAY, "--wrap")),
        )
        queue = partial(subprocess.check_output, ["squeue", "--noheader"], env=environment)
        eventually(lambda: not queue())
        return to_start, in_front, rate, rate, array_rate


ROWS = {
    "Submit to start: run -d, sbatch (ms)": "0.5 at most",
    "Submit to start: run, srun (ms)": "",
    "Jobs a second: the socket, sbatch": "3 at least",
    "Jobs a second: run -d, sbatch": "",
    "Tasks a second: a sweep, an array": "5 at least",
}


def main():
    if not slurm.is_installed():
        print("Left out: one machine. It needs Debian's slurmctld, slurmd, slurm-client and munge.")
        return
    print(f"{'':<40}{'Giveway':>8}{'Slurm':>8}{'ratio':>8}  target")
    for (what, target), ours, theirs in zip(ROWS.items(), of_giveway(), of_slurm(), strict=True):
        print(f"{what:<40}{ours:>8.1f}{theirs:>8.1f}{ours / theirs:>8.2f}  {target}")


if __name__ == "__main__":
    main()
