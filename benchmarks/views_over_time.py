"""What the views over time cost with a large ledger. Run: python -m benchmarks.views_over_time

The ledger is of 8,000 GPUs, with 500 users in 100 teams at work in every quarter of an hour, and
7,200 runs a day. It is made as an older version left it, so the migration that sums it up is timed
too. The CPU time is this process's alone, so with PostgreSQL go by the whole time.
"""

import argparse
import asyncio
import contextlib
import resource
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from giveway._policy.load import parse_policy
from giveway._store.ledger.connection import MIGRATIONS, Ledger
from giveway._store.ledger.rows import Batch, FleetSpan
from giveway._store.ledger.writing import write
from giveway._web.over_time.frame import SPANS, WEEK, Present
from giveway._web.over_time.teams import teams_over_time
from giveway._web.over_time.timeline import read_past
from giveway._web.over_time.use import build_use
from tests.web.test_over_time import month_costs

END = 1_798_761_600  # This ends a month of 31 days.
FILL = """
    WITH RECURSIVE
        quarters(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM quarters WHERE n < :quarters),
        users(u) AS (SELECT 1 UNION ALL SELECT u + 1 FROM users WHERE u < 500)
    INSERT INTO usage SELECT :end - n * 900, 'team-' || (u % 100), 'user-' || u,
        CASE WHEN u > 250 THEN 'standard' ELSE 'experiment' END, 'H100', 12000, 3000, 12000, 8000, 0
    FROM quarters, users"""
# One run in ten is preempted, and one in a hundred reclaimed.
FILL_RUNS = """
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :runs)
    INSERT INTO runs (key, source, job, kin, team, "user", tier, gpus, node, attempt, checkpoint,
        submitted_at, waited, started_at, counted_until, ended_at, ending, reason, redone, idle)
    SELECT 'run-' || n, 'here', 'job-' || n, 'kin-' || n, 'team-' || (n % 100),
        'user-' || (n % 500 + 1), 'standard', '{"H100": 8000}', 'node', 1, 'never',
        at - 12060, 60, at - 12000, at, at,
        CASE WHEN n % 100 = 1 THEN 'reclaimed' WHEN n % 10 = 0 THEN 'preempted' ELSE 'exited' END,
        '', 0, 9000
    FROM (SELECT n, :end - (:runs - n) * 12 AS at FROM numbers) AS ends"""


def timed(name, work, *arguments):
    began, cpu_began = time.monotonic(), time.process_time()
    work(*arguments)
    whole, cpu = time.monotonic() - began, time.process_time() - cpu_began
    print(f"{name:24} {1000 * whole:8,.0f} ms {1000 * cpu:8,.0f} ms of CPU", flush=True)


def measure(ledger, days):
    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "ledger0003")
        connection.execute(sa.text(FILL), {"quarters": days * 96, "end": END})
        connection.execute(sa.text(FILL_RUNS), {"runs": days * 7200, "end": END})
        connection.execute(sa.text("INSERT INTO facts VALUES ('began here', '0')"))
    print(f"{days} days, {days * 96 * 500:,} rows of usage")
    fleet = FleetSpan(END - days * 86400, END, 8_000_000)
    timed("migration", write, ledger, Batch("here", 0, fleet=fleet))
    present = Present("here", END - 1, 8000, 730)
    policy = parse_policy("")
    for span in SPANS:
        timed(f"use, {span}", build_use, ledger, present, span)
        timed(f"teams, {span}", teams_over_time, ledger, present, span, policy)
    timed("timeline, week", read_past, ledger, present, WEEK)
    costs = month_costs(ledger, END - 1)
    for name in ("month's costs, at first", "month's costs, again"):
        timed(name, asyncio.run, costs.report())
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=91)
    parser.add_argument("--database", help="the URL of an empty PostgreSQL database")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = options.database or str(Path(folder, "ledger.db"))
        with contextlib.closing(Ledger(address)) as ledger:
            measure(ledger, options.days)
        if not options.database:
            print(f"the file has {Path(address).stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
