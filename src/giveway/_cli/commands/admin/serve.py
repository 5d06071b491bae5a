"""`giveway serve` runs a scheduler, with the driver for this machine or for a cluster.

Each driver is imported only if it is chosen.
"""

import contextlib
import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from giveway._backends.autostart import describe_gpus, start_server_with
from giveway._backends.option_support import KUBERNETES, SLURM
from giveway._cli.options.backend import add_cluster, choice_of
from giveway._cli.options.prometheus import add_prometheus, prometheus_of
from giveway._cli.options.remembered import (
    automatic_virtual_gpus,
    remembered_options,
    virtual_gpu_count,
)
from giveway._cli.options.sinks import add_sinks, sink_options, sinks_of
from giveway._cli.options.values import duration, flag_of, listen_address, whole_number
from giveway._cli.printing.output import remark, warn
from giveway._cli.printing.server_log import log_to_file, log_to_standard_error
from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import SYSTEM_HOME, Home, find_home, unit_installed
from giveway._service.home_lock import AlreadyServing

if TYPE_CHECKING:
    from giveway._drivers.local.server import Options

EXAMPLES = [
    "giveway serve --virtual-gpus 8 --policy policy.yaml",
    "giveway serve -d --policy policy.yaml",
    "giveway serve --kubernetes --shadow",
    "giveway serve --slurm --shadow",
]

_LEASE_SECONDS = 15
_POLL_SECONDS = 30
_POLL_RANGE = (1, 300)
_CLUSTER_OPTIONS = ("shadow", "prometheus")
_SLURM_OPTIONS = ("poll", "publish")
_KUBERNETES_OPTIONS = (
    "health",
    "reports",
    "reports_url",
    "lease_seconds",
    "status_taint",
    "mig_config",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "If root runs it, it serves every user of the machine. If not, only you."
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="run in the background, with a log file")
    add("--virtual-gpus", type=virtual_gpu_count, metavar="N", help="pretend to have N GPUs")
    add(
        "--policy",
        type=Path,
        metavar="FILE",
        help="the policy (default: policy.yaml in the state folder)",
    )
    add_cluster(parser, local=False)
    add("--shadow", action="store_true", help="only record what it would do in a cluster")
    add("--health", type=listen_address, metavar="[HOST]:PORT", help="serve /healthz here")
    add(
        "--reports",
        type=listen_address,
        metavar="[HOST]:PORT",
        help="listen here for pods' reports of their checkpoints",
    )
    add("--reports-url", type=_url, metavar="URL", help="the URL by which pods reach --reports")
    add(
        "--status-taint",
        action="store_true",
        help="taint reserved nodes with a key that Cluster Autoscaler overlooks",
    )
    add(
        "--mig-config",
        type=_config_map,
        metavar="NAMESPACE/NAME",
        help="mig-manager's ConfigMap, through which MIG layouts may be changed",
    )
    add(
        "--lease-seconds",
        type=whole_number(2, 3600),
        metavar="N",
        help=f"how long a silent leader keeps its lease (default: {_LEASE_SECONDS})",
    )
    add(
        "--poll",
        type=_poll_interval,
        metavar="TIME",
        help=f"how often to ask Slurm (default: {_POLL_SECONDS}s)",
    )
    add(
        "--publish",
        type=Path,
        metavar="FILE",
        help="keep Slurm's idle jobs and budgets in this file, for 'status' on login nodes",
    )
    add_sinks(parser)
    add_prometheus(parser)


def main(arguments: Namespace) -> int:
    backend = choice_of(arguments, follows_default=False).backend
    if backend != SLURM:
        _refuse_options(arguments, _SLURM_OPTIONS, "is for Slurm. Add --slurm.")
    if backend == SLURM:
        _serve_slurm(arguments)
    elif backend == KUBERNETES:
        _serve_a_cluster(arguments)
    else:
        _serve_this_machine(arguments)
    return 0


def _refuse_options(arguments: Namespace, options: Iterable[str], why: str) -> None:
    for option in options:
        if getattr(arguments, option):
            raise UserError(f"{flag_of(option)} {why}")


# This machine.


def _serve_this_machine(arguments: Namespace) -> None:
    _refuse_options(arguments, _CLUSTER_OPTIONS, "is for a cluster. Add --kubernetes or --slurm.")
    _refuse_options(arguments, _KUBERNETES_OPTIONS, "is for a cluster. Add --kubernetes.")
    home = find_home(to_share=os.geteuid() == 0)
    given = sink_options(arguments) | {
        "virtual_gpus": arguments.virtual_gpus,
        "policy": str(arguments.policy.absolute()) if arguments.policy else None,
    }
    dropped_policy = None if given["policy"] else _last_policy(home)

    def warn_of_dropped_policy() -> None:
        if dropped_policy:
            warn(f"the last server had --policy {dropped_policy}, and this one does not.")

    if arguments.detach:
        _start_in_background(home, given)
        warn_of_dropped_policy()
    else:
        log_to_standard_error()
        _serve_as_told(home, given, after=warn_of_dropped_policy)


def _last_policy(home: Home) -> str | None:
    try:
        return remembered_options(home).get("policy")
    except UserError:
        return None  # This server will replace the damaged options.


def _start_in_background(home: Home, given: dict[str, Any]) -> None:
    if str(home.path) == SYSTEM_HOME and unit_installed():
        raise UserError(
            "systemd runs this machine's server. Root can start it with 'systemctl start giveway'."
        )
    server = start_server_with(home, given)
    print(f"started a server for {describe_gpus(server)}, which logs to {home.log}")
    if server["shared"]:
        remark("since root started it, it serves every user of this machine")
    # In the foreground these would be on the screen.
    for problem in ask(home, "status")["problems"]:
        warn(problem)


def serve_in_background() -> None:
    """Be the server that `serve -d` or `run` starts. Its options, or null, are on its input."""
    home = find_home()
    # Standard error becomes the log, but the client that waits for this server must hear of errors.
    client = os.dup(sys.stderr.fileno())
    given = json.load(sys.stdin)
    try:
        log_to_standard_error()
        if given is None:
            _serve_automatically(home)
        else:
            _serve_as_told(home, given, after=lambda: log_to_file(home.log))
    except UserError as error:
        with contextlib.suppress(BrokenPipeError):
            if not os.path.sameopenfile(client, sys.stderr.fileno()):
                os.write(client, os.fsencode(str(error)))
            print(error, file=sys.stderr)
        sys.exit(error.exit_code)


def _serve_as_told(home: Home, given: dict[str, Any], after: Callable[[], None]) -> None:
    """Be a server that a person has started, with the options that they gave."""
    from giveway._drivers.local.server import serve

    shared = os.geteuid() == 0
    options = _local_options(home, given, given["virtual_gpus"], shared=shared, automatic=False)
    serve(home, options, before=lambda: _replace_automatic_server(home), after=after)


def _serve_automatically(home: Home) -> None:
    """Be the server that `giveway run` starts, with the options that `giveway serve` last had."""
    from giveway._drivers.local.server import serve

    remembered = remembered_options(home)
    virtual_gpus = automatic_virtual_gpus(remembered)
    options = _local_options(home, remembered, virtual_gpus, shared=home.is_shared, automatic=True)
    with contextlib.suppress(AlreadyServing):
        serve(home, options, after=lambda: log_to_file(home.log))


def _local_options(
    home: Home,
    remembered: dict[str, Any],
    virtual_gpus: int | None,
    *,
    shared: bool,
    automatic: bool,
) -> "Options":
    from giveway._drivers.local.server import Options

    policy = remembered.get("policy")
    return Options(
        virtual_gpus=virtual_gpus,
        policy=Path(policy) if isinstance(policy, str) else None,
        shared=shared,
        automatic=automatic,
        sinks=sinks_of(remembered, home.ledger),
        has_dashboard=bool(remembered.get("dashboard")),
        remembered=remembered,
    )


def _replace_automatic_server(home: Home) -> None:
    """Stop a server that `giveway run` started. One that a person started is left alone."""
    with contextlib.suppress(NoServer):
        if not ask(home, "hello")["automatic"]:
            raise AlreadyServing(home)
        ask(home, "shutdown")


# Slurm.


def _serve_slurm(arguments: Namespace) -> None:
    from giveway._drivers.slurm.server import Options, serve

    others = (*_KUBERNETES_OPTIONS, "detach", "virtual_gpus")
    _refuse_options(arguments, others, "is not for Slurm. Leave it out.")
    home = find_home()
    sinks = sinks_of(sink_options(arguments), home.of_slurm.ledger)
    if arguments.shadow and sinks.webhook:
        raise UserError("shadow mode posts nothing. Leave out --webhook and GIVEWAY_WEBHOOK.")
    log_to_standard_error()
    interval = arguments.poll or _POLL_SECONDS
    prometheus = prometheus_of(arguments)
    serve(
        home,
        Options(arguments.policy, arguments.shadow, interval, arguments.publish, sinks, prometheus),
    )


def _poll_interval(text: str) -> float:
    least, most = _POLL_RANGE
    interval = duration(text)
    if not least <= interval <= most:
        raise ArgumentTypeError(f"it must be from {least}s to {most}s")
    return interval


# Kubernetes.


def _serve_a_cluster(arguments: Namespace) -> None:
    from giveway._drivers.kubernetes.server import Options, serve
    from giveway._kube.client.kubeconfig import load_config
    from giveway._kube.stored.state_store import DEFAULT_NAMESPACE

    if arguments.detach:
        raise UserError(
            "-d is for this machine's server. A cluster's runs in the foreground, as in its "
            "Deployment. Leave -d out."
        )
    if arguments.virtual_gpus:
        raise UserError("--virtual-gpus is for this machine, not for a cluster. Leave it out.")
    sinks = sinks_of(sink_options(arguments), find_home().cluster_ledger)
    if arguments.shadow and arguments.webhook:
        raise UserError("shadow mode posts nothing. Leave --webhook out.")
    if arguments.shadow and sinks.webhook:
        warn("shadow mode posts nothing, so GIVEWAY_WEBHOOK is not used.")
        sinks = sinks._replace(webhook=None)
    log_to_standard_error()
    serve(
        Options(
            load_config(arguments.kubeconfig, arguments.context),
            arguments.namespace or DEFAULT_NAMESPACE,
            arguments.policy,
            arguments.shadow,
            arguments.lease_seconds or _LEASE_SECONDS,
            arguments.health,
            arguments.reports,
            _reports_url(arguments),
            sinks,
            prometheus_of(arguments),
            arguments.status_taint,
            arguments.mig_config,
        )
    )


def _config_map(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*", text):
        raise ArgumentTypeError("write NAMESPACE/NAME, as in gpu-operator/mig-config.")
    return text


def _reports_url(arguments: Namespace) -> str | None:
    """Return the URL to which pods are told to report their checkpoints."""
    if not arguments.reports:
        if arguments.reports_url:
            raise UserError("--reports-url needs --reports, the address to listen on.")
        return None
    if arguments.reports_url:
        return str(arguments.reports_url)
    host, port = arguments.reports
    if host in ("", "0.0.0.0", "::"):
        raise UserError("--reports names no host that pods could reach. Add --reports-url.")
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def _url(text: str) -> str:
    if not re.fullmatch(r"http://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?", text, re.ASCII):
        raise ArgumentTypeError(f"'{text}' is not of the form http://HOST:PORT")
    return text.rstrip("/")
