"""Dropping the ledger's oldest rows."""

import sqlalchemy as sa

from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.tables import decisions, runs, usage
from giveway._store.retention import retention_cutoff

_ROWS_AT_A_TIME = 20_000


def prune(ledger: Ledger, days: int, days_of_decisions: int) -> bool:
    """A part at a time, so that other writers get their turn. Says whether more may be left."""
    kept = ((runs.c.ended_at, days), (usage.c.at, days), (decisions.c.at, days_of_decisions))
    more = False
    with ledger.writing() as connection:
        for moment, for_days in kept:
            is_old = moment < retention_cutoff(connection, moment, for_days)
            oldest = sa.select(moment).where(is_old).order_by(moment)
            last = connection.scalar(oldest.offset(_ROWS_AT_A_TIME).limit(1))
            part = sa.true() if last is None else moment <= last
            connection.execute(moment.table.delete().where(is_old, part))
            more |= last is not None
    return more
