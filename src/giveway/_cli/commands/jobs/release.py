"""`giveway release` lets jobs that are on hold back into the queue."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, for_each, named_ids
from giveway._cli.printing.phrases import subject

EXAMPLES = ["giveway release 7"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def release(job_id: str) -> None:
        job = backend.hold(job_id, held=False)
        print(f"{subject(job)} is not on hold, and is {job['state']}")

    return for_each(named_ids(arguments), release)
