import contextlib
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.sinks import OPTIONS, add_sinks, address, sink_options, sinks_of
from giveway._cli.options.values import whole_number
from giveway._cli.printing.server_log import log_to_file, log_to_standard_error
from giveway._drivers.local.lock import AlreadyServing
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, find_home
from giveway._protocol.run_files import read_json

_LEASE_SECONDS = 15
_virtual_gpus = whole_number(1, 1024)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Run by root, it serves every user of the machine; otherwise, you alone."
    add = parser.add_argument
    add("--virtual-gpus", type=_virtual_gpus, metavar="N", help="pretend to have N GPUs")
    add("--policy", type=Path, metavar="FILE", help="default: policy.yaml in the state folder")
    add_cluster(parser)
    add("--shadow", action="store_true", help="say what it would do in a cluster, and do nothing")
    add("--health", type=address, metavar="[HOST]:PORT", help="answer probes at /healthz there")
    add("--reports", type=address, metavar="[HOST]:PORT", help="hear pods' checkpoints there")
    add("--reports-url", type=_url, metavar="URL", help="how pods reach it, if by another name")
    add("--lease-seconds", type=whole_number(2, 3600), metavar="N", help="default: 15")
    add_sinks(parser)
    add_prometheus(parser)


def _url(text: str) -> str:
    if not re.fullmatch(r"http://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?", text, re.ASCII):
        raise ArgumentTypeError(f"'{text}' is not of the form http://HOST:PORT")
    return text.rstrip("/")


def _reports_url(arguments: Namespace) -> str | None:
    if not arguments.reports:
        if arguments.reports_url:
            raise UserError("--reports-url needs --reports, the address to listen on.")
        return None
    host, port = arguments.reports
    if not arguments.reports_url and host in ("", "0.0.0.0", "::"):
        raise UserError("--reports names no host that pods could reach. Add --reports-url.")
    return arguments.reports_url or f"http://{f'[{host}]' if ':' in host else host}:{port}"


def main(arguments: Namespace) -> int:
    if names_a_cluster(arguments):
        return _serve_a_cluster(arguments)
    for option in ("shadow", "health", "reports", "reports_url", "lease_seconds", "prometheus"):
        if getattr(arguments, option):
            raise UserError(f"--{option.replace('_', '-')} is for a cluster. Add --kubernetes.")
    from giveway._drivers.local.server import Options, serve

    shared = os.geteuid() == 0
    home = find_home(to_share=shared)
    policy = arguments.policy and arguments.policy.absolute()
    stated = sink_options(arguments)
    stated |= {"virtual_gpus": arguments.virtual_gpus, "policy": policy and str(policy)}
    outlets, fixed = sinks_of(stated, home.ledger), bool(stated["dashboard"])
    options = Options(arguments.virtual_gpus, policy, shared, False, outlets, fixed, stated)
    log_to_standard_error()
    serve(home, options, before=lambda: _replace_automatic_server(home))
    return 0


def _serve_a_cluster(arguments: Namespace) -> int:
    from giveway._drivers.kubernetes.server import Options, serve

    if arguments.virtual_gpus:
        raise UserError("--virtual-gpus is for this machine, not for a cluster. Leave it out.")
    for option in (option for option in OPTIONS if arguments.shadow and getattr(arguments, option)):
        raise UserError(f"shadow mode only logs. Leave --{option.replace('_', '-')} out.")
    lease_seconds = arguments.lease_seconds or _LEASE_SECONDS
    log_to_standard_error()
    serve(
        Options(
            *cluster_of(arguments),
            arguments.policy,
            arguments.shadow,
            lease_seconds,
            arguments.health,
            arguments.reports,
            _reports_url(arguments),
            sinks_of(sink_options(arguments), find_home().cluster_ledger),
            prometheus_of(arguments),
        )
    )
    return 0


def serve_automatically() -> None:
    """What `giveway run` starts: a server with the options that `giveway serve` last had."""
    from giveway._drivers.local.server import Options, serve

    home = find_home()
    try:
        log_to_standard_error()
        last = {}
        with contextlib.suppress(OSError):
            last = read_json(str(home.options)) or {}
        outlets, fixed = sinks_of(last, home.ledger), bool(last.get("dashboard"))
        options = Options(*_gpus_and_policy(last), home.is_shared, True, outlets, fixed, last)
        serve(home, options, after=lambda: log_to_file(home.log))
    except AlreadyServing:
        pass
    except UserError as error:
        sys.exit(str(error))


def _gpus_and_policy(last: dict[str, object]) -> tuple[int | None, Path | None]:
    virtual, policy = last.get("virtual_gpus"), last.get("policy")
    if stated := os.environ.get("GIVEWAY_VIRTUAL_GPUS"):
        try:
            virtual = _virtual_gpus(stated)
        except ArgumentTypeError as error:
            raise UserError(f"GIVEWAY_VIRTUAL_GPUS: {error}.") from None
    return (
        virtual if isinstance(virtual, int) else None,
        Path(policy) if isinstance(policy, str) else None,
    )


def _replace_automatic_server(home: Home) -> None:
    with contextlib.suppress(NoServer):
        if not ask(home, "hello")["automatic"]:
            raise AlreadyServing(home)
        ask(home, "shutdown")
