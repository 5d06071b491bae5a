"""How far back records are kept."""

import sqlalchemy as sa

_DAY = 86400


def retention_cutoff(connection: sa.Connection, moment: sa.Column[float], days: int) -> float:
    """The start of the earliest day to keep: the latest that has a row, and `days` before it.

    Days with no row do not count, so that neither a long pause nor a wrong date empties a table.
    """
    latest = sa.select(sa.func.max(moment))
    found = connection.scalar(latest)
    for _ in range(days):
        if found is not None:
            found = connection.scalar(latest.where(moment < int(found // _DAY * _DAY)))
    return 0 if found is None else int(found // _DAY * _DAY)
