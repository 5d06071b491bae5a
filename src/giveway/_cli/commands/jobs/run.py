import argparse
import fcntl
import os
import shutil
import signal
import termios
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from giveway._cli.options import values as kinds
from giveway._cli.printing.follower import JobReport, Output, exit_code_of, narrator, watch
from giveway._cli.printing.output import remark, warn
from giveway._protocol.client import NoServer, Reply, ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, find_home
from giveway._protocol.run_files import RunFiles

_SUBMIT_TRIES = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "giveway run [OPTIONS] -- COMMAND ..."
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="print the job's id, and return at once")
    add("-it", "-i", "-t", "--interactive", action="store_true", help="give the job a terminal")
    add("--dry-run", action="store_true", help="say what would happen, and submit nothing")
    add(
        "--gpus",
        type=kinds.gpus,
        default={},
        metavar="N",
        help="cards (default: 1); a share, as in 0.25 or 2x0.5; or a least and a most, as in 2-8",
    )
    add("--gpu-memory", type=_gpu_memory, default=0, metavar="SIZE", help="share a card, by memory")
    add("--isolated", action="store_true", help="take the smallest MIG slice with that memory")
    add("--mig", metavar="PROFILE", help="take a MIG slice of this profile, as in 1g.10gb")
    add(
        "--gpu-model",
        action="extend",
        type=lambda text: [name.strip() for name in text.replace("|", ",").split(",")],
        default=[],
        metavar="NAME",
        help="the models that it may use, as in H100,A100",
    )
    add("--cpus", type=_cpus, default=0, metavar="N", help="CPUs to set aside")
    add("--memory", type=kinds.memory, default=0, metavar="SIZE", help="to set aside, as in 16G")
    add("--tier", help="critical, standard (the default), experiment, or one of the policy's")
    add("--team", help="default: your first team")
    add("--name", help="a name that everyone can see")
    add(
        "--checkpoint",
        default="never",
        metavar="HOW",
        help="on-notice, an interval such as 30m, or never (the default)",
    )
    add(
        "--signal",
        type=_signal,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="what an on-notice job gets with its notice: TERM (the default), another, or none",
    )
    add("--grace", type=kinds.duration, metavar="TIME", help="how long it needs to save")
    add(
        "--time-limit", type=kinds.span, metavar="TIME", help="the longest that one attempt may run"
    )
    add("--no-requeue", action="store_true", help="if it is preempted, do not run it again")
    add("--serving", action="store_true", help="it runs until cancelled, as a service does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _cpus(text: str) -> int:
    try:
        if 0 <= float(text) <= 10**6:
            return round(float(text) * 1000)
    except ValueError:
        pass
    raise ArgumentTypeError(f"'{text}' is not a number of CPUs, such as 4 or 0.5")


def _gpu_memory(text: str) -> int:
    if not kinds.memory(text):
        raise ArgumentTypeError("it must be more than 0")
    return kinds.memory(text)


def _signal(text: str) -> int | None:
    name = text.upper().removeprefix("SIG")
    usable = signal.Signals.__members__.values()
    for known in set(usable) - {signal.SIGKILL, signal.SIGSTOP}:
        if name in (known.name.removeprefix("SIG"), str(known.value)):
            return known.value
    if name != "NONE":
        raise ArgumentTypeError(f"'{text}' is not a signal that a job can catch, such as USR1")
    return None


def main(arguments: Namespace) -> int:
    home, request = find_home(), _request(arguments)
    reply = _submit(home, request)
    warn(reply["warnings"])
    if arguments.dry_run:
        from giveway._cli.printing.job import print_dry_run

        print_dry_run(reply)
        return 0
    job: JobReport = reply["job"]
    if job["over_cap"]:
        fate = "waits" if arguments.serving else "runs unprotected"
        warn([f"job {job['id']} is beyond team {job['team']}'s cap, so it {fate}."])
    if not arguments.interactive and _has_input():
        warn(["a job gets no standard input. Read a file instead: -- sh -c 'COMMAND < FILE'"])
    if arguments.detach:
        print(job["id"])
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output = Output(home, job["id"], merged=False)
    try:
        if arguments.interactive:
            return exit_code_of(_interact(home, job))
        return exit_code_of(_follow(home, job, output))
    except KeyboardInterrupt:
        job = ask(home, "cancel", job=job["id"])["job"]
        return exit_code_of(_follow(home, job, None if arguments.interactive else output))
    except BrokenPipeError:
        remark(f"job {job['id']} runs on; 'giveway cancel {job['id']}' ends it")
        raise


def _has_input() -> bool:
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _request(arguments: Namespace) -> dict[str, object]:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UserError("there is no command to run. Write: giveway run [OPTIONS] -- COMMAND")
    if arguments.detach and arguments.interactive:
        raise UserError("-d and -it cannot go together: a terminal needs you there. Drop one.")
    if "signal" in arguments and arguments.checkpoint != "on-notice":
        raise UserError("--signal is for jobs that save on notice. Add --checkpoint on-notice.")
    try:
        folder = os.getcwd()
    except OSError:
        raise UserError("the current folder no longer exists. Change to one that does.") from None
    _check_runnable(command[0])
    os.umask(umask := os.umask(0o077))
    return {
        "token": os.urandom(16).hex(),
        "command": command,
        "folder": folder,
        "environment": dict(os.environ),
        "umask": umask,
        **arguments.gpus,
        "gpu_memory": arguments.gpu_memory,
        "gpu_models": arguments.gpu_model,
        "isolated": arguments.isolated,
        "mig": arguments.mig,
        "dry_run": arguments.dry_run,
        "cpu": arguments.cpus,
        "memory": arguments.memory,
        "name": arguments.name,
        "team": arguments.team,
        "tier": arguments.tier,
        "checkpoint": arguments.checkpoint,
        "signal": getattr(arguments, "signal", signal.SIGTERM.value),
        "grace": arguments.grace,
        "time_limit": arguments.time_limit,
        "interactive": arguments.interactive,
        "requeue": not arguments.no_requeue,
        "serving": arguments.serving,
    }


def _check_runnable(name: str) -> None:
    """So that a misspelt command is refused now, and not after hours in the queue."""
    if shutil.which(name):
        return
    if "/" in name and os.path.exists(name):
        raise UserError(f"cannot run {name}: it is not an executable file. Try chmod +x.", 126)
    mend = "Check its spelling and your PATH."
    if os.path.isfile(name):
        mend = f"Write ./{name}, or put its interpreter before it."
    elif " " in name:
        mend = "Leave out the quotes, or write: -- sh -c '...'"
    raise UserError(f"command not found: {name}. {mend}", 127)


def _submit(home: Home, request: dict[str, object]) -> Reply:
    """The token makes it safe to ask again when the server died before it could answer."""
    for _ in range(_SUBMIT_TRIES):
        try:
            return ask(home, "submit", **request)
        except NoServer as missing:
            from giveway._backends.autostart import start_server

            start_server(home, missing)
    return ask(home, "submit", **request)


def _follow(home: Home, submitted: JobReport, output: Output | None) -> JobReport:
    narrate, job = narrator(), submitted
    for job in watch(home, submitted["id"], for_output=True, known=submitted):
        if output and job["state"] == "running":
            output.copy(job["attempts"] - 1)
            narrate(job)
        if output:
            output.copy(job["attempts"])
        narrate(job)
    return job


def _interact(home: Home, submitted: JobReport) -> JobReport:
    from giveway._backends.terminal import attach

    narrate, job, attached = narrator(), submitted, False
    terminal = RunFiles(str(home.run_folder(job["id"], 1))).terminal
    # Closing the window gives up the job, whether or not it has started.
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    for job in watch(home, submitted["id"], for_output=True, known=submitted):
        if not attached:
            narrate(job)
            attached = job["state"] in ("running", "stopping") and attach(terminal)
    return job
