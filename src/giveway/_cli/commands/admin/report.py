import contextlib
import os
import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import UTC, datetime

from giveway._backends.ledger_address import own_ledger
from giveway._cli.options.prices import add_prices, priced_policy
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import plain, print_csv, print_json, print_table
from giveway._policy.prices import Prices
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.home import find_home
from giveway._protocol.units import parse_duration, show_duration, show_money
from giveway._service.reports import Report
from giveway._service.usage_report import GROUPINGS, SAVING_RULE, month_start, usage_report
from giveway._store.ledger.connection import Ledger

_HOURS = ("held", "used", "borrowed", "redone", "reclaimed")
_LAST_MOMENT = 1e11


def _moment(text: str) -> float:
    """A bare number could be a year or a count of seconds, so it is neither."""
    with contextlib.suppress(ValueError, OverflowError):
        if text.strip()[-1:].lower() in tuple("wdhms"):
            return max(0, time.time() - parse_duration(text))
        if "-" in text:
            parsed = datetime.fromisoformat(
                f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text
            )
            return min(
                max(0, (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()),
                _LAST_MOMENT,
            )
    raise ArgumentTypeError(
        f"'{text}' is not a time. Write it like 7d, 2030-01, 2030-01-31 or 2030-01-31T09:00"
    )


def _groupings(text: str) -> list[str]:
    words = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    for word in (word for word in words if word not in GROUPINGS):
        raise ArgumentTypeError(f"there is no '{word}' to group by. {suggest(word, GROUPINGS)}")
    return words


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--since",
        type=_moment,
        metavar="TIME",
        help="a date in UTC, or so long ago; default: this month",
    )
    add("--until", type=_moment, metavar="TIME", help="default: now")
    add(
        "--by",
        type=_groupings,
        default=["team"],
        metavar="KEYS",
        help="team, user, tier, or several with commas",
    )
    add("--database", metavar="URL", help="the ledger that 'serve' has; default: $GIVEWAY_DATABASE")
    add("--kubernetes", action="store_true", help="that of 'serve --kubernetes', where it runs")
    add_prices(parser, "prices, in place of the server's")
    add("--csv", action="store_true", help="print CSV")
    add_json(parser)


def main(arguments: Namespace) -> int:
    if arguments.csv and arguments.json:
        raise UserError("--csv and --json are two formats. Give one.")
    until = time.time() if arguments.until is None else arguments.until
    since = month_start(max(0, until - 1)) if arguments.since is None else arguments.since
    if since >= until:
        raise UserError("--since is not before --until, so the period is empty. Mend one of them.")
    stated = arguments.policy or arguments.price
    prices = Prices.of_policy(priced_policy(arguments)) if stated else None
    report = _statement(arguments, since, until, prices)
    if arguments.json:
        print_json(report)
    elif arguments.csv:
        keys = [*arguments.by, *report["total"]]
        period = [
            datetime.fromtimestamp(report[k], UTC).isoformat("T", "seconds")
            for k in ("since", "until")
        ]
        rows = (
            [*(line[key] for key in keys), report["currency"], *period] for line in report["lines"]
        )
        print_csv([*keys, "currency", "since", "until"], rows)
    else:
        _print(report, arguments.by)
    return 0


def _statement(arguments: Namespace, since: float, until: float, prices: Prices | None) -> Report:
    home, address = find_home(), arguments.database or os.environ.get("GIVEWAY_DATABASE")
    if not (address or arguments.kubernetes):
        with contextlib.suppress(NoServer):
            stated = prices and [prices.stated, prices.currency]
            return ask(home, "statement", since=since, until=until, by=arguments.by, prices=stated)
    address = address or own_ledger(of_cluster=arguments.kubernetes)
    with contextlib.closing(Ledger(address)) as ledger:
        return usage_report(ledger, since, until, time.time(), arguments.by, prices)


def _print(report: Report, by: list[str]) -> None:
    since, until = (
        f"{datetime.fromtimestamp(report[k], UTC):%Y-%m-%d %H:%M}" for k in ("since", "until")
    )
    total, currency = report["total"], report["currency"]
    if not report["lines"]:
        print(f"Nothing ran from {since} to {until} UTC.")
        return

    def hours(amount: float | None) -> str:
        return (
            "unknown"
            if amount is None
            else f"{amount:,.{2 if 0 < total['held_hours'] < 100 else 0}f}"
        )

    def row(line: Report) -> list[object]:
        waits = (line[key] for key in ("mean_wait", "longest_wait"))
        return [
            *(hours(line[f"{name}_hours"]) for name in _HOURS),
            *(None if wait is None else show_duration(round(wait)) for wait in waits),
            *(show_money(line[key], currency) for key in ("cost", "saving")),
        ]

    print(f"GPU-hours from {since} to {until} UTC.\n")
    headers = [
        *(f"{name.upper()}>" for name in _HOURS),
        "MEAN WAIT>",
        "LONGEST>",
        "COST>",
        "SAVING>",
    ]
    rows = [[*(line[key] for key in by), *row(line)] for line in report["lines"]]
    print_table(
        [*map(str.upper, by), *headers], [*rows, ["all", *[""] * (len(by) - 1), *row(total)]]
    )
    print()
    if total["measured_hours"]:
        part = min(1, total["measured_hours"] / total["held_hours"]) if total["held_hours"] else 0
        unused = show_money(total["unused_cost"], currency)
        print(f"Use was measured in {part:.0%} of the hours held. Their unused part cost {unused}.")
    if total["reclaimed_hours"]:
        print(SAVING_RULE)
    if report["assumed_price"]:
        models = plain(
            ", ".join(model or "GPUs of unknown model" for model in report["assumed_for"])
        )
        price = show_money(report["assumed_price"], currency)
        print(
            f"The price of {price} a GPU-hour is assumed, for {models}. Set 'prices' in the policy."
        )
