"""This module works out when a reservation occurs. It is date arithmetic, and reads no clock."""

import itertools
import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from giveway._policy.schema import DAY, CalendarEntry, Repeat

_SATURDAY = 5


def occurrences(entry: CalendarEntry, after: float) -> Iterator[tuple[float, float]]:
    """Yield the start and end of each occurrence that ends after a moment, in Unix time."""
    duration = math.inf if entry.duration is None else entry.duration
    for start in _starts(entry, after - duration):
        if entry.until is not None and start > entry.until:
            return
        if start + duration > after:
            yield start, start + duration


def _starts(entry: CalendarEntry, since: float) -> Iterator[float]:
    """Yield starts in order. Most of those before `since` are skipped."""
    if entry.repeat is None:
        yield entry.start
        return
    days = 7 if entry.repeat is Repeat.WEEKLY else 1
    first = datetime.fromtimestamp(entry.start, zone_of(entry))
    skipped = max(0, (since - entry.start) // (days * DAY) - 1)
    for number in itertools.count(int(skipped)):
        # Adding days keeps the time of day. As in RFC 5545, one that the clocks skip is read with
        # the offset before the change, and one that they repeat is the first of the two.
        start = first + timedelta(days=number * days) if number else first
        if entry.repeat is not Repeat.WEEKDAYS or start.weekday() < _SATURDAY:
            yield start.timestamp()


def zone_of(entry: CalendarEntry) -> tzinfo:
    name = entry.time_zone or "UTC"
    if name.startswith(("+", "-")):
        return datetime.fromisoformat(f"2000-01-01T00:00{name}").tzinfo or UTC
    return UTC if name == "UTC" else ZoneInfo(name)
