"""`giveway status` shows the GPUs, the teams and the jobs, or some jobs, or a sweep's tasks."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, filter_of, named_ids
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import print_json
from giveway._cli.printing.status import MOST_WAITING_ROWS, print_chosen_jobs, print_status

EXAMPLES = [
    "giveway status",
    "giveway status 9",
    "giveway status --mine --state failed",
    "giveway status --kubernetes --json",
]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser, with_filters=True)
    parser.add_argument("--all", action="store_true", help="list every job, however many there are")
    add_json(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments, reads_stored_jobs=True)
    job_ids = named_ids(arguments)
    wanted = filter_of(arguments, backend)
    most_waiting = None if arguments.json or arguments.all else MOST_WAITING_ROWS
    status = backend.status(
        all_jobs=arguments.all, job_ids=job_ids, wanted=wanted, most_waiting=most_waiting
    )
    status.pop("mig", None)  # It is for mig-plan, and not public.
    if arguments.json:
        print_json(status)
    elif job_ids or wanted:
        print_chosen_jobs(status, backend.user_name, all_jobs=arguments.all)
    else:
        print_status(status, backend.how_to_submit, backend.user_name, all_jobs=arguments.all)
    return 0
