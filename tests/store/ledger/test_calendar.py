"""The ledger's account of deadlines, promotions, reservations and waits, in both databases."""

import asyncio
import contextlib
import csv
import io
import random
import threading

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

from giveway._engine import Engine
from giveway._model.calendar import BookingView, Period
from giveway._model.checkpoints import CheckpointStats
from giveway._model.job import Checkpointing
from giveway._model.reasons import Cleared
from giveway._policy.prices import Prices
from giveway._policy.schema import Policy
from giveway._service.clock import Clock
from giveway._service.metering import ledger_writer
from giveway._service.metering.meter import ending_of
from giveway._service.metering.usage_report import usage_report
from giveway._store.ledger import pruning, reading, tables
from giveway._store.ledger.connection import MIGRATIONS, Ledger
from giveway._store.ledger.rows import Batch, DeadlineRow, UsageInterval, Wait
from giveway._store.ledger.writing import write
from giveway.whatif._inputs import read_history
from tests.store.ledger import test_ledger
from tests.store.ledger.past_waits import write_past_waits
from tests.store.ledger.test_ledger import DONE, HOUR, T0, flush, meter_from, run, total
from tests.support import giveway

address = test_ledger.address
ledger = test_ledger.ledger


def at(hour):
    return T0 + hour * HOUR


def lines(ledger, by, *keys, since=0, until=1000):
    prices = Prices({"H100": 4}, "$")
    report = usage_report(ledger, at(since), at(until), at(1000), by.split(","), prices)
    return sorted(tuple(line[key] for key in (*by.split(","), *keys)) for line in report["lines"])


def booking(since=1, until=3, unused=4, lent=0, team="class"):
    amounts = {"gpus": 4, "unused": unused, "lent": lent}
    return BookingView(
        period=Period("lab", at(since), at(until), team),
        devices={},
        missing=0,
        leaving=(),
        in_the_way=(),
        losing_work=(),
        **{name: {"H100": gpus * 1000} for name, gpus in amounts.items()},
    )


def deadline(job, hour, **fields):
    facts = {"team": "a", "user": "u", "tier": "standard", "submitted_at": T0}
    return DeadlineRow(key=job, job=job, at=at(hour), **facts, **fields)


def fill(ledger):
    """A class leaves 7 of its 8 reserved GPU-hours unused, and another team borrows 2 of those."""
    meter = meter_from()
    meter.reserved.look_at([booking(), booking(team=None)], at(0.9))
    meter.reserved.look_at([booking()], at(1.1))
    meter.began(run("student", hour=2, team="class"))
    meter.began(run("borrower", hour=2, gpus=2))
    meter.reserved.look_at([booking(unused=3, lent=2)], at(2))
    meter.ended("student", at(3), DONE)
    meter.ended("borrower", at(3), DONE)
    meter.reserved.look_at([booking(25, 27)], at(3.3))
    meter.deadline_settled(deadline("borrower", 3, met=1))
    meter.deadline_settled(deadline("never-ran", 5, missed=2))
    flush(ledger, meter, 6)


def test_unused_reserved_hours_are_charged_to_the_team_in_every_grouping(ledger):
    fill(ledger)
    keys = ("held_hours", "unused_reserved_hours", "lent_hours", "cost", "charge")

    assert lines(ledger, "team", *keys) == [("a", 2, 0, 0, 8, 8), ("class", 1, 7, 2, 4, 32)]
    assert lines(ledger, "user", "charge") == [("(reserved)", 28), ("u", 12)]
    assert lines(ledger, "tier", "charge") == [("(reserved)", 28), ("standard", 12)]
    assert lines(ledger, "job", "charge", "deadlines_met", "deadlines_missed") == [
        ("borrower", 8, 1, 0),
        ("never-ran", 0, 0, 2),
        ("reserved:lab", 28, 0, 0),
        ("student", 4, 0, 0),
    ]
    assert total(ledger, until=1.5)["unused_reserved_hours"] == 2
    assert total(ledger, until=4)["deadlines_missed"] == 0
    assert reading.hours_held(ledger, T0)["class"] == {"H100": 1}, "A budget counts only these."


def test_the_table_says_what_is_charged_twice_and_csv_keeps_its_columns_in_place(tmp_path):
    with contextlib.closing(Ledger(str(tmp_path / "db"))) as ledger:
        fill(ledger)
    words = ["report", "--database", tmp_path / "db", "--since=2024-03-01", "--price=H100=4"]

    table = [" ".join(line.split()) for line in giveway(*words).stdout.splitlines()]
    rows = list(csv.DictReader(io.StringIO(giveway(*words, "--csv").stdout)))

    assert "all 3.00 unknown 2.00 0.00 0.00 0s 0s $12.00 $0.00 7.00 $40.00 1 of 3" in table
    assert "lab class H100 8.00 7.00 2.00 $28.00" in table
    assert "the total charge has $8.00 twice" in table[-1]
    assert list(rows[0])[16:21] == ["outside_hours", "currency", "since", "until", "deadlines_met"]
    assert [row["unused_reserved_cost"] for row in rows] == ["28.0", "0"]


def test_no_reserved_second_is_counted_twice_or_lost_whatever_fails(ledger):
    """Writes fail, or succeed unanswered, and a second leader watches beside the first."""
    chance = random.Random(1)
    leaders = [meter_from()]
    hour = 0.0
    while hour < 30:
        if len(leaders) == 1 and hour > 13:
            leaders.append(meter_from(hour))
        begins = 1.1 if hour < 11.2 else 11.2  # The second period follows straight on the first.
        calendar = [booking(begins, begins + 10.1, unused=3)] if hour < 21.3 else []
        for meter in leaders:
            meter.reserved.look_at(calendar, at(hour))
        for meter in leaders:
            batch = meter.take("here", at(hour), everything=True)
            fates = [(True, True), (True, False), (False, False)]
            is_written, is_answered = (
                chance.choice(fates) if 0 < hour < 12 or hour > 14 else fates[0]
            )
            if is_written:
                write(ledger, batch)
            if not is_answered:
                meter.put_back(batch)
        hour += chance.random()
    for meter in leaders:
        flush(ledger, meter, hour)

    found = total(ledger)
    assert (found["reserved_hours"], found["unused_reserved_hours"]) == pytest.approx((80.8, 60.6))


def test_an_outage_keeps_one_span_for_as_long_as_nothing_changes():
    meter = meter_from()
    for minute in range(600):
        meter.reserved.look_at([booking(1, 9)], T0 + 60 * minute)
        meter.put_back(meter.take("here", T0 + 60 * minute, everything=True))

    [span] = meter.take("here", at(10), everything=True).reserved

    assert (span.since, span.until) == (at(1), at(9))


def test_a_deadline_counts_once_by_its_latest_ending_and_a_miss_is_final(ledger):
    endings = [
        deadline("retried", 1),
        deadline("retried", 2, met=1),
        deadline("late", 1, met=1),
        deadline("late", 5, missed=3),
        deadline("late", 5, missed=1),
        deadline("cancelled", 1),
    ]
    meter = meter_from()
    for row in endings:
        meter.deadline_settled(row)
        meter.put_back(meter.take("here", at(6), everything=False))

    for batch in (Batch("here", T0, deadlines=[row]) for row in endings * 2):
        write(ledger, batch)

    expected = [("late", 0, 3), ("retried", 1, 0)]
    assert lines(ledger, "job", "deadlines_met", "deadlines_missed") == expected
    assert set(flush(ledger, meter, 6).deadlines) == {endings[1], endings[3], endings[5]}


def test_a_promotion_changes_the_tier_from_that_moment_even_in_an_outage(ledger):
    meter = meter_from()
    meter.began(run("job", tier="experiment"))
    flush(ledger, meter, 1)
    unwritten = meter.take("here", at(2), everything=True)
    meter.changed("job", at(2.1), "standard", HOUR, at(9))
    meter.put_back(unwritten)
    flush(ledger, meter, 4)
    after_a_restart = meter_from(5)
    after_a_restart.began(replace(run("job"), earlier_tier="experiment", tier_changed_at=T0))
    flush(ledger, after_a_restart, 6)

    expected = [("experiment", 2.1), ("standard", 3.9)]
    assert lines(ledger, "tier", "held_hours") == expected
    assert [line[1:] for line in lines(ledger, "job,tier", "held_hours")] == expected
    assert lines(ledger, "job", "held_hours", since=2, until=3) == [("job", 1)]


def test_a_replay_gets_limits_deadlines_and_a_stop_for_the_calendar(ledger, address):
    cleared = Cleared(Period("upgrade", at(1), at(2)))
    dated = {"time_limit": 2 * HOUR, "deadline": at(9), "escalate_to": "standard", "job": "7"}
    promoted = {"attempt": 2, "earlier_tier": "experiment", "tier_changed_at": at(2)}
    meter = meter_from()
    meter.began(replace(run("first", tier="experiment", kin="u"), **dated))
    ending = ending_of(cleared, T0, at(1), Checkpointing.parse("45m"), CheckpointStats())
    meter.ended("first", at(1), ending)
    meter.began(replace(run("second", hour=2, kin="u"), **dated, **promoted))
    meter.ended("second", at(3), DONE)
    flush(ledger, meter, 3)

    [job] = read_history(address).records

    assert (job.duration, job.redone, job.preemptions) == (1.75 * HOUR, HOUR / 4, 0)
    assert (job.time_limit, job.deadline - job.submit) == (2 * HOUR, 9 * HOUR)
    assert (job.metadata.tier, job.escalate_to) == ("experiment", "standard")
    assert (total(ledger)["redone_hours"], total(ledger)["preemptions"]) == (0.25, 0)


def test_recent_waits_are_bounded_and_come_from_an_index(ledger, monkeypatch):
    runs = [
        run("too-old", hour=-800, waited=99),
        run("at-once", hour=1, waited=0.5),
        run("alone", hour=2, waited=60),
        *(replace(run(f"rank{n}", hour=3, gpus=8, waited=30 + n), job="gang") for n in range(2)),
    ]
    write(ledger, Batch("here", T0, [UsageInterval(each, T0, T0) for each in runs]))
    write(ledger, Batch("there", T0, [UsageInterval(run("other", waited=5), T0, T0)]))
    gang, alone = Wait("a", "standard", 16_000, 30), Wait("a", "standard", 1000, 60)

    assert reading.recent_waits(ledger, "here", at(4)) == [gang, alone]
    monkeypatch.setattr(reading, "MOST_RECENT_WAITS", 2)
    assert reading.recent_waits(ledger, "here", at(4)) == [gang]

    with ledger.reading() as connection:
        query = reading.recent_waits_query("here", at(4))
        text = query.compile(connection, compile_kwargs={"literal_binds": True})
        if ledger.is_shared:
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        explain = "EXPLAIN" if ledger.is_shared else "EXPLAIN QUERY PLAN"
        plan = str(connection.exec_driver_sql(f"{explain} {text}").all())
    assert "ix_runs_that_waited" in plan
    assert not any(sorting in plan for sorting in ("Sort", "TEMP B-TREE"))


def test_deadlines_and_reserved_hours_are_kept_as_long_as_runs(ledger):
    meter = meter_from()
    for day in (0, 10):
        meter.deadline_settled(deadline(str(day), 24 * day, met=1))
        for hour in (0, 2):
            meter.reserved.look_at([booking(24 * day + 1, 24 * day + 3)], at(24 * day + hour))
    flush(ledger, meter, 300)
    assert (total(ledger)["deadlines_met"], total(ledger)["reserved_hours"]) == (2, 16)

    pruning.prune(ledger, days=0, days_of_decisions=0)

    assert total(ledger, until=100)["deadlines_met"] == 0
    assert total(ledger, until=100)["reserved_hours"] == 0


def test_a_report_migrates_an_older_ledger_and_a_server_of_that_version_can_write_on(ledger):
    def write_as_before(connection, key):
        row = {each.name: getattr(run(key, waited=60), each.name, 0) for each in older.columns}
        row |= {"source": "here", "counted_until": at(1), "ended_at": at(1), "ending": "exited"}
        connection.execute(older.insert().values(row | {"reason": ""}))

    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "ledger0001")
        older = sa.Table("runs", sa.MetaData(), autoload_with=connection)
        write_as_before(connection, "before")

    assert lines(ledger, "job", "held_hours", "deadlines_met") == [("before", 1, 0)]
    with ledger._connected(create=False) as engine, engine.begin() as connection:
        write_as_before(connection, "after")
        assert set(connection.scalars(sa.select(tables.runs.c.deadline))) == {None}

    assert lines(ledger, "job", "held_hours") == [("after", 1), ("before", 1)]
    assert len(reading.recent_waits(ledger, "here", at(2))) == 2


def test_a_ledger_that_hangs_or_fails_delays_no_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_writer, "_READ_WAITS_EVERY", 0)
    ledger = Ledger(str(tmp_path / "db"))
    writer = ledger_writer.LedgerWriter(ledger, "here", Engine(Policy()), Clock(), print, print)
    is_free = threading.Event()

    async def ask_all_along():
        assert await writer.recent_waits() == [], "There is no ledger yet."
        write_past_waits(ledger, "here", team="a")
        while not await writer.recent_waits():
            pass
        hanging = asyncio.create_task(writer.ask(lambda _: is_free.wait()))
        await asyncio.sleep(0)
        last_known = await writer.recent_waits()
        is_free.set()
        await hanging
        return last_known

    with contextlib.closing(writer):
        assert len(asyncio.run(ask_all_along())) == 30
