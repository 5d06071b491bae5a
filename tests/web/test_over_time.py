"""The exact figures of the views over time, on SQLite and on PostgreSQL, with no browser."""

import asyncio
import contextlib
import math
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

from giveway._model.calendar import Period
from giveway._model.resources import ALL_MODELS, Device, DeviceState, Node
from giveway._policy.load import parse_policy
from giveway._service.fleet_forecast import BookedPeriod, FleetForecast
from giveway._service.metering.drain_meter import DrainMeter
from giveway._service.metering.fleet_meter import FleetMeter
from giveway._service.metering.period_meter import PeriodMeter
from giveway._service.metering.usage_report import usage_report
from giveway._service.start_estimates import estimator, forecast_fleet
from giveway._slurm.commands import SlurmError
from giveway._slurm.reservations import reservation_from
from giveway._store.ledger import pruning, series, tables
from giveway._store.ledger.connection import MIGRATIONS, Ledger
from giveway._store.ledger.rows import Batch, Ending, FleetSpan, Guarantees, UsageInterval
from giveway._store.ledger.writing import write
from giveway._web.month_costs import MonthCosts
from giveway._web.over_time import timeline
from giveway._web.over_time.frame import Present
from giveway._web.over_time.lanes import Lanes
from giveway._web.over_time.teams import teams_now, teams_over_time
from giveway._web.over_time.use import build_use
from giveway._web.over_time.views import ViewsOverTime
from tests.drivers.slurm.site import FakeSlurm, in_a_loop, serving
from tests.engine.harness import Cluster
from tests.store.ledger.test_ledger import DONE, HOUR, T0, address, ledger, run  # noqa: F401
from tests.web.viewer import Viewer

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


# The timeline.


def timeline_of(cluster, from_ledger, reach=DAY, knows_cards=True, drains=()):
    """Return the chart's figures and the lanes."""
    engine, now = cluster.engine, cluster.now
    forecast = asyncio.run(forecast_fleet(engine, now, now + 8 * DAY))
    present = Present("here", now, engine.capacity[ALL_MODELS] / 1000, 730)
    ahead = timeline.booked_periods(forecast, engine.policy, now + reach, 0)
    recorded = series.periods_between(from_ledger, "here", now - reach, now)
    periods = timeline.with_ended_periods([*drains, *ahead], recorded)
    past = timeline.read_past(from_ledger, present, reach)
    chart = timeline.build_timeline(past, forecast, periods, ["critical", "standard"], reach)
    ended = series.ended_runs(from_ledger, "here", now - reach, now, 100)
    lanes = Lanes(engine.nodes(), knows_cards=knows_cards)
    return chart, lanes.lay_out(ended, forecast, periods, now + reach, lambda job_id: None)


def hourly(chart, values, hours):
    return [values[chart["x"].index(int(T0 + hour * HOUR))] for hour in hours]


def by_team(chart, hours):
    return {each["name"]: hourly(chart, each["values"], hours) for each in chart["by"]["team"]}


def bars(lanes):
    def hour(at):
        return at and (at - T0) / HOUR

    return [
        (r["team"], r["state"], hour(r["from"]), hour(r["to"]), r["parts"]) for r in lanes["runs"]
    ]


def test_the_past_joins_a_forecast_that_keeps_clear_of_maintenance(cluster, file_ledger):
    held(file_ledger, 0, 2, gpus=1, team="old", cards=[3], fleet=4)
    cluster.add_nodes(1, gpus=4).reserve("fans", after="3h", duration="1h", repeat="daily")
    cluster.submit("a", 4, time_limit="2h", grace=0)
    cluster.submit("b", 2, time_limit="90m", checkpoint="never", grace=0)

    chart, lanes = timeline_of(cluster, file_ledger)

    assert by_team(chart, range(1, 9)) == {
        "a": [0, 4, 4, 0, 0, 0, 0, 0],
        "b": [0, 0, 0, 0, 0, 2, 2, 0],
        "old": [1, 0, 0, 0, 0, 0, 0, 0],
    }
    assert hourly(chart, chart["maintenance"], [4, 5, 6]) == [None, 4, None]
    assert (chart["estimated"], len(chart["notes"]), lanes["placed_until"]) == (None, 1, None)
    assert bars(lanes) == [
        ("old", "ended", 0, 2, [[3, 4]]),
        ("a", "running", 2, 4, [[0, 4]]),
        ("b", "forecast", 6, 7.5, [[0, 2]]),
    ]
    week, lanes = timeline_of(cluster, file_ledger, reach=7 * DAY)
    assert [each["from"] for each in week["periods"]] == [T0 + 5 * HOUR + n * DAY for n in range(7)]
    assert (lanes["booked"][6], by_team(week, [7])["b"]) == ([[0, 4]], [1])


def test_periods_that_have_ended_stay_across_an_outage_and_a_restart(cluster, ledger):  # noqa: F811
    def look(meter, hour):
        cluster.advance(T0 + hour * HOUR - cluster.now)
        meter.look_at(cluster.engine.bookings(), cluster.now, 0)

    cluster.add_nodes(1, gpus=4).reserve("fans", after="1h", duration="1h", repeat="daily")
    first, second = PeriodMeter(), PeriodMeter()
    look(first, 2)
    look(first, 3.25)
    unwritten = first.take()
    look(first, 3.5)
    first.put_back(unwritten)
    write(ledger, Batch("here", T0, periods=first.take()))
    for hour in (3.75, 5, 27.5):
        look(second, hour)
    write(ledger, Batch("here", T0, periods=second.take()))

    chart, lanes = timeline_of(cluster, ledger, reach=7 * DAY)

    in_hours = [[(each[end] - T0) / HOUR for end in ("from", "to")] for each in chart["periods"]]
    assert in_hours[:3] == [[3, 4], [27, 28], [51, 52]]
    assert hourly(chart, chart["maintenance"], [2, 3, 4, 27]) == [None, 4, None, 4]
    assert lanes["booked"][0] == [[0, 4]]


def test_a_drain_is_one_period_until_its_gpus_change_and_maintenance_is_not_in_it(cluster):
    cluster.add_nodes(1, gpus=4).reserve("fans", after="3h", duration="1h")
    [node] = cluster.engine.nodes()
    drains, periods = DrainMeter(), PeriodMeter()

    for hour, drained in ((2, 0), (2.5, 1), (3, 1), (3.5, 2), (4, 2), (5.5, 2), (7, 0)):
        cluster.advance(T0 + hour * HOUR - cluster.now)
        closed = [replace(each, state=DeviceState.DRAINED) for each in node.devices[:drained]]
        nodes = [replace(node, devices=(*closed, *node.devices[drained:]))]
        drains.look_at(nodes, cluster.engine.bookings(), cluster.now, 0)
        periods.look_at(drains.under_way, cluster.now, 0)

    assert [
        ((row.since - T0) / HOUR, (row.until - T0) / HOUR, row.devices, sum(row.gpus.values()))
        for row in periods.take()
    ] == [(2.5, 3, {node.name: (0,)}, 1000), (3.5, 4, {node.name: (0, 1)}, 2000)]


def test_gpus_that_are_drained_ahead_of_their_maintenance_count_once(cluster, file_ledger):
    cluster.add_nodes(1, gpus=4).reserve("fans", after="3h", duration="1h")
    [node] = cluster.engine.nodes()
    drained = BookedPeriod(Period("drained", cluster.now, None), {node.name: (0,)}, {"A": 1000})

    chart, _ = timeline_of(cluster, file_ledger, drains=[drained])

    assert hourly(chart, chart["maintenance"], [4, 5, 6]) == [1, 4, 1]


def test_a_plain_drain_is_in_the_timeline_while_it_lasts_and_afterwards(machine):
    viewer = Viewer(machine.serve(gpus=2).giveway("dashboard").stdout)
    machine.giveway("drain", "1")
    [lasting] = viewer.timeline_when(lambda shown: shown["periods"])["periods"]
    assert (lasting["name"], lasting["gpus"], lasting["to"]) == ("drained GPUs", 1, None)
    viewer.timeline_when(lambda shown: shown["now"] > lasting["from"] + 2)

    machine.giveway("drain", "--undo", "1")

    past = viewer.timeline_when(lambda shown: any(each["to"] for each in shown["periods"]))
    assert [each["from"] for each in past["periods"]] == [pytest.approx(lasting["from"], abs=1)]
    assert past["lanes"]["booked"] == [[[1, 2]]]


def test_it_says_what_has_no_end_and_what_has_no_start(cluster, file_ledger):
    cluster.add_nodes(1, gpus=2).submit("a", 2)
    cluster.submit("a", 1)
    cluster.submit("b", 2)
    cluster.team("b", limit=1)

    chart, lanes = timeline_of(cluster, file_ledger)

    assert by_team(chart, [2, 25]) == {"a": [2, 2]}
    assert "1 job with no time limit, on 2 GPUs" in chart["notes"][1]
    assert "Of 1 waiting job, 1 would start later" in chart["notes"][2]
    assert "leaves out 1 job that may not start" in chart["notes"][3]
    assert bars(lanes) == [("a", "running", 2, None, [[0, 2]])]


def test_past_the_bounds_of_the_forecast_starts_are_rough(cluster, file_ledger, monkeypatch):
    monkeypatch.setattr(estimator, "LARGEST_FLEET_FORECAST", 0)
    cluster.add_nodes(1, gpus=12)
    for team in "abcdefghij":
        cluster.submit(team, 1, time_limit="1h", grace=0)
    for _ in range(2):
        cluster.submit("a", 12, time_limit="2h", grace=0)

    chart, lanes = timeline_of(cluster, file_ledger)

    assert hourly(chart, chart["estimated"], range(2, 8)) == [0, 12, 12, 12, 12, 0]
    assert (len(chart["by"]["team"]), by_team(chart, [2, 3])["3 others"]) == (8, [3, 0])
    assert "starts of waiting jobs are rough" in chart["notes"][1]
    assert lanes["placed_until"] == cluster.now


def test_runs_whose_cards_are_not_known_never_overlap_and_shares_split_a_row(cluster, file_ledger):
    cluster.add_nodes(2, gpus=2).submit("a", 1, time_limit="1h", grace=0)
    held(file_ledger, 0, 2, gpus=3, team="wide", node="n[0-1]")
    held(file_ledger, 1, 1.5, gpus=0.5, team="half", node="n1")
    held(file_ledger, 0.5, 1.2, gpus=0.25, team="quarter", node="n1")
    held(file_ledger, 0.7, 1, gpus=1, team="lost", node="removed")

    _, lanes = timeline_of(cluster, file_ledger, knows_cards=False)

    assert lanes["rows"] == ["n0", "n0", "n1", "n1"]
    assert {team: parts for team, state, *_, parts in bars(lanes) if state == "ended"} == {
        "wide": [[0, 3]],
        "half": [[3, 3.5]],
        "quarter": [[3.5, 3.75]],
        "lost": [],
    }


def test_it_says_when_there_are_too_many_runs_to_show(monkeypatch):
    monkeypatch.setattr("giveway._web.over_time.lanes.MOST_PAST_RUNS", 2)
    fields = {"job": "1", "name": None, "team": "a", "tier": "", "reason": "", "submitted_at": 0}
    fields |= {"gpus": {"": 1000}, "cards": [0]}
    ended = [SimpleNamespace(**fields, started_at=n, ended_at=n + 1) for n in (8, 7, 6)]
    nothing = {"running": [], "estimated": [], "placed": [], "bookings": []}
    forecast = FleetForecast(at=9, waiting=0, placed_until=math.inf, **nothing)

    lanes = Lanes([Node("n", (Device(),))], knows_cards=True).lay_out(ended, forecast, [], 20, str)

    assert ([each["from"] for each in lanes["runs"]], lanes["cut_before"]) == ([7, 8], 7)


@in_a_loop
async def test_on_slurm_the_forecast_and_the_reservations_are_slurms(tmp_path):
    slurm, now = FakeSlurm(), int(time.time())
    slurm.add("1", gpus=4, time_limit=100_000 + HOUR, end=now + HOUR)
    slurm.add("2", gpus=1, nodelist="n2", end=now + 365 * DAY)
    slurm.add("3", "PENDING", gpus=3, start=now + 2 * HOUR, time_limit=2 * HOUR)
    slurm.add("4_[1-9]", "PENDING", start=None)
    times = f"StartTime={now + 4 * HOUR} EndTime={now + 5 * HOUR}"
    lines = [
        f"ReservationName=fans {times} Nodes=n1 Flags=MAINT,SPEC_NODES TRES=cpu=8 Users=root",
        f"ReservationName=class {times} Nodes=n[1-2] TRES=gres/gpu=2 Users=(null) Accounts=speech",
        f"ReservationName=cores {times} Nodes=n2 NodeName=n2 CoreIDs=0-1 TRES=cpu=2 Users=ann",
    ]
    slurm.reservations = lambda: list(map(reservation_from, lines))

    def refuse():
        raise SlurmError("scontrol failed")

    async with serving(slurm, tmp_path, "{}") as server:
        found = await ViewsOverTime(server.monitoring).timeline("shift")
        slurm.reservations = refuse
        without = await ViewsOverTime(server.monitoring).timeline("shift")

    def in_hours(values, hours):
        return [values[int(now + hour * HOUR - found["x"][0]) // 900] for hour in hours]

    assert in_hours(found["by"]["team"][0]["values"], [0.5, 1.5, 5.5]) == [5, 1, 1]
    assert in_hours(found["estimated"], [1.5, 3, 4.5]) == [0, 3, 0]
    assert [(each["team"], each["gpus"]) for each in found["periods"]] == [(None, 4), ("speech", 2)]
    assert found["lanes"]["booked"] == [[[0, 4]], [[0, 1], [4, 5]]]
    assert "Slurm's own estimates" in found["notes"][2]
    assert "Of 10 waiting jobs, 9 would" in found["notes"][3]
    assert without["notes"][-1] == "Slurm's reservations cannot be read: scontrol failed"
