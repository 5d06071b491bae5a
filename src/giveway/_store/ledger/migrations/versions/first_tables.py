"""Runs, usage, decisions and facts."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, Text

revision = "ledger0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("key", Text, primary_key=True),
        Column("source", Text, nullable=False),
        Column("job", Text, nullable=False),
        Column("kin", Text, nullable=False, index=True),
        Column("team", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("tier", Text, nullable=False),
        Column("gpus", JSON, nullable=False),
        Column("node", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("checkpoint", Text, nullable=False),
        Column("submitted_at", Double, nullable=False),
        Column("waited", Double),
        Column("started_at", Double, nullable=False, index=True),
        Column("counted_until", Double, nullable=False),
        Column("ended_at", Double, index=True),
        Column("ending", Text),
        Column("reason", Text),
        Column("redone", Double, nullable=False),
        Column("idle", Double, nullable=False),
    )
    op.create_table(
        "usage",
        Column("at", BigInteger, primary_key=True, autoincrement=False),
        Column("team", Text, primary_key=True),
        Column("user", Text, primary_key=True),
        Column("tier", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("held", Double, nullable=False),
        Column("borrowed", Double, nullable=False),
        Column("measured", Double, nullable=False),
        Column("used", Double, nullable=False),
        Column("redone", Double, nullable=False),
    )
    op.create_table(
        "decisions",
        Column("key", Text, primary_key=True),
        Column("source", Text, nullable=False),
        Column("at", Double, nullable=False, index=True),
        Column("job", Text, nullable=False),
        Column("team", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("reason", Text, nullable=False),
    )
    op.create_table(
        "facts",
        Column("name", Text, primary_key=True),
        Column("value", JSON, nullable=False),
    )
