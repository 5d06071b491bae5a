"""`giveway stop` stops the server, and leaves its jobs for the next one."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._protocol.client import NoServer
from giveway._protocol.units import count_of

EXAMPLES = ["giveway stop"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "The next server takes up the running and the waiting jobs."


def main(arguments: Namespace) -> int:
    try:
        left = backend_of(arguments).stop()
    except NoServer:
        print("no server is running")
        return 0
    if left["running"] or left["waiting"]:
        jobs = f"{count_of(left['running'], 'running job')} and {left['waiting']} waiting"
        print(f"the server has stopped; the next takes up {jobs}")
    else:
        print("the server has stopped")
    return 0
