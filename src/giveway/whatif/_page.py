"""This module renders a report as one self-contained web page."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from giveway._web.pages import page
from giveway.whatif import _answer as answer
from giveway.whatif import _idle_wording as idle_wording
from giveway.whatif import _wording as wording
from giveway.whatif._losers import Report, is_worse_off, worst_first
from giveway.whatif._schedulers import policy_name
from giveway.whatif._slurm_wording import slurm_rows
from giveway.whatif._tuning import wording as tuning_wording
from giveway.whatif._tuning.chart import trade_off_chart

_SCHEDULERS_ACROSS_A_SHEET = 6


class SchedulerTable(NamedTuple):
    """This compares as many schedulers as fit side by side on paper."""

    columns: list[tuple[str, str]]
    """Each column's title and class."""
    lines: list[wording.TableRow]


def render_page(report: Report) -> str:
    return page(
        "whatif.html",
        report,
        title=PurePath(report["history"]["source"]).name,
        wording=wording,
        idle_wording=idle_wording,
        answer=answer,
        tuning_wording=tuning_wording,
        trade_off_chart=trade_off_chart,
        is_worse_off=is_worse_off,
        worst_first=worst_first,
        slurm_rows=list(slurm_rows(report)),
        scheduler_tables=list(_scheduler_tables(report)),
        over_time=[
            _chart(report, "GPUs in use", "gpus_held") | {"top": report["fleet"]["gpus"]},
            _chart(report, "GPUs that waiting jobs asked for", "gpus_waited_for"),
        ],
    )


def _scheduler_tables(report: Report) -> Iterator[SchedulerTable]:
    columns = [
        (
            wording.column_title(result) + " (today)" * (result["scheduler"] == report["today"]),
            "number name ours" if result["scheduler"] in report["changes"] else "number",
        )
        for result in report["results"]
    ]
    lines = list(wording.table_rows(report))
    for first in range(0, len(columns), _SCHEDULERS_ACROSS_A_SHEET):
        part = slice(first, first + _SCHEDULERS_ACROSS_A_SHEET)
        yield SchedulerTable(
            [("Figure", ""), *columns[part]],
            [
                line._replace(cells=line.cells[part], seconds=line.seconds and line.seconds[part])
                for line in lines
            ],
        )


def _chart(report: Report, title: str, key: str) -> dict[str, object]:
    """Chart one series of today and of each policy. If nothing is compared, of the one result."""
    values = {result["scheduler"]: result[key] for result in report["results"]}
    series = [
        {"label": policy_name(name), "values": values[name]}
        for name in (report["changes"] if report["today"] else values)
    ]
    if report["today"]:
        series.append({"label": "today", "values": values[report["today"]], "colour": "--grey"})

    origin = report["history"]["origin"]
    since, until = report["history"]["period_s"]
    points = len(report["results"][0][key])
    step = (until - since) / points
    start = 0 if origin is None else wording.date_of(origin + since).timestamp()
    return {
        "title": title,
        "x": [round(start + step * index, 3) for index in range(points)],
        "xUnit": "duration" if origin is None else "utc",
        "xLabel": "Time since the start" if origin is None else "Time (UTC)",
        "yLabel": "GPUs",
        "step": step,
        "series": series,
    }
