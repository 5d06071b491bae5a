"""This module says how much of the fleet was held and was busy, step by step."""

from typing import NamedTuple

from giveway._service.reports import Report
from giveway._store.ledger import series
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.tables import DAY, QUARTER
from giveway._web.over_time.frame import HOUR, Present, read_frame, steps_of_span, sums_of

# The table has a row for each 6 hours, day or week, or else for each four steps.
_STEPS_IN_A_ROW = {QUARTER: 24, HOUR: 24, DAY: 7}


class _Seconds(NamedTuple):
    """These are GPU-seconds. Each is a part of the one before."""

    fleet: float
    held: float
    measured: float
    used: float


def build_use(ledger: Ledger, present: Present, span: str) -> Report:
    """Shares are per cent of the fleet at that time. Busy, not busy and unmeasured make up held."""
    steps = steps_of_span(ledger, present, span)
    totals = series.totals_by_step(ledger, present.source, steps)
    frame = read_frame(ledger, present, steps, totals)
    offered = [seconds * gpus for seconds, gpus in zip(frame.seconds, frame.gpus, strict=True)]
    amounts = (sums_of(totals, steps, name) for name in ("held", "measured", "used"))
    each_step = [_Seconds(*step) for step in zip(offered, *amounts, strict=True)]

    def summary(first: int, end: int) -> Report:
        recorded = [index for index in range(first, end) if each_step[index].fleet]
        if not recorded:
            return {}
        total = _Seconds(*map(sum, zip(*(each_step[index] for index in recorded), strict=True)))
        return {
            "since": steps.starts[recorded[0]],
            "until": min(steps.starts[recorded[-1]] + steps.length, present.written_at),
            "gpus": round(total.fleet / sum(frame.seconds[index] for index in recorded), 2),
            "is_size_assumed": any(frame.is_size_assumed[first:end]),
            "held_hours": round(total.held / HOUR, 2),
            "held": _per_cent(total.held, total.fleet),
            "busy": _per_cent(total.used, total.fleet) if total.measured else None,
            "measured": _per_cent(total.measured, total.held),
        }

    size = _STEPS_IN_A_ROW.get(steps.length, 4)
    rows = (summary(max(0, end - size), end) for end in range(steps.number, 0, -size))
    return {
        "x": list(steps.starts),
        "step": steps.length,
        "held": [_per_cent(each.held, each.fleet) for each in each_step],
        "busy": [
            _per_cent(each.used, each.fleet) if each.measured or not each.held else None
            for each in each_step
        ],
        "not_busy": [
            _per_cent(each.measured - each.used, each.fleet)
            if each.measured or not each.held
            else None
            for each in each_step
        ],
        "unmeasured": [_per_cent(each.held - each.measured, each.fleet) for each in each_step],
        "unrecorded": frame.unrecorded,
        "size_assumed": frame.stretches(frame.is_size_assumed),
        "whole": summary(0, steps.number) or None,
        "rows": list(filter(None, rows)),
    }


def _per_cent(part: float, whole: float) -> float | None:
    return round(100 * max(0, part) / whole, 1) if whole else None
