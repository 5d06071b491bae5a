"""This module reads how one source's use went over time. No query touches `usage`."""

from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import Guarantees, PeriodRow
from giveway._store.ledger.tables import (
    DAY,
    TOTAL_AMOUNTS,
    daily_totals,
    fleet,
    guarantees,
    periods,
    recent_totals,
    runs,
)


class Steps(NamedTuple):
    """These are equal steps of time. One that is no whole number of days reaches back 8 days."""

    since: int
    length: int
    number: int

    @property
    def starts(self) -> range:
        return range(self.since, self.since + self.length * self.number, self.length)


class StepTotals(NamedTuple):
    """These are the GPU-seconds of one team or tier, or of all, in the step with an index."""

    step: int
    name: str
    held: float
    borrowed: float
    measured: float
    used: float


def totals_by_step(
    ledger: Ledger, source: str, steps: Steps, by: Literal["team", "tier"] | None = None
) -> list[StepTotals]:
    table = recent_totals if steps.length % DAY else daily_totals
    index, is_within = _index_and_filter(table, source, steps)
    names = [table.c[by]] if by else []
    sums = (sa.func.sum(table.c[name]) for name in TOTAL_AMOUNTS)
    query = sa.select(index, table.c[by] if by else sa.literal(""), *sums).where(is_within)
    with ledger.reading() as connection:
        return list(map(StepTotals._make, connection.execute(query.group_by(index, *names))))


def fleet_by_step(ledger: Ledger, source: str, steps: Steps) -> dict[int, float]:
    """Return the fleet's mean size in GPUs, by the index of each step in which it was recorded."""
    index, is_within = _index_and_filter(fleet, source, steps)
    mean = sa.func.sum(fleet.c.gpu_seconds) / sa.func.sum(fleet.c.seconds)
    with ledger.reading() as connection:
        rows = connection.execute(sa.select(index, mean).where(is_within).group_by(index))
        return {step: float(gpus) for step, gpus in rows}


def _index_and_filter(
    table: sa.Table, source: str, steps: Steps
) -> tuple[sa.ColumnElement[int], sa.ColumnElement[bool]]:
    at = table.c.at
    index = ((at - steps.since) // steps.length).label("step")
    return index, (table.c.source == source) & (at >= steps.since) & (at < steps.starts.stop)


def first_day(ledger: Ledger, source: str) -> int | None:
    """Return the start of the earliest day in which a source held any GPU, of those kept."""
    days = sa.select(daily_totals.c.at).where(daily_totals.c.source == source)
    with ledger.reading() as connection:
        day: int | None = connection.scalar(days.order_by(daily_totals.c.at).limit(1))
    return day


def guarantees_since(ledger: Ledger, source: str, since: float) -> list[Guarantees]:
    """Return the guarantees that were in force at a moment, if known, and all later ones."""
    of_source = guarantees.c.source == source
    last_before = sa.select(sa.func.max(guarantees.c.at)).where(of_source, guarantees.c.at <= since)
    query = sa.select(guarantees.c.at, guarantees.c.teams).where(of_source)
    with ledger.reading() as connection:
        query = query.where(guarantees.c.at >= (connection.scalar(last_before) or 0))
        return [Guarantees(*row) for row in connection.execute(query.order_by(guarantees.c.at))]


def periods_between(ledger: Ledger, source: str, since: float, until: float) -> list[PeriodRow]:
    """Return the periods that were under way at some time in a span."""
    query = sa.select(periods).where(
        periods.c.until > since, periods.c.since <= until, periods.c.source == source
    )
    with ledger.reading() as connection:
        rows = connection.execute(query).all()
    return msgspec.convert(rows, list[PeriodRow], from_attributes=True)


def ended_runs(
    ledger: Ledger, source: str, since: float, until: float, most: int
) -> list[sa.Row[Any]]:
    """Return the last runs with GPUs that ended in a span, the latest first."""
    names = ("job", "name", "team", "tier", "gpus", "node", "cards", "started_at", "ended_at")
    query = (
        sa.select(*(runs.c[name] for name in names), runs.c.submitted_at, runs.c.reason)
        .where(runs.c.ended_at > since, runs.c.ended_at <= until, runs.c.source == source)
        .where(sa.cast(runs.c.gpus, sa.Text) != "{}")
        .order_by(runs.c.ended_at.desc())
    )
    with ledger.reading() as connection:
        return list(connection.execute(query.limit(most)))
