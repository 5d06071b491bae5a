"""`giveway run` submits a job and, unless told to detach, follows it to its end.

People put it before every command, so it has to start fast, and imports no library.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import termios
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from giveway._backends.job_spec import JobSpec
from giveway._backends.option_support import SLURM, refuse_unsupported
from giveway._backends.scripts import script_with_directives
from giveway._cli.options.backend import backend_of, choice_of
from giveway._cli.options.job_spec import add_job_options, spec_of, with_directives
from giveway._cli.printing.output import plain, remark, warn
from giveway._cli.printing.phrases import describe_over_cap
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend
    from giveway._protocol.status import JobStatus

EXAMPLES = [
    "giveway run --gpus 2 -- python train.py",
    "giveway run -d --gpus 4 --tier experiment --checkpoint on-notice -- python train.py",
    "giveway run -d --each lr=0.1,0.01 --each seed=1,2 --at-once 2 -- ./train.sh {lr} {seed}",
    "giveway run -d --after 7 --retries 2 --output 'logs/{id}.log' -- ./evaluate.sh",
    "giveway run -d --time-limit 6h --deadline 'friday 17:00' --escalate critical -- ./train.sh",
    "giveway run -d --sbatch job.sbatch",
    "giveway run --kubernetes --image IMAGE --gpus 16 --volume work -- torchrun train.py",
    "giveway run --slurm --gpus 8 -- ./train.sh",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "giveway run [OPTIONS] -- COMMAND ...\n"
        "       giveway run [OPTIONS] --sbatch FILE [-- ARGUMENT ...]"
    )
    add_job_options(parser)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)
    spec = spec_of(arguments)
    place = choice_of(arguments).backend
    refuse_unsupported(place, spec)
    if spec.sbatch and place != SLURM:  # Slurm reads the script's lines itself.
        spec = with_directives(spec._replace(sbatch=False), arguments)
    elif not spec.sbatch and (script := script_with_directives(spec.command)):
        warn(
            f"the #SBATCH lines of {plain(script)} have no effect, unless you run it with --sbatch."
        )
    if "signal" in arguments and spec.checkpoint != "on-notice":
        raise UserError("--signal is for jobs that save on notice. Add --checkpoint on-notice.")
    if arguments.manifest:
        print(backend.manifest(spec), end="")
        return 0
    if arguments.dry_run:
        from giveway._cli.printing.job import print_dry_run

        print_dry_run(backend.dry_run(spec))
        return 0

    if arguments.detach:
        job = _submit(backend, spec)
        _print_id(job["id"])
        _remark_on_calendar(backend, job, with_reason=True)
        return 0
    from giveway._cli.printing.foreground import stay_with

    if spec.interactive:
        backend.hand_over_terminal(spec)
    job = _submit(backend, spec)
    return stay_with(
        backend,
        job,
        interactive=spec.interactive,
        at_first=lambda: _remark_on_calendar(backend, job, with_reason=False),
    )


def _submit(backend: Backend, spec: JobSpec) -> JobStatus:
    job = backend.submit(spec)
    if job.get("over_cap"):
        warn(describe_over_cap(job))
    if not spec.interactive and _has_input():
        warn("a job gets no standard input. Read a file instead: -- sh -c 'COMMAND < FILE'")
    return job


def _remark_on_calendar(backend: Backend, job: JobStatus, *, with_reason: bool) -> None:
    """Say how a new job stands to its deadline, and whether the calendar keeps it waiting."""
    reason = job["reason"]
    if reason and reason["kind"] == "reserved":
        from giveway._cli.printing.calendar import describe_closure

        why = f": {reason['text']}" if with_reason else ""
        when = "as it is" if "repeat" in reason else "yet"
        remark(plain(f"job {job['id']} cannot start {when}{why}. {describe_closure(reason)}"))
    if job.get("deadline"):
        from giveway._cli.printing.deadline import describe_deadline

        with contextlib.suppress(UserError):  # The job is submitted, so this must not fail.
            for line in describe_deadline(backend.why(job["id"])):
                remark(plain(line))


def _print_id(job_id: str) -> None:
    try:
        print(job_id, flush=True)
    except OSError:
        remark(f"job {job_id} was submitted")  # Or whoever sees the failure would submit it again.
        raise


def _has_input() -> bool:
    """Return whether a file or a pipe has bytes waiting on standard input."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
