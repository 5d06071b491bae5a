"""This module parses and prints durations, sizes and amounts, as people write them."""

import re
from collections.abc import Sequence

from giveway._protocol.quoting import quoted

# Every reader of a list of nodes keeps to these limits.
MAX_NODES = 100_000
MAX_GPUS_PER_NODE = 1024
MAX_NODE_NAME_LENGTH = 253

_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_MIB = {"m": 1, "g": 1024, "t": 1024**2}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = rf"({_NUMBER}) ?(weeks?|days?|hours?|hrs?|min(?:ute)?s?|sec(?:ond)?s?|[wdhms])"
_CLOCK = (
    r"(?:(?P<d>[0-9]+)(?:-| ?d |:| days?,? ))?"
    r"(?P<h>[0-9]+):(?P<m>[0-5][0-9]):(?P<s>[0-5][0-9](?:\.[0-9]+)?)"
)
_DAYS_AND_HOURS = "(?P<d>[0-9]{1,3})-(?P<h>[01]?[0-9]|2[0-3])(?::(?P<m>[0-5][0-9]))?"
_MAX_TEXT_LENGTH = 100
LONGEST_DURATION = 100 * 365 * 86400
MIN_UNIX_TIME = 1e8
"""A time below this is seconds from the start of a trace."""


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `1h30m`, `2 hours`, `1-02:03:04` or `PT5M`."""
    compact = text.strip().lower() if len(text) <= _MAX_TEXT_LENGTH else ""
    # A comma before one or two digits is a decimal mark.
    compact = re.sub(r"(?<=[0-9]),(?=[0-9]{1,2}(?![0-9]))", ".", compact)
    # This is ISO 8601's form, in which an M before the T would mean months.
    if compact.startswith("p") and "m" not in compact.partition("t")[0]:
        compact = compact[1:].replace("t", "")
    if re.fullmatch(_NUMBER, compact):
        seconds = float(compact)
    elif clock := re.fullmatch(_CLOCK, compact) or re.fullmatch(_DAYS_AND_HOURS, compact):
        seconds = sum(float(n) * _SECONDS[unit] for unit, n in clock.groupdict("0").items())
    elif re.fullmatch(rf"(?:{_TERM}(?:,? )?)+", compact):
        terms = re.findall(_TERM, compact)
        seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in terms)
    elif re.fullmatch("[0-9]+:[0-9][0-9]", compact):
        raise ValueError(
            f"{quoted(text)} could be in hours or minutes. Write it like 1:30:00 or 90m."
        )
    else:
        raise ValueError(f"{quoted(text)} is not a duration. Write it like 90s, 30m, 1h30m or 2d.")
    if seconds > LONGEST_DURATION:
        raise ValueError(f"{quoted(text)} is more than 100 years. Write a shorter duration.")
    return seconds


def unit_remark(text: str) -> str | None:
    """Return what to say of a duration that has no unit. To Slurm's users, `30` is minutes."""
    number = text.strip()
    if not re.fullmatch(_NUMBER, number.replace(",", ".")) or not number.strip("0.,"):
        return None
    return (
        f"{quoted(number)} has no unit, so it is read as seconds. "
        f"Write {number}s, or {number}m for minutes, {number}h for hours, {number}d for days."
    )


def parse_memory(text: str) -> int:
    """Return the MiB in `512M`, `16G` or `16GiB`. Units are powers of 1,024, as in Slurm."""
    match = re.fullmatch(rf"({_NUMBER}) ?([mgt])i?b?", text.strip().lower())
    if not match or len(match[1]) > 12:
        raise ValueError(f"{quoted(text)} is not an amount of memory. Write it like 512M or 16G.")
    number, unit = match.groups()
    mib, remainder = divmod(float(number) * _MIB[unit], 1)
    return int(mib) + 1 if remainder else int(mib)


def show_duration(seconds: float) -> str:
    """Return a duration in its two largest units, as in `2h 5m`."""
    if 0 < seconds < 1:
        return f"{seconds:.1f}s"
    left = max(0, round(seconds))
    terms: list[tuple[int, str]] = []
    for unit in "dhms":
        count, left = divmod(left, _SECONDS[unit])
        if count or terms:
            terms.append((count, unit))
    return " ".join(f"{count}{unit}" for count, unit in terms[:2] if count) or "0s"


def show_memory(mib: int) -> str:
    return f"{mib} MiB" if mib < 1024 else f"{round(mib / 1024, 1):,.10g} GiB"


def count_of(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[object], most: int) -> str:
    """List up to `most` names and count the rest, as in "a, b and 1,200 more"."""
    listed = ", ".join(map(str, names[:most]))
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def show_money(amount: float, currency: str) -> str:
    return _in_currency(f"{amount:,.0f}" if abs(amount) >= 100 else f"{amount:,.2f}", currency)


def show_price(amount: float, currency: str) -> str:
    """Show a price with up to four decimals, since it is multiplied by many hours."""
    figure = f"{amount:,.4f}".removesuffix("0").removesuffix("0")
    return _in_currency(figure, currency)


def _in_currency(figure: str, currency: str) -> str:
    return f"{figure} {currency}" if currency[-1].isalpha() else f"{currency}{figure}"
