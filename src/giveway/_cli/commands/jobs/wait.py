from argparse import ArgumentParser, Namespace
from collections import deque

from giveway._cli.options.values import add_job
from giveway._cli.printing.follower import exit_code_of, watch
from giveway._cli.printing.output import remark
from giveway._protocol.home import find_home

_COULD_NOT_RUN = (126, 127)


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)


def main(arguments: Namespace) -> int:
    [ended] = deque(watch(find_home(), arguments.job), maxlen=1)
    if ended["exit_code"] in _COULD_NOT_RUN:
        remark(f"job {ended['id']} could not run a command; 'giveway logs {ended['id']}' says why")
    return exit_code_of(ended)
