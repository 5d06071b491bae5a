"""`giveway cancel` cancels jobs, whether they are waiting or running."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, chosen_ids, for_each
from giveway._cli.printing.phrases import subject

EXAMPLES = ["giveway cancel 7", "giveway cancel 8 12 9.20-40", "giveway cancel --state waiting"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser, with_filters=True)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)

    def cancel(job_id: str) -> None:
        job = backend.cancel(job_id)
        if job["state"] == "stopping":
            print(f"{subject(job)} is cancelled; its processes are being stopped")
        elif job["state"] == "cancelled" or "cancelled" in (job.get("tasks") or ()):
            print(f"{subject(job)} is cancelled")
        else:
            print(f"{subject(job)} had already ended ({job['state']})")

    # The latest go first, or each would start on the GPUs that the one before it has left.
    return for_each(
        reversed(backend.in_order_of_submission(chosen_ids(arguments, backend))), cancel
    )
