"""Sweeps and their tasks, gates, retries, and what each run used and lost."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # A sweep's tasks share its serial, and SQLite can drop a constraint only with its table.
    # Until the rows are back, runs and decisions refer to jobs that are not there.
    op.execute("PRAGMA defer_foreign_keys=ON")
    op.execute("CREATE TABLE old_jobs AS SELECT * FROM jobs")
    op.drop_table("jobs")
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("serial", sa.BigInteger, nullable=False, index=True),
        sa.Column("token", sa.Text, unique=True),
        sa.Column("name", sa.Text),
        sa.Column("uid", sa.BigInteger),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("launch", sa.JSON, nullable=False),
        sa.Column("environment", sa.JSON),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("reason", sa.JSON),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("preemptions", sa.Integer, nullable=False),
        sa.Column("saving", sa.JSON, nullable=False),
        sa.Column("waiting_since", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, index=True),
        sa.Column("exit_code", sa.Integer),
        sa.Column("retries", sa.Integer, nullable=False),
        sa.Column("time_outs", sa.Integer, nullable=False),
        sa.Column("task", sa.Integer),
        sa.Column("gate", sa.JSON(none_as_null=True)),
        sa.Column("sweep", sa.JSON(none_as_null=True)),
    )
    op.execute("INSERT INTO jobs SELECT *, 0, 0, NULL, NULL, NULL FROM old_jobs")
    op.drop_table("old_jobs")
    op.add_column("runs", sa.Column("peak_memory", sa.BigInteger))
    op.add_column("runs", sa.Column("lost", sa.Double))
