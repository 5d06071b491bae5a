"""How long one poll of `serve --slurm` takes on a real slurmctld, beside a bare squeue.

It needs root and Slurm's programs, as the tests do. Run it as `python -m benchmarks.slurm_poll`.
"""

import argparse
import asyncio
import os
import resource
import statistics
import subprocess
import sys
import time

from giveway._cli.main import _set_up_process
from giveway._drivers.slurm.driver import SlurmDriver
from giveway._drivers.slurm.poll import read_poll
from giveway._drivers.slurm.state import StateFile
from giveway._service.policy_file import PolicyFile
from tests.slurm.cluster import SlurmCluster

MAX_SECONDS = 2
MAX_MEGABYTES = 500
ROUNDS = 5
TASKS_PER_ARRAY = 1000


def fill(slurm, jobs):
    """Queue held jobs, each with a record of its own in the controller.

    One sbatch for each would take minutes. An array is one record, but Slurm makes another for each
    task that is changed alone. The new name keeps squeue from folding them into one row again.
    """
    for number, first in enumerate(range(0, jobs, TASKS_PER_ARRAY)):
        last_task = min(TASKS_PER_ARRAY, jobs - first) - 1
        options = [f"--gpus={1 + number % 4}", f"--time={10 + number}", f"--array=0-{last_task}"]
        array = slurm.submit("--hold", *options)
        if last_task:
            tasks = f"JobId={array}_[1-{last_task}]"
            slurm.run("scontrol", "update", tasks, f"JobName=training-{number}")


def seconds_of(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


async def measure(slurm, jobs):
    driver = SlurmDriver(PolicyFile(None), StateFile(slurm.folder / "state.json"))

    def poll():
        found = read_poll(slurm.cluster, driver.engine.policy)
        driver.take_poll(found)
        if len(found.others) != jobs:
            sys.exit(f"the poll has {len(found.others):,} jobs, and not {jobs:,}.")

    def bare_squeue():
        subprocess.run(["squeue"], env=slurm.environment, stdout=subprocess.DEVNULL, check=True)

    began = os.times()
    rounds = [(seconds_of(poll), seconds_of(bare_squeue)) for _ in range(ROUNDS)]
    own_cpu = (sum(os.times()[:2]) - sum(began[:2])) / ROUNDS
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    own, child = (
        resource.getrusage(who).ru_maxrss * 1024 / 1e6
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"one poll     {ours:.2f} s (median of {ROUNDS}), of which Giveway's CPU {own_cpu:.2f} s")
    print(f"bare squeue  {bare:.2f} s, ratio {ours / bare:.1f}")
    print(f"peak memory  {own:.0f} MB for Giveway, and at most {child:.0f} MB for squeue")
    if ours >= MAX_SECONDS or own + child >= MAX_MEGABYTES:
        sys.exit(f"that is over the target of {MAX_SECONDS} s and {MAX_MEGABYTES} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50_000)
    jobs = parser.parse_args().jobs
    _set_up_process()  # As `giveway serve` does.
    settings = {"MaxJobCount": 2 * jobs + 1000, "SchedulerParameters": "defer"}
    with SlurmCluster(gpus=8, accounting=False, settings=settings) as slurm:
        took = seconds_of(lambda: fill(slurm, jobs))
        print(f"{jobs:,} held jobs on {slurm.run('sinfo', '-V').strip()}, queued in {took:.0f} s")
        asyncio.run(measure(slurm, jobs))


if __name__ == "__main__":
    main()
