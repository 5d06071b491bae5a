"""What the views over time cost with a large ledger. Run: python -m benchmarks.views_over_time

The ledger is of 8,000 GPUs, with 500 users in 100 teams at work in every quarter of an hour. It
is made as an older version left it, so the migration that sums it up is timed too.
"""

import argparse
import asyncio
import contextlib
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


def timed(name, work, *arguments):
    began = time.monotonic()
    work(*arguments)
    print(f"{name:24} {1000 * (time.monotonic() - began):8,.0f} ms", flush=True)


def measure(ledger, days):
    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "ledger0003")
        connection.execute(sa.text(FILL), {"quarters": days * 96, "end": END})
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=91)
    parser.add_argument("--database", help="the URL of an empty PostgreSQL database")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        address = options.database or str(Path(folder, "ledger.db"))
        with contextlib.closing(Ledger(address)) as ledger:
            measure(ledger, options.days)


if __name__ == "__main__":
    main()
