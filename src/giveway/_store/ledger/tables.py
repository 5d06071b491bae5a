"""These are the ledger's tables. A change needs a migration, and a test checks that it has one.

`runs` and `decisions` hold the structs of `rows`, and `facts` holds keys with their values.
`usage` has GPU-seconds for each quarter of an hour. A run's `counted_until` says how much of it is
in there, so no second is counted twice, whoever writes and however often. A run also has the
sums of what it added, since a row for each job and quarter would make `usage` many times as large.
"""

from sqlalchemy import JSON, BigInteger, Column, Double, Integer, MetaData, Table, Text

QUARTER = 900
"""The seconds that one row of `usage` covers."""

USAGE_AMOUNTS = ("held", "borrowed", "measured", "used", "redone")
"""The columns of `usage` that hold GPU-seconds."""

RUN_AMOUNTS = ("borrowed", "measured", "used")
"""The columns of `runs` that hold such sums, in seconds. They are null in runs of version 0.1.0."""

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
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
    Column("sweep", Text),
    Column("name", Text),
    Column("counted_from", Double),  # Null means from its start.
    Column("borrowed", Double),
    Column("measured", Double),
    Column("used", Double),
)

usage = Table(
    "usage",
    metadata,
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

decisions = Table(
    "decisions",
    metadata,
    Column("key", Text, primary_key=True),
    Column("source", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("job", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("reason", Text, nullable=False),
)

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
