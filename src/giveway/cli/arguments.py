"""Kinds of value that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

from giveway.protocol.units import parse_duration, parse_memory


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def span(text: str) -> float:
    if not duration(text):
        raise ArgumentTypeError("it must be longer than 0")
    return duration(text)


def memory(text: str) -> int:
    try:
        return parse_memory(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ArgumentTypeError(f"'{text}' is not a whole number from {least} to {most:,}")
        return int(text)

    return convert


def add_job(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the job's id")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
