"""This module writes the run log, a CSV file with one row for each node of each run."""

import csv
from collections.abc import Iterable
from typing import TextIO

from giveway._drivers.replay.simulation import SimJob

_HEADER = ("job", "attempt", "node", "cards", "start", "end", "outcome")


def write_run_log(file: TextIO, jobs: Iterable[SimJob]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_HEADER)
    for sim in jobs:
        for attempt, run in enumerate(sim.runs, start=1):
            start = _format_time(run.start)
            end = _format_time(run.end)
            for binding in run.placement:
                cards = " ".join(map(str, binding.devices))
                writer.writerow([sim.job.id, attempt, binding.node, cards, start, end, run.outcome])


def _format_time(seconds: float) -> str:
    """Write a time exactly, with no decimals if it is whole."""
    return repr(float(seconds)).removesuffix(".0")
