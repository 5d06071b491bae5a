"""This module writes the run log, a CSV file with one row for each node of each run."""

import csv
from collections.abc import Iterable
from functools import cache
from typing import TextIO

from giveway._drivers.replay.sim_job import CLEARED, PREEMPTED, RECLAIMED, TIMED_OUT, SimJob
from giveway._protocol.quoting import spreadsheet_cell

_HEADER = ("job", "attempt", "node", "cards", "start", "end", "outcome")
_OTHER_SEPARATORS = frozenset(";\t\r")
"""A spreadsheet may begin a new cell at one of these, though CSV itself needs no quotes."""
_WRITTEN_AS = {CLEARED: PREEMPTED, TIMED_OUT: PREEMPTED, RECLAIMED: PREEMPTED}
"""The released format has one word for every run that was told to stop."""


def write_run_log(file: TextIO, jobs: Iterable[SimJob]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(_HEADER)
    # Few sets of cards recur over many rows.
    format_cards = cache(_format_cards)
    for sim in jobs:
        job = spreadsheet_cell(sim.job.id)
        for attempt, run in enumerate(sim.runs, start=1):
            start = _format_time(run.start)
            end = _format_time(run.end)
            outcome = _WRITTEN_AS.get(run.outcome, run.outcome)
            for binding in run.placement:
                cards = format_cards(binding.devices)
                node = spreadsheet_cell(binding.node)
                row = [job, attempt, node, cards, start, end, outcome]
                if _OTHER_SEPARATORS.isdisjoint(sim.job.id + binding.node):
                    writer.writerow(row)
                else:
                    quoting_writer.writerow(row)


def _format_cards(devices: tuple[int, ...]) -> str:
    return " ".join(map(str, devices))


def _format_time(seconds: float) -> str:
    """Write a time exactly, with no decimals if it is whole."""
    return repr(float(seconds)).removesuffix(".0")
