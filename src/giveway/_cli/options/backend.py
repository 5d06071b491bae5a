"""These options say where the scheduler runs, and `backend_of` turns them into a Backend."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from giveway._backends.choice import Choice, choose, open_backend
from giveway._backends.job_options import parse_namespace
from giveway._backends.option_support import KUBERNETES, LOCAL, PLACES, unsupported
from giveway._cli.options.values import read_by
from giveway._cli.printing.output import remark
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from pathlib import Path

    from giveway._backends.protocol import Backend, StoredJobs
    from giveway._kube.client.kubeconfig import ClusterConfig
    from giveway._protocol.home import Home

_CLUSTER_OPTIONS = ("kubernetes", "kubeconfig", "context")


def add_cluster(
    parser: ArgumentParser, *, namespace: bool = True, local: bool = True, slurm: bool = True
) -> None:
    """Add the options that name a cluster. Without `local`, the command ignores the default."""
    add = parser.add_argument
    add("--kubernetes", action="store_true", help="use a Kubernetes cluster, not this machine")
    add("--kubeconfig", type=_path, metavar="FILE", help="the kubeconfig (default: kubectl's)")
    add("--context", metavar="NAME", help="the kubeconfig's context (default: its current one)")
    if namespace:
        add(
            "--namespace",
            type=read_by(parse_namespace),
            help="where Giveway runs (default: giveway-system)",
        )
    if slurm:
        add("--slurm", action="store_true", help="use the Slurm cluster that this machine is in")
    if local:
        add_local(parser)


def add_cluster_of_jobs(parser: ArgumentParser, *, namespace: bool = True) -> None:
    """Add the options of a command that is about jobs which exist."""
    add_cluster(parser, namespace=namespace)
    parser.add_argument(
        "-n",
        "--job-namespace",
        type=read_by(parse_namespace),
        metavar="NAME",
        help="where the jobs are (default: the context's namespace)",
    )


def add_local(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--local", action="store_true", help="use this machine, whatever 'giveway use' has chosen"
    )


def named_backend(arguments: Namespace) -> str | None:
    """Return the backend that the options themselves name."""
    given = vars(arguments)  # Not every command has every option.
    flags = {name: name for name in PLACES} | dict.fromkeys(_CLUSTER_OPTIONS, KUBERNETES)
    named = {backend: flag for flag, backend in flags.items() if given.get(flag)}
    if len(named) > 1:
        first, second, *_ = named.values()
        raise UserError(f"--{first} and --{second} cannot go together. Drop one.")
    return next(iter(named), None)


def choice_of(arguments: Namespace, *, follows_default: bool = True) -> Choice:
    """Return what the options choose. Only a command that has `--local` follows the default."""
    given = vars(arguments)
    kubeconfig = str(given["kubeconfig"]) if given.get("kubeconfig") else None
    details = (kubeconfig, given.get("context"), given.get("namespace"))
    backend = named_backend(arguments)
    if follows_default and "local" in given:
        choice = choose(backend, *details)
    else:
        choice = Choice(backend or LOCAL, *details)
    if given.get("namespace") and choice.backend != KUBERNETES:
        raise UserError("--namespace is for a cluster. Add --kubernetes.")
    return choice


def backend_of(arguments: Namespace, *, reads_stored_jobs: bool = False) -> Backend:
    """Return the backend that a command's options choose.

    With `reads_stored_jobs`, this machine's reports jobs even while no server is running.
    """
    choice = choice_of(arguments)
    job_namespace = vars(arguments).get("job_namespace")
    if job_namespace and choice.backend != KUBERNETES:
        raise unsupported(choice.backend, "--job-namespace", "Add --kubernetes")
    open_store = _open_store if reads_stored_jobs else None
    return open_backend(choice, remark, open_store, job_namespace=job_namespace)


def _open_store(home: Home) -> StoredJobs:
    from giveway._drivers.local import offline

    return offline.StoredJobs(home)


def cluster_of(choice: Choice) -> ClusterConfig | None:
    """Return the cluster that is chosen, if any.

    This is for `audit` and `check`, which read the cluster itself and not through a scheduler.
    """
    if choice.backend != KUBERNETES:
        return None
    from giveway._kube.client.kubeconfig import load_config

    return load_config(_path(choice.kubeconfig) if choice.kubeconfig else None, choice.context)


def names_a_cluster(arguments: Namespace) -> bool:
    """Return whether the options themselves name a cluster, whatever the default is."""
    return choice_of(arguments, follows_default=False).backend == KUBERNETES


def _path(text: str) -> Path:
    from pathlib import Path  # It would be a tenth of what `giveway run -d` takes.

    return Path(text)
