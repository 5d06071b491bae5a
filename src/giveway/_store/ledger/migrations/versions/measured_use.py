"""How busy each run's GPUs were over time, and what else a replay needs to judge idleness.

It only adds, and a run's new columns may be null, so a server of an older version can write on.
"""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "ledger0004"
down_revision = "ledger0003"


def upgrade() -> None:
    op.add_column("runs", Column("serving", Boolean))
    op.add_column("runs", Column("gpu_memory", BigInteger))
    op.create_table(
        "stretches",
        Column("run", Text, primary_key=True),
        Column("since", Double, primary_key=True),
        Column("until", Double, nullable=False, index=True),
        Column("peak", Double, nullable=False),
    )
