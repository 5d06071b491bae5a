"""`giveway resume` runs jobs that ended unfinished again, with the checkpoints that they left."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, for_each, named_ids
from giveway._cli.options.values import add_new_time_limit
from giveway._cli.printing.job import print_repeat

EXAMPLES = ["giveway resume 7", "giveway resume 9.12 --time-limit 12h"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser)
    add_new_time_limit(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def resume(job_id: str) -> None:
        repeat = backend.resume(job_id, time_limit=arguments.time_limit)
        print_repeat(repeat, "to go on from any checkpoint")

    # A job that is to run after another has to find that one queued again.
    return for_each(backend.in_order_of_submission(named_ids(arguments)), resume)
