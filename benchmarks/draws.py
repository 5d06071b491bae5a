"""Venus on 960 GPUs, under several draws of its invented columns, by an independent checker.

    python benchmarks/draws.py FOLDER [--draws _abc] [--variants NAME...]

FOLDER has traces/venus, tools/redraw.py and tools/check_runs.py. `_` is the trace's own draw.
A variant changes one rule, by a key of the policy or else by patching the engine. Those named
slurm replay that baseline instead.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from giveway._cli.main import main as giveway
from giveway._engine.base.job_info import JobInfo
from giveway._engine.quota import guarantees
from giveway._engine.rules import cost, preemption_policy
from giveway._engine.state import State

FIGURES = {
    "mean delay": lambda found: found["delay_s"]["mean"],
    "standard": lambda found: found["delay_s_by_tier"]["standard"]["mean"],
    "32 or more": lambda found: found["delay_s_large_jobs"]["mean"],
    "redone, %": lambda found: found["redone_work_pct"],
    "most preempted": lambda found: found["most_preemptions_of_one_job"],
    "guarantee p99": lambda found: found["guarantee_wait_s"]["p99"],
    "critical max": lambda found: found["delay_s_by_tier"]["critical"]["max"],
    "preemptions": lambda found: found["preemptions"],
}
POLICIES = {
    "default": {},
    "patience": {"preemption": {"patience": "1h"}},
    "no-head-start": {"preemption": {"head_start": 0}},
    "release": {
        "preemption": {
            "patience": "1h",
            "head_start": 0,
            "victim_order": "borrowers-first",
            "guarantee_order": "oldest-first",
            "overdue": "before-fair-share",
        },
        "fair_share": {"over_time": False},
    },
    "no-min-runtime": {"preemption": {"min_runtime": 0}},
}


def overdue_later_for_each_preemption(job, rules):
    periods = 1 + min(job.progress.preemptions, 8)
    return job.overtaken_since and job.overtaken_since + periods * rules.max_overtake


def owed_if_it_fits_a_gap(guarantee, job, usage):
    return guarantee._would_cover((True, job.tier, guarantees._AFTER_ALL, job.age), usage)


def read_only(value):
    return property(lambda _: value(), lambda *_: None)


PATCHES = {
    "no-waiting": (preemption_policy._Charge, "weight_at", lambda *_: 0),
    "no-repeats": (cost, "_MOST_PREEMPTIONS_COUNTED", 0),
    "no-redone-work": (cost, "_WEIGHT_OF_REDONE_WORK", 0),
    "no-epoch": (State, "epoch", read_only(itertools.count().__next__)),
    "no-pinning": (State, "pinned", read_only(set)),
    "with-gaps-owed": (guarantees.GuaranteeAllocator, "is_owed", owed_if_it_fits_a_gap),
    "with-immunity": (JobInfo, "is_shielded_from_equals", lambda job, _: job.started_starving),
    "with-later-overdue": (JobInfo, "starving_at", overdue_later_for_each_preemption),
}
SLURM = ["slurm", "slurm-youngest", "slurm+limits", "slurm-youngest+limits"]
LIMIT_PER_DURATION = 3
"""Venus has no time limits. With +limits, each job has one of so many times its duration."""


def add_time_limits(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "time_limit"])
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {"time_limit": LIMIT_PER_DURATION * float(row["duration"])})


def run_tool(folder, name, *words):
    command = [sys.executable, Path(folder, "tools", name), *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def replay(folder, variant, draw):
    venus = Path(folder, "traces/venus")
    nodes = venus / "nodes-tight.csv"
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        jobs, policy, runs = (Path(scratch, name) for name in ("j.csv", "p.yaml", "r.csv"))
        jobs.write_bytes(run_tool(folder, "redraw.py", venus / "jobs.csv", draw.strip("_")))
        policy.write_text(json.dumps(POLICIES.get(variant, {})))
        if variant in PATCHES:
            stack.enter_context(mock.patch.object(*PATCHES[variant], create=True))
        words = ["simulate", jobs, "--nodes", nodes, "--policy", policy, "--runs", runs]
        if variant in SLURM:
            words += ["--baseline", variant.removesuffix("+limits")]
        if variant.endswith("+limits"):
            add_time_limits(jobs)
        stack.enter_context(mock.patch.object(sys, "argv", ["giveway", *map(str, words)]))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            giveway()
        found = json.loads(run_tool(folder, "check_runs.py", jobs, nodes, runs))
    return [figure(found) for figure in FIGURES.values()]


def show(name, figures):
    cells = (f"{each:,.2f}" if each < 10 else f"{each:,.0f}" for each in figures)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--draws", default="_abc")
    variants = [*POLICIES, *PATCHES, *SLURM]
    parser.add_argument("--variants", nargs="+", default=["default"], choices=variants)
    options = parser.parse_args()
    print(f"| | {' | '.join(FIGURES)} |")
    with ProcessPoolExecutor() as pool:
        for variant in options.variants:
            rows = list(pool.map(partial(replay, options.folder, variant), options.draws))
            for draw, row in zip(options.draws, rows, strict=True):
                if variant == "default" or variant in SLURM:
                    show(draw, row)
            show(variant, map(statistics.mean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
