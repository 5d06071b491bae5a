"""How often the range from like jobs holds, in a replay.

    python benchmarks/like_jobs.py JOBS RUNS

JOBS is a trace with Venus's columns, and RUNS is what `giveway simulate JOBS --runs` wrote of it.
The runs are written to a ledger. Every job that had to wait is then asked about, at several points
of its wait, with what the ledger and the queue held at that moment.
"""

import contextlib
import csv
import statistics
import sys
import tempfile
from bisect import bisect_left
from typing import NamedTuple

from giveway._model.resources import WHOLE
from giveway._service.start_estimates.like_jobs import LikeJobs
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import MOST_RECENT_WAITS, RECENT_WAITS_GO_BACK, recent_waits
from giveway._store.ledger.rows import SHORTEST_WAIT, Batch, Run, UsageInterval, Wait
from giveway._store.ledger.writing import write

LARGE = 16 * WHOLE
QUESTIONS = {
    "At submission": (0, lambda run: run.attempt == 1),
    "At submission, 16 GPUs or more": (0, lambda run: run.attempt == 1 and run.gpus[""] >= LARGE),
    "When queued again after a preemption": (0, lambda run: run.attempt > 1),
    "After waiting 5 minutes": (300, lambda run: True),
    "After waiting an hour": (3600, lambda run: True),
    "After waiting 6 hours": (6 * 3600, lambda run: True),
}
LEDGER_READ_EVERY = 100


class Answer(NamedTuple):
    within: float
    holds: bool


def read_runs(jobs_path, runs_path):
    """Return the runs in order of their start. The log has a row for each node of each."""
    with open(jobs_path, newline="") as file:
        jobs = {row["job"]: row for row in csv.DictReader(file)}
    queued_at = {name: float(job["submit"]) for name, job in jobs.items()}
    runs = {}
    with open(runs_path, newline="") as file:
        for row in csv.DictReader(file):
            name, key = row["job"], f"{row['job']} {row['attempt']}"
            if key in runs:
                continue
            job = jobs[name]
            runs[key] = Run(
                key=key,
                job=name,
                kin=name,
                team=job["team"],
                user=job["user"],
                tier=job["tier"],
                gpus={"": round(float(job["gpus"]) * WHOLE)},
                node=row["node"],
                attempt=int(row["attempt"]),
                checkpoint=job["checkpoint"],
                submitted_at=float(job["submit"]),
                waited=float(row["start"]) - queued_at[name],
                started_at=float(row["start"]),
            )
            queued_at[name] = float(row["end"])
    return sorted(runs.values(), key=lambda run: run.started_at)


def wait_of(run, seconds):
    return Wait(run.team, run.tier, run.gpus[""], seconds)


def answers(ledger, runs, after, is_asked):
    """Ask about each run that was still waiting `after` so many seconds."""
    waited = [run for run in runs if run.waited >= SHORTEST_WAIT]
    starts = [run.started_at for run in waited]
    waits = [wait_of(run, run.waited) for run in waited]
    joins = [run.started_at - run.waited for run in waited]
    asked = (i for i, run in enumerate(waited) if run.waited > after and is_asked(run))
    for count, index in enumerate(asked):
        now = joins[index] + after
        last = bisect_left(starts, now)
        first = max(last - MOST_RECENT_WAITS, bisect_left(starts, now - RECENT_WAITS_GO_BACK))
        ended = waits[first:last]
        # To read the ledger for every question would take an hour, and must give just the same.
        if count % LEDGER_READ_EVERY == 0 and last - first < MOST_RECENT_WAITS:
            assert sorted(recent_waits(ledger, "replay", now - 1e-6)) == sorted(ended)
        in_line = (i for i in range(last, len(waited)) if joins[i] <= now)
        going_on = [wait_of(waited[i], now - joins[i]) for i in in_line]
        found = LikeJobs(ended, going_on).range_for(wait_of(waited[index], after))
        yield found and Answer(found["within"], starts[index] - now <= found["within"])


def main(jobs_path, runs_path):
    runs = read_runs(jobs_path, runs_path)
    print("| Asked | Questions | Answered | Holds | Median range |")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Ledger(f"{folder}/ledger.db")) as ledger,
    ):
        starts = [UsageInterval(run, run.started_at, run.started_at) for run in runs]
        write(ledger, Batch("replay", 0, starts))
        for name, question in QUESTIONS.items():
            asked = list(answers(ledger, runs, *question))
            given = list(filter(None, asked))
            figures = "0% | |"
            if given:
                holds = statistics.mean(answer.holds for answer in given)
                median = statistics.median(answer.within for answer in given)
                figures = f"{len(given) / len(asked):.0%} | {holds:.1%} | {median / 60:,.0f} min"
            print(f"| {name} | {len(asked):,} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
