"""This module puts a report's figures on deadlines and reservations into sentences and cells.

Like _wording.py, it works from the report's plain data.
"""

from collections.abc import Callable, Iterator
from typing import Any

from giveway._drivers.replay.defaults import list_some
from giveway._drivers.replay.reservations import HistoryClock
from giveway._engine import BaselineName
from giveway._protocol.units import count_of
from giveway.whatif._schedulers import ACTUAL, is_built_in, policy_name

Report = dict[str, Any]
Cells = list[str | None]

_MAX_PERIODS_LISTED = 3
_MAX_JOBS_LISTED = 3
_IGNORE_RESERVATIONS = frozenset(BaselineName) - {BaselineName.PRIORITY}


def calendar_rows(report: Report) -> Iterator[tuple[str, Cells]]:
    """Yield the title and the cells of each row that the calendar adds to the table."""
    calendars = [result["calendar"] for result in report["results"] if "calendar" in result]

    def counts(key: str) -> Cells:
        return [None if each[key] is None else f"{each[key]:,}" for each in calendars]

    if any(each["deadlines"] for each in calendars):
        yield "Deadlines met", counts("deadlines_met")
        yield "Deadlines missed", counts("deadlines_missed")
        yield "Promotions", counts("promotions")
    if calendars:
        yield "Jobs timed out", counts("timed_out")
    if any(each["reservations"] for each in calendars):
        yield from _reservation_rows(report)


def _reservation_rows(report: Report) -> Iterator[tuple[str, Cells]]:
    def cells(show: Callable[[Report], str | None]) -> Cells:
        return [_reservation_cell(result, report, show) for result in report["results"]]

    def hours(key: str) -> Cells:
        return cells(lambda figures: None if figures[key] is None else _show_hours(figures[key]))

    yield "Periods clear on time", cells(_show_periods_clear)
    yield "Stops for the calendar", cells(lambda figures: f"{figures['stops']:,}")
    yield "GPU-hours reserved, unused", hours("unused_gpu_hours")
    yield "GPU-hours of maintenance", hours("maintenance_gpu_hours")
    yield "GPU-hours idle for the calendar", hours("idle_gpu_hours")


def _reservation_cell(
    result: Report, report: Report, show: Callable[[Report], str | None]
) -> str | None:
    if figures := result["calendar"]["reservations"]:
        return show(figures)
    if result["scheduler"] == ACTUAL:
        return None
    return "ignored" if _ignores_reservations(result["scheduler"], report) else "none"


def _ignores_reservations(name: str, report: Report) -> bool:
    return name in _IGNORE_RESERVATIONS and is_built_in(name, report)


def _show_periods_clear(figures: Report) -> str:
    periods = figures["periods"]
    return f"{sum(period['clear_on_time'] for period in periods):,} of {len(periods):,}"


def _show_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours > 99 else f"{hours:.2f}"


def describe_calendar(report: Report) -> list[str]:
    """Return a paragraph on each policy, and one on the schedulers that have no reservations."""
    results = [result for result in report["results"] if "calendar" in result]
    paragraphs = [
        " ".join(_describe_result(result, report))
        for result in results
        if not is_built_in(result["scheduler"], report) or len(results) == 1
    ]
    return list(filter(None, [*paragraphs, " ".join(_describe_unfairness(results, report))]))


def _describe_result(result: Report, report: Report) -> Iterator[str]:
    name = policy_name(result["scheduler"])
    calendar = result["calendar"]
    if calendar["deadlines"]:
        today = next((r for r in report["results"] if r["scheduler"] == report["today"]), result)
        against = (
            "" if today is result else f", against {today['calendar']['deadlines_met']:,} today"
        )
        yield (
            f"{name} would meet {calendar['deadlines_met']:,} of "
            f"{count_of(calendar['deadlines'], 'deadline')}{against}."
        )
    if calendar["timed_out"]:
        yield f"Under {name}, {count_of(calendar['timed_out'], 'job')} would time out."
    if not (figures := calendar["reservations"]):
        return
    yield f"Under {name}, {_show_periods_clear(figures)} reserved periods would be clear on time."
    history = report["history"]
    clock = HistoryClock(history["origin"], *history["period_s"])
    late = [period for period in figures["periods"] if not period["clear_on_time"]]
    for period in late[:_MAX_PERIODS_LISTED]:
        jobs = list_some(period["in_the_way"], _MAX_JOBS_LISTED)
        yield f"In the way of {period['name']} at {clock.show(period['start_s'])}: {jobs}."
    if short := [period for period in figures["periods"] if period["missing_gpus"]]:
        missing = count_of(short[0]["missing_gpus"], "GPU")
        yield f"{count_of(len(short), 'period')} would be short: {short[0]['name']} by {missing}."
    if figures["idle_gpu_hours"] is not None:
        hours = _show_hours(figures["idle_gpu_hours"])
        yield f"{hours} GPU-hours would be left idle for the calendar while jobs waited."


def _describe_unfairness(results: list[Report], report: Report) -> Iterator[str]:
    if not any(result["calendar"]["reservations"] for result in results):
        return
    names = [result["scheduler"] for result in results]
    if ignoring := [name for name in names if _ignores_reservations(name, report)]:
        yield (
            f"There are no reservations and no maintenance under {' or '.join(ignoring)}, where "
            "every GPU can be used all the time. To see what the calendar alone costs, compare "
            "the policy with a copy that has none."
        )
    if ACTUAL in names:
        yield "What really happened has only the reservations that the real cluster had."
