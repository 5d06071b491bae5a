"""These arguments say which jobs a command is about: by their ids, or by a filter."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from giveway._backends.job_options import parse_job_ids
from giveway._cli.options.values import read_by
from giveway._cli.printing.output import remark
from giveway._protocol.client import NoAnswer, NoServer
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend
    from giveway._protocol.status import JobFilter


def add_jobs(parser: ArgumentParser, *, with_filters: bool = False) -> None:
    parser.add_argument(
        "jobs",
        nargs="*" if with_filters else "+",
        default=[],
        type=read_by(parse_job_ids),
        metavar="JOB",
        help="a job or a sweep (7), several (7-12), a task (7.3) or a range of tasks (7.3-10)",
    )
    if not with_filters:
        return
    group = parser.add_argument_group("choosing jobs without their ids")
    whose = group.add_mutually_exclusive_group()
    whose.add_argument("--mine", action="store_true", help="your own")
    whose.add_argument("--user", help="those of this user")
    group.add_argument("--team", help="those of this team")
    group.add_argument("--tier", help="those in this tier")
    group.add_argument("--name", metavar="PATTERN", help="those of this name, as in 'bert-*'")
    group.add_argument(
        "--state",
        action="extend",
        type=lambda text: [state.strip().lower() for state in text.split(",")],
        help="those in these states, as in waiting or failed,timed-out",
    )


def named_ids(arguments: Namespace) -> list[str]:
    return list(dict.fromkeys(job_id for ids in arguments.jobs for job_id in ids))


def filter_of(arguments: Namespace, backend: Backend) -> JobFilter:
    wanted: JobFilter = {}
    for key in ("user", "team", "tier", "name"):
        if (value := getattr(arguments, key)) == "":
            raise UserError(f"--{key} is empty.")  # Ignoring it would choose far more jobs.
        if value:
            wanted[key] = value
    if arguments.mine:
        wanted["user"] = backend.user_name()
    if wanted and arguments.jobs:
        raise UserError("with jobs' ids, --state is the only filter that can be given.")
    if arguments.state:
        wanted["states"] = arguments.state
    return wanted


def chosen_ids(arguments: Namespace, backend: Backend) -> list[str]:
    """Return the ids that are named or chosen. Others' jobs are chosen only if asked for."""
    job_ids = named_ids(arguments)
    wanted = filter_of(arguments, backend)
    if not wanted:
        if not job_ids:
            raise UserError("name a job, or choose some, as with --mine or --state waiting.")
        return job_ids
    if not (job_ids or "user" in wanted or "team" in wanted):
        wanted["user"] = backend.user_name()
    chosen = backend.select(job_ids, wanted)
    if not chosen:
        whose = f" of {wanted['user']}" if "user" in wanted else ""
        remark(f"no job{whose} matches that, among those that have not ended")
    return chosen


def for_each(job_ids: Iterable[str], act: Callable[[str], None]) -> int:
    """Act on each job, and return an exit code. One bad id does not keep the rest from it."""
    exit_code = 0
    for job_id in job_ids:
        try:
            act(job_id)
        except (NoServer, NoAnswer):
            raise
        except UserError as error:
            remark(str(error))
            exit_code = error.exit_code
    return exit_code
