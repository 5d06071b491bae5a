"""These are the ledger's tables. A change needs a migration, and a test checks that it has one.

`runs` and `decisions` hold the structs of `rows`, and `facts` holds keys with their values.
`usage` has GPU-seconds for each quarter of an hour. A run's `counted_until` says how much of it is
in there, so no second is counted twice, whoever writes and however often. A run also has the
sums of what it added, since a row for each job and quarter would make `usage` many times as large.

`deadlines` has how each deadline turned out, which a job needs no run for. `reserved` has the
GPU-seconds of teams' reservations for each quarter, and each of its rows has a `counted_until`.
`periods` has each period of a reservation or of maintenance that has begun, for the timeline.

`stretches` has how busy each run's GPUs were, with a row for each change of level. Two servers may
have measured the same time, so a run's rows can overlap.

`recent_totals` and `daily_totals` have what `usage` has, by source, team and tier alone, so that a
chart of months reads few rows. `fleet` has a source's size in each quarter: the GPU-seconds that it
had in the `seconds` for which a scheduler looked. `guarantees` gets a row when those of a source
change, which is seldom, and is never pruned.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

from giveway._store.ledger.rows import SHORTEST_WAIT

QUARTER = 900
"""The seconds that one row of `usage` covers."""

DAY = 86400
"""The seconds that one row of `daily_totals` covers, from midnight in UTC."""

RECENT_DAYS = 8
"""The days for which `recent_totals` is kept. Its rows cover a quarter."""

TOTAL_AMOUNTS = ("held", "borrowed", "measured", "used")
"""The columns of those two tables that hold GPU-seconds. `usage` begins with the same."""

USAGE_AMOUNTS = ("held", "borrowed", "measured", "used", "redone")
"""The columns of `usage` that hold GPU-seconds."""

RUN_AMOUNTS = ("borrowed", "measured", "used")
"""The columns of `runs` that hold such sums, in seconds. They are null in runs of version 0.1.0."""

RESERVED_AMOUNTS = ("reserved", "unused", "lent")
"""The columns of `reserved` that hold GPU-seconds. Each is a part of the one before."""

HAD_TO_WAIT = text(f"waited >= {SHORTEST_WAIT}")
"""A query must have these very words, for the index of the runs that had to wait to serve it."""

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("key", Text, primary_key=True),
    Column("source", Text, nullable=False),
    Column("job", Text, nullable=False, index=True),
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
    Column("time_limit", Double),
    Column("deadline", Double),
    Column("escalate_to", Text),
    Column("earlier_tier", Text),
    Column("tier_changed_at", Double),
    Column("serving", Boolean),
    Column("gpu_memory", BigInteger),
    Column("sweep_label", Text),
    Column("cards", JSON(none_as_null=True)),
    Column("shadow_tier", Text),
    Index(
        "ix_runs_that_waited",
        "source",
        "started_at",
        sqlite_where=HAD_TO_WAIT,
        postgresql_where=HAD_TO_WAIT,
    ),
)

stretches = Table(
    "stretches",
    metadata,
    Column("run", Text, primary_key=True),
    Column("since", Double, primary_key=True),
    Column("until", Double, nullable=False, index=True),
    Column("peak", Double, nullable=False),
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

recent_totals, daily_totals = (
    Table(
        name,
        metadata,
        Column("at", BigInteger, primary_key=True, autoincrement=False),
        Column("source", Text, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("tier", Text, primary_key=True),
        *(Column(amount, Double, nullable=False) for amount in TOTAL_AMOUNTS),
    )
    for name in ("recent_totals", "daily_totals")
)

fleet = Table(
    "fleet",
    metadata,
    Column("at", BigInteger, primary_key=True, autoincrement=False),
    Column("source", Text, primary_key=True),
    Column("seconds", Double, nullable=False),
    Column("gpu_seconds", Double, nullable=False),
)

guarantees = Table(
    "guarantees",
    metadata,
    Column("source", Text, primary_key=True),
    Column("at", Double, primary_key=True),
    Column("teams", JSON, nullable=False),
)

decisions = Table(
    "decisions",
    metadata,
    Column("key", Text, primary_key=True),
    Column("source", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("job", Text, nullable=False, index=True),
    Column("team", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("reason", Text, nullable=False),
)

deadlines = Table(
    "deadlines",
    metadata,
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

reserved = Table(
    "reserved",
    metadata,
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

periods = Table(
    "periods",
    metadata,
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

facts = Table(
    "facts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)

# Shadow mode's verdicts have tables of their own, so that no query of real savings can meet them.

shadow_watches = Table(
    "shadow_watches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("source", Text, nullable=False),
    Column("server", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("judges_order", Boolean, nullable=False),
    Column("measures_use", Boolean, nullable=False),
    Column("since", Double, nullable=False),
    Column("until", Double, nullable=False, index=True),
)

shadow_verdicts = Table(
    "shadow_verdicts",
    metadata,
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
