"""This module deletes the ledger's oldest rows."""

import sqlalchemy as sa

from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.tables import (
    RECENT_DAYS,
    daily_totals,
    deadlines,
    decisions,
    fleet,
    periods,
    recent_totals,
    reserved,
    runs,
    shadow_verdicts,
    shadow_watches,
    stretches,
    usage,
)
from giveway._store.retention import retention_cutoff

_ROWS_AT_A_TIME = 20_000
_Retentions = tuple[tuple[sa.Column[float], int], ...]
"""Each table's column of time, and for how many days its rows are kept."""


def prune(ledger: Ledger, days: int, days_of_decisions: int) -> bool:
    """Delete one batch of old rows from each table, and return whether more may be left.

    Batches are bounded so that other writers get their turn.
    """
    retentions = (
        (runs.c.ended_at, days),
        # These can outgrow all the rest, and only a replay reads them.
        (stretches.c.until, min(days, days_of_decisions)),
        (usage.c.at, days),
        (recent_totals.c.at, RECENT_DAYS),
        (daily_totals.c.at, days),
        (fleet.c.at, days),
        (reserved.c.at, days),
        (periods.c.until, days),
        (deadlines.c.at, days),
        (decisions.c.at, days_of_decisions),
        *_shadow_retentions(days),
    )
    return _prune(ledger, retentions)


def prune_shadow(ledger: Ledger, days: int) -> bool:
    """Do the same for shadow mode's own tables alone."""
    return _prune(ledger, _shadow_retentions(days))


def _shadow_retentions(days: int) -> _Retentions:
    return (shadow_watches.c.until, days), (shadow_verdicts.c.until, days)


def _prune(ledger: Ledger, retentions: _Retentions) -> bool:
    has_more = False
    with ledger.writing() as connection:
        for time_column, days_to_keep in retentions:
            is_old = time_column < retention_cutoff(connection, time_column, days_to_keep)
            oldest_first = sa.select(time_column).where(is_old).order_by(time_column)
            batch_end = connection.scalar(oldest_first.offset(_ROWS_AT_A_TIME).limit(1))
            delete = time_column.table.delete().where(is_old)
            if batch_end is not None:
                delete = delete.where(time_column <= batch_end)
                has_more = True
            connection.execute(delete)
    return has_more
