from argparse import ArgumentParser, Namespace

from giveway.cli.arguments import whole_number
from giveway.protocol.client import ask
from giveway.protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    number = whole_number(0, 10**6)
    parser.add_argument("gpus", nargs="+", type=number, metavar="GPU", help="as status numbers it")
    parser.add_argument("--undo", action="store_true", help="let jobs onto them again")


def main(arguments: Namespace) -> int:
    reply = ask(find_home(), "drain", gpus=arguments.gpus, drained=not arguments.undo)
    for number in arguments.gpus:
        gpu = reply["gpus"][number]
        busy = gpu["jobs"] and not arguments.undo
        rest = f"; job {', '.join(gpu['jobs'])} runs on until it ends" if busy else ""
        print(f"{'virtual ' if gpu['virtual'] else ''}GPU {number} is {gpu['state']}{rest}")
    return 0
