"""The options that say where a history and its nodes are."""

from argparse import ArgumentParser, Namespace

from giveway._backends.ledger_address import own_ledger
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.values import span
from giveway._protocol.errors import UserError
from giveway._sources.files.notation import DateOrder
from giveway._sources.records import History
from giveway.whatif._inputs import read_history


def add_history(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--nodes",
        action="append",
        metavar="NODES",
        help="a file of nodes (CSV, Slurm's or Kubernetes'), or 16x8 for 16 of 8 GPUs",
    )
    add("--dates", choices=list(map(str, DateOrder)), help="how to read a date such as 03/04/2030")
    add("--ledger", action="store_true", help="read the history of this installation's ledger")
    add_prometheus(parser, "kube-state-metrics")
    add(
        "--window",
        type=span,
        metavar="TIME",
        help="how far back to read; default: 30d of Prometheus, all of a ledger",
    )


def history_of(file: str | None, arguments: Namespace) -> History:
    if sum(map(bool, (file, arguments.ledger, arguments.prometheus))) > 1:
        raise UserError("a file, --ledger and --prometheus are each a history. Give one.")
    source = file or (own_ledger() if arguments.ledger else prometheus_of(arguments))
    if not source:
        raise UserError("no history is named. Give a file, --ledger or --prometheus URL.")
    return read_history(source, arguments.dates and DateOrder(arguments.dates), arguments.window)


def nodes_of(arguments: Namespace) -> str | None:
    nodes, *more = arguments.nodes or [None]
    if more:
        raise UserError("--nodes is given twice. Name one file, or write 4x8:H100,12x4:A100.")
    return str(nodes) if nodes else None
