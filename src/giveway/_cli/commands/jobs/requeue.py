"""`giveway requeue` gives running jobs notice, and queues them again once they have stopped."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, for_each, named_ids
from giveway._cli.printing.phrases import describe_reason, subject

EXAMPLES = ["giveway requeue 7", "giveway hold 7 && giveway requeue 7"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def requeue(job_id: str) -> None:
        job = backend.requeue(job_id)
        print(f"{subject(job)} is {job['state']}: {describe_reason(job)}")

    return for_each(named_ids(arguments), requeue)
