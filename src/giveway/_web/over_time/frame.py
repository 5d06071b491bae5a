"""This module divides a span of the past into steps, and says what the ledger knows of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from giveway._store.ledger import reading, series
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.series import Steps, StepTotals
from giveway._store.ledger.tables import DAY, QUARTER

HOUR = 3600
WEEK = 7 * DAY
SPANS: dict[str, int | None] = {
    "day": 1,
    "week": 7,
    "month": 28,
    "quarter": 91,
    "year": 364,
    "all": None,
}
"""The days of each span that an address can name. The last is as long as the ledger."""

_MOST_STEPS = 120


class Present(NamedTuple):
    """This is what the ledger's thread has to be told of the server."""

    source: str
    written_at: float
    """The ledger has all use up to this time."""
    gpus: float
    days_kept: int
    is_shadow: bool = False


class Frame(NamedTuple):
    """A Frame has, for each step, what a number of GPU-seconds is to be divided by."""

    steps: Steps
    seconds: list[float]
    """How much of the step the ledger covers. This is 0 if it has no record of it."""
    gpus: list[float]
    """The fleet's mean size."""
    is_size_assumed: list[bool]
    """Whether the size was not recorded, and is the next one that was."""

    def means(self, gpu_seconds: Sequence[float]) -> list[float | None]:
        """Turn each step's GPU-seconds into GPUs, or into None where there is no record."""
        pairs = zip(gpu_seconds, self.seconds, strict=True)
        return [round(amount / seconds, 2) if seconds else None for amount, seconds in pairs]

    def stretches(self, flags: Sequence[bool]) -> list[list[int]]:
        """Return the start and end of each run of steps whose flags are set."""
        found: list[list[int]] = []
        for start, is_set in zip(self.steps.starts, flags, strict=True):
            if is_set and found and found[-1][1] == start:
                found[-1][1] += self.steps.length
            elif is_set:
                found.append([start, start + self.steps.length])
        return found

    @property
    def unrecorded(self) -> list[list[int]]:
        return self.stretches([not seconds for seconds in self.seconds])


def steps_of_span(ledger: Ledger, present: Present, span: str) -> Steps:
    days = SPANS[span]
    if days is None:
        first = series.first_day(ledger, present.source) or present.written_at
        days = max(28, int(present.written_at // DAY - first // DAY) + 1)
        days = min(days, present.days_kept + 1)
    if days <= 7:
        length = QUARTER if days == 1 else HOUR
    else:
        length = DAY if days <= _MOST_STEPS else WEEK * math.ceil(days / 7 / _MOST_STEPS)
    return steps_until(present.written_at, length, math.ceil(days * DAY / length))


def steps_until(moment: float, length: int, number: int) -> Steps:
    """Return steps of which the last has this moment in it. Longer ones end with its day."""
    unit = min(length, DAY)
    end = int(moment // unit + 1) * unit
    return Steps(end - length * number, length, number)


def read_frame(
    ledger: Ledger, present: Present, steps: Steps, totals: Sequence[StepTotals]
) -> Frame:
    """`totals` must add up to all that was held in these steps."""
    sizes = series.fleet_by_step(ledger, present.source, steps)
    held = sums_of(totals, steps, "held")
    last = steps.number - 1

    gpus = [present.gpus] * steps.number
    for index in reversed(range(steps.number)):
        gpus[index] = sizes.get(index, gpus[min(index + 1, last)])

    began = reading.get_value(ledger, f"began {present.source}") or 0
    since = max(began, (present.written_at // DAY - present.days_kept) * DAY)
    seconds = [
        max(0.0, min(start + steps.length, present.written_at) - max(start, since))
        if index in sizes or held[index] or index == last
        else 0.0
        for index, start in enumerate(steps.starts)
    ]
    if last in sizes and gpus[last]:
        # Starts and endings are written at once, so the last step can have use from after
        # `written_at`. In a step that has barely begun, that would outweigh the rest.
        needed = held[last] / gpus[last]
        seconds[last] = max(seconds[last], needed) if needed <= 1.1 * seconds[last] else 0.0
    is_assumed = [bool(held[index]) and index not in sizes for index in range(last)]
    return Frame(steps, seconds, gpus, [*is_assumed, False])


def sums_of(totals: Sequence[StepTotals], steps: Steps, amount: str) -> list[float]:
    """Add up one of the amounts for each step."""
    sums = [0.0] * steps.number
    for row in totals:
        sums[row.step] += getattr(row, amount)
    return sums
