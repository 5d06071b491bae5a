"""`giveway use` chooses where the commands act when their options do not say, or prints that."""

import os
from argparse import ArgumentParser, Namespace

from giveway._backends.choice import VARIABLE, Choice, choose, save_default
from giveway._backends.option_support import KUBERNETES, PLACES, SLURM
from giveway._cli.options.backend import add_cluster, choice_of, cluster_of, named_backend
from giveway._cli.printing.output import plain, warn

EXAMPLES = [
    "giveway use --kubernetes",
    "giveway use --context production",
    "giveway use --slurm",
    "giveway use --local",
    "giveway use",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "With no option, it prints the present default."
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    choice = choice_of(arguments, follows_default=False)
    if named_backend(arguments) is None:
        print(plain(_describe(choose())))
        return 0
    if choice.kubeconfig:
        choice = choice._replace(kubeconfig=os.path.abspath(choice.kubeconfig))
    description = _describe(choice)  # A wrong kubeconfig is refused before anything is stored.
    save_default(choice)
    print(plain(description))
    if os.environ.get(VARIABLE) not in (None, "", choice.backend):
        warn(f"{VARIABLE} is set, and comes first. Unset it.")
    return 0


def _describe(choice: Choice) -> str:
    if choice.backend == SLURM:
        from giveway._slurm.cluster import Cluster

        name = Cluster().config().cluster_name
        return f"Commands use {PLACES[SLURM]}, in cluster {name}. For this machine, add --local."
    cluster = cluster_of(choice)
    if cluster is None:
        return f"Commands use {PLACES[choice.backend]}."
    context = f"context {choice.context}" if choice.context else "the current context"
    return (
        f"Commands use {PLACES[KUBERNETES]}, with {context}: {cluster.server.server}, "
        f"namespace {cluster.namespace}. For this machine, add --local."
    )
