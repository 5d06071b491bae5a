"""This module follows how much of its reservations each team uses, until the ledger has that."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from giveway._model.calendar import BookingView, Period
from giveway._store.ledger.rows import ReservedSpan

_MAX_BUFFERED = 200_000
_ENGINE_HAS_ACTED_AFTER = 0.25
"""Until the engine has had a step in a period, it reports none of the GPUs as unused."""


@dataclass(slots=True)
class _Watched:
    """This is a period that has not ended, and how it has stood since it was last counted."""

    since: float
    view: BookingView | None = None
    """None until it has begun."""


class ReservedMeter:
    """A ReservedMeter turns frequent looks at the calendar into spans in which nothing changed.

    A change of use counts from the look that finds it. A period counts from its very start to its
    very end, whenever the looks come.
    """

    def __init__(self) -> None:
        self._watched: dict[Period, _Watched] = {}
        self._spans: deque[ReservedSpan] = deque(maxlen=_MAX_BUFFERED)
        self._latest: dict[str, ReservedSpan] = {}
        """The last of those spans for each reservation."""
        self._looked_at: float | None = None

    def look_at(self, bookings: Sequence[BookingView], now: float) -> None:
        self._count_until(now)
        known_from = now if self._looked_at is None else self._looked_at
        self._looked_at = now
        before = self._watched
        self._watched = {}
        for view in bookings:
            period = view.period
            if period.team:
                watched = before.get(period) or _Watched(max(period.starts_at, known_from))
                if period.has_begun(now - _ENGINE_HAS_ACTED_AFTER):
                    watched.view = view
                self._watched[period] = watched

    def take(self, now: float) -> list[ReservedSpan]:
        """Remove and return all spans up to now. Any that are not written must be put back."""
        self._count_until(now)
        spans = list(self._spans)
        self._spans.clear()
        self._latest.clear()
        return spans

    def put_back(self, spans: Sequence[ReservedSpan]) -> None:
        later = list(self._spans)
        self._spans.clear()
        self._latest.clear()
        for span in (*spans, *later):
            self._add(replace(span))

    def _count_until(self, now: float) -> None:
        for period, watched in self._watched.items():
            until = min(now, period.ends_at or math.inf)
            if (view := watched.view) and period.team and watched.since < until:
                amounts = view.gpus, view.unused, view.lent
                self._add(ReservedSpan(period.name, period.team, watched.since, until, *amounts))
                watched.since = until

    def _add(self, span: ReservedSpan) -> None:
        """A span that only goes on with the last is joined to it, so that little is kept."""
        last = self._latest.get(span.reservation)
        if (
            last
            and last.until == span.since
            and replace(span, since=last.since, until=last.until) == last
        ):
            last.until = span.until
        else:
            self._spans.append(span)
            self._latest[span.reservation] = span
