"""The run log: one row for each node of each attempt."""

import csv
from collections.abc import Iterable
from typing import TextIO

from giveway._drivers.replay.simulation import SimJob


def _seconds(moment: float) -> str:
    return repr(float(moment)).removesuffix(".0")


def write_run_log(file: TextIO, jobs: Iterable[SimJob]) -> None:
    out = csv.writer(file, lineterminator="\n")
    out.writerow(["job", "attempt", "node", "cards", "start", "end", "outcome"])
    for played in jobs:
        for attempt, run in enumerate(played.runs, start=1):
            span = (_seconds(run.start), _seconds(run.end), run.outcome)
            for spot in run.placement:
                cards = " ".join(map(str, spot.devices))
                out.writerow([played.job.id, attempt, spot.node, cards, *span])
