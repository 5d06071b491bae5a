"""This module reads what shadow mode has put in the ledger."""

import sqlalchemy as sa

from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import VerdictKind, VerdictSpan, Watch
from giveway._store.ledger.tables import shadow_verdicts, shadow_watches


def watches(ledger: Ledger) -> list[Watch]:
    """Return every watch, the earliest first."""
    query = sa.select(shadow_watches).order_by(shadow_watches.c.since, shadow_watches.c.key)
    with ledger.reading() as connection:
        return [Watch(**row) for row in connection.execute(query).mappings()]


def verdicts_between(ledger: Ledger, since: float, until: float) -> list[VerdictSpan]:
    """Return the spans that touch a period, the earliest first.

    The earlier stops of the same jobs come too, since work that was lost then is not lost again.
    """
    spans = shadow_verdicts.c
    is_stop = spans.kind == VerdictKind.GAVE_WAY.value
    stopped = sa.select(spans.subject).where(is_stop, spans.until >= since, spans.since < until)
    wanted = (spans.until >= since) | (is_stop & spans.subject.in_(stopped))
    query = sa.select(shadow_verdicts).where(wanted, spans.since < until)
    with ledger.reading() as connection:
        rows = connection.execute(query.order_by(spans.since, spans.key)).mappings()
        return [VerdictSpan(**row) for row in rows]


def last_standing(ledger: Ledger, source: str, kind: VerdictKind) -> list[VerdictSpan]:
    """Return the verdicts of a kind that held when a cluster was last seen."""
    spans, watched = shadow_verdicts.c, shadow_watches.c
    last_seen = sa.select(sa.func.max(watched.until)).where(watched.source == source)
    query = sa.select(shadow_verdicts).where(
        spans.source == source, spans.kind == kind.value, spans.until >= last_seen.scalar_subquery()
    )
    # This comes before a server's first write, so the ledger may have to be made.
    with ledger.writing() as connection:
        return [VerdictSpan(**row) for row in connection.execute(query).mappings()]
