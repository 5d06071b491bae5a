"""`giveway hold` keeps jobs out of the queue, until they are released."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, for_each, named_ids
from giveway._cli.printing.phrases import subject

EXAMPLES = ["giveway hold 7", "giveway hold 9.20-40"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def hold(job_id: str) -> None:
        job = backend.hold(job_id, held=True)
        goes_on = f"; what runs goes on, unless you 'giveway requeue {job['id']}'"
        print(f"{subject(job)} is on hold{goes_on if job['state'] == 'running' else ''}")

    return for_each(named_ids(arguments), hold)
