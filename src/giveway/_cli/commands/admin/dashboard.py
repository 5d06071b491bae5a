"""`giveway dashboard` prints the link to the live dashboard."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster, backend_of

EXAMPLES = ["giveway dashboard", "giveway dashboard --kubernetes"]


def add_arguments(parser: ArgumentParser) -> None:
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    print(backend_of(arguments).dashboard_link())
    return 0
