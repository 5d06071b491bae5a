"""`giveway logs` prints a job's output from all of its attempts, or that of each task in turn."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from giveway._backends.protocol import Backend
from giveway._cli.options.backend import add_cluster_of_jobs, backend_of
from giveway._cli.options.values import add_job, whole_number
from giveway._cli.printing.job_output import OutputCopier
from giveway._cli.printing.output import plain, remark
from giveway._cli.printing.phrases import describe_reason, describe_values
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStatus
from giveway._protocol.task_numbers import TaskNumbers, split_task_id, task_id

EXAMPLES = ["giveway logs 7", "giveway logs -f --tail 20 7", "giveway logs --tail 1 9.1-10"]


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument(
        "--tail", type=whole_number(0, 10**9), metavar="N", help="start with the last N lines"
    )
    add_cluster_of_jobs(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments, reads_stored_jobs=True)
    updates = backend.watch(arguments.job, for_output=True)
    job = next(updates)
    if not job.get("tasks"):
        if not job["attempts"]:
            # A cluster does not always know of pods that have run and gone.
            what = "has no pod that has run" if "pods" in job else "has not run"
            remark(f"job {job['id']} {what}: {describe_reason(job)}")
        _print_output(backend, job, updates, arguments)
        return 0

    has_any_run = False
    exit_code = 0
    for job_id in _task_ids(backend, job, with_waiting=arguments.follow):
        updates = backend.watch(job_id, for_output=True)
        task = next(updates)
        if task["attempts"] or (arguments.follow and task["ended_at"] is None):
            has_any_run = True
            print(plain(f"==> {job_id} {describe_values(task)}".rstrip() + " <=="), flush=True)
            try:
                _print_output(backend, task, updates, arguments).end_line()
            except UserError as error:
                if error.exit_code != os.EX_NOINPUT:
                    raise
                remark(str(error))  # The other tasks may still have theirs.
                exit_code = error.exit_code
    if not has_any_run:
        remark(f"no task of {job['id']} has run. It has {describe_reason(job)}")
    return exit_code


def _task_ids(backend: Backend, sweep: JobStatus, *, with_waiting: bool) -> list[str]:
    story = backend.why(sweep["id"])
    numbers = TaskNumbers.parse(story["tasks_started"] or "")
    if with_waiting:
        numbers |= TaskNumbers.parse((story["task_numbers"] or {}).get("waiting", ""))
    sweep_id, _ = split_task_id(sweep["id"])
    return [task_id(sweep_id, number) for number in numbers]


def _print_output(
    backend: Backend, job: JobStatus, updates: Iterator[JobStatus], arguments: Namespace
) -> OutputCopier:
    output = OutputCopier(backend, job["id"], merged=True)
    if arguments.tail is None:
        output.copy_up_to(job["attempts"])
    else:
        output.copy_tail(job["attempts"], arguments.tail)
    if arguments.follow:
        for job in updates:
            output.copy_up_to(job["attempts"])
    has_exited = job["exit_code"] is not None
    if has_exited and backend.open_output(job["id"], job["attempts"]).was_removed():
        raise UserError(f"the output of job {job['id']} has been removed.", os.EX_NOINPUT)
    return output
