"""These options say how to reach Prometheus."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from giveway._cli.options.values import checked_url, flag_of
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._sources.telemetry.prometheus import PrometheusAccess

_OPTIONS_THAT_NEED_A_URL = (
    "prometheus_token_file",
    "prometheus_ca",
    "prometheus_label",
    "prometheus_header",
)


def add_prometheus(parser: ArgumentParser, exporter: str = "dcgm-exporter") -> None:
    add = parser.add_argument
    add(
        "--prometheus",
        metavar="URL",
        help=f"a Prometheus that scrapes {exporter} (default: $GIVEWAY_PROMETHEUS)",
    )
    add("--prometheus-token-file", type=Path, metavar="FILE", help="a file with its bearer token")
    add("--prometheus-ca", type=Path, metavar="FILE", help="the certificate of its private CA")
    add(
        "--prometheus-label",
        type=_label,
        action="append",
        metavar="NAME=VALUE",
        help="a label that picks one cluster, if it holds several",
    )
    add(
        "--prometheus-header",
        type=_header,
        action="append",
        metavar="NAME=VALUE",
        help="an HTTP header to send, such as Mimir's X-Scope-OrgID=TENANT",
    )


def prometheus_of(arguments: Namespace) -> "PrometheusAccess | None":
    url = checked_url("--prometheus", arguments.prometheus or os.environ.get("GIVEWAY_PROMETHEUS"))
    if not url:
        for option in _OPTIONS_THAT_NEED_A_URL:
            if getattr(arguments, option):
                raise UserError(f"{flag_of(option)} needs --prometheus URL. Add that.")
        return None
    from giveway._sources.telemetry.prometheus import PrometheusAccess, check_access

    access = PrometheusAccess(
        url,
        arguments.prometheus_token_file,
        arguments.prometheus_ca,
        labels=tuple(arguments.prometheus_label or ()),
        headers=tuple(arguments.prometheus_header or ()),
    )
    check_access(access)
    return access


def _label(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([A-Za-z_]\w*)=(.+)", text, re.ASCII)
    if not match or not text.isprintable():
        raise ArgumentTypeError(f"'{text}' is not of the form NAME=VALUE")
    return match[1], match[2]


def _header(text: str) -> tuple[str, str]:
    # curl's spelling, with a colon, is taken too. The value may be a secret, so it is not quoted.
    match = re.fullmatch(r"([\w-]+) *[=:] *([ -~]+)", text, re.ASCII)
    if not match:
        raise ArgumentTypeError("it is not of the form NAME=VALUE, in one line of ASCII")
    return match[1], match[2]
