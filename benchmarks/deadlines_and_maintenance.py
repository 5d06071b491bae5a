"""Venus on 960 GPUs, with invented deadlines and with weekly maintenance.

    python benchmarks/deadlines_and_maintenance.py FOLDER [--draws _abc] [--variants NAME...]

FOLDER has traces/venus, tools/redraw.py and tools/check_runs.py. `_` is the trace's own draw.
Every figure is worked out from a run log that the independent checker has accepted.
"""

import argparse
import contextlib
import csv
import hashlib
import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from giveway._cli.main import main as giveway
from giveway._drivers.replay.step_function import StepFunction
from giveway._engine.rules import calendar

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
WINDOW = 4 * HOUR
STARTS = [3 * DAY + 8 * HOUR + week * WEEK for week in range(4)]
NEXT_TIER = {"experiment": "standard", "standard": "critical"}

# Each case has the replay to compare with, and those under test. "plain" has no calendar at all.
CASES = {
    "deadlines": ("limits", "deadlines"),
    "same-nodes": ("same-nodes-drained", "same-nodes", "same-nodes-lead-time"),
    "other-nodes": ("other-nodes-drained", "other-nodes", "other-nodes-lead-time"),
}


class Run(NamedTuple):
    job: str
    node: str
    gpus: int
    start: float
    end: float


def run_tool(folder, name, *words):
    command = [sys.executable, Path(folder, "tools", name), *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def read_nodes(folder):
    rows = read_rows(Path(folder, "traces/venus/nodes-tight.csv").read_text())
    return {row["node"]: int(row["gpus"]) for row in rows}


def read_jobs(folder, draw):
    """Return the jobs of a draw. A tenth of the unprotected ones have a deadline."""
    letter = draw.strip("_")
    jobs = read_rows(run_tool(folder, "redraw.py", Path(folder, "traces/venus/jobs.csv"), letter))
    for job in jobs:
        digest = hashlib.sha256(f"{letter}deadline:{job['job']}".encode()).hexdigest()
        if job["tier"] in NEXT_TIER and int(digest, 16) % 10 == 0:
            job["time_limit"] = 2 * int(job["duration"])
            job["deadline"] = int(job["submit"]) + 2 * job["time_limit"] + HOUR
            job["escalate"] = NEXT_TIER[job["tier"]]
    return jobs


def windows_of(case, nodes):
    """Return each window's start and nodes. Every tenth node spreads it over the teams."""
    moves = case.startswith("other-nodes")
    return [(start, list(nodes)[week * moves :: 10]) for week, start in enumerate(STARTS)]


def policy_of(variant, nodes):
    if "nodes" not in variant:
        return {}
    entries = [
        {"nodes": names, "start": start, "duration": WINDOW}
        for start, names in windows_of(variant, nodes)
    ]
    if variant.startswith("same-nodes"):
        entries = [entries[0] | {"repeat": "weekly", "until": STARTS[-1]}]
    if variant.endswith(("drained", "lead-time")):
        entries = [entry | {"lead_time": DAY} for entry in entries]
    return {"reservations": {f"week-{week}": entry for week, entry in enumerate(entries)}}


def too_late(*_):
    """Stand in for the engine's rule, so that no job starts on nodes whose lead time has begun."""
    return -1


def replay(folder, task):
    """Return the runs of one variant under one draw."""
    variant, draw = task
    jobs = read_jobs(folder, draw)
    added = {"limits": ["time_limit"], "deadlines": ["time_limit", "deadline", "escalate"]}
    columns = [name for name in jobs[0] if name not in added["deadlines"]] + added.get(variant, [])
    nodes = Path(folder, "traces/venus/nodes-tight.csv")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        history, policy, runs = (Path(scratch, name) for name in ("j.csv", "p.yaml", "r.csv"))
        with history.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(jobs)
        policy.write_text(json.dumps(policy_of(variant, read_nodes(folder))))
        if variant.endswith("drained"):
            stack.enter_context(mock.patch.object(calendar, "_last_start", too_late))
        words = ["simulate", history, "--nodes", nodes, "--policy", policy, "--runs", runs]
        stack.enter_context(mock.patch.object(sys, "argv", ["giveway", *map(str, words)]))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            giveway()
        run_tool(folder, "check_runs.py", history, nodes, runs)
        rows = read_rows(runs.read_text())
    log = [
        Run(r["job"], r["node"], len(r["cards"].split()), float(r["start"]), float(r["end"]))
        for r in rows
    ]
    if variant.endswith("drained"):
        for start, names in windows_of(variant, read_nodes(folder)):
            late = [run for run in log if run.node in names and start - DAY <= run.start < start]
            assert not late, f"the drain let a job start: {late[0]}"
    return log


def ends_of(runs):
    return {run.job: run.end for run in runs}  # A job's runs are logged in order.


def mean_delay(jobs, runs):
    ends = ends_of(runs)
    return statistics.fmean(ends[j["job"]] - int(j["submit"]) - int(j["duration"]) for j in jobs)


def deadline_figures(jobs, runs):
    ends = ends_of(runs)
    dated = [job for job in jobs if "deadline" in job]
    return {
        "deadlines": len(dated),
        "missed": sum(ends[job["job"]] > job["deadline"] for job in dated),
        "their mean delay": mean_delay(dated, runs),
        "others' mean delay": mean_delay([job for job in jobs if "deadline" not in job], runs),
    }


def gpus_waited_for(jobs, runs):
    spans_by_job = defaultdict(dict)
    for run in runs:
        spans_by_job[run.job][run.start] = run.end
    waits = []
    for job in jobs:
        since = int(job["submit"])
        for start, end in spans_by_job[job["job"]].items():
            waits.append((since, start, int(job["gpus"])))
            since = end
    return StepFunction.of_spans(waits)


def free_gpu_hours(nodes, runs, since, until, waiting=None):
    """Add up the free GPUs on some nodes: all of them, or as many as waiting jobs asked for."""
    held = StepFunction.of_spans((r.start, r.end, r.gpus) for r in runs if r.node in nodes)
    times = np.union1d(held.times, [since, *(waiting.times if waiting else ())])
    free = sum(nodes.values()) - held.at(times)
    if waiting:
        free = np.minimum(free, waiting.at(times))
    return StepFunction(times, free).mean(since, until) * (until - since) / HOUR


def maintenance_figures(jobs, runs, nodes, windows):
    waiting = gpus_waited_for(jobs, runs)
    critical = {job["job"] for job in jobs if job["tier"] == "critical"}
    figures = defaultdict(float)
    for start, names in windows:
        own = {name: nodes[name] for name in names}
        late = {r.job for r in runs if r.node in own and r.start < start + WINDOW and r.end > start}
        figures["windows not empty"] += bool(late)
        figures["critical jobs in the way"] += len(late & critical)
        figures["others in the way"] += len(late - critical)
        figures["free, day before"] += free_gpu_hours(own, runs, start - DAY, start)
        figures["of those, while jobs waited"] += free_gpu_hours(
            own, runs, start - DAY, start, waiting
        )
    month = 0, max(int(job["submit"]) for job in jobs)
    return figures | {
        "free, month": free_gpu_hours(nodes, runs, *month),
        "of these, while jobs waited": free_gpu_hours(nodes, runs, *month, waiting),
        "mean delay": mean_delay(jobs, runs),
    }


def show(name, figures):
    print(f"| {name} | {' | '.join(f'{each:,.1f}' for each in figures)} |", flush=True)


def main():
    known = ["plain", *itertools.chain(*CASES.values())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--draws", default="_abc")
    parser.add_argument("--variants", nargs="+", default=known, choices=known)
    options = parser.parse_args()
    nodes = read_nodes(options.folder)
    jobs = {draw: read_jobs(options.folder, draw) for draw in options.draws}
    tasks = list(itertools.product(options.variants, options.draws))
    with ProcessPoolExecutor() as pool:
        logs = dict(zip(tasks, pool.map(partial(replay, options.folder), tasks), strict=True))

    for case, own in CASES.items():
        measure = deadline_figures
        if case != "deadlines":
            measure = partial(maintenance_figures, nodes=nodes, windows=windows_of(case, nodes))
        variants = [name for name in ("plain", *own) if name in options.variants]
        for variant in variants:
            rows = [measure(jobs[draw], logs[variant, draw]) for draw in options.draws]
            if variant == variants[0]:
                print(f"\n| {case} | {' | '.join(rows[0])} |")
            for draw, row in zip(options.draws, rows, strict=True):
                show(f"{variant}, draw {draw}", row.values())
            if len(rows) > 1:
                show(variant, (statistics.fmean(row[key] for row in rows) for key in rows[0]))


if __name__ == "__main__":
    main()
