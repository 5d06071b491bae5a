"""Kinds of value that several commands take."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

from giveway._protocol.errors import UserError
from giveway._protocol.units import parse_duration, parse_memory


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


def gpus(text: str) -> dict[str, int]:
    """As the fields of a request."""
    count = r"([0-9]{1,7})"
    if match := re.fullmatch(rf"{count}(?:\.0*)?(?:-{count})?", text):
        return {"gpus": int(match[1])} | ({"most_gpus": int(match[2])} if match[2] else {})
    match = re.fullmatch(rf"(?:{count}x)?0?\.([0-9]+)", text)
    # Rounded down, so that three thirds fit one card.
    if match and (share := int(match[2][:3].ljust(3, "0"))) and int(match[1] or 1):
        return {"gpus": int(match[1] or 1), "gpu_share": share}
    raise ArgumentTypeError(
        f"'{text}' is not a whole number of GPUs. For a share of a card write 0.25, from 0.001 up; "
        "for a share of each of two, 2x0.25; for a least and a most, 2-8"
    )


def web_address(flag: str, text: str | None) -> str | None:
    """The error does not repeat it, since it may hold a secret."""
    from urllib.parse import urlsplit

    try:
        url = urlsplit(text or "")
        if not text or (url.scheme in ("http", "https") and url.hostname and url.port != 0):
            return text or None
    except ValueError:
        pass
    raise UserError(f"{flag} is not a URL. Write it like https://HOST:PORT/PATH.")


def add_job(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the job's id")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
