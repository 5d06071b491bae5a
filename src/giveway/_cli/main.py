"""The `giveway` command. Only the module of the command asked for is imported, for a fast start."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from types import ModuleType
from typing import NoReturn

import giveway
from giveway._protocol.errors import UserError, suggest

# Nearly all objects here live long, and the default pace would walk them over and over.
_COLLECT_EVERY = 50_000

COMMANDS = {
    "audit": "find GPUs that are wasted, and what they cost; it only reads",
    "run": "run a command on GPUs",
    "status": "show the GPUs, the teams and the queue",
    "why": "explain why a job waits, runs or stopped",
    "logs": "print a job's output",
    "wait": "wait for a job to end, and exit with its exit code",
    "cancel": "cancel jobs",
    "update": "change a job's tier or time limit",
    "snooze": "keep an idle job from being reclaimed, for a time",
    "report": "show GPU-hours, waits, cost and savings, by team, user or tier",
    "dashboard": "print the link to the live dashboard",
    "serve": "schedule this machine's GPUs, or a Kubernetes cluster's",
    "drain": "keep new jobs off GPUs",
    "mig-plan": "propose MIG layouts for the jobs that wait, for mig-manager",
    "stop": "stop the server, leaving its jobs running",
    "check": "check a policy file",
    "schema": "print the policy's JSON Schema, for editors",
    "simulate": "replay your history under a policy: who gains, who loses, and the GPUs to spare",
    "quotas": "write a policy from Kueue's, Volcano's, KAI's or Slurm's quotas, or a history",
    "demo": "watch an experiment give way to critical work, on virtual GPUs",
    "completion": "print a script by which a shell completes commands and options",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise UserError(f"{message.removeprefix('argument ')}{stop} See '{self.prog} --help'.")


def _overview() -> str:
    lines = [f"  {name:<12}{summary}" for name, summary in COMMANDS.items()]
    return "\n".join(
        [
            "usage: giveway COMMAND [OPTIONS]\n",
            "Giveway runs the GPU work that matters most first, and has other work give way.\n",
            *lines,
            "\n'giveway COMMAND --help' lists a command's options; --version prints the version.",
        ]
    )


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"giveway._cli.commands.{command.replace('-', '_')}")


def _dispatch(words: list[str]) -> int:
    name = words[0] if words else "help"
    if name in ("help", "-h", "--help", "--version"):
        print(f"giveway {giveway.__version__}" if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        raise UserError(f"there is no command '{name}'. {suggest(name, COMMANDS)}")
    command = module_of(name)
    summary = COMMANDS[name][0].upper() + COMMANDS[name][1:] + "."
    parser = _Parser(prog=f"giveway {name}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    exit_code: int = command.main(parser.parse_args(words[1:]))
    sys.stdout.flush()
    return exit_code


def main() -> int:
    gc.set_threshold(_COLLECT_EVERY)
    atexit.register(gc.freeze)  # Or all that was imported is walked once more, on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from users' files, and a plain locale must not make one an error.
        encoding = "utf-8" if sys.stdout.encoding.lower() in ("ascii", "ansi_x3.4-1968") else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        return _dispatch(sys.argv[1:])
    except UserError as error:
        print(f"giveway: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Or Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
