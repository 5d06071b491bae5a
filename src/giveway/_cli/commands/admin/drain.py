from argparse import ArgumentParser, Namespace

from giveway._cli.options.values import whole_number
from giveway._protocol.client import ask
from giveway._protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gpus", nargs="+", type=_cards, metavar="GPU", help="as in 2, or 0-3,6")
    parser.add_argument("--undo", action="store_true", help="let jobs onto them again")


def _cards(text: str) -> list[int]:
    spans = [sorted(map(whole_number(0, 9999), span.split("-", 1))) for span in text.split(",")]
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def main(arguments: Namespace) -> int:
    numbers = sorted(set().union(*arguments.gpus))
    reply = ask(find_home(), "drain", gpus=numbers, drained=not arguments.undo)
    for number in numbers:
        gpu = reply["gpus"][number]
        busy = gpu["jobs"] and not arguments.undo
        rest = f"; job {', '.join(gpu['jobs'])} runs on until it ends" if busy else ""
        print(f"{'virtual ' if gpu['virtual'] else ''}GPU {number} is {gpu['state']}{rest}")
    return 0
