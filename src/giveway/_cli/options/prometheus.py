"""The options that say how to reach Prometheus."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from giveway._cli.options.values import web_address
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._sources.telemetry.prometheus import PrometheusAccess

_OPTIONS = ("prometheus_token_file", "prometheus_ca", "prometheus_label")


def _label(text: str) -> tuple[str, str]:
    if (
        not (match := re.fullmatch(r"([A-Za-z_]\w*)=(.+)", text, re.ASCII))
        or not text.isprintable()
    ):
        raise ArgumentTypeError(f"'{text}' is not of the form NAME=VALUE")
    return match[1], match[2]


def add_prometheus(parser: ArgumentParser, scrapes: str = "dcgm-exporter") -> None:
    add = parser.add_argument
    add(
        "--prometheus",
        metavar="URL",
        help=f"one that scrapes {scrapes}; default: $GIVEWAY_PROMETHEUS",
    )
    add("--prometheus-token-file", type=Path, metavar="FILE", help="holds its bearer token")
    add("--prometheus-ca", type=Path, metavar="FILE", help="its private authority's certificate")
    add(
        "--prometheus-label",
        type=_label,
        action="append",
        metavar="NAME=VALUE",
        help="picks one cluster of several",
    )


def prometheus_of(arguments: Namespace) -> "PrometheusAccess | None":
    url = web_address("--prometheus", arguments.prometheus or os.environ.get("GIVEWAY_PROMETHEUS"))
    if not url:
        for option in (option for option in _OPTIONS if getattr(arguments, option)):
            raise UserError(f"--{option.replace('_', '-')} needs --prometheus URL. Add that.")
        return None
    from giveway._sources.telemetry.prometheus import PrometheusAccess, check_access

    labels = tuple(arguments.prometheus_label or ())
    access = PrometheusAccess(url, arguments.prometheus_token_file, arguments.prometheus_ca, labels)
    check_access(access)
    return access
