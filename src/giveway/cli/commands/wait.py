from argparse import ArgumentParser, Namespace
from collections import deque

from giveway.cli.arguments import add_job
from giveway.cli.follow import exit_code_of, watch
from giveway.protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)


def main(arguments: Namespace) -> int:
    [ended] = deque(watch(find_home(), arguments.job), maxlen=1)
    return exit_code_of(ended)
