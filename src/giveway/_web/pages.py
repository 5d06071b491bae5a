"""This module renders a report as a web page that is whole in one file."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import jinja2

from giveway._audit import wording
from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._protocol.units import show_duration, show_money
from giveway._service.reports import Report

ASSETS = Path(__file__).with_name("assets")

_FINDINGS_SHOWN_PER_KIND = 8


def page(template: str, report: Report, **variables: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["money"] = partial(show_money, currency=report["currency"])
    templates.filters["figure"] = lambda amount: f"{round(amount, 2):,g}"
    templates.filters["duration"] = show_duration
    templates.filters["count"] = "{:,.0f}".format
    doubts = doubts_in(report)
    templates.globals.update(Figure=Figure, is_doubted=partial(is_doubted, doubts))
    return templates.get_template(template).render(
        report, report=report, doubts=doubts, **variables
    )


def audit_page(report: Report) -> str:
    return page(
        "audit.html",
        report,
        made=f"{datetime.fromtimestamp(report['at'], UTC):%d %B %Y, %H:%M} UTC".lstrip("0"),
        headline=wording.headline(report),
        cost=partial(wording.cost, currency=report["currency"]),
        hours=wording.hours,
        past_cost=partial(wording.past_cost, currency=report["currency"]),
        past_headline=partial(wording.past_headline, currency=report["currency"]),
        footnote=wording.price_footnote(report),
        caveats=wording.caveats(report),
        shown=_FINDINGS_SHOWN_PER_KIND,
    )
