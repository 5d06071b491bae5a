"""This module puts charts into a page that is whole in one file. `chart.js` says what a chart is.

A template has `{{ charts.style }}` in its head, `{{ charts.draw(CHART) }}` wherever a chart goes,
and `{{ charts.script }}` at the end of its body. Its content security policy needs
`script-src {{ charts.script_source }}`, which lets that script run and no other.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from markupsafe import Markup

from giveway._web.chart_tables import table_of

_ASSETS = Path(__file__).with_name("assets")


def _read(*names: str) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)


class InlineCharts:
    """These are the pieces of markup that a page needs to draw charts."""

    def __init__(self) -> None:
        code = f"/* {_read('vendor/uPlot.LICENSE')} */\n"
        code += _read("vendor/uPlot.iife.min.js", "chart.js")
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        self.script = Markup(f'<script type="module">{code}</script>')
        self.script_source = Markup(f"'sha256-{digest}'")
        self.style = Markup(f"<style>{_read('vendor/uPlot.min.css', 'chart.css')}</style>")

    @staticmethod
    def draw(chart: Mapping[str, object]) -> Markup:
        """Return the chart's figures as a table, which the script replaces with the chart."""
        figures = json.dumps(chart, separators=(",", ":"), allow_nan=False)
        return Markup('<div data-chart="{}">{}</div>').format(figures, table_of(chart))
