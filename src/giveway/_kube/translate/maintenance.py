"""This module reads and writes the annotation that books maintenance on a node.

Its form is `START for LENGTH lead-time LENGTH: REASON`, of which only the start is needed. A
semicolon separates several windows. `until undone` may stand in place of `for LENGTH`.
"""

import hashlib
import math
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from giveway._kube.translate.keys import MAX_VALUE_LENGTH, PREFIX, parse_date
from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration, unit_remark

MAINTENANCE = f"{PREFIX}maintenance"
MAX_WINDOWS = 20
"""The most that one node may have."""

UNTIL_UNDONE = "until undone"

_EXAMPLE = "2030-01-31T08:00Z for 4h: driver upgrade"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Window(NamedTuple):
    """A Window is one period of maintenance. All of the nodes that state it share it."""

    start: float
    duration: float | None = None
    """With None, it lasts until it is taken out of the annotation."""
    reason: str = ""
    lead_time: float | None = None

    @property
    def end(self) -> float:
        return math.inf if self.duration is None else self.start + self.duration

    @property
    def name(self) -> str:
        """Its name in the calendar, which every leader and command works out alike."""
        digest = hashlib.sha256(repr(tuple(self)).encode()).digest()
        return f"drain {datetime.fromtimestamp(self.start, UTC):%Y-%m-%d}-{digest[:3].hex()}"

    def __str__(self) -> str:
        text = datetime.fromtimestamp(self.start, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if self.duration is None:
            text += f" {UNTIL_UNDONE}"
        else:
            text += f" for {_exact_duration(self.duration)}"
        if self.lead_time is not None:
            text += f" lead-time {_exact_duration(self.lead_time)}"
        return f"{text}: {self.reason}" if self.reason else text


def split_windows(annotation: str) -> list[str]:
    """Return the text of each window. A blank annotation gives one, so that it is reported."""
    texts = [" ".join(text.split()) for text in annotation.split(";")]
    return [text for text in texts if text] or [""]


def join_windows(texts: list[str]) -> str:
    return "; ".join(filter(None, texts))


@lru_cache(maxsize=256)  # Thousands of nodes may have the same text.
def parse_window(text: str) -> Window:
    """Raise ValueError, with a message for the administrator, unless the text is one window."""
    times, _, reason = f"{text} ".partition(": ")
    times, has_lead, lead = f"{times} ".partition(" lead-time ")
    start, has_length, length = f"{times} ".partition(" for ")
    reason = reason.strip()
    if not has_length:
        start = start.strip().removesuffix(UNTIL_UNDONE)
    try:
        if len(reason) > MAX_VALUE_LENGTH or not reason.isprintable():
            raise ValueError(f"a reason may have up to {MAX_VALUE_LENGTH} printable characters")
        duration = _parse_length(length.strip()) if has_length else None
        lead_time = _parse_length(lead.strip(), "lead time") if has_lead else None
        return Window(parse_date(start.strip()), duration, reason, lead_time)
    except ValueError as error:
        problem = str(error).rstrip(".")
        raise ValueError(f"{problem}. The whole form is as in '{_EXAMPLE}'.") from None


def is_until_undone(text: str) -> bool:
    """Say whether a window's text says in so many words that it has no end."""
    return UNTIL_UNDONE in text.partition(": ")[0]


def _parse_length(text: str, noun: str = "length") -> float:
    seconds = parse_duration(text)
    if not seconds:
        raise ValueError(f"its {noun} must be more than 0")
    if unit_remark(text):
        raise ValueError(f"its {noun}, {quoted(text)}, has no unit")
    return seconds


def _exact_duration(seconds: float) -> str:
    """Return a duration in the largest unit that loses nothing of its whole seconds."""
    whole = math.ceil(seconds)
    return next(f"{whole // size}{unit}" for unit, size in _SECONDS.items() if not whole % size)
