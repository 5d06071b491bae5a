"""These tests check the figures of use, costs and teams over time, on SQLite and PostgreSQL."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

from giveway._policy.load import parse_policy
from giveway._service.metering.fleet_meter import FleetMeter
from giveway._service.metering.usage_report import usage_report
from giveway._store.ledger import pruning, series, tables
from giveway._store.ledger.connection import MIGRATIONS, Ledger
from giveway._store.ledger.rows import Batch, Ending, FleetSpan, Guarantees, UsageInterval
from giveway._store.ledger.writing import write
from giveway._web.month_costs import MonthCosts
from giveway._web.over_time.frame import Present
from giveway._web.over_time.teams import teams_now, teams_over_time
from giveway._web.over_time.use import build_use
from tests.engine.harness import Cluster
from tests.store.ledger.test_ledger import DONE, HOUR, T0, address, ledger, run  # noqa: F401

DAY = 24 * HOUR
TREE = "teams: {lab: {}, vision: {parent: lab, guarantee: 4}, speech: {parent: lab, guarantee: 2}}"


@pytest.fixture
def file_ledger(tmp_path):
    with contextlib.closing(Ledger(str(tmp_path / "ledger.db"))) as opened:
        write(opened, Batch("here", T0))
        yield opened


@pytest.fixture
def cluster():
    cluster = Cluster(auditor=lambda engine: engine)
    cluster.now = T0 + 2 * HOUR
    return cluster


def held(into, since, until, gpus, busy=None, borrowed=0, source="here", fleet=None, **fields):
    """Record one run, between two hours. `busy` is None if it was not measured."""
    seconds = (until - since) * HOUR
    key = f"{source} {since} {gpus} {fields}"
    measured = (0, 0) if busy is None else (seconds, seconds * busy)
    times = T0 + since * HOUR, T0 + until * HOUR
    its_run = replace(run(key, since, gpus), **fields)
    interval = UsageInterval(its_run, *times, seconds * borrowed, *measured, DONE)
    write(into, Batch(source, T0, [interval], fleet=fleet and FleetSpan(*times, fleet * 1000)))


def at_hour(hour, gpus=100, days_kept=730):
    return Present("here", T0 + hour * HOUR, gpus, days_kept)


# Use.


def test_a_rise_is_seen_though_the_fleet_doubles(ledger):  # noqa: F811
    held(ledger, 0, 7 * 24, gpus=60, busy=0.5, fleet=100)
    held(ledger, 7 * 24, 13.5 * 24, gpus=170, busy=0.8, fleet=200)
    held(ledger, 0, 24, gpus=999, source="another cluster", fleet=1000)

    use = build_use(ledger, at_hour(13.5 * 24, gpus=200), "month")

    assert use["held"] == [None] * 14 + [60] * 7 + [85] * 7
    assert use["busy"][14:] == [30] * 7 + [68] * 7
    assert use["not_busy"][14:] == [30] * 7 + [17] * 7
    assert (use["unrecorded"], use["size_assumed"]) == ([[T0 - 14 * DAY, T0]], [])
    assert [(row["gpus"], row["held"], row["busy"], row["measured"]) for row in use["rows"]] == [
        (200, 85, 68, 100),
        (100, 60, 30, 100),
    ]
    assert use["whole"]["held_hours"] == 60 * 7 * 24 + 170 * 6.5 * 24
    assert build_use(ledger, at_hour(13.5 * 24), "year")["held"][-3:] == [None, 60, 85]


def test_what_was_not_measured_is_not_idle_and_an_outage_is_not_empty(file_ledger):
    held(file_ledger, 0, 1, gpus=50, fleet=100)
    held(file_ledger, 1, 2, gpus=20, busy=0.25, fleet=100)
    held(file_ledger, 1, 2, gpus=30)
    write(file_ledger, Batch("here", T0, fleet=FleetSpan(T0 + 3 * HOUR, T0 + 4.5 * HOUR, 100_000)))

    use = build_use(file_ledger, at_hour(4.5), "week")

    assert use["held"][-5:] == [50, 50, None, 0, 0]
    assert use["busy"][-5:] == [None, 5, None, 0, 0]
    assert use["not_busy"][-5:] == [None, 15, None, 0, 0]
    assert use["unmeasured"][-5:] == [50, 30, None, 0, 0]
    assert use["unrecorded"][-1] == [T0 + 2 * HOUR, T0 + 3 * HOUR]
    assert (use["whole"]["measured"], use["whole"]["held"]) == (20, round(100 / 3.5, 1))


def test_all_is_as_long_as_the_ledger_and_no_longer_than_it_is_kept(file_ledger):
    held(file_ledger, 0, 24, gpus=50, fleet=100)
    held(file_ledger, 299 * 24, 299.5 * 24, gpus=80, fleet=100)

    use = build_use(file_ledger, at_hour(299.5 * 24), "all")
    kept = build_use(file_ledger, at_hour(299.5 * 24, days_kept=40), "all")

    assert (use["step"], len(use["x"]), use["x"][0] <= T0) == (7 * DAY, 43, True)
    assert (kept["step"], len(kept["x"]), kept["whole"]["held"]) == (DAY, 41, 80)


@pytest.mark.parametrize("sources", [["here"], ["here", "there"]])
def test_an_older_ledger_keeps_its_past_if_that_is_of_one_fleet(ledger, sources):  # noqa: F811
    row = {"team": "a", "tier": "standard", "model": "", "borrowed": 0, "redone": 0}
    row |= {"held": 900 * 30, "measured": 900 * 30, "used": 900 * 15}
    quarters = [int(T0) + n * 900 for n in range(2 * 96)]
    with ledger._connected(create=True) as engine, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "ledger0003")
        rows = [row | {"at": at, "user": user} for at in quarters for user in "uv"]
        connection.execute(tables.usage.insert(), rows)
        for source in sources:
            connection.execute(tables.facts.insert().values(name=f"began {source}", value=T0))
    held(ledger, 48, 60, gpus=90, fleet=120)

    month, week = (build_use(ledger, at_hour(60), span) for span in ("month", "week"))

    if len(sources) == 1:
        assert (month["held"][-3:], month["busy"][-3:]) == ([50, 50, 75], [25, 25, None])
        assert month["size_assumed"] == week["size_assumed"] == [[T0, T0 + 2 * DAY]]
        assert week["held"][-61:-1] == [50] * 48 + [75] * 12
    else:
        assert (month["held"][-3:], month["size_assumed"]) == ([None, None, 75], [])


def test_quarters_are_pruned_soon_and_days_with_the_ledger(file_ledger):
    held(file_ledger, 0, 40 * 24, gpus=1, fleet=1)

    pruning.prune(file_ledger, days=31, days_of_decisions=31)

    with file_ledger.reading() as connection:
        oldest = [
            (connection.scalar(sa.select(sa.func.min(table.c.at))) - T0) / DAY
            for table in (tables.recent_totals, tables.daily_totals, tables.fleet)
        ]
    assert oldest == [31, 8, 8]


def test_the_fleet_is_written_when_it_changes_and_once_a_quarter(cluster, file_ledger):
    meter = FleetMeter(cluster.add_nodes(1, gpus=4).guarantee(a=2).engine, T0)

    def is_written(minute):
        batch = Batch("here", T0)
        if is_due := meter.add_to(batch, T0 + minute * 60):
            write(file_ledger, batch)
            meter.note_written(batch)
        return is_due

    assert [is_written(1), is_written(2)] == [True, False]
    cluster.add_nodes(1, gpus=6)
    assert [is_written(5), is_written(14), is_written(15)] == [True, False, True]
    cluster.policy(currency="EUR")
    assert is_written(16)
    cluster.guarantee(a=3)
    assert is_written(17)

    assert series.fleet_by_step(file_ledger, "here", series.Steps(int(T0), 900, 1)) == {0: 8}
    changes = series.guarantees_since(file_ledger, "here", T0)
    assert changes == [(T0 + 60, {"a": 2000}), (T0 + 17 * 60, {"a": 3000})]


def month_costs(from_ledger, now):
    async def ask(query):
        return query(from_ledger)

    writer = SimpleNamespace(ask=ask, require_open=lambda: None)
    clock, engine = SimpleNamespace(now=lambda: now), SimpleNamespace(policy=parse_policy(""))
    return MonthCosts(SimpleNamespace(ledger_writer=writer, clock=clock, engine=engine))


def test_the_months_costs_equal_the_reports_even_after_a_late_record(file_ledger):
    now = T0 + 100 * HOUR
    held(file_ledger, -5, 100, gpus=2, busy=0.5)
    idled = Ending("reclaimed", "", idle=5 * HOUR)
    write(
        file_ledger,
        Batch("here", T0, [UsageInterval(run("idle"), T0, T0 + 22 * HOUR, ending=idled)]),
    )
    costs = month_costs(file_ledger, now)
    first = asyncio.run(costs.report())["total"]
    held(file_ledger, 50, 60, gpus=1, team="late")

    *_, last = (asyncio.run(costs.report())["total"] for _ in range(3))

    assert (first["held_hours"], first["saving"], last["held_hours"]) == (222, 12.5, 232)
    assert last.items() <= usage_report(file_ledger, T0, now, now, ["team"])["total"].items()


# Teams.


def test_a_parent_includes_its_children_and_the_roots_sum_to_what_is_held(cluster):
    cluster.add_nodes(1, gpus=8).team("lab").team("vision", parent="lab", guarantee=1)
    cluster.team("speech", parent="lab", guarantee=2)
    for team, gpus in (("vision", 1), ("speech", 2), ("vision", 3), ("guest", 2)):
        cluster.run(team, gpus)

    teams = teams_now(cluster.engine)["teams"]

    keys = ("name", "depth", "guarantee", "held", "borrowed")
    assert [tuple(team[key] for key in keys) for team in teams] == [
        ("guest", 0, 0, 2, 2),
        ("lab", 0, 3, 6, 3),
        ("speech", 1, 2, 2, 0),
        ("vision", 1, 1, 4, 3),
    ]


def test_teams_over_time_have_the_guarantees_of_that_time(ledger):  # noqa: F811
    held(ledger, 0, 3.5, gpus=6, borrowed=0.5, team="vision", fleet=10)
    held(ledger, 1, 2, gpus=2, team="speech")
    held(ledger, 0, 1, gpus=1, team="gone")
    for hour, gpus in ((1.5, 3000), (1.7, 3000), (2.5, 4000)):
        teams = {"vision": gpus, "lab": gpus + 2000}
        write(ledger, Batch("here", T0, guarantees=Guarantees(T0 + hour * HOUR, teams)))

    found = teams_over_time(ledger, at_hour(3.5, gpus=10), "week", parse_policy(TREE))

    gone, lab, speech, vision = found["teams"]
    assert [each["name"] for each in found["teams"]] == ["gone", "lab", "speech", "vision"]
    assert (lab["held"][-5:], lab["borrowed"][-4:]) == ([None, 6, 8, 6, 6], [3] * 4)
    assert (vision["guarantee"][-4:], lab["guarantee"][-1]) == ([None, 3, 4, 4], 6)
    assert (gone["guarantee"][-1], speech["mean_held"]) == (0, round(2 / 3.5, 2))
    assert found["guarantees_unknown"] == [[T0, T0 + HOUR]]
