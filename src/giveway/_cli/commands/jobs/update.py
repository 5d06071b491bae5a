from argparse import ArgumentParser, Namespace

from giveway._cli.options.values import add_job, span
from giveway._cli.printing.output import warn
from giveway._protocol.client import ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._protocol.units import show_duration


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--tier", help="the new tier")
    parser.add_argument("--time-limit", type=span, metavar="TIME", help="from the attempt's start")


def main(arguments: Namespace) -> int:
    if arguments.tier is None and arguments.time_limit is None:
        raise UserError("there is nothing to change. Give --tier or --time-limit.")
    changes = {"tier": arguments.tier, "time_limit": arguments.time_limit}
    reply = ask(find_home(), "update", job=arguments.job, **changes)
    warn(reply["warnings"])
    job = reply["job"]
    limit = f", limited to {show_duration(job['time_limit'])}" if job["time_limit"] else ""
    print(
        f"job {job['id']} is in tier {job['tier']}{limit}; {job['state']}: {job['reason']['text']}"
    )
    return 0
