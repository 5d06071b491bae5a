"""`giveway demo` shows an experiment giving way to critical work, on virtual GPUs."""

from argparse import ArgumentParser, Namespace

from giveway._demo.scenario import run_demo

EXAMPLES = ["giveway demo"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It uses a server and a temporary folder of its own, and leaves nothing behind."


def main(arguments: Namespace) -> int:
    return run_demo()
