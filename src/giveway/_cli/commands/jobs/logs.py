"""`giveway logs` prints a job's output, from all of its attempts."""

import os
from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.options.values import add_job
from giveway._cli.printing.follower import OutputCopier
from giveway._cli.printing.output import remark
from giveway._cli.printing.phrases import describe_reason
from giveway._protocol.errors import UserError

EXAMPLES = ["giveway logs 7", "giveway logs -f 7"]


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)
    updates = backend.watch(arguments.job, for_output=True)
    job = next(updates)
    if not job["attempts"]:
        remark(f"job {job['id']} has not run: {describe_reason(job)}")
    output = OutputCopier(backend, job["id"], merged=True)
    output.copy_up_to(job["attempts"])
    if arguments.follow:
        for job in updates:
            output.copy_up_to(job["attempts"])
    has_exited = job["exit_code"] is not None
    if has_exited and backend.open_output(job["id"], job["attempts"]).was_removed():
        raise UserError(f"the output of job {job['id']} has been removed.", os.EX_NOINPUT)
    return 0
