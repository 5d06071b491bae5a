"""`giveway run` submits a job and, unless told to detach, follows it to its end.

People put it before every command, so it has to start fast, and imports no library.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import re
import signal
import termios
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from giveway._backends.job_spec import DEFAULT_SIGNAL, JobSpec
from giveway._cli.options import values
from giveway._cli.options.backend import backend_of
from giveway._cli.printing.follower import Follower, OutputCopier, report_end
from giveway._cli.printing.output import remark, warn
from giveway._cli.printing.phrases import describe_over_cap
from giveway._protocol.errors import UserError

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend
    from giveway._protocol.status import JobStatus

EXAMPLES = [
    "giveway run --gpus 2 -- python train.py",
    "giveway run -d --gpus 4 --tier experiment --checkpoint on-notice -- python sweep.py",
]

_MAX_CPUS = 10**6


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "giveway run [OPTIONS] -- COMMAND ..."
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="print the job's id, and return at once")
    add("-it", "-i", "-t", "--interactive", action="store_true", help="give the job a terminal")
    add("--dry-run", action="store_true", help="say what would happen, and submit nothing")
    add(
        "--gpus",
        type=_gpus,
        default={},
        metavar="N",
        help="how many GPUs (default: 1); a share, as in 0.25 or 2x0.5; or a range, as in 2-8",
    )
    add(
        "--gpu-memory",
        type=_gpu_memory,
        default=0,
        metavar="SIZE",
        help="take a share of a GPU with this much memory, as in 10G",
    )
    add("--isolated", action="store_true", help="take the smallest MIG slice with that memory")
    add("--mig", metavar="PROFILE", help="take a MIG slice of this profile, as in 1g.10gb")
    add(
        "--gpu-model",
        action="extend",
        type=_models,
        default=[],
        metavar="NAME",
        help="the GPU models that it may use, as in H100,A100",
    )
    add("--cpus", type=_cpus, default=0, metavar="N", help="the CPUs to set aside for it")
    add(
        "--memory",
        type=values.memory,
        default=0,
        metavar="SIZE",
        help="the memory to set aside for it, as in 16G",
    )
    add("--tier", help="critical, standard (the default), experiment, or one of the policy's")
    add("--team", help="the team that it runs for (default: your first team)")
    add("--name", help="a name that everyone can see")
    add(
        "--checkpoint",
        default="never",
        metavar="HOW",
        help="when it saves: on-notice, at an interval such as 30m, or never (the default)",
    )
    add(
        "--signal",
        type=_signal,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="the signal that gives an on-notice job its notice (default: TERM), or none",
    )
    add("--grace", type=values.duration, metavar="TIME", help="how long it needs to save")
    add(
        "--time-limit",
        type=values.positive_duration,
        metavar="TIME",
        help="the longest that one attempt may run",
    )
    add("--no-requeue", action="store_true", help="if it is preempted, do not run it again")
    add("--serving", action="store_true", help="it is a service, and runs until it is cancelled")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: Namespace) -> int:
    backend = backend_of(arguments)
    spec = _spec_of(arguments)
    if arguments.dry_run:
        from giveway._cli.printing.job import print_dry_run

        print_dry_run(backend.dry_run(spec))
        return 0

    job = backend.submit(spec)
    if job["over_cap"]:
        warn(describe_over_cap(job))
    if not spec.interactive and _has_input():
        warn("a job gets no standard input. Read a file instead: -- sh -c 'COMMAND < FILE'")
    if arguments.detach:
        _print_id(job["id"])
        return 0
    return _stay_with(backend, job, interactive=spec.interactive)


def _print_id(job_id: str) -> None:
    try:
        print(job_id, flush=True)
    except OSError:
        remark(f"job {job_id} was submitted")  # Or whoever sees the failure would submit it again.
        raise


def _spec_of(arguments: Namespace) -> JobSpec:
    command = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise UserError("there is no command to run. Write: giveway run [OPTIONS] -- COMMAND")
    if arguments.detach and arguments.interactive:
        raise UserError("-d and -it cannot go together: a terminal needs you there. Drop one.")
    if "signal" in arguments and arguments.checkpoint != "on-notice":
        raise UserError("--signal is for jobs that save on notice. Add --checkpoint on-notice.")
    values.warn_if_no_unit(arguments.checkpoint)
    return JobSpec(
        command,
        name=arguments.name,
        team=arguments.team,
        tier=arguments.tier,
        **arguments.gpus,
        gpu_memory=arguments.gpu_memory,
        gpu_models=arguments.gpu_model,
        isolated=arguments.isolated,
        mig=arguments.mig,
        cpu=arguments.cpus,
        memory=arguments.memory,
        checkpoint=arguments.checkpoint,
        signal=getattr(arguments, "signal", DEFAULT_SIGNAL),
        grace=arguments.grace,
        time_limit=arguments.time_limit,
        interactive=arguments.interactive,
        requeue=not arguments.no_requeue,
        serving=arguments.serving,
    )


def _has_input() -> bool:
    """Return whether a file or a pipe has bytes waiting on standard input."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _stay_with(backend: Backend, job: JobStatus, *, interactive: bool) -> int:
    """Follow a job to its end and return its exit code. Ctrl-C or SIGTERM cancels it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job_id = job["id"]
    output = None if interactive else OutputCopier(backend, job_id, merged=False)
    follower = Follower(backend, output)
    try:
        if interactive:
            return report_end(_interact(backend, job, follower))
        return report_end(_follow(backend, job, follower))
    except KeyboardInterrupt:
        return report_end(_follow(backend, backend.cancel(job_id), follower))
    except OSError:  # Its output has nowhere to go.
        remark(f"job {job_id} runs on; 'giveway cancel {job_id}' ends it")
        raise


def _follow(backend: Backend, known: JobStatus, follower: Follower) -> JobStatus:
    job = known
    for job in backend.watch(known["id"], for_output=True, known=known):
        follower.show(job)
    return job


def _interact(backend: Backend, known: JobStatus, follower: Follower) -> JobStatus:
    # Closing the window gives up the job, whether or not it has started.
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    job = known
    has_attached = False
    for job in backend.watch(known["id"], for_output=True, known=known):
        if has_attached:
            continue  # Its terminal has shown whatever there was to say.
        follower.show(job)
        if job["state"] in ("running", "stopping"):
            has_attached = backend.attach(job["id"])
    return job


def _gpus(text: str) -> dict[str, int]:
    """Return the fields of a JobSpec for `4`, `2-8`, `0.25` or `2x0.25`."""
    count = r"([0-9]{1,7})"
    if match := re.fullmatch(rf"{count}(?:\.0*)?(?:-{count})?", text):
        minimum, maximum = match.groups()
        if maximum:
            return {"gpus": int(minimum), "max_gpus": int(maximum)}
        return {"gpus": int(minimum)}
    if match := re.fullmatch(rf"(?:{count}x)?0?\.([0-9]+)", text):
        gpus = int(match[1] or 1)
        # The share is rounded down to thousandths, so that three thirds fit one GPU.
        share = int(match[2][:3].ljust(3, "0"))
        if gpus and share:
            return {"gpus": gpus, "gpu_share": share}
    raise ArgumentTypeError(
        f"'{text}' is not a whole number of GPUs. For a share of a card write 0.25, from 0.001 up; "
        "for a share of each of two, 2x0.25; for a minimum and a maximum, 2-8"
    )


def _gpu_memory(text: str) -> int:
    size = values.memory(text)
    if not size:
        raise ArgumentTypeError("it must be more than 0")
    return size


def _models(text: str) -> list[str]:
    return [name.strip() for name in text.replace("|", ",").split(",")]


def _cpus(text: str) -> int:
    """Return thousandths of a CPU."""
    try:
        if 0 <= float(text) <= _MAX_CPUS:
            return round(float(text) * 1000)
    except ValueError:
        pass
    raise ArgumentTypeError(f"'{text}' is not a number of CPUs, such as 4 or 0.5")


def _signal(text: str) -> int | None:
    name = text.upper().removeprefix("SIG")
    if name == "NONE":
        return None
    for catchable in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
        if name in (catchable.name.removeprefix("SIG"), str(catchable.value)):
            return catchable.value
    raise ArgumentTypeError(f"'{text}' is not a signal that a job can catch, such as USR1")
