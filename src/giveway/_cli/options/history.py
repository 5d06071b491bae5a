"""These options say where a history of jobs, and the nodes that they ran on, are to be read."""

import os
from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.values import positive_duration
from giveway._protocol.errors import UserError
from giveway._sources.files.notation import DateOrder
from giveway._sources.records import History
from giveway.whatif._inputs import read_history, read_measured_sacct


def add_history(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--nodes",
        action="append",
        metavar="NODES",
        help="a file of nodes (CSV, Slurm's or Kubernetes'), or 16x8 for 16 nodes of 8 GPUs",
    )
    add("--dates", choices=list(map(str, DateOrder)), help="how to read a date such as 03/04/2030")
    add("--ledger", action="store_true", help="read the history from this installation's ledger")
    add_prometheus(parser, "kube-state-metrics")
    add(
        "--window",
        type=positive_duration,
        metavar="TIME",
        help="how far back to read (default: 30d of Prometheus, or all of a ledger)",
    )


def history_of(file: str | None, arguments: Namespace, *, with_use: bool = True) -> History:
    """Read the one history that `file` or the options name, and `with_use` how busy it was."""
    if with_use and file and not arguments.ledger and arguments.prometheus:
        access = prometheus_of(arguments)
        assert access is not None
        nodes = nodes_of(arguments)
        return read_measured_sacct(file, access, nodes, date_order_of(arguments), arguments.window)
    named = [source for source in (file, arguments.ledger, arguments.prometheus) if source]
    if len(named) > 1:
        raise UserError("a file, --ledger and --prometheus are each a history. Give one.")
    if arguments.ledger:
        file = os.environ.get("GIVEWAY_DATABASE") or backend_of(arguments).ledger_address()
    source = file or prometheus_of(arguments)
    if not source:
        raise UserError("no history is named. Give a file, --ledger or --prometheus URL.")
    return read_history(source, date_order_of(arguments), arguments.window, with_use=with_use)


def date_order_of(arguments: Namespace) -> DateOrder | None:
    return DateOrder(arguments.dates) if arguments.dates else None


def nodes_of(arguments: Namespace) -> str | None:
    if not arguments.nodes:
        return None
    if len(arguments.nodes) > 1:
        raise UserError("--nodes is given twice. Name one file, or write 4x8:H100,12x4:A100.")
    return str(arguments.nodes[0]) or None
