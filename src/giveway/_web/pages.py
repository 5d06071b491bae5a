"""Pages that hold all that they need, to be sent as one file."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import jinja2

from giveway._audit import wording
from giveway._protocol.units import show_duration, show_money
from giveway._service.reports import Report

ASSETS = Path(__file__).with_name("assets")

_SHOWN_OF_A_KIND = 8


def page(template: str, report: Report, **more: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["money"] = partial(show_money, currency=report["currency"])
    pages.filters["figure"] = lambda amount: f"{round(amount, 2):,g}"
    pages.filters["duration"] = show_duration
    pages.filters["count"] = "{:,.0f}".format
    return pages.get_template(template).render(report, **more)


def audit_page(report: Report) -> str:
    return page(
        "audit.html",
        report,
        made=f"{datetime.fromtimestamp(report['at'], UTC):%d %B %Y, %H:%M} UTC".lstrip("0"),
        headline=wording.headline(report),
        caveats=wording.caveats(report),
        shown=_SHOWN_OF_A_KIND,
    )
