"""These are the job store's tables. A change needs a migration, and a test checks that it has one.

`records` says what the columns hold.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False, index=True),
    Column("token", Text, unique=True),
    Column("name", Text),
    Column("uid", BigInteger),
    Column("spec", JSON, nullable=False),
    Column("launch", JSON, nullable=False),
    Column("environment", JSON),
    Column("state", Text, nullable=False, index=True),
    Column("reason", JSON),
    Column("attempts", Integer, nullable=False),
    Column("preemptions", Integer, nullable=False),
    Column("saving", JSON, nullable=False),
    Column("waiting_since", Double, nullable=False),
    Column("ended_at", Double, index=True),
    Column("exit_code", Integer),
    Column("retries", Integer, nullable=False),
    Column("time_outs", Integer, nullable=False),
    Column("task", Integer),
    Column("gate", JSON(none_as_null=True)),
    Column("sweep", JSON(none_as_null=True)),
    Column("time_saved", Double, nullable=False, server_default="0"),
)

runs = Table(
    "runs",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("placement", JSON, nullable=False),
    Column("devices", JSON, nullable=False),
    Column("protected", Boolean, nullable=False),
    Column("overdue", Boolean, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("stopping", JSON),
    Column("ended_at", Double),
    Column("exit_code", Integer),
    Column("interrupted", Boolean),
    Column("peak_memory", BigInteger),
    Column("lost", Double),
)

decisions = Table(
    "decisions",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("job_id", Text, ForeignKey("jobs.id"), nullable=False, index=True),
    Column("action", Text, nullable=False),
    Column("reason", JSON, nullable=False),
)

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
