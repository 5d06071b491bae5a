from argparse import ArgumentParser, Namespace

from giveway._demo.story import tell


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It uses a server and a temporary folder of its own, and leaves nothing behind."


def main(arguments: Namespace) -> int:
    return tell()
