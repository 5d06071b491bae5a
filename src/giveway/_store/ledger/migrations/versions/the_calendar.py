"""Time limits, deadlines, changes of tier, reserved GPUs, and an index of the runs that waited.

It only adds, and a run's new columns may be null, so a server of an older version can write on.
"""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text, text

revision = "ledger0003"
down_revision = "ledger0002"


def upgrade() -> None:
    for name in ("time_limit", "deadline", "tier_changed_at"):
        op.add_column("runs", Column(name, Double))
    for name in ("escalate_to", "earlier_tier"):
        op.add_column("runs", Column(name, Text))
    had_to_wait = text("waited >= 2")
    op.create_index(
        "ix_runs_that_waited",
        "runs",
        ["source", "started_at"],
        sqlite_where=had_to_wait,
        postgresql_where=had_to_wait,
    )
    op.create_table(
        "deadlines",
        Column("key", Text, primary_key=True),
        Column("source", Text, nullable=False),
        Column("at", Double, nullable=False, index=True),
        Column("job", Text, nullable=False),
        Column("sweep", Text),
        Column("name", Text),
        Column("team", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("tier", Text, nullable=False),
        Column("submitted_at", Double, nullable=False),
        Column("met", Integer, nullable=False),
        Column("missed", Integer, nullable=False),
    )
    op.create_table(
        "reserved",
        Column("at", BigInteger, primary_key=True, autoincrement=False),
        Column("source", Text, primary_key=True),
        Column("reservation", Text, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("counted_until", Double, nullable=False),
        Column("reserved", Double, nullable=False),
        Column("unused", Double, nullable=False),
        Column("lent", Double, nullable=False),
    )
