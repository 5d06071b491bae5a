"""These options of `serve` say where the ledger, webhook, dashboard and metrics are."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from giveway._cli.options.values import checked_url, listen_address
from giveway._service.monitoring import Monitoring, Sinks
from giveway._store.ledger.connection import Ledger

_SINK_OPTIONS = ("database", "webhook", "dashboard", "dashboard_host", "metrics")

_LOOPBACK = "127.0.0.1"


def add_sinks(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--database",
        metavar="URL",
        help="keep the ledger in this PostgreSQL database or file (default: $GIVEWAY_DATABASE)",
    )
    add(
        "--webhook",
        metavar="URL",
        help="post warnings here, as of idle jobs and deadlines (default: $GIVEWAY_WEBHOOK)",
    )
    add(
        "--dashboard",
        type=listen_address,
        metavar="[HOST]:PORT",
        help="serve the dashboard here (default: a port of 127.0.0.1 that stays the same)",
    )
    add(
        "--dashboard-host",
        action="append",
        metavar="NAME",
        help="a host name by which people reach the dashboard",
    )
    add("--metrics", type=listen_address, metavar="[HOST]:PORT", help="serve /metrics here")


def sink_options(arguments: Namespace) -> dict[str, Any]:
    """Return these options in a form that can be stored, and used from another folder."""
    options = {name: getattr(arguments, name) for name in _SINK_OPTIONS}
    if options["database"] and "://" not in options["database"]:
        options["database"] = str(Path(options["database"]).absolute())
    return options


def sinks_of(options: Mapping[str, Any], ledger_file: Path) -> Sinks:
    """Return the sinks that the options name. The two listeners are imported when they start."""
    database = options.get("database") or os.environ.get("GIVEWAY_DATABASE") or str(ledger_file)
    Ledger(database)  # It refuses a bad address, before the server has begun anything.
    webhook = checked_url("--webhook", options.get("webhook") or os.environ.get("GIVEWAY_WEBHOOK"))
    host, port = options.get("dashboard") or ("", 0)

    def dashboard(monitoring: Monitoring, token: str) -> AbstractAsyncContextManager[str]:
        from giveway._web.dashboard import serving_dashboard

        host_names = options.get("dashboard_host") or []
        return serving_dashboard((host or _LOOPBACK, port), host_names, monitoring, token)

    def metrics(leader: Callable[[], Monitoring | None]) -> AbstractAsyncContextManager[object]:
        if not options.get("metrics"):
            return contextlib.nullcontext()
        from giveway._web.metrics import serving_metrics

        return serving_metrics(tuple(options["metrics"]), leader)

    return Sinks(database, webhook, dashboard, metrics, port)
