"""This module writes a chart's figures as a table, for readers who have no JavaScript."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from giveway._protocol.units import show_duration

_LAST_DATE = 1e11


def table_of(chart: Mapping[str, Any]) -> Markup:
    """Return the table of a chart, which is as `plot.js` describes."""
    x_unit, y_unit = chart.get("xUnit"), chart.get("yUnit")
    x_name = chart.get("xLabel", "Time (UTC)" if x_unit in ("date", "utc") else "Time")
    series = chart["series"]
    if "x" in chart:
        headers = [x_name, *(each["label"] for each in series)]
        rows = [
            [_show(x, x_unit), *(_show(each["values"][index], y_unit) for each in series)]
            for index, x in enumerate(chart["x"])
        ]
    else:
        headers = ["Point", x_name, chart.get("yLabel", "Value")]
        rows = [
            [": ".join([each["label"], *name]), _show(x, x_unit), _show(y, y_unit)]
            for each in series
            for x, y, *name in each["points"]
        ]
    return Markup(
        "<details><summary>Show as a table (the chart needs JavaScript)</summary>"
        '<div class="scroll"><table><thead>{}</thead><tbody>{}</tbody></table></div></details>'
    ).format(_row("th", headers), Markup("\n").join(_row("td", row) for row in rows))


def _row(tag: str, cells: list[str]) -> Markup:
    cell = Markup("<{0}>{1}</{0}>")
    return Markup("<tr>{}</tr>").format(Markup().join(cell.format(tag, each) for each in cells))


def _show(value: float | None, unit: str | None) -> str:
    if value is None:
        return "not known"
    if unit in ("date", "utc"):
        return f"{datetime.fromtimestamp(min(value, _LAST_DATE), UTC):%Y-%m-%d %H:%M}"
    if unit == "duration":
        return show_duration(value)
    figure = f"{value:,.2f}".rstrip("0").rstrip(".")
    return f"{figure}%" if unit == "percent" else figure
