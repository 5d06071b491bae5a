"""`giveway audit` finds the GPUs that a cluster or this machine wastes, and what they cost."""

import asyncio
from argparse import ArgumentParser, Namespace
from pathlib import Path

from msgspec.structs import replace

from giveway._audit.gather import Sources, gather
from giveway._audit.report import audit
from giveway._backends.option_support import SLURM
from giveway._cli.options.backend import add_cluster, choice_of, cluster_of
from giveway._cli.options.prices import add_price_and_policy, priced_policy
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.values import add_json, positive_duration
from giveway._cli.printing.audit import print_audit
from giveway._cli.printing.output import print_json, protect_inputs, remark, write_file
from giveway._policy.prices import Prices
from giveway._protocol.errors import UserError

EXAMPLES = [
    "giveway audit --kubernetes --price 2.50",
    "giveway audit --kubernetes --prometheus http://localhost:9090 --html audit.html",
    "giveway audit --slurm --window 30d",
]

_DAY = 86400
_MAX_WINDOW = 400 * _DAY


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "With nothing named, it audits this machine's GPUs, or else kubectl's cluster."
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="what 'kubectl get nodes,pods -A' printed as JSON or YAML, or what sacct, squeue and "
        "sinfo printed; - for standard input",
    )
    add_cluster(parser, namespace=False)
    add_prometheus(parser)
    add(
        "--window",
        type=positive_duration,
        metavar="TIME",
        help="how far back to read Prometheus and sacct (default: 7d)",
    )
    add(
        "--dcgm",
        action="append",
        metavar="FILE|URL",
        help="a scrape of dcgm-exporter; may be repeated for each node",
    )
    add_price_and_policy(parser, "take prices, teams, tiers and idle thresholds from this policy")
    add("--html", type=Path, metavar="FILE", help="also write the audit as one web page")
    add_json(parser)


def main(arguments: Namespace) -> int:
    policy = priced_policy(arguments)
    sources = _sources_of(arguments)
    protect_inputs(arguments.html, [*sources.files, *sources.scrapes, arguments.policy])
    fleet = asyncio.run(gather(sources, policy))
    if fleet.prices and not arguments.policy:
        # A running server's prices apply wherever --price gives none.
        server_prices, currency = fleet.prices
        policy = replace(policy, prices=server_prices | policy.prices, currency=currency)
    report = audit(fleet, policy.idle, Prices.of_policy(policy))
    if arguments.json:
        print_json(report)
    else:
        print_audit(report)
    if arguments.html:
        from giveway._web.pages import audit_page

        write_file(arguments.html, audit_page(report))
        remark(f"wrote {arguments.html}")
    return 0


def _sources_of(arguments: Namespace) -> Sources:
    prometheus = prometheus_of(arguments)
    window = arguments.window
    if window and window > _MAX_WINDOW:
        raise UserError("--window may be 400d at most. Shorten it.")
    scrapes = arguments.dcgm or []
    choice = choice_of(arguments, follows_default=not (arguments.files or scrapes or prometheus))
    is_slurm = choice.backend == SLURM
    return Sources(arguments.files, cluster_of(choice), scrapes, prometheus, window, is_slurm)
