"""`giveway wait` waits for jobs to end, and exits as the first that did not succeed."""

from argparse import ArgumentParser, Namespace

from giveway._backends.exit_codes import NOT_EXECUTABLE, NOT_FOUND
from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.jobs import add_jobs, chosen_ids
from giveway._cli.printing.follower import report_end
from giveway._cli.printing.output import remark
from giveway._cli.printing.sweep_progress import SweepProgress

EXAMPLES = ["giveway wait 7", "giveway wait 7.1-10 8", "giveway wait --mine"]


def add_arguments(parser: ArgumentParser) -> None:
    add_jobs(parser, with_filters=True)
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments, reads_stored_jobs=True)
    watches = [backend.watch(job_id) for job_id in chosen_ids(arguments, backend)]
    # A mistyped id is an error now, and not when the jobs before it have ended.
    firsts = [next(updates) for updates in watches]
    exit_code = 0
    for first, updates in zip(firsts, watches, strict=True):
        job = first
        progress = SweepProgress() if job.get("tasks") else None
        for job in updates:
            if progress:
                progress.show(job)
        if job["exit_code"] in (NOT_EXECUTABLE, NOT_FOUND):
            remark(f"job {job['id']} could not run a command; 'giveway logs {job['id']}' says why")
        elif job["exit_code"] and len(watches) > 1 and not progress:
            remark(f"job {job['id']} failed with code {job['exit_code']}")
        own_exit_code = report_end(job)
        exit_code = exit_code or own_exit_code
    return exit_code
