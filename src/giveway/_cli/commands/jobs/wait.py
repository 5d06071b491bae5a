"""`giveway wait` waits for a job to end, and exits as the job did."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.options.values import add_job
from giveway._cli.printing.follower import report_end
from giveway._cli.printing.output import remark

EXAMPLES = ["giveway wait 7"]

_COULD_NOT_RUN = (126, 127)
"""A shell's exit codes for a command that is not executable, or not found."""


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)


def main(arguments: Namespace) -> int:
    updates = backend_of(arguments).watch(arguments.job)
    job = next(update for update in updates if update["ended_at"] is not None)
    if job["exit_code"] in _COULD_NOT_RUN:
        remark(f"job {job['id']} could not run a command; 'giveway logs {job['id']}' says why")
    return report_end(job)
