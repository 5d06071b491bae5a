"""This module puts a policy's reservations on the clock of a history, and checks that they fit."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.replay.defaults import list_some
from giveway._model.resources import Node
from giveway._policy.clashes import find_clashes
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import DAY, CalendarEntry, Policy, Repeat
from giveway._protocol.dates import parse_zone, show_moment
from giveway._protocol.errors import UserError
from giveway._protocol.units import MIN_UNIX_TIME, count_of

_MAX_PERIODS = 200_000
_MAX_NAMES_LISTED = 5


class HistoryClock(NamedTuple):
    """This says how a history's seconds stand to dates, and which of them its jobs cover."""

    origin: float | None
    """The Unix time of second 0, if the history has dates."""
    first: float
    """When the first job arrives."""
    last: float
    """When the last job would end, if none waited."""

    @property
    def ahead(self) -> float:
        return self.origin or 0

    @property
    def has_dates(self) -> bool:
        """Whether it has dates, or Unix times that were written as numbers."""
        return self.origin is not None or self.first >= MIN_UNIX_TIME

    def show(self, seconds: float) -> str:
        if self.has_dates:
            return show_moment(min(self.ahead + seconds, 1e11), parse_zone("UTC"))
        return f"second {seconds:,.0f}"


def with_reservations_dated(policy: Policy, clock: HistoryClock, source: str) -> Policy:
    """Return the policy with each start in Unix time, as the engine needs it."""
    entries = {}
    for name, entry in policy.reservations.items():
        if not clock.has_dates:
            _check_needs_no_dates(name, entry, source)
        elif entry.on_trace_clock:
            # As in a history, a large number is a Unix time already.
            ahead = clock.ahead if entry.start < MIN_UNIX_TIME else 0
            until = None if entry.until is None else entry.until + ahead
            entry = replace(entry, start=entry.start + ahead, until=until, on_trace_clock=False)
        entries[name] = entry
    periods = sum(_count_periods(entry, clock) for entry in entries.values())
    if periods > _MAX_PERIODS:
        raise UserError(
            f"{source} lasts until {clock.show(clock.last)}, so the reservations would recur over "
            f"{_MAX_PERIODS:,} times. Look for a stray time, or replay a part of it."
        )
    return replace(policy, reservations=entries)


def _check_needs_no_dates(name: str, entry: CalendarEntry, source: str) -> None:
    problem = f"the times in {source} are seconds, not dates, and reservations.{name}"
    if not entry.on_trace_clock:
        raise UserError(
            f"{problem} starts at a date. Write its start in seconds on that clock, as in "
            "'start: 3600', or give the history dates."
        )
    if entry.repeat is Repeat.WEEKDAYS:
        raise UserError(f"{problem} recurs on weekdays. Use daily, or give the history dates.")


def _count_periods(entry: CalendarEntry, clock: HistoryClock) -> float:
    if entry.repeat is None:
        return 1
    last = clock.ahead + clock.last
    days = (min(last, entry.until or last) - max(clock.ahead + clock.first, entry.start)) / DAY
    return max(0, days / 7 if entry.repeat is Repeat.WEEKLY else days)


def check_reservations(policy: Policy, clock: HistoryClock, nodes: Sequence[Node]) -> Iterator[str]:
    """Refuse a clash while the history's jobs run. Yield notes on what lies outside that time."""
    if clash := next(find_clashes(policy.reservations, nodes, clock.ahead + clock.first), None):
        if clash.at <= clock.ahead + clock.last:
            raise UserError(str(clash))
        yield f"after the history's end, {clash}"
    outside = []
    for name, entry in policy.reservations.items():
        start, _ = next(occurrences(entry, clock.ahead + clock.first), (None, None))
        if start is None or start > clock.ahead + clock.last:
            outside.append(name)
    if outside:
        yield (
            f"the history runs from {clock.show(clock.first)} to {clock.show(clock.last)}, which "
            f"leaves out {count_of(len(outside), 'reservation')}: "
            f"{list_some(outside, _MAX_NAMES_LISTED)}. To see its effect, give each a start in "
            "that time. One that lies ahead still keeps off the jobs that could outlast its start."
        )
