"""How much of a job's work is kept in its checkpoints, which its deadline goes by."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("time_saved", sa.Double, nullable=False, server_default="0"))
