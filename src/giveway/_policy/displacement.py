"""This module finds the teams' reservations that drains leave short, in any of their periods."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from giveway._model.resources import WHOLE, Node, quota_total
from giveway._policy.clashes import Entries, find_clashes
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry
from giveway._protocol.status import DisplacedStatus

_MOST_PERIODS_COUNTED = 1000


def find_displaced(
    reservations: Entries, drains: Entries, nodes: Sequence[Node], now: float
) -> Iterator[tuple[list[str], DisplacedStatus]]:
    """Yield how each is first short from `now` on, after the names of the drains that cause it."""
    entries = {**reservations, **drains}
    seen = set()
    for clash in find_clashes(entries, nodes, now) if drains else ():
        causes = [name for name in clash.names if name in drains]
        for name in clash.names if causes else ():
            entry = entries[name]
            if not entry.team or name in seen:
                continue
            seen.add(name)
            drain = drains[causes[0]]
            wanted = quota_total(entry.gpus) // WHOLE
            if clash.short_by is None:
                gpus = wanted or _gpus_in_common(entry, drain, nodes)
            else:
                gpus = min(clash.short_by, wanted or clash.short_by)
            starts_at, ends_at = next(occurrences(entry, clash.at))
            later = _periods_between(entry, ends_at, drain.start + (drain.duration or math.inf))
            yield (
                causes,
                {"name": name, "gpus": gpus, "starts_at": starts_at, "later_periods": later},
            )


def _gpus_in_common(one: CalendarEntry, other: CalendarEntry, nodes: Sequence[Node]) -> int:
    """Slices count as the whole GPUs that they add up to, rounded up."""
    size = sum(
        device.slice.size
        for node in nodes
        if all(not entry.nodes or node.name in entry.nodes for entry in (one, other))
        for number, device in enumerate(node.devices)
        if one.covers(number, device) and other.covers(number, device)
    )
    return math.ceil(size / WHOLE)


def _periods_between(entry: CalendarEntry, since: float, until: float) -> int | None:
    """Return None if they are past counting."""
    periods = takewhile(lambda period: period[0] < until, occurrences(entry, since))
    count = len(list(islice(periods, _MOST_PERIODS_COUNTED)))
    return count if count < _MOST_PERIODS_COUNTED else None
