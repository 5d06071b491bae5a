"""This module describes the page's chart of delay against work redone."""

from giveway.whatif._losers import Report
from giveway.whatif._tuning.wording import YOUR_POLICY, title_of

_CHOSEN = "chosen"
_OTHERS = "others tried"
_HARMFUL = "tried, and worse by another figure"
_COLOURS = {_HARMFUL: "--amber", _OTHERS: "--grey", YOUR_POLICY: "--blue", _CHOSEN: "--green"}
"""The later ones are drawn on top."""


def trade_off_chart(tuning: Report) -> dict[str, object]:
    points: dict[str, list[list[object]]] = {label: [] for label in _COLOURS}
    for point in tuning["trade_off"]:
        name = [title_of(point)] if point["changes"] else []
        points[_label_of(point)].append([point["redone_work_pct"], point["mean_delay_s"], *name])
    return {
        "title": "Each policy's mean delay and work redone",
        "xLabel": "Work redone, in per cent",
        "yLabel": "Mean delay",
        "yUnit": "duration",
        "series": [
            {"label": label, "points": points[label], "colour": colour}
            for label, colour in _COLOURS.items()
            if points[label]
        ],
    }


def _label_of(point: Report) -> str:
    if not point["changes"]:
        return YOUR_POLICY
    if point["is_chosen"]:
        return _CHOSEN
    return _HARMFUL if point["worse"] else _OTHERS
