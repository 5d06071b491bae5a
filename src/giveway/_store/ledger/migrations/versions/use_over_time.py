"""Totals for charts, the fleet's size, the teams' guarantees, and the cards of a run.

The totals begin as sums of `usage`. That does not name its sources, so in a ledger that has had
several they begin empty. Nothing is known of earlier sizes, guarantees or cards.
"""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Text, text

revision = "ledger0006"
down_revision = "ledger0005"

_QUARTER = 900
_DAY = 86400
_RECENT_DAYS = 8


def upgrade() -> None:
    op.add_column("runs", Column("cards", JSON))
    for name in ("recent_totals", "daily_totals"):
        op.create_table(
            name,
            Column("at", BigInteger, primary_key=True, autoincrement=False),
            Column("source", Text, primary_key=True),
            Column("team", Text, primary_key=True),
            Column("tier", Text, primary_key=True),
            Column("held", Double, nullable=False),
            Column("borrowed", Double, nullable=False),
            Column("measured", Double, nullable=False),
            Column("used", Double, nullable=False),
        )
    op.create_table(
        "fleet",
        Column("at", BigInteger, primary_key=True, autoincrement=False),
        Column("source", Text, primary_key=True),
        Column("seconds", Double, nullable=False),
        Column("gpu_seconds", Double, nullable=False),
    )
    op.create_table(
        "guarantees",
        Column("source", Text, primary_key=True),
        Column("at", Double, primary_key=True),
        Column("teams", JSON, nullable=False),
    )
    sources = op.get_bind().scalars(text("SELECT name FROM facts WHERE name LIKE 'began %'")).all()
    if len(sources) == 1:
        _fill_totals(sources[0].removeprefix("began "))


def _fill_totals(source: str) -> None:
    """Go back one day at a time, so that no statement is slow enough to be timed out."""
    connection = op.get_bind()
    latest_before = text("SELECT max(at) FROM usage WHERE at < :day")
    latest = connection.scalar(text("SELECT max(at) FROM usage"))
    days = 0
    while latest is not None:
        day = latest // _DAY * _DAY
        _fill("daily_totals", _DAY, source, day)
        if days <= _RECENT_DAYS:
            _fill("recent_totals", _QUARTER, source, day)
        days += 1
        latest = connection.scalar(latest_before, {"day": day})


def _fill(table: str, step: int, source: str, day: int) -> None:
    start = f"at / {step} * {step}"
    statement = f"""
        INSERT INTO {table} (at, source, team, tier, held, borrowed, measured, used)
        SELECT {start}, :source, team, tier, sum(held), sum(borrowed), sum(measured), sum(used)
        FROM usage WHERE at >= :since AND at < :until GROUP BY {start}, team, tier"""
    op.get_bind().execute(text(statement), {"source": source, "since": day, "until": day + _DAY})
