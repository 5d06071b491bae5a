from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

import shtab

from giveway._cli.main import COMMANDS, module_of

_NAME_FILES = ("FILE", "FILE|URL", "JOBS", "NODES")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = 'For bash, put this in ~/.bashrc: eval "$(giveway completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def main(arguments: Namespace) -> int:
    whole = ArgumentParser(prog="giveway")
    commands = whole.add_subparsers()
    for name, summary in COMMANDS.items():
        module_of(name).add_arguments(parser := commands.add_parser(name, help=summary))
        for action in parser._actions:
            if action.nargs == REMAINDER:
                action.help = "the command"  # With none, zsh lists options and completes none.
            if action.type is Path or action.metavar in _NAME_FILES or action.nargs == REMAINDER:
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(whole, arguments.shell))
    return 0
