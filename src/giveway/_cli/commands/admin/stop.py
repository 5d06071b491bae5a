"""`giveway stop` stops the server, and leaves its jobs for the next one."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.printing.calendar import describe_period
from giveway._cli.printing.output import plain, warn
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
        running = count_of(left["running"], "running job")
        waiting = count_of(left["waiting"], "waiting job")
        print(f"the server has stopped, and leaves {running} and {waiting} for the next one")
    else:
        print("the server has stopped")
    if left["running"] and (period := left["next_period"]):
        warn(
            f"the calendar has {plain(describe_period(period))}. Only a running server gives "
            "jobs notice for that, so start one in time, with 'giveway serve -d'."
        )
    return 0
