"""`giveway update` changes the tier or the time limit of a job that has not ended."""

from argparse import ArgumentParser, Namespace

from giveway._backends.protocol import JobChanges
from giveway._cli.options.backend import backend_of
from giveway._cli.options.values import add_job, positive_duration
from giveway._cli.printing.output import warn
from giveway._cli.printing.phrases import describe_over_cap, describe_reason, subject
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration

EXAMPLES = ["giveway update 7 --tier critical", "giveway update 7 --time-limit 12h"]


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--tier", help="the new tier")
    parser.add_argument(
        "--time-limit",
        type=positive_duration,
        metavar="TIME",
        help="the new time limit, counted from the attempt's start",
    )


def main(arguments: Namespace) -> int:
    if arguments.tier is None and arguments.time_limit is None:
        raise UserError("there is nothing to change. Give --tier or --time-limit.")
    backend = backend_of(arguments)
    changes: JobChanges = {}
    if arguments.tier is not None:
        changes["tier"] = arguments.tier
    if arguments.time_limit is not None:
        changes["time_limit"] = arguments.time_limit
    job = backend.update(arguments.job, changes)
    settings = f"tier {job['tier']}"
    if job["time_limit"]:
        settings += f", limited to {show_duration(job['time_limit'])}"
    print(f"{subject(job)} is in {settings}. It is {job['state']}: {describe_reason(job)}")
    if job["over_cap"]:
        warn(describe_over_cap(job))
    return 0
