"""`giveway rerun` runs jobs that have ended again, from their start."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, for_each, named_ids
from giveway._cli.options.values import add_new_time_limit
from giveway._cli.printing.job import print_repeat

EXAMPLES = ["giveway rerun 7", "giveway rerun --failed 9"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser)
    parser.add_argument("--failed", action="store_true", help="only those that have failed")
    add_new_time_limit(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def rerun(job_id: str) -> None:
        repeat = backend.rerun(
            job_id, only_failed=arguments.failed, time_limit=arguments.time_limit
        )
        print_repeat(repeat, "from the start")

    # A job that is to run after another has to find that one queued again.
    return for_each(backend.in_order_of_submission(named_ids(arguments)), rerun)
