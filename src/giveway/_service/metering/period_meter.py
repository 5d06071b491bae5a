"""This module follows the calendar's periods that are under way, until the ledger has them."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from giveway._model.calendar import BookingView
from giveway._service.clock import to_the_second
from giveway._service.fleet_forecast import BookedPeriod
from giveway._store.ledger.rows import PeriodRow


class PeriodMeter:
    """A PeriodMeter turns looks at the calendar into a row for each period that has begun.

    A period counts from its very start to its very end, if it was in the calendar by then. One
    that is added late counts from the look before, and one that is undone up to the last look.
    """

    def __init__(self) -> None:
        self._bookings: Sequence[BookingView | BookedPeriod] = ()
        self._looked_at: float | None = None
        self._rows: dict[tuple[str, int], PeriodRow] = {}

    def look_at(
        self, bookings: Sequence[BookingView | BookedPeriod], now: float, date_ahead: float
    ) -> None:
        known_from = now if self._looked_at is None else self._looked_at
        ended = [each for each in self._bookings if (each.period.ends_at or math.inf) <= now]
        self._bookings, self._looked_at = bookings, now
        for booking in (*ended, *bookings):
            period = booking.period
            since, until = max(period.starts_at, known_from), min(now, period.ends_at or math.inf)
            if booking.devices and since <= until:
                row = PeriodRow(
                    name=period.name,
                    date=to_the_second(period.starts_at + date_ahead),
                    team=period.team,
                    reason=period.reason,
                    gpus=booking.gpus,
                    devices=booking.devices,
                    since=since,
                    until=until,
                )
                self._add([row])

    def take(self) -> list[PeriodRow]:
        """Remove and return what is new. Any rows that are not written must be put back."""
        rows, self._rows = self._rows, {}
        return list(rows.values())

    def put_back(self, rows: Sequence[PeriodRow]) -> None:
        self._add([*rows, *self.take()])

    def _add(self, rows: Iterable[PeriodRow]) -> None:
        for row in rows:
            earlier = self._rows.get((row.name, row.date), row)
            self._rows[row.name, row.date] = replace(row, since=earlier.since)
