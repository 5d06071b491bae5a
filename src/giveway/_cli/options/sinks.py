"""The options of `serve` that say where its news goes."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from giveway._cli.options.values import web_address, whole_number
from giveway._service.monitoring import Monitoring, Sinks
from giveway._store.ledger.connection import Ledger

OPTIONS = ("database", "webhook", "dashboard", "dashboard_host", "metrics")

_LOOPBACK = "127.0.0.1"


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), whole_number(1, 65535)(port)


def add_sinks(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--database",
        metavar="URL",
        help="PostgreSQL, or a file, for the ledger; or $GIVEWAY_DATABASE",
    )
    add(
        "--webhook",
        metavar="URL",
        help="gets warnings of idleness and budgets; or $GIVEWAY_WEBHOOK",
    )
    add(
        "--dashboard", type=address, metavar="[HOST]:PORT", help="default: a free port of 127.0.0.1"
    )
    add("--dashboard-host", action="append", metavar="NAME", help="a name that it is reached by")
    add("--metrics", type=address, metavar="[HOST]:PORT", help="serve /metrics there")


def sink_options(arguments: Namespace) -> dict[str, Any]:
    stated = {name: getattr(arguments, name) for name in OPTIONS}
    if stated["database"] and "://" not in stated["database"]:
        stated["database"] = str(Path(stated["database"]).absolute())
    return stated


def sinks_of(stated: Mapping[str, Any], ledger_file: Path) -> Sinks:
    """The two that listen import their libraries only when they start."""
    database = stated.get("database") or os.environ.get("GIVEWAY_DATABASE") or str(ledger_file)
    Ledger(database)
    webhook = web_address("--webhook", stated.get("webhook") or os.environ.get("GIVEWAY_WEBHOOK"))

    def dashboard(overseer: Monitoring, token: str) -> AbstractAsyncContextManager[str]:
        from giveway._web.dashboard import serving_dashboard

        host, port = stated.get("dashboard") or ("", 0)
        names = stated.get("dashboard_host") or []
        return serving_dashboard((host or _LOOPBACK, port), names, overseer, token)

    def metrics(leader: Callable[[], Monitoring | None]) -> AbstractAsyncContextManager[object]:
        if not stated.get("metrics"):
            return contextlib.nullcontext()
        from giveway._web.metrics import serving_metrics

        return serving_metrics(tuple(stated["metrics"]), leader)

    return Sinks(database, webhook, dashboard, metrics)
