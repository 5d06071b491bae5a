"""This module is the `giveway` program, which finds the command that was asked for and runs it.

Only that command's module is imported, so that the program starts fast.
"""

import argparse
import atexit
import errno
import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn, TextIO

import giveway
from giveway._cli.commands import COMMANDS, TOPICS, module_of
from giveway._protocol.errors import UserError, suggest

# Nearly all objects here live long, and the default pace would walk them over and over.
_COLLECT_EVERY = 50_000
# While another thread computes, a server's loop waits this long after each system call.
_SWITCH_THREADS_EVERY = 0.0005
_INTERRUPTED = 130
_BROKEN_PIPE = 141
_TERMINATED = 143
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_UNKNOWN_PARTITION_OPTION = r"unrecognized arguments:.* (--partition|-p)\b"


class _Parser(argparse.ArgumentParser):
    """This parser gives errors as one line, and ends its help with examples."""

    def __init__(self, prog: str, description: str, examples: Sequence[str]) -> None:
        # argparse makes a formatter for each option that is added. Given no width, that would
        # import shutil, and with it three compression libraries.
        formatter = partial(argparse.HelpFormatter, width=80)
        super().__init__(
            prog, description=description, formatter_class=formatter, allow_abbrev=False
        )
        self._examples = examples

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        if not message.endswith((".", "?")):
            message += "."
        if self.prog == "giveway run" and re.match(_UNKNOWN_PARTITION_OPTION, message):
            message += (
                " On Slurm, name a partition with the variable SBATCH_PARTITION, or with -it,"
                " SLURM_PARTITION."
            )
        raise UserError(f"{message} See '{self.prog} --help'.")

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter  # This one fits the terminal.
        # The examples are not in the epilog, which is wrapped, so that each stays one line.
        examples = "".join(f"  {example}\n" for example in self._examples)
        return f"{super().format_help()}\nexamples:\n{examples}"


def parser_of(command: str) -> argparse.ArgumentParser:
    """Return the parser of a command's arguments."""
    module = module_of(command)
    _, summary = COMMANDS[command]
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = _Parser(f"giveway {command}", description, module.EXAMPLES)
    module.add_arguments(parser)
    return parser


def _overview() -> str:
    lines = [
        "usage: giveway COMMAND [OPTIONS]\n",
        "Giveway runs the GPU work that matters most first, and makes other work give way.",
    ]
    for topic, heading in TOPICS.items():
        lines.append(f"\n{heading}:")
        for command, (command_topic, summary) in COMMANDS.items():
            if command_topic == topic:
                lines.append(f"  {command:<12}{summary}")
    lines.append("\n'giveway COMMAND --help' shows a command's options, with examples.")
    lines.append("'giveway --version' prints the version.")
    return "\n".join(lines)


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("help", "-h", "--help"):
        print(_overview())
        return 0
    command, *words = argv
    if command == "--version":
        print(f"giveway {giveway.__version__}")
        return 0
    if command not in COMMANDS:
        raise UserError(f"there is no command '{command}'. {suggest(command, COMMANDS)}")
    try:
        arguments = parser_of(command).parse_args(words)
    except SystemExit:
        return 0  # It has printed its help. Its errors are raised as UserError.
    exit_code: int = module_of(command).main(arguments)
    return exit_code


def _set_up_process() -> None:
    gc.set_threshold(_COLLECT_EVERY)
    sys.setswitchinterval(_SWITCH_THREADS_EVERY)
    atexit.register(gc.freeze)  # Otherwise all that was imported is walked again on the way out.
    if os.getpid() == 1:
        import signal

        # A container's first process ignores a signal for which it has no handler. A replica that
        # is deleted as it starts would go on to take the lease, and then be killed with it.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(_TERMINATED))
    if sys.stderr is None:  # It is closed, and `print` would put remarks among the results.
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from users' files, and what is printed may be saved as a policy or a table.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    `argv` is the words after `giveway`. Without it, this process is the program: the words come
    from `sys.argv`, and the garbage collector and standard output are set up to suit.
    """
    if argv is None:
        _set_up_process()
        argv = sys.argv[1:]
    try:
        if sys.stdout is None:
            raise UserError("standard output is closed. To discard it, write: > /dev/null")
        exit_code = _dispatch(argv)
        sys.stdout.flush()
    except UserError as error:
        _complain(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard(sys.stdout)
        return _BROKEN_PIPE
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        _discard(sys.stdout)
        _complain(f"cannot write {error.filename or 'the output'}: {error.strerror}.")
        return os.EX_IOERR
    return exit_code


def _complain(message: str) -> None:
    try:
        print(f"giveway: {message}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)  # The exit code must still tell.


def _discard(stream: TextIO) -> None:
    """Keep Python from complaining again as it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
