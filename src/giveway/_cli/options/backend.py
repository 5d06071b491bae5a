"""The options by which a command is pointed at a Kubernetes cluster."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._kube.client.kubeconfig import ClusterConfig


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise ArgumentTypeError(f"'{text}' is not the name of a namespace")
    return text


def add_cluster(parser: ArgumentParser, *, namespace: bool = True) -> None:
    add = parser.add_argument
    add("--kubernetes", action="store_true", help="a Kubernetes cluster, and not this machine")
    add("--kubeconfig", type=Path, metavar="FILE", help="default: as kubectl finds it")
    add("--context", metavar="NAME", help="default: the kubeconfig's current one")
    if namespace:
        add("--namespace", type=_namespace, help="where Giveway runs; default: giveway-system")
    parser.set_defaults(namespace=None)


def names_a_cluster(arguments: Namespace) -> bool:
    if arguments.kubernetes or arguments.kubeconfig or arguments.context:
        return True
    if arguments.namespace:
        raise UserError("--namespace is for a cluster. Add --kubernetes.")
    return False


def cluster_of(arguments: Namespace) -> "tuple[ClusterConfig, str]":
    """The cluster, and Giveway's namespace in it."""
    from giveway._kube.client.kubeconfig import load_config
    from giveway._kube.stored.state_store import DEFAULT_NAMESPACE

    target = load_config(arguments.kubeconfig, arguments.context)
    return target, arguments.namespace or DEFAULT_NAMESPACE
