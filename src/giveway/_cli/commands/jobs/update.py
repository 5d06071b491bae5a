"""`giveway update` changes the tier, the time limit or the deadline of a job that has not ended."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import cast

from giveway._backends.protocol import JobChanges
from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.values import add_job, future_date, positive_duration
from giveway._cli.printing.deadline import describe_deadline
from giveway._cli.printing.output import plain, warn
from giveway._cli.printing.phrases import describe_over_cap, describe_reason, subject
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration

EXAMPLES = [
    "giveway update 7 --tier critical",
    "giveway update 7 --time-limit 12h",
    "giveway update 7 --deadline 'friday 17:00' --escalate critical",
    "giveway update 7 --deadline none",
]

_SETTINGS = ("tier", "time_limit", "deadline", "escalate")


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    add = parser.add_argument
    add("--tier", default=SUPPRESS, help="the new tier")
    add(
        "--time-limit",
        type=positive_duration,
        default=SUPPRESS,
        metavar="TIME",
        help="the new time limit, counted from the attempt's start",
    )
    add(
        "--deadline",
        type=lambda text: None if _is_none(text) else future_date(text),
        default=SUPPRESS,
        metavar="TIME",
        help="when it should have ended, as in 'friday 17:00'; or none",
    )
    add(
        "--escalate",
        type=lambda text: None if _is_none(text) else text,
        default=SUPPRESS,
        metavar="TIER",
        help="the tier to promote it to, if its deadline requires; or none",
    )
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    changes = {key: value for key, value in vars(arguments).items() if key in _SETTINGS}
    if not changes:
        raise UserError(
            "there is nothing to change. Give --tier, --time-limit, --deadline or --escalate."
        )
    backend = backend_of(arguments)
    job = backend.update(arguments.job, cast(JobChanges, changes))
    settings = f"tier {job['tier']}" if job["tier"] else "its default tier"
    if job["time_limit"]:
        settings += f", limited to {show_duration(job['time_limit'])}"
    print(f"{subject(job)} is in {settings}. It is {job['state']}: {describe_reason(job)}")
    if job.get("deadline"):
        for line in describe_deadline(backend.why(job["id"])):
            print(plain(line))
    elif "deadline" in changes:
        print("It has no deadline.")
    if job["over_cap"]:
        warn(describe_over_cap(job))
    return 0


def _is_none(text: str) -> bool:
    return text.lower() == "none"
