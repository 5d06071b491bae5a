"""`giveway cancel` cancels jobs, whether they are waiting or running."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.printing.output import remark
from giveway._protocol.client import NoAnswer, NoServer
from giveway._protocol.errors import UserError

EXAMPLES = ["giveway cancel 7", "giveway cancel 7 8 12"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="the jobs' ids")


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)
    exit_code = 0
    for job_id in arguments.jobs:
        try:
            state = backend.cancel(job_id)["state"]
        except (NoServer, NoAnswer):
            raise
        except UserError as error:
            # One bad id must not keep the other jobs from being cancelled.
            remark(str(error))
            exit_code = error.exit_code
            continue
        if state == "cancelled":
            print(f"job {job_id} is cancelled")
        elif state == "stopping":
            print(f"job {job_id} is cancelled; its processes are being stopped")
        else:
            print(f"job {job_id} had already ended ({state})")
    return exit_code
