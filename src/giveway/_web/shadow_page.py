"""This module renders a shadow report as one web page."""

from functools import partial

from giveway._protocol.units import count_of
from giveway._service.reports import Report
from giveway._service.shadow import wording
from giveway._web.pages import page

_ROWS_SHOWN = 200


def shadow_page(report: Report) -> str:
    return page(
        "shadow.html",
        report,
        title=wording.title_of(report),
        period=wording.period_of(report),
        has_watched=wording.has_watched(report),
        judges_order=wording.judges_order(report),
        knows_idleness=wording.knows_idleness(report),
        coverage=wording.coverage_of(report),
        price_note=wording.price_note(report),
        tables=wording.tables_of(report, _ROWS_SHOWN),
        columns_of=_columns_of,
        show_jobs=partial(count_of, noun="job"),
        show_time=wording.show_time,
        show_hours=wording.show_hours,
    )


def _columns_of(table: wording.Table) -> list[tuple[str, str]]:
    """Return each column's title, and the class of its cells."""
    return [
        (each.rstrip(">"), "number" if each.endswith(">") else "name") for each in table.headers
    ]
