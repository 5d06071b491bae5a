"""Writes two invented weeks.

jobs.csv has three teams on the 64 GPUs of nodes.csv. tuning/jobs.csv has a lab with 8 GPUs, whose
short jobs often find them all taken by a daily experiment.
"""

import csv
import math
import random
from pathlib import Path

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY

# Team, tier, jobs in the week, sizes, median hours, ways to checkpoint.
HABITS = [
    ("fraud", "critical", 21, [8, 8, 16], 2, ["never"]),
    ("fraud", "standard", 50, [1, 2, 4], 1, ["on-notice", "1800", "never"]),
    ("search", "standard", 110, [1, 2, 4, 8, 8], 3, ["on-notice", "1800"]),
    ("research", "experiment", 90, [1, 1, 2, 4, 8, 16], 7, ["on-notice", "on-notice", "1800"]),
    ("research", "standard", 60, [1, 1, 2], 0.5, ["never"]),
]
SHORT_JOBS = [("lab", "standard", 200, [1, 2, 4], 0.03, ["never"])]
DAILY_EXPERIMENT = {
    "team": "lab",
    "user": "lab-4",
    "tier": "experiment",
    "duration": 6 * HOUR,
    "gpus": 8,
    "checkpoint": "on-notice",
}


def invent(habits):
    chance = random.Random(1)
    for team, tier, count, sizes, hours, checkpoints in habits:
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


def write(name, jobs):
    jobs = sorted(jobs, key=lambda job: job["submit"])
    path = Path(__file__).parent / name
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        out = csv.DictWriter(file, ["job", *jobs[0]], lineterminator="\n")
        out.writeheader()
        out.writerows({"job": f"j{number}", **job} for number, job in enumerate(jobs, 1))


def main():
    write("jobs.csv", invent(HABITS))
    daily = ({**DAILY_EXPERIMENT, "submit": start} for start in range(9 * HOUR, WEEK, DAY))
    write("tuning/jobs.csv", [*invent(SHORT_JOBS), *daily])


if __name__ == "__main__":
    main()
