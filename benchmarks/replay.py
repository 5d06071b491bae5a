"""A replay of Venus, beside the check of its log: python benchmarks/replay.py FOLDER [NAME...]

FOLDER has traces/venus and tools/check_runs.py. `tenfold` has each team ten times, with its jobs
a few seconds later each time.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measured(*words):
    """Seconds, and MiB at the peak."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - began, usage.ru_maxrss >> 10


def write_tenfold(source, target, names):
    with source.open() as old, target.open("w", newline="") as new:
        reader = csv.DictReader(old)
        writer = csv.DictWriter(new, reader.fieldnames)
        writer.writeheader()
        for row in reader:
            for copy in range(10):
                later = {"submit": int(row["submit"]) + 7 * copy} if "submit" in row else {}
                writer.writerow(row | {name: f"{row[name]}-{copy}" for name in names} | later)
    return target


def main(folder, *names):
    venus, checker = Path(folder, "traces/venus"), Path(folder, "tools/check_runs.py")
    with tempfile.TemporaryDirectory() as scratch:
        jobs, runs, plain = venus / "jobs.csv", Path(scratch, "runs.csv"), None
        for name in names or ("all", "tight", "tenfold"):
            own, nodes = jobs, venus / ("nodes-tight.csv" if name == "tight" else "nodes.csv")
            if name == "tenfold":
                own = write_tenfold(jobs, Path(scratch, "jobs.csv"), ("job", "team", "user"))
                nodes = write_tenfold(nodes, Path(scratch, "nodes.csv"), ("node", "owner"))
            seconds, mib = measured(
                "-m", "giveway", "simulate", own, "--nodes", nodes, "--runs", runs
            )
            check, _ = measured(checker, own, nodes, runs)
            print(f"{name}: {seconds:.1f} s, {mib} MiB; {seconds / check:.1f} times the check")
            if name == "tenfold" and plain:
                print(f"  {seconds / plain[0]:.1f} times the time, {mib / plain[1]:.1f} the memory")
            plain = (seconds, mib) if name == "all" else plain


if __name__ == "__main__":
    main(*sys.argv[1:])
