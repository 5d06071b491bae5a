"""Shadow mode's verdicts, and the spans of time for which it watched. It only adds tables."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Text

revision = "ledger0007"
down_revision = "ledger0006"


def upgrade() -> None:
    op.create_table(
        "shadow_watches",
        Column("key", Text, primary_key=True),
        Column("source", Text, nullable=False),
        Column("server", Text, nullable=False),
        Column("title", Text, nullable=False),
        Column("judges_order", Boolean, nullable=False),
        Column("measures_use", Boolean, nullable=False),
        Column("since", Double, nullable=False),
        Column("until", Double, nullable=False, index=True),
    )
    op.create_table(
        "shadow_verdicts",
        Column("key", Text, primary_key=True),
        Column("source", Text, nullable=False),
        Column("server", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("subject", Text, nullable=False, index=True),
        Column("job", Text, nullable=False),
        Column("team", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("tier", Text, nullable=False),
        Column("gpus", JSON, nullable=False),
        Column("reason", Text, nullable=False),
        Column("cause", Text, nullable=False),
        Column("checkpoint", Text, nullable=False),
        Column("lost", Double, nullable=False),
        Column("since", Double, nullable=False),
        Column("until", Double, nullable=False, index=True),
    )
