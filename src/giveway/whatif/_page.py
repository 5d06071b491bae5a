"""A comparison as one page that holds all that it needs."""

import math
from datetime import UTC, datetime
from pathlib import PurePath
from typing import NamedTuple

from giveway._protocol.units import show_duration
from giveway._web.pages import page
from giveway.whatif import _wording as wording
from giveway.whatif._wording import Report

_WIDTH, _HEIGHT = 1000, 200
_TICKS = 4


class Chart(NamedTuple):
    """`lines` are SVG points, in a box of 1,000 by 200 whose upper edge is `top`."""

    title: str
    top: float
    lines: dict[str, str]


def _round_above(amount: float) -> float:
    step = 10.0 ** math.floor(math.log10(max(amount, 1))) / 5
    return max(1, math.ceil(amount / step) * step)


def _chart(title: str, key: str, results: list[Report], top: float = 0) -> Chart:
    most = max(max(each[key]) for each in results)
    top = top if most <= top else _round_above(most)

    def points(values: list[float]) -> str:
        return " ".join(
            f"{_WIDTH * (at + 0.5) / len(values):.0f},{_HEIGHT * (1 - value / (top or 1)):.1f}"
            for at, value in enumerate(values)
        )

    return Chart(title, top or 1, {each["scheduler"]: points(each[key]) for each in results})


def _ticks(history: Report) -> list[str]:
    since, until = history["period_s"]
    offsets = [(until - since) * tick / _TICKS for tick in range(_TICKS + 1)]
    if history["origin"] is None:
        return list(map(show_duration, offsets))
    form = "%d %b" if until - since > 5 * 86400 else "%d %b %H:%M"
    moments = (min(history["origin"] + since + offset, 1e11) for offset in offsets)
    return [datetime.fromtimestamp(at, UTC).strftime(form).lstrip("0") for at in moments]


def render_page(report: Report) -> str:
    results, today = report["results"], report["today"]
    by_name = {each["scheduler"]: each for each in results}
    drawn = [by_name[name] for name in (today, *report["changes"]) if name] or results
    return page(
        "whatif.html",
        report,
        title=PurePath(report["history"]["source"]).name,
        wording=wording,
        lines=list(wording.table_rows(results, report["currency"])),
        charts=[
            _chart("GPUs in use", "gpus_held", drawn, report["fleet"]["gpus"]),
            _chart("GPUs that waiting jobs asked for", "gpus_waited_for", drawn),
        ],
        ticks=_ticks(report["history"]),
    )
