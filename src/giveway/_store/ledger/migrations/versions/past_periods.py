"""The periods of reservations and maintenance, for the timeline's past. It only adds a table."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Text

revision = "ledger0009"
down_revision = "ledger0008"


def upgrade() -> None:
    op.create_table(
        "periods",
        Column("source", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("date", BigInteger, primary_key=True, autoincrement=False),
        Column("team", Text),
        Column("reason", Text, nullable=False),
        Column("gpus", JSON, nullable=False),
        Column("devices", JSON, nullable=False),
        Column("since", Double, nullable=False),
        Column("until", Double, nullable=False, index=True),
    )
