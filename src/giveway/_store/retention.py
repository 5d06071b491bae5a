"""This module works out how far back records are kept."""

import sqlalchemy as sa

_DAY = 86400


def retention_cutoff(connection: sa.Connection, time_column: sa.Column[float], days: int) -> float:
    """Return the start of the earliest day to keep: the latest with a row, and `days` before it.

    Days with no row do not count, so that neither a long pause nor a wrong date empties a table.
    """
    select_latest = sa.select(sa.func.max(time_column))
    latest = connection.scalar(select_latest)
    for _ in range(days):
        if latest is None:
            break
        latest = connection.scalar(select_latest.where(time_column < _day_start(latest)))
    return 0 if latest is None else _day_start(latest)


def _day_start(moment: float) -> int:
    return int(moment // _DAY * _DAY)
