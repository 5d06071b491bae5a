import asyncio
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from giveway._audit import wording
from giveway._audit.gather import Sources, gather
from giveway._audit.report import audit
from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.prices import add_prices, priced_policy
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.values import add_json, span
from giveway._cli.printing.output import (
    print_json,
    print_table,
    protect_inputs,
    remark,
    say,
    write_file,
)
from giveway._policy.prices import Prices
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_money
from giveway._service.reports import Report

_WEEK, _LONGEST_WINDOW = 7 * 86400, 400 * 86400
_SHOWN_OF_A_KIND = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "With nothing named, it audits this machine's GPUs, or else kubectl's cluster."
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="saved 'kubectl get nodes,pods -A -o json' or YAML; - for standard input",
    )
    add_cluster(parser, namespace=False)
    add_prometheus(parser)
    add("--window", type=span, metavar="TIME", help="how far back Prometheus is read; default: 7d")
    add(
        "--dcgm",
        action="append",
        metavar="FILE|URL",
        help="a scrape of dcgm-exporter, for each node",
    )
    add_prices(parser, "prices, teams, tiers and idle thresholds")
    add("--html", type=Path, metavar="FILE", help="also write one self-contained page")
    add_json(parser)


def main(arguments: Namespace) -> int:
    policy, prometheus = priced_policy(arguments), prometheus_of(arguments)
    if arguments.window and not prometheus:
        raise UserError("--window needs --prometheus, which has the history. Add that.")
    if (window := arguments.window or _WEEK) > _LONGEST_WINDOW:
        raise UserError("--window may be 400d at most. Shorten it.")
    target = cluster_of(arguments)[0] if names_a_cluster(arguments) else None
    sources = Sources(arguments.files, target, arguments.dcgm or [], prometheus, window)
    protect_inputs(arguments.html, [*sources.files, *sources.scrapes, arguments.policy])
    fleet = asyncio.run(gather(sources, policy))
    if fleet.prices and not arguments.policy:
        policy = replace(policy, prices=fleet.prices[0] | policy.prices, currency=fleet.prices[1])
    report = audit(fleet, policy.idle, Prices.of_policy(policy))
    (print_json if arguments.json else _print)(report)
    if arguments.html:
        from giveway._web.pages import audit_page

        write_file(arguments.html, audit_page(report))
        remark(f"wrote {arguments.html}")
    return 0


def _print(report: Report) -> None:
    def money(of: Report) -> str:
        return show_money(of["monthly_cost"], report["currency"]) + (
            "*" if of["price_assumed"] else ""
        )

    say(f"Audit of {report['title']}. {wording.headline(report)}")
    kinds = [kind for kind in report["kinds"] if kind["findings"]]
    if kinds:
        print()
        rows = ((k["title"], k["findings"], f"{round(k['gpus'], 2):g}", money(k)) for k in kinds)
        print_table(["FINDING", "COUNT>", "GPUS>", "A MONTH>"], rows)
    for kind in kinds:
        print(f"\n{kind['title']}")
        found = [each for each in report["findings"] if each["kind"] == kind["kind"]]
        for each in found[:_SHOWN_OF_A_KIND]:
            size = f"{wording.gpus(each['gpus'])}, {money(each)} a month"
            say(f"{each['subject']}, team {each['team']}: {size} ({each['basis']})", "  ")
            say(f"{each['evidence']} {each['mend']}", "    ")
        if len(found) > _SHOWN_OF_A_KIND:
            print(f"  ... and {len(found) - _SHOWN_OF_A_KIND} more, which --json and --html list.")
    print()
    for caveat in wording.caveats(report):
        say(f"* {caveat}" if caveat.startswith("The price") and kinds else caveat)
