"""The packing experiment of Weng et al. (USENIX ATC 2023), beside their published result.

python benchmarks/packing.py FOLDER [LIST ...]

FOLDER has traces/openb, and tools/packing_trace.py and check_runs.py.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FGD = {"default": 95.39, "gpushare60": 91.40, "gpuspec20": 94.84, "multigpu30": 96.46}
SEEDS = range(42, 52)


def python(*words):
    return subprocess.check_output([sys.executable, *map(str, words)], text=True)


def allocated(folder, pods, seed, scratch):
    """By the independent checker, from the run log."""
    traces, tools = folder / "traces/openb", folder / "tools"
    nodes, jobs, runs = traces / "nodes.csv", scratch / "jobs.csv", scratch / "runs.csv"
    jobs.write_text(python(tools / "packing_trace.py", traces / f"pods-{pods}.csv", nodes, seed))
    python("-m", "giveway", "simulate", jobs, "--nodes", nodes, "--until", 20000, "--runs", runs)
    return json.loads(python(tools / "check_runs.py", jobs, nodes, runs))["allocated_at_end_pct"]


def main(folder, *lists):
    print("| Pod list | Giveway | Lowest and highest seed | FGD, as published | Lead |")
    with tempfile.TemporaryDirectory() as scratch:
        for pods in lists or FGD:
            found = [allocated(Path(folder), pods, seed, Path(scratch)) for seed in SEEDS]
            mean, spread = statistics.mean(found), f"{min(found):.2f} to {max(found):.2f}"
            print(f"| {pods} | {mean:.2f} | {spread} | {FGD[pods]:.2f} | {mean - FGD[pods]:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
