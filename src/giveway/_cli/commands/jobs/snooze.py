"""`giveway snooze` keeps an idle job from being reclaimed for a while."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.values import add_job_or_pod, duration
from giveway._protocol.units import show_duration

EXAMPLES = ["giveway snooze 7 2h", "giveway snooze --kubernetes research/notebook-0"]

_A_WORKING_DAY = 8 * 3600


def add_arguments(parser: ArgumentParser) -> None:
    add_job_or_pod(parser)
    parser.add_argument(
        "time",
        nargs="?",
        type=duration,
        default=_A_WORKING_DAY,
        metavar="TIME",
        help="for how long (default: 8h); 0 ends the snooze",
    )
    add_cluster_of_jobs(parser, namespace=False)


def main(arguments: Namespace) -> int:
    snooze = backend_of(arguments).snooze(arguments.job, arguments.time)
    if not snooze["seconds"]:
        print(f"{snooze['subject']} is not snoozed")
        return 0
    caveat = "" if snooze["is_confirmed"] else ", or as long as the policy allows"
    period = show_duration(snooze["seconds"])
    print(f"{snooze['subject']} will not be reclaimed as idle for {period}{caveat}")
    return 0
