"""These are the kinds of value, and the arguments, that several commands take."""

import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from giveway._cli.printing.output import plain, remark, warn
from giveway._protocol.errors import UserError
from giveway._protocol.units import parse_duration, parse_memory, unit_remark

T = TypeVar("T")

_MAX_DIGITS = 19
_YEAR = 365.25 * 86400
_DOUBTFUL_YEARS_AWAY = 2


def read_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Return an option's type. argparse would show its own words in place of a ValueError's."""

    def read(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return read


def seconds(text: str) -> float:
    """Return a duration in seconds, for an option whose help says that those are its unit."""
    return read_by(parse_duration)(text)


def duration(text: str) -> float:
    """Return seconds, and warn if the text has no unit."""
    length = seconds(text)
    warn_if_no_unit(text)
    return length


def warn_if_no_unit(text: str) -> None:
    if doubt := unit_remark(text):
        warn(doubt)


def positive_duration(text: str) -> float:
    length = duration(text)
    if not length:
        raise ArgumentTypeError("it must be longer than 0")
    return length


def moment(text: str) -> float:
    """Return a Unix time."""
    from giveway._protocol.dates import parse_begin

    return read_by(parse_begin)(text)


def future_date(text: str) -> float:
    """Return a Unix time that has not passed, and say how the text was read."""
    from giveway._protocol.dates import parse_moment

    read = read_by(lambda text: parse_moment(text, needs_time=True, refuse_past=True))(text)
    if read.remark:
        remark(plain(read.remark))
    if (years := (read.at - time.time()) / _YEAR) >= _DOUBTFUL_YEARS_AWAY:
        warn(plain(f"'{text}' is {years:,.0f} years away. Check the year."))
    return read.at


def memory(text: str) -> int:
    """Return MiB."""
    return read_by(parse_memory)(text)


def whole_number(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return a parser of the whole numbers in a range."""

    def parse(text: str) -> int:
        if text.isdecimal() and len(text) <= _MAX_DIGITS and minimum <= int(text) <= maximum:
            return int(text)
        raise ArgumentTypeError(f"'{text}' is not a whole number from {minimum} to {maximum:,}")

    return parse


def listen_address(text: str) -> tuple[str, int]:
    """Return the host, which may be empty, and the port of `[HOST]:PORT`."""
    host, _, port = text.rpartition(":")
    return host.strip("[]"), whole_number(1, 65535)(port)


def checked_url(flag: str, text: str | None) -> str | None:
    """Return an HTTP URL, or None for none. The error omits it, since it may hold a secret."""
    from urllib.parse import urlsplit

    if not text:
        return None
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    except ValueError:
        pass
    raise UserError(f"{flag} is not a URL. Write it like https://HOST:PORT/PATH.")


def flag_of(option: str) -> str:
    """Return the flag, such as `--time-limit`, that argparse stores under this name."""
    return f"--{option.replace('_', '-')}"


def add_job(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="a job or a sweep (7), or tasks (7.3, 7.3-10)")


def add_new_time_limit(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--time-limit", type=positive_duration, metavar="TIME", help="another time limit"
    )


def add_job_or_pod(parser: ArgumentParser, in_a_cluster: str = "POD or NAMESPACE/POD") -> None:
    parser.add_argument("job", metavar="JOB", help=f"the job's id; in a cluster, {in_a_cluster}")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
