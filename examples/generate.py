"""Writes jobs.csv: an invented week of three teams on the 64 GPUs of nodes.csv."""

import csv
import math
import random
from pathlib import Path

HOUR = 3600
WEEK = 7 * 24 * HOUR

# Team, tier, jobs in the week, sizes, median hours, ways to checkpoint.
HABITS = [
    ("fraud", "critical", 21, [8, 8, 16], 2, ["never"]),
    ("fraud", "standard", 50, [1, 2, 4], 1, ["on-notice", "1800", "never"]),
    ("search", "standard", 110, [1, 2, 4, 8, 8], 3, ["on-notice", "1800"]),
    ("research", "experiment", 90, [1, 1, 2, 4, 8, 16], 7, ["on-notice", "on-notice", "1800"]),
    ("research", "standard", 60, [1, 1, 2], 0.5, ["never"]),
]


def invent(chance):
    for team, tier, count, sizes, hours, checkpoints in HABITS:
        for _ in range(count):
            yield {
                "team": team,
                "user": f"{team}-{chance.randint(1, 3)}",
                "tier": tier,
                "submit": chance.randrange(WEEK),
                "duration": round(chance.lognormvariate(math.log(hours * HOUR), 0.9)),
                "gpus": chance.choice(sizes),
                "checkpoint": chance.choice(checkpoints),
            }


def main():
    jobs = sorted(invent(random.Random(1)), key=lambda job: job["submit"])
    with Path(__file__).with_name("jobs.csv").open("w", newline="") as file:
        out = csv.DictWriter(file, ["job", *jobs[0]], lineterminator="\n")
        out.writeheader()
        out.writerows({"job": f"j{number}", **job} for number, job in enumerate(jobs, 1))


if __name__ == "__main__":
    main()
