"""This module prints `giveway report`'s GPU-hours, waits and costs, as a table or as CSV."""

from datetime import UTC, datetime
from typing import Any

from giveway._cli.printing.output import (
    plain,
    print_csv,
    print_table,
)
from giveway._model.doubts import doubts_in
from giveway._protocol.units import first_few, show_duration, show_money
from giveway._service.metering.usage_report import (
    SAVING_RULE,
    is_partly_measured,
    keys_of_lines,
)

Report = dict[str, Any]
_KINDS_OF_HOURS = ("held", "used", "borrowed", "redone", "reclaimed")
_DECIMALS_BELOW_HOURS = 100
_JOBS_SHOWN = 50
_FIRST_KEY_AFTER_THE_PERIOD = "deadlines_met"
"""In CSV, newer columns come last, so that the others keep their positions."""
_OUTSIDE_USERS_NAMED = 10


def _period(report: Report) -> tuple[datetime, datetime]:
    since = datetime.fromtimestamp(report["since"], UTC)
    until = datetime.fromtimestamp(report["until"], UTC)
    return since, until


def print_usage_csv(report: Report, by: list[str]) -> None:
    keys = [*keys_of_lines(by), *report["total"]]
    since, until = (moment.isoformat(timespec="seconds") for moment in _period(report))
    shared = {"currency": report["currency"], "since": since, "until": until}
    at = [*keys, _FIRST_KEY_AFTER_THE_PERIOD].index(_FIRST_KEY_AFTER_THE_PERIOD)
    keys[at:at] = shared
    lines = (line | shared for line in report["lines"])
    print_csv(keys, ([_csv_cell(line, key) for key in keys] for line in lines))


def _csv_cell(line: Report, key: str) -> object:
    if key == "submitted_at" and line[key] is not None:
        return datetime.fromtimestamp(line[key], UTC).isoformat(timespec="seconds")
    return line[key]


def print_usage(report: Report, by: list[str]) -> None:
    since, until = _period(report)
    period = f"from {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC"
    if not report["lines"]:
        print(f"Nothing ran {period}.")
        for doubt in doubts_in(report):
            print(f"In doubt: {doubt.text}")
        return
    print(f"GPU-hours {period}.\n")
    lines = report["lines"][:_JOBS_SHOWN] if "job" in by else report["lines"]
    keys = _keys_shown(report, by)
    headers = [key.upper() for key in keys]
    headers += [f"{kind.upper()}>" for kind in _kinds_shown(report)]
    headers += ["MEAN WAIT>", "LONGEST>", "COST>", "SAVING>"]
    headers += ["UNUSED RESERVED>", "CHARGE>"] if report.get("reservations") else []
    headers += ["DEADLINES MET>"] if _deadlines_of(report["total"]) else []
    rows = [[*(line[key] for key in keys), *_figures(line, report)] for line in lines]
    blanks = [""] * (len(keys) - 1)
    rows.append(["all", *blanks, *_figures(report["total"], report)])
    print_table(headers, rows)
    print()
    if len(lines) < len(report["lines"]):
        print(
            f"These are the {len(lines)} lines that cost most, of {len(report['lines']):,}. "
            "The total covers them all, and --csv or --json lists them."
        )
    _print_reservations(report)
    _print_notes(report)


def _deadlines_of(line: Report) -> int:
    # An older server reports neither deadlines nor reservations.
    return int(line.get("deadlines_met", 0) + line.get("deadlines_missed", 0))


def _print_reservations(report: Report) -> None:
    if not report.get("reservations"):
        return
    currency = report["currency"]
    kinds = ("reserved", "unused_reserved", "lent")
    rows = (
        [
            *(line[key] for key in ("name", "team", "model")),
            *(_show_hours(line[f"{kind}_hours"], report) for kind in kinds),
            show_money(line["unused_reserved_cost"], currency),
        ]
        for line in report["reservations"]
    )
    print_table(["RESERVATION", "TEAM", "MODEL", "RESERVED>", "UNUSED>", "LENT>", "COST>"], rows)
    print("\nA charge is the cost of the hours held, plus that of the reserved hours left unused.")
    total = report["total"]
    if total["lent_hours"]:
        twice = show_money(total["lent_cost"], currency)
        print(
            f"Borrowers held {_show_hours(total['lent_hours'], report)} of the unused hours, and "
            f"pay for them too. So the total charge has {twice} twice."
        )


def _keys_shown(report: Report, by: list[str]) -> list[str]:
    """A job's name and machine take room, so each is shown only if it says something."""
    keys = list(by)
    if "job" in by:
        if any(line["name"] for line in report["lines"]):
            keys.insert(keys.index("job") + 1, "name")
        if len({line["source"] for line in report["lines"]}) > 1:
            keys.append("source")
    return keys


def _kinds_shown(report: Report) -> tuple[str, ...]:
    # A server of version 0.1.0 does not report outside use.
    return (*_KINDS_OF_HOURS, "outside") if report.get("outside_users") else _KINDS_OF_HOURS


def _show_hours(hours: float, report: Report) -> str:
    total = report["total"]
    is_small = 0 < total["held_hours"] + total.get("reserved_hours", 0) < _DECIMALS_BELOW_HOURS
    # Against the total, the hours of one job may well be too few to show otherwise.
    has_decimals = is_small or "job" in report["lines"][0]
    return f"{hours:,.2f}" if has_decimals else f"{hours:,.0f}"


def _figures(line: Report, report: Report) -> list[str | None]:
    cells: list[str | None] = []
    for kind in _kinds_shown(report):
        hours = line[f"{kind}_hours"]
        bound = "at least " if kind == "used" and is_partly_measured(line) else ""
        cells.append("unknown" if hours is None else bound + _show_hours(hours, report))
    for wait in (line["mean_wait"], line["longest_wait"]):
        cells.append(None if wait is None else show_duration(round(wait)))
    for amount in (line["cost"], line["saving"]):
        cells.append(show_money(amount, report["currency"]))
    if report.get("reservations"):
        cells.append(_show_hours(line["unused_reserved_hours"], report))
        cells.append(show_money(line["charge"], report["currency"]))
    if _deadlines_of(report["total"]):
        count = _deadlines_of(line)
        cells.append(f"{line['deadlines_met']:,} of {count:,}" if count else None)
    return cells


def _print_notes(report: Report) -> None:
    total = report["total"]
    for doubt in doubts_in(report):
        print(f"In doubt: {doubt.text}")
    if total["measured_hours"]:
        held = total["held_hours"]
        share = min(1, total["measured_hours"] / held) if held else 0
        cost = show_money(total["unused_cost"], report["currency"])
        print(f"Use was measured in {share:.0%} of the hours held. Their unused part cost {cost}.")
    if users := report.get("outside_users"):
        hours = [f"{plain(each['user'])} ({each['outside_hours']:,.2f})" for each in users]
        named = first_few(hours, _OUTSIDE_USERS_NAMED)
        print(f"Of the hours held, these were taken outside Giveway: {named}.")
    if total["reclaimed_hours"]:
        print(SAVING_RULE)
    if report["assumed_price"]:
        models = ", ".join(model or "GPUs of unknown model" for model in report["assumed_for"])
        price = show_money(report["assumed_price"], report["currency"])
        print(
            f"The price of {price} a GPU-hour is assumed for these GPU models: {plain(models)}. "
            "Set 'prices' in the policy."
        )
