"""This module finds the reservations that cannot all be met.

It goes through their periods in order of time. Two that name the same GPUs clash whatever the fleet
is. Those that ask for a count are given GPUs by `gpu_matching`, and clash if there are too few.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from giveway._model.resources import Node
from giveway._policy.gpu_matching import GpuMatching, Shortage
from giveway._policy.recurrence import occurrences, zone_of
from giveway._policy.schema import DAY, CalendarEntry
from giveway._protocol.dates import show_moment
from giveway._protocol.units import count_of

_WEEK = 7 * DAY
_YEAR = 53 * _WEEK
_SETTLES_WITHIN = 2 * _WEEK + DAY
"""So long after a change, every period has begun anew and a whole week of them has passed."""
_MOST_YEARS_OF_CLOCK_CHANGES = 5
_MOST_NAMED = 6

Entries = Mapping[str, CalendarEntry]


class Clash(NamedTuple):
    """A Clash is some entries that cannot all be met. As text, it is a message for the user."""

    names: tuple[str, ...]
    at: float
    """When that is first so."""
    message: str
    short_by: int | None = None
    """How many GPUs are lacking, if it is counts that clash."""

    def __str__(self) -> str:
        return self.message


def find_clashes(entries: Entries, nodes: Sequence[Node], now: float) -> Iterator[Clash]:
    """Yield the clashes from `now` on, the earliest first. With no GPUs, counts are not checked.

    After each, the search goes on without one of the teams' reservations that were in it.
    Maintenance never clashes with maintenance, nor do the GPUs that one team names twice.
    """
    if not any(entry.team for entry in entries.values()):
        return
    rivals = _rivals(entries)
    matching = GpuMatching(entries, nodes)
    begun: dict[str, float] = {}
    """The entries that are in a period, with its end."""
    dropped: set[str] = set()
    for at, name, end in _periods(entries, now):
        if name in dropped:
            continue
        for ended in [other for other, its_end in begun.items() if its_end <= at or other == name]:
            del begun[ended]
            matching.remove(ended)
        begun[name] = end
        matching.add(name)
        while name in begun:
            if rival := min(rivals[name].intersection(begun), default=None):
                clash = _over_the_same(entries, rival, name, at)
            elif shortage := matching.shortage():
                clash = _over_too_few(entries, shortage, at)
            else:
                break
            yield clash
            last = next(n for n in reversed(begun) if n in clash.names and entries[n].team)
            dropped.add(last)
            del begun[last]
            matching.remove(last)


def new_clash(old: Entries, new: Entries, nodes: Sequence[Node], now: float) -> Clash | None:
    """Return a clash that a change brings. One that a smaller fleet has brought does not count."""
    changed = {
        name
        for name, entry in new.items()
        if name not in old or replace(old[name], reason=entry.reason) != entry
    }
    clashes = find_clashes(new, nodes, now) if changed else ()
    return next((clash for clash in clashes if changed.intersection(clash.names)), None)


def show_start(entry: CalendarEntry, at: float) -> str:
    """Return a moment on an entry's clock, and in its zone."""
    if entry.on_trace_clock:
        return f"second {at:,.0f} of the history"
    return show_moment(at, zone_of(entry))


# When to look.


def _periods(entries: Entries, now: float) -> Iterator[tuple[float, str, float]]:
    """Yield the start, the name and the end of each period that could bring a new clash."""
    for since, until in _spans(entries, now):
        periods = []
        for name, entry in entries.items():
            for start, end in occurrences(entry, since):
                if start > until:
                    break
                periods.append((max(start, since), name, end))
        yield from sorted(periods)


def _spans(entries: Entries, now: float) -> list[tuple[float, float]]:
    """Return the times to search. Each week is as the last, unless an entry or a clock changes."""
    starts = [max(entry.start, now) for entry in entries.values()]
    changes = [(start, start) for start in starts]
    horizon = min(max(starts) + _YEAR, min(starts) + _MOST_YEARS_OF_CLOCK_CHANGES * _YEAR)
    weeks = range(int(min(starts)), int(horizon), _WEEK)
    for zone in {zone_of(entry) for entry in entries.values() if entry.repeat}:
        offsets = {week: datetime.fromtimestamp(week, zone).utcoffset() for week in weeks}
        changes += ((a, b) for a, b in itertools.pairwise(weeks) if offsets[a] != offsets[b])
    spans: list[tuple[float, float]] = []
    for earliest, latest in sorted(changes):
        since, until = max(earliest, now), latest + _SETTLES_WITHIN
        if spans and since <= spans[-1][1]:
            since, until = spans[-1][0], max(until, spans.pop()[1])
        spans.append((since, until))
    return spans


# Which entries can never be at the same time.


def _rivals(entries: Entries) -> dict[str, set[str]]:
    nodes = {name: frozenset(entry.nodes) for name, entry in entries.items()}

    def shuts_out(name: str, other: str) -> bool:
        """Say whether an entry names GPUs that another cannot do without."""
        one, two = entries[name], entries[other]
        if one.gpus or not (one.team or two.team):
            return False
        if two.gpus:
            is_within = bool(two.nodes) and nodes[other] <= nodes[name]
            return not one.cards and (is_within or not one.nodes)
        if one.team == two.team or (one.cards and two.cards and not {*one.cards} & {*two.cards}):
            return False
        return not (one.nodes and two.nodes and nodes[name].isdisjoint(nodes[other]))

    rivals: dict[str, set[str]] = {name: set() for name in entries}
    for name, other in itertools.combinations(entries, 2):
        if shuts_out(other, name) if entries[name].gpus else shuts_out(name, other):
            rivals[name].add(other)
            rivals[other].add(name)
    return rivals


# What to say.


def _over_the_same(entries: Entries, first: str, second: str, at: float) -> Clash:
    one, two = entries[first], entries[second]
    nodes = sorted({*(one.nodes or two.nodes)} & {*(two.nodes or one.nodes)})
    cards = sorted({*(one.cards or two.cards)} & {*(two.cards or one.cards)})
    places = [f"{noun} {each[0]}" for noun, each in (("GPU", cards), ("node", nodes)) if each]
    problem = f"both need {' of '.join(places) or 'the same GPUs'}"
    return _clash(entries, (first, second), at, problem)


def _over_too_few(entries: Entries, shortage: Shortage, at: float) -> Clash:
    asks = "asks" if len(shortage.askers) == 1 else "together ask"
    problem = f"{_listed(shortage.askers)} {asks} for {count_of(shortage.wanted, 'GPU')}, and "
    if shortage.takers:
        leaves = "leaves" if len(shortage.takers) == 1 else "leave"
        problem += f"{_listed(shortage.takers)} {leaves} {shortage.available}"
    else:
        problem += f"the fleet has {shortage.available}"
    if shortage.is_choosy:
        problem += " of those models or on those nodes"
    clash = _clash(entries, (*shortage.askers, *shortage.takers), at, problem)
    return clash._replace(short_by=shortage.wanted - shortage.available)


def _clash(entries: Entries, names: tuple[str, ...], at: float, problem: str) -> Clash:
    when = show_start(entries[names[0]], at)
    if len(names) == 1:
        return Clash(names, at, f"a reservation cannot be met from {when}: {problem}. Lower it.")
    advice = "Move or shrink one."
    if not all(entries[name].team for name in names):
        advice += " To let maintenance go first, enter it with 'giveway drain'."
    message = f"reservations {_listed(names)} clash, first at {when}: {problem}. {advice}"
    return Clash(names, at, message)


def _listed(names: Sequence[str]) -> str:
    shown = [f"'{name}'" for name in names]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))
