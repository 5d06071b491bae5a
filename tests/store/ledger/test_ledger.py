"""The meter and the ledger together, on SQLite and on PostgreSQL."""

import contextlib
import csv
import io
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from msgspec.structs import asdict, replace

from giveway import whatif
from giveway._model.checkpoints import CheckpointStats, NoticeOutcome
from giveway._model.job import Checkpointing
from giveway._model.reasons import Exited, Preempted, PreemptionReason, Reclaimed, RunLost
from giveway._service.metering.meter import Meter, ending_of
from giveway._service.metering.usage_report import usage_report
from giveway._store.ledger import pruning, tables
from giveway._store.ledger.connection import MIGRATIONS, Ledger
from giveway._store.ledger.rows import EXTERNAL_TIER, Batch, DecisionRow, Ending, Run, UsageInterval
from giveway._store.ledger.writing import write
from giveway.whatif._inputs import read_history
from tests.support import assert_refused, free_port, giveway

HOUR = 3600
T0 = datetime(2024, 3, 1, tzinfo=UTC).timestamp()
DONE = Ending("exited", "")
PREEMPTED = Preempted("other", PreemptionReason.TIER)
FIRST_LEDGER = Path(__file__).parents[2] / "released/0.1.0/state/ledger.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def ledger(address):
    with contextlib.closing(Ledger(address)) as ledger:
        yield ledger


def run(key, hour=0, gpus=1, team="a", user="u", tier="standard", model="H100", waited=0, kin=None):
    return Run(
        key=key,
        job=key,
        kin=kin or key,
        team=team,
        user=user,
        tier=tier,
        gpus={model: round(gpus * 1000)},
        node="n",
        attempt=1,
        checkpoint="never",
        submitted_at=T0,
        waited=waited,
        started_at=T0 + hour * HOUR,
    )


def meter_from(hour=0):
    return Meter(T0 + hour * HOUR, lambda job: float(job.startswith("borrower")))


def flush(ledger, meter, hour, is_complete=False):
    batch = meter.take("here", T0 + hour * HOUR, everything=True)
    batch.is_complete = is_complete
    write(ledger, batch)
    return batch


def total(ledger, since=0, until=1000):
    return usage_report(ledger, T0 + since * HOUR, T0 + until * HOUR, T0 + 1000 * HOUR, ["team"])[
        "total"
    ]


def test_a_name_that_a_database_would_refuse_stops_nothing(ledger):
    meter = meter_from()
    meter.began(run("odd", user="a\0b\udc80"))
    meter.decided(DecisionRow(T0, "odd", "a", "start", "admitted", "by a\0b"))

    flush(ledger, meter, 1)

    [line] = usage_report(ledger, T0, T0 + HOUR, T0 + HOUR, ["user"])["lines"]
    assert (line["user"], line["held_hours"]) == ("a?b?", 1)


def test_migrations_build_exactly_the_declared_tables(ledger):
    with ledger.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "ledger_version"})
        assert compare_metadata(context, tables.metadata) == []


def test_a_migration_alone_may_take_long(postgres, monkeypatch):
    timeouts = []

    def note_timeout(connection, *_):
        timeouts.append(connection.scalar(sa.text("SHOW statement_timeout")))

    monkeypatch.setattr("giveway._store.ledger.connection.migrate", note_timeout)
    with contextlib.closing(Ledger(postgres.new_database())) as new, new.writing() as connection:
        note_timeout(connection)

    assert timeouts == ["0", "2min"]


def test_pruning_leaves_out_no_table_that_grows(tmp_path, monkeypatch):
    pruned = set()

    def keep_all(connection, time_column, days):
        pruned.add(time_column.table.name)
        return 0

    monkeypatch.setattr(pruning, "retention_cutoff", keep_all)
    with contextlib.closing(Ledger(str(tmp_path / "ledger.db"))) as new:
        pruning.prune(new, days=1, days_of_decisions=1)

    assert tables.metadata.tables.keys() - pruned == {"facts", "guarantees"}


def test_the_first_releases_ledger_keeps_every_row(ledger, tmp_path):
    released = sa.create_engine(f"sqlite:///{shutil.copy(FIRST_LEDGER, tmp_path / 'first.db')}")
    schema = sa.MetaData()
    with released.connect() as connection:
        version = connection.scalar(sa.text("SELECT * FROM ledger_version"))
        schema.reflect(connection, only=lambda name, _: name != "ledger_version")
        rows = {table: connection.execute(table.select()).all() for table in schema.sorted_tables}
    released.dispose()
    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, version)
        for table, old in rows.items():
            for row in old:
                connection.execute(table.insert().values(row._asdict()))

    with ledger.writing() as connection:
        for table, old in rows.items():
            kept = connection.execute(table.select()).all()
            assert sorted(map(str, kept)) == sorted(map(str, old)), table.name
        held, *totals = (
            connection.scalar(sa.select(sa.func.sum(table.c.held)))
            for table in (tables.usage, tables.recent_totals, tables.daily_totals)
        )
    assert held > 0
    assert totals == pytest.approx([held, held])


def fill(ledger):
    meter = meter_from()
    meter.began(run("own", gpus=4, waited=60))
    meter.began(run("borrower", hour=1, gpus=0.5, tier="experiment", model="L4", waited=180))
    meter.began(run("other", team="=1+1", user="<b>", gpus=2))
    meter.measured("own", T0, T0 + 2 * HOUR, 25)
    flush(ledger, meter, 2)
    meter.ended("borrower", T0 + 3 * HOUR, Ending("preempted", "", redone=HOUR))
    meter.ended("other", T0 + 3 * HOUR, Ending("reclaimed", "", idle=2 * HOUR))
    meter.ended("own", T0 + 10 * HOUR, DONE)
    flush(ledger, meter, 10)


def test_a_report_adds_up_by_any_grouping_and_period(ledger, address):
    fill(ledger)

    def report(*words):
        done = giveway("report", "--database", address, "--price=H100=4", "--json", *words)
        return json.loads(done.stdout)

    whole = report("--since=2024-03", "--until=2024-04", "--by=team,tier")
    assert [(each["team"], each["tier"], each["cost"]) for each in whole["lines"]] == [
        ("a", "standard", 160),
        ("=1+1", "standard", 24),
        ("a", "experiment", 2.5),
    ]
    assert whole["assumed_for"] == ["L4"]
    assert whole["total"] == {
        "held_hours": 47,
        "measured_hours": 8,
        "used_hours": 2,
        "borrowed_hours": 1,
        "redone_hours": 0.5,
        "reclaimed_hours": 4,
        "runs": 3,
        "preemptions": 1,
        "reclaims": 1,
        "mean_wait": 80,
        "longest_wait": 180,
        "cost": 186.5,
        "unused_cost": 24,
        "saving": 16,
        "price_assumed": True,
        "outside_hours": 0,
        "deadlines_met": 0,
        "deadlines_missed": 0,
        "reserved_hours": 0,
        "unused_reserved_hours": 0,
        "lent_hours": 0,
        "unused_reserved_cost": 0,
        "lent_cost": 0,
        "charge": 186.5,
    }
    part = report("--since=2024-03-01T05:30+01:00", "--until=2024-03-01T06:00", "--by=user")[
        "total"
    ]
    assert (part["held_hours"], part["reclaimed_hours"], part["used_hours"]) == (6, 1, None)


def test_the_table_states_what_is_assumed_and_csv_runs_no_formula(tmp_path):
    with contextlib.closing(Ledger(str(tmp_path / "db"))) as ledger:
        fill(ledger)
    words = ["report", "--database", tmp_path / "db", "--since=2024-03-01", "--by=team,user"]

    table = giveway(*words).stdout
    rows = csv.DictReader(io.StringIO(giveway(*words, "--csv").stdout))

    assert [(row["team"], row["held_hours"]) for row in rows] == [("a", "41.0"), ("'=1+1", "6.0")]
    for said in ("unknown", "$2.50 a GPU-hour is assumed", "a day at most", "measured in 17%"):
        assert said in table
    assert "at least 2.00" in table, "4 GPUs were a quarter busy in the 2 hours that were measured"
    assert json.loads(giveway(*words, "--json").stdout)["doubts"][0]["figures"] == ["use"]


def by_job(ledger, since=0, until=1000, by=("job",)):
    return usage_report(ledger, T0 + since * HOUR, T0 + until * HOUR, T0 + 1000 * HOUR, by)


def test_jobs_add_up_to_the_total_and_a_period_takes_its_part_of_each(ledger):
    fill(ledger)

    whole = by_job(ledger, by=["user", "job"])
    part = by_job(ledger, since=1, until=2)

    assert [(each["user"], each["job"], each["held_hours"]) for each in whole["lines"]] == [
        ("u", "own", 40),
        ("<b>", "other", 6),
        ("u", "borrower", 1),
    ]
    assert whole["total"] == total(ledger)
    for key in whole["total"].keys() - {"mean_wait", "longest_wait", "price_assumed"}:
        assert sum(line[key] or 0 for line in whole["lines"]) == whole["total"][key], key
    assert [
        (each["held_hours"], each["borrowed_hours"], each["redone_hours"], each["runs"])
        for each in part["lines"]
    ] == [(4, 0, 0, 0), (2, 0, 0, 0), (0.5, 0.5, 0, 1)]
    assert by_job(ledger, since=10)["lines"] == []


def an_hour_of(key, **fields):
    return UsageInterval(replace(run(key), **fields), T0, T0 + HOUR, ending=DONE)


def test_a_sweep_is_one_line_and_jobs_that_only_share_an_id_are_not(ledger, address):
    tasks = [an_hour_of(f"7.{n}", sweep="7", name="=lr") for n in range(1, 41)]
    write(ledger, Batch("machine a", T0, [*tasks, an_hour_of("ns/pod.1")]))
    again = an_hour_of("again", job="7", submitted_at=T0 - 60)
    write(ledger, Batch("machine b", T0, [an_hour_of("7"), again]))
    words = ["report", "--database", address, "--since=2024-03", "--by=job"]

    rows = csv.DictReader(io.StringIO(giveway(*words, "--csv").stdout))
    table = [line.split() for line in giveway(*words).stdout.splitlines()]

    keys = ("job", "name", "source", "submitted_at", "runs")
    assert sorted(tuple(row[key] for key in keys) for row in rows) == [
        ("7", "", "machine b", "2024-02-29T23:59:00+00:00", "1"),
        ("7", "", "machine b", "2024-03-01T00:00:00+00:00", "1"),
        ("7", "'=lr", "machine a", "2024-03-01T00:00:00+00:00", "40"),
        ("ns/pod.1", "", "machine a", "2024-03-01T00:00:00+00:00", "1"),
    ]
    assert table[2][:4] == ["JOB", "NAME", "SOURCE", "HELD"]
    assert table[3][:5] == ["7", "=lr", "machine", "a", "40.00"]


def test_a_job_is_one_line_though_only_its_later_runs_have_its_name(ledger):
    runs = [an_hour_of("old", job="7"), an_hour_of("new", job="7", name="bert")]
    write(ledger, Batch("here", T0, runs))

    assert [(line["name"], line["runs"]) for line in by_job(ledger)["lines"]] == [("bert", 2)]


def test_the_table_keeps_to_the_jobs_that_cost_most(tmp_path):
    jobs = [an_hour_of(str(n), gpus={"H100": 1000 * n}) for n in range(1, 61)]
    with contextlib.closing(Ledger(str(tmp_path / "db"))) as ledger:
        write(ledger, Batch("here", T0, jobs))
    words = ["report", "--database", tmp_path / "db", "--since=2024-03", "--by=job"]

    table = giveway(*words).stdout

    rows = [line.split()[:2] for line in table.splitlines()[2:54]]
    assert rows[:2] + rows[-2:] == [
        ["JOB", "HELD"],
        ["60", "60.00"],
        ["11", "11.00"],
        ["all", "1,830.00"],
    ]
    assert "the 50 lines that cost most, of 60" in table
    assert len(json.loads(giveway(*words, "--json").stdout)["lines"]) == 60


def test_runs_of_the_first_version_have_their_hours_and_no_invented_use(ledger):
    old_run = asdict(run("old", hour=-5, gpus=2)) | {"source": "here", "redone": 0, "idle": 0}
    old_run = {name: value for name, value in old_run.items() if value is not None}
    del old_run["serving"]
    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "ledger0001")
        connection.execute(tables.runs.insert().values(**old_run, counted_until=T0 + HOUR))
        connection.execute(tables.facts.insert().values(name="began here", value=T0))
    meter = meter_from(1)
    meter.began(run("old", hour=-5, gpus=2))

    flush(ledger, meter, 3)

    [line] = by_job(ledger, since=-10)["lines"]
    assert (line["held_hours"], line["borrowed_hours"], line["used_hours"]) == (6, None, None)


def test_outside_use_is_named_whatever_the_grouping(ledger, address):
    outside = {"job": "outside:eve@gpu0", "user": "eve", "tier": EXTERNAL_TIER, "waited": None}
    visits = [an_hour_of(str(n), submitted_at=T0 - n, **outside) for n in range(3)]
    write(ledger, Batch("here", T0, [an_hour_of("7"), *visits]))

    report = by_job(ledger)
    table = giveway("report", "--database", address, "--since=2024-03").stdout

    assert [(each["job"], each["outside_hours"]) for each in report["lines"]] == [
        ("outside:eve@gpu0", 3),
        ("7", 0),
    ]
    assert report["outside_users"] == [{"user": "eve", "outside_hours": 3}]
    assert "OUTSIDE" in table
    assert "taken outside Giveway: eve (3.00)." in table


def test_measured_use_is_kept_in_few_rows_and_read_on_a_jobs_own_time(ledger, address):
    """The job loses the last of its first 4 hours. A write fails, and a second leader overlaps."""
    meter, successor = meter_from(), meter_from(3)
    first = replace(run("first", kin="k"), job="j", serving=True, gpu_memory=2048)
    second = replace(first, key="second", attempt=2, started_at=T0 + 10 * HOUR)

    def measure(meter, key, hours, peak):
        for at in range(int(T0 + hours[0] * HOUR), int(T0 + hours[1] * HOUR), 60):
            meter.peaked(key, at, at + 60, peak * (at % 120 == 0), is_complete=True)

    meter.began(first)
    measure(meter, "first", (0, 1), 80)
    flush(ledger, meter, 1)
    measure(meter, "first", (1, 2), 0)
    measure(meter, "first", (2, 2.5), 30)
    meter.put_back(meter.take("here", T0 + 2.5 * HOUR, everything=True))
    flush(ledger, meter, 3)
    successor.began(first)
    measure(successor, "first", (2.25, 4), 0)
    successor.ended("first", T0 + 4 * HOUR, Ending("preempted", "", redone=HOUR))
    successor.began(second)
    measure(successor, "second", (10.5, 12), 0)
    successor.ended("second", T0 + 12 * HOUR, Ending("reclaimed", "", idle=HOUR))
    flush(ledger, successor, 12)

    [record] = read_history(address).records

    minutes = [(since / 60, until / 60, peak) for since, until, peak in record.use.stretches]
    assert minutes == [(0, 59, 80), (59, 120, 0), (120, 149, 30), (149, 180, 0), (210, 300, 0)]
    assert (record.use.ends_in_reclaim, record.metadata.serving) == (True, True)
    assert record.gpu_memory == 2048
    with ledger.reading() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.stretches)) == 5


def test_no_second_is_counted_twice_or_lost_whatever_fails(ledger):
    """Writes fail, or succeed unanswered; leaders die, or wake and write beside the next."""
    chance = random.Random(1)
    leaders = []
    hour = 0.0
    for _ in range(120):
        if not leaders or chance.random() < 0.15:
            leaders = [*leaders[-1:], meter_from(hour)]
            leaders[-1].began(run("borrower", gpus=3))
        meter = chance.choice(leaders)
        since = hour
        hour += chance.random()
        meter.measured("borrower", T0 + since * HOUR, T0 + hour * HOUR, 50)
        meter.decided(DecisionRow(T0 + hour, "job", "a", "wait", "no-room", ""))
        batch = meter.take("here", T0 + hour * HOUR, everything=True)
        is_written, is_answered = chance.choice([(True, True), (True, False), (False, False)])
        if is_written:
            write(ledger, batch)
        if not is_answered:
            meter.put_back(batch)

    leaders[-1].ended("borrower", T0 + hour * HOUR, Ending("preempted", "", redone=HOUR))
    write(ledger, flush(ledger, leaders[-1], hour))
    flush(ledger, leaders[0], hour + 5)

    found = total(ledger)
    assert (found["held_hours"], found["borrowed_hours"]) == pytest.approx((3 * hour, 3 * hour))
    assert found["used_hours"] == pytest.approx(found["measured_hours"] / 2)
    assert 0 < found["measured_hours"] <= found["held_hours"]
    assert (found["runs"], found["redone_hours"]) == (1, 3)
    [of_the_job] = usage_report(ledger, T0, T0 + 999 * HOUR, T0 + 999 * HOUR, ["job"])["lines"]
    assert {key: of_the_job[key] for key in found} == pytest.approx(found)
    with ledger.reading() as connection:
        times = list(connection.scalars(sa.select(tables.decisions.c.at)))
    assert len(times) == len(set(times)) > 60


def test_writers_at_the_same_moment_count_an_hour_once(postgres):
    address = postgres.new_database()

    def lead(_):
        with contextlib.closing(Ledger(address)) as own:
            meter = meter_from()
            meter.began(run("job"))
            for hour in range(1, 21):
                flush(own, meter, hour)
            return total(own)["held_hours"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lead, range(4))) == [20] * 4


def test_a_run_that_went_while_nobody_led_ends_where_it_was_last_seen(ledger):
    first = meter_from()
    second = meter_from(5)
    for key in ("goes", "stays"):
        first.began(run(key, hour=-100))
    flush(ledger, first, 2)
    second.began(run("stays", hour=-100))

    flush(ledger, second, 6, is_complete=True)

    assert total(ledger, since=-200)["held_hours"] == 2 + 6
    with ledger.reading() as connection:
        endings = connection.execute(sa.select(tables.runs.c.job, tables.runs.c.ending))
        assert dict(list(map(tuple, endings))) == {"goes": "unseen", "stays": None}


@pytest.mark.parametrize(("idle", "back_at", "saved"), [(3, None, 3), (100, None, 24), (3, 11, 1)])
def test_a_saving_is_the_idle_time_again_up_to_a_day_or_the_owners_return(
    ledger, idle, back_at, saved
):
    meter = meter_from()
    meter.began(run("notebook", kin="mine"))
    meter.ended("notebook", T0 + 10 * HOUR, Ending("reclaimed", "", idle=idle * HOUR))
    meter.began(run("next", hour=back_at or 10.5, kin="mine" if back_at else "another's"))
    flush(ledger, meter, 12)

    assert total(ledger)["reclaimed_hours"] == saved
    so_far = usage_report(ledger, T0, T0 + 99 * HOUR, now=T0 + 10.5 * HOUR, by=["team"])
    assert so_far["total"]["reclaimed_hours"] == 0.5


@pytest.mark.parametrize(
    ("reason", "declared", "saving", "redone"),
    [
        (PREEMPTED, "never", CheckpointStats(), 5000),
        (PREEMPTED, "30m", CheckpointStats(), 1400),
        (PREEMPTED, "30m", CheckpointStats(at=4900), 100),
        (PREEMPTED, "on-notice", CheckpointStats(at_notice=NoticeOutcome.UNREPORTED), 0),
        (PREEMPTED, "on-notice", CheckpointStats(at=-5, at_notice=NoticeOutcome.UNSAVED), 5000),
        (RunLost(), "on-notice", CheckpointStats(at=4000, at_notice=NoticeOutcome.SAVED), 1000),
        (Reclaimed(4000), "never", CheckpointStats(), 0),
        (Exited(), "never", CheckpointStats(), 0),
    ],
)
def test_work_redone(reason, declared, saving, redone):
    assert ending_of(reason, 0, 5000, Checkpointing.parse(declared), saving).redone == redone


def test_old_rows_go_by_the_days_that_have_any(ledger, monkeypatch):
    monkeypatch.setattr(pruning, "_ROWS_AT_A_TIME", 2)
    meter = meter_from()
    days = [0, 1, 2, 10, 11, 36500]
    for day in days:
        meter.began(run(str(day), hour=24 * day))
        meter.peaked(str(day), T0, T0 + (24 * day + 1) * HOUR, 90, is_complete=True)
        meter.ended(str(day), T0 + (24 * day + 1) * HOUR, DONE)
        meter.decided(DecisionRow(T0 + 24 * day * HOUR, str(day), "a", "start", "admitted", ""))
    flush(ledger, meter, hour=24 * 36501)

    passes = 1
    while pruning.prune(ledger, days=3, days_of_decisions=1):
        passes += 1

    with ledger.reading() as connection:
        runs, decisions, measured = (
            sorted(map(int, connection.scalars(sa.select(column))))
            for column in (tables.runs.c.job, tables.decisions.c.job, tables.stretches.c.run)
        )
    assert (runs, decisions, measured, passes) == (days[2:], days[4:], days[4:], 3)
    assert total(ledger)["held_hours"] == 3


def test_a_ledger_of_a_newer_version_is_refused(ledger, address):
    write(ledger, Batch("here", T0))
    with ledger.writing() as connection:
        connection.execute(sa.text("UPDATE ledger_version SET version_num = 'future'"))

    assert_refused(giveway("report", "--database", address), "newer Giveway")


@pytest.mark.parametrize(
    ("words", "said", "code"),
    [
        (["--since=yesterday"], "is not a time", 2),
        (["--since=2024-05", "--until=2024-04"], "period is empty", 2),
        (["--by=taem"], "Did you mean 'team'", 2),
        (["--database=mysql://u:hush@host/db"], "cannot be kept in 'mysql'", 2),
        (["--database=postgresql://u:hush@127.0.0.1:PORT/db"], "cannot be used", 69),
        (["--database=postgresql://u:a@hush@127.0.0.1:PORT/db"], "as %40", 2),
        (["--database=host=127.0.0.1 password=hush"], "neither a URL nor a path", 2),
        (["--database=u:hush@127.0.0.1/db"], "neither a URL nor a path", 2),
        (["--database=missing.db"], "there is no ledger", 69),
    ],
)
def test_bad_input_is_named_and_no_password_is_shown(tmp_path, words, said, code):
    done = giveway(
        "report", *(word.replace("PORT", str(free_port())) for word in words), cwd=tmp_path
    )

    assert_refused(done, said, exit_code=code)
    assert ("hush" in done.stderr, list(tmp_path.iterdir())) == (False, [])


def test_as_a_history_it_joins_runs_and_gangs_less_the_work_redone(ledger, address):
    def interval(key, since, until, ending=DONE, **fields):
        own = replace(run(key, gpus=2), submitted_at=T0, started_at=T0 + since, **fields)
        return UsageInterval(own, T0 + since, T0 + until, ending=ending)

    intervals = [
        interval("first", 10, 110, Ending("preempted", "", redone=40), kin="job", waited=10),
        interval("beside", 20, 500, kin="job", waited=20),
        interval("second", 200, 300, kin="job", attempt=2),
        *(interval(f"rank-{n}", 30, 80, job="gang", waited=0) for n in range(3)),
        interval("cpu", 0, 5, gpus={}),
    ]
    write(ledger, Batch("here", T0, intervals))

    report = whatif.simulate(address, nodes="2x8", sizing=False)

    jobs = [
        (r.id, r.request.gpus, r.duration, r.preemptions) for r in read_history(address).records
    ]
    assert jobs == [("first", 2, 160, 1), ("beside", 2, 480, 0), ("gang", 6, 50, 0)]
    [really] = [each for each in report["results"] if each["scheduler"] == "actual"]
    assert really["delay_s"]["max"] == 10 + 90 + 40
    assert really["redone_work_pct"] == round(100 * 80 / (320 + 960 + 300), 3)
