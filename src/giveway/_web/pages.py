"""This module renders a report as a web page that is whole in one file."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import jinja2

from giveway._audit import wording
from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._protocol.units import count_of, show_duration, show_money
from giveway._service.reports import Report
from giveway._web.inline_charts import InlineCharts

ASSETS = Path(__file__).with_name("assets")

_FINDINGS_SHOWN_PER_KIND = 8


def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def page(template: str, report: Report, **variables: object) -> str:
    """Fill a template that extends `report.html`. The report's keys are its variables, too."""
    templates = environment()
    templates.filters["money"] = partial(show_money, currency=report["currency"])
    templates.filters["figure"] = lambda amount: f"{amount:,.2f}".rstrip("0").rstrip(".")
    templates.filters["duration"] = show_duration
    templates.filters["count"] = "{:,.0f}".format
    doubts = doubts_in(report)
    templates.globals.update(
        Figure=Figure,
        is_doubted=partial(is_doubted, doubts),
        count_of=count_of,
        charts=InlineCharts(),
    )
    return templates.get_template(template).render(
        report, report=report, doubts=doubts, **variables
    )


def audit_page(report: Report) -> str:
    return page(
        "audit.html",
        report,
        made=f"{datetime.fromtimestamp(report['at'], UTC):%d %B %Y, %H:%M} UTC".lstrip("0"),
        wording=wording,
        shown=_FINDINGS_SHOWN_PER_KIND,
    )
