"""These options say where the scheduler runs, and `backend_of` turns them into a Backend."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from giveway._backends.local import LocalBackend
from giveway._cli.printing.output import remark
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, find_home

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend, StoredJobs
    from giveway._kube.client.kubeconfig import ClusterConfig

_OPTIONS = ("kubernetes", "kubeconfig", "context")


def add_cluster(parser: ArgumentParser, *, namespace: bool = True) -> None:
    from pathlib import Path

    add = parser.add_argument
    add("--kubernetes", action="store_true", help="use a Kubernetes cluster, not this machine")
    add("--kubeconfig", type=Path, metavar="FILE", help="the kubeconfig (default: kubectl's)")
    add("--context", metavar="NAME", help="the kubeconfig's context (default: its current one)")
    if namespace:
        add("--namespace", type=_namespace, help="where Giveway runs (default: giveway-system)")


def backend_of(arguments: Namespace, *, reads_stored_jobs: bool = False) -> Backend:
    """Return the backend that a command's options name. By default it is this machine's.

    With `reads_stored_jobs`, that reports jobs even while no server is running.
    """
    if not names_a_cluster(arguments):
        return LocalBackend(find_home(), remark, _open_store if reads_stored_jobs else None)
    from giveway._backends.kubernetes import KubernetesBackend

    # Not every command has every option.
    given = vars(arguments)
    return KubernetesBackend(
        given.get("kubeconfig"), given.get("context"), given.get("namespace"), remark
    )


def _open_store(home: Home) -> StoredJobs:
    from giveway._drivers.local import offline

    return offline.StoredJobs(home)


def cluster_of(arguments: Namespace) -> ClusterConfig | None:
    """Return the cluster that the options name, if any.

    This is for `audit`, which reads the cluster itself and not through a scheduler.
    """
    if not names_a_cluster(arguments):
        return None
    from giveway._kube.client.kubeconfig import load_config

    return load_config(arguments.kubeconfig, arguments.context)


def names_a_cluster(arguments: Namespace) -> bool:
    """Return whether the options name a cluster. Of the commands, only `serve` needs to know."""
    given = vars(arguments)
    if any(given.get(option) for option in _OPTIONS):
        return True
    if given.get("namespace"):
        raise UserError("--namespace is for a cluster. Add --kubernetes.")
    return False


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise ArgumentTypeError(f"'{text}' is not the name of a namespace")
    return text
