"""This module renders a report as one self-contained web page."""

import math
from pathlib import PurePath
from typing import NamedTuple

from giveway._protocol.units import show_duration
from giveway._web.pages import page
from giveway.whatif import _idle_wording as idle_wording
from giveway.whatif import _wording as wording
from giveway.whatif._losers import Report, is_worse_off, worst_first
from giveway.whatif._slurm_wording import slurm_rows

# The size of a chart's SVG viewBox, as in the template.
_WIDTH = 1000
_HEIGHT = 200
_TICK_INTERVALS = 4
_SHOW_HOURS_UP_TO = 5 * 86400


class Chart(NamedTuple):
    """A Chart shows one time series for each of several schedulers."""

    title: str
    top: float
    """The value at its upper edge."""
    lines: dict[str, str]
    """The points of an SVG polyline, by scheduler."""


def render_page(report: Report) -> str:
    charted = _charted_results(report)
    return page(
        "whatif.html",
        report,
        title=PurePath(report["history"]["source"]).name,
        wording=wording,
        idle_wording=idle_wording,
        is_worse_off=is_worse_off,
        worst_first=worst_first,
        slurm_rows=list(slurm_rows(report)),
        lines=list(wording.table_rows(report)),
        charts=[
            _chart("GPUs in use", "gpus_held", charted, top=report["fleet"]["gpus"]),
            _chart("GPUs that waiting jobs asked for", "gpus_waited_for", charted),
        ],
        ticks=_time_labels(report["history"]),
    )


def _charted_results(report: Report) -> list[Report]:
    """Return today's result and each policy's. If nothing is compared, return the one result."""
    results: list[Report] = report["results"]
    if not report["today"]:
        return results
    by_name = {result["scheduler"]: result for result in results}
    return [by_name[name] for name in (report["today"], *report["changes"])]


def _chart(title: str, key: str, results: list[Report], top: float = 0) -> Chart:
    """Chart one series of each result. The upper edge is `top`, unless a value is higher."""
    highest = max(max(result[key]) for result in results)
    if highest > top:
        top = _round_up(highest)
    top = top or 1
    lines = {result["scheduler"]: _polyline(result[key], top) for result in results}
    return Chart(title, top, lines)


def _round_up(amount: float) -> float:
    """Round up to a number that reads well on an axis, such as 140 for 123."""
    step = 10.0 ** math.floor(math.log10(max(amount, 1))) / 5
    return max(1, math.ceil(amount / step) * step)


def _polyline(values: list[float], top: float) -> str:
    points = []
    for index, value in enumerate(values):
        across = _WIDTH * (index + 0.5) / len(values)
        down = _HEIGHT * (1 - value / top)
        points.append(f"{across:.0f},{down:.1f}")
    return " ".join(points)


def _time_labels(history: Report) -> list[str]:
    """Label the time axis with dates if the history has them, or else with durations."""
    since, until = history["period_s"]
    offsets = [(until - since) * tick / _TICK_INTERVALS for tick in range(_TICK_INTERVALS + 1)]
    if history["origin"] is None:
        return list(map(show_duration, offsets))
    pattern = "%d %b" if until - since > _SHOW_HOURS_UP_TO else "%d %b %H:%M"
    dates = (wording.date_of(history["origin"] + since + offset) for offset in offsets)
    return [date.strftime(pattern).lstrip("0") for date in dates]
