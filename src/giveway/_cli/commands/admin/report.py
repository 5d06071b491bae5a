"""`giveway report` shows what ran in a period: its GPU-hours, waits, cost and savings."""

import contextlib
import os
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import UTC
from pathlib import Path

from dateutil.parser import isoparse

from giveway._backends.choice import Choice, open_backend
from giveway._backends.option_support import KUBERNETES, LOCAL, SLURM
from giveway._backends.protocol import UsageQuery
from giveway._cli.options.backend import add_local, backend_of, choice_of, named_backend
from giveway._cli.options.prices import add_price_and_policy, priced_policy
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import (
    plain,
    print_json,
    protect_inputs,
    remark,
    write_file,
)
from giveway._cli.printing.shadow import print_shadow_report
from giveway._cli.printing.usage import Report, print_usage, print_usage_csv
from giveway._model.doubts import doubts_in
from giveway._policy.prices import Prices
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import parse_duration
from giveway._service.metering.usage_report import (
    GROUPINGS,
    in_whole_quarters,
    month_start,
    usage_report,
)
from giveway._service.shadow.report import shadow_report, stored_prices
from giveway._store.ledger import shadow
from giveway._store.ledger.connection import Ledger

EXAMPLES = [
    "giveway report",
    "giveway report --since 7d --by job",
    "giveway report --since 30d --by team,user --csv",
    "giveway report --slurm --since 30d --price 2.50",
    "giveway report --shadow --html shadow.html",
]


_BY_TEAM = ["team"]
_LATEST_TIME = 1e11


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        default=[],
        metavar="FILE",
        help="read what sacct printed, not a ledger; add sinfo's output to name the GPU models",
    )
    add(
        "--since",
        type=_moment,
        metavar="TIME",
        help="a date in UTC, or a time ago such as 7d (default: the start of the month)",
    )
    add("--until", type=_moment, metavar="TIME", help="the period's end (default: now)")
    add(
        "--by",
        type=_groupings,
        default=_BY_TEAM,
        metavar="KEYS",
        help="group by team (the default), user, tier or job, or by several with commas between",
    )
    add("--database", metavar="URL", help="read this ledger (default: $GIVEWAY_DATABASE)")
    add(
        "--kubernetes",
        action="store_true",
        help="read the ledger that 'serve --kubernetes' keeps on this host",
    )
    add(
        "--slurm",
        action="store_true",
        help="read the ledger that 'serve --slurm' keeps on this host, or else ask sacct",
    )
    add_local(parser)
    add_price_and_policy(parser, "use this policy's prices in place of the server's")
    add("--shadow", action="store_true", help="report what Giveway would have done in shadow mode")
    add(
        "--html",
        type=Path,
        metavar="FILE",
        help="also write shadow mode's report as one web page; - prints only the page",
    )
    add("--csv", action="store_true", help="print CSV")
    add_json(parser)


def main(arguments: Namespace) -> int:
    if arguments.csv and arguments.json:
        raise UserError("--csv and --json are two formats. Give one.")
    until = time.time() if arguments.until is None else arguments.until
    since = month_start(max(0, until - 1)) if arguments.since is None else arguments.since
    if since >= until:
        raise UserError(
            "--since is not before --until, so the period is empty. Change one of them."
        )
    if arguments.shadow or arguments.html:
        _report_shadow_mode(arguments)
        return 0
    if _reads_sacct(arguments):
        report = _read_sacct(arguments, since, until)
    else:
        report = _read_report(arguments, since, until, _prices_of(arguments))
    if arguments.json:
        print_json(report)
    elif arguments.csv:
        print_usage_csv(report, arguments.by)
        if "notes" in report:
            for text in [*(doubt.text for doubt in doubts_in(report)), *report["notes"]]:
                remark(text)
    else:
        print_usage(report, arguments.by)
        for note in report.get("notes", ()):
            print(plain(note))
    return 0


def _report_shadow_mode(arguments: Namespace) -> None:
    if arguments.files or arguments.csv or arguments.local or arguments.by != _BY_TEAM:
        raise UserError("shadow mode's report takes no FILE, --by, --csv or --local. Try --json.")
    prints_page = str(arguments.html) == "-"
    if prints_page and arguments.json:
        raise UserError("--html - and --json would both be printed. Give one.")
    with contextlib.closing(Ledger(_shadow_ledger(arguments))) as ledger:
        protect_inputs(arguments.html, [ledger.name, arguments.policy])
        prices = stored_prices(ledger)
        if arguments.policy:
            prices = Prices.of_policy(priced_policy(arguments))
        elif arguments.price:
            prices = Prices(dict(arguments.price), prices.currency)
        report = shadow_report(ledger, arguments.since, arguments.until, time.time(), prices)
    if arguments.json:
        print_json(report)
    elif not prints_page:
        print_shadow_report(report)
    if arguments.html:
        from giveway._web.shadow_page import shadow_page

        if prints_page:
            print(shadow_page(report))
        else:
            write_file(arguments.html, shadow_page(report))
            remark(f"wrote {arguments.html}")


def _shadow_ledger(arguments: Namespace) -> str:
    """Only clusters have shadow mode. So if no cluster is named, take the ledger that exists."""
    if named := arguments.database or os.environ.get("GIVEWAY_DATABASE"):
        return str(named)
    chosen = choice_of(arguments).backend
    clusters = [KUBERNETES, SLURM] if chosen == LOCAL else [chosen]
    ledgers = [open_backend(Choice(cluster), remark).ledger_address() for cluster in clusters]
    found = list(filter(os.path.exists, ledgers))
    if len(found) > 1:
        raise UserError("this host has the ledgers of two clusters. Add --kubernetes or --slurm.")
    return (found or ledgers)[0]


def _reads_sacct(arguments: Namespace) -> bool:
    if arguments.files:
        if arguments.database or named_backend(arguments) not in (None, SLURM):
            raise UserError("both a file of sacct's and a ledger were named. Drop one.")
        return True
    if arguments.database or os.environ.get("GIVEWAY_DATABASE"):
        return False
    is_on_slurm = choice_of(arguments).backend == SLURM
    return is_on_slurm and not os.path.exists(backend_of(arguments).ledger_address())


def _read_sacct(arguments: Namespace, since: float, until: float) -> Report:
    from giveway._service.metering.slurm_usage import slurm_usage_report
    from giveway._sources.slurm.state import live_accounts, saved_accounts

    policy = priced_policy(arguments)
    since, until = in_whole_quarters(since, until)
    state = saved_accounts(arguments.files) if arguments.files else live_accounts(since, until)
    if arguments.files and arguments.since is None and arguments.until is None:
        # A file is of its own period, which need not be this month.
        since, until = in_whole_quarters(state.first_start, state.at)
    until = max(since, min(until, state.at + 1))
    return slurm_usage_report(state, since, until, arguments.by, policy)


def _prices_of(arguments: Namespace) -> Prices | None:
    """Return the prices that replace the server's. --price alone is in the server's currency."""
    if arguments.policy:
        return Prices.of_policy(priced_policy(arguments))
    if not arguments.price:
        return None
    of_one_second = _read_report(arguments, since=0, until=1, prices=None)
    return Prices(dict(arguments.price), of_one_second["currency"])


def _read_report(arguments: Namespace, since: float, until: float, prices: Prices | None) -> Report:
    """Ask the scheduler, which has the latest figures, or else read its ledger."""
    address = arguments.database or os.environ.get("GIVEWAY_DATABASE")
    if not address:
        backend = backend_of(arguments)
        query = UsageQuery(
            since=since,
            until=until,
            by=arguments.by,
            prices=(dict(prices.stated), prices.currency) if prices else None,
        )
        if report := backend.usage_report(query):
            return report
        address = backend.ledger_address()
    with contextlib.closing(Ledger(address)) as ledger:
        is_read_by_a_person = not (arguments.json or arguments.csv)
        watches = shadow.watches(ledger) if is_read_by_a_person else []
        if any(watch.since < until and watch.until > since for watch in watches):
            remark("this is what really ran. For what Giveway would have done, add --shadow")
        return usage_report(ledger, since, until, time.time(), arguments.by, prices)


def _moment(text: str) -> float:
    """Return a Unix time. A bare number could be a year or seconds, so it is refused."""
    with contextlib.suppress(ValueError, OverflowError):
        if text.strip().lower().endswith(("w", "d", "h", "m", "s")):
            return max(0, time.time() - parse_duration(text))
        if "-" in text:
            moment = isoparse(text)
            if not moment.tzinfo:
                moment = moment.replace(tzinfo=UTC)
            return min(max(0, moment.timestamp()), _LATEST_TIME)
    raise ArgumentTypeError(
        f"'{text}' is not a time. Write it like 7d, 2030-01, 2030-01-31 or 2030-01-31T09:00"
    )


def _groupings(text: str) -> list[str]:
    words = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    for word in words:
        if word not in GROUPINGS:
            raise ArgumentTypeError(f"there is no '{word}' to group by. {suggest(word, GROUPINGS)}")
    return words
