"""`giveway completion` prints a script with which a shell completes commands and options."""

from argparse import REMAINDER, Action, ArgumentParser, Namespace
from pathlib import Path

import shtab

from giveway._cli.commands import COMMANDS, module_of

EXAMPLES = ["giveway completion fish > ~/.config/fish/completions/giveway.fish"]

_FILE_METAVARS = ("FILE", "FILE|URL", "JOBS", "NODES")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'For bash, put this in ~/.bashrc: eval "$(giveway completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def main(arguments: Namespace) -> int:
    program = ArgumentParser(prog="giveway")
    subparsers = program.add_subparsers()
    for command, (_, summary) in COMMANDS.items():
        parser = subparsers.add_parser(command, help=summary)
        module_of(command).add_arguments(parser)
        for action in parser._actions:
            if action.nargs == REMAINDER:
                action.help = "the command"  # With no help, zsh lists options and completes none.
            if _takes_a_file(action):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(program, arguments.shell))
    return 0


def _takes_a_file(action: Action) -> bool:
    return action.type is Path or action.metavar in _FILE_METAVARS or action.nargs == REMAINDER
