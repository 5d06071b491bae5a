"""`giveway status` shows the GPUs, the teams and the jobs."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster, backend_of
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import print_json
from giveway._cli.printing.status import print_status

EXAMPLES = ["giveway status", "giveway status --kubernetes --json"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also list every job that has ended")
    add_json(parser)
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)
    status = backend.status(all_jobs=arguments.all)
    status.pop("mig", None)  # It is for mig-plan, and not public.
    if arguments.json:
        print_json(status)
    else:
        print_status(status, backend.how_to_submit)
    return 0
