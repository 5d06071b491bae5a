"""Indexes by job, and the sweep that a pod's label names, for the dashboard's jobs."""

import sqlalchemy as sa
from alembic import op

revision = "ledger0005"
down_revision = "ledger0004"


def upgrade() -> None:
    op.add_column("runs", sa.Column("sweep_label", sa.Text))
    op.create_index("ix_runs_job", "runs", ["job"])
    op.create_index("ix_decisions_job", "decisions", ["job"])
