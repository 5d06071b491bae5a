"""These tests check the exact figures of the timeline, past and forecast, with no browser."""

# The fixtures are imported, which ruff takes for names that are defined twice.
# ruff: noqa: F811

import asyncio
import math
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from giveway._model.calendar import Period
from giveway._model.resources import ALL_MODELS, Device, DeviceState, Node
from giveway._service.fleet_forecast import BookedPeriod, FleetForecast
from giveway._service.metering.drain_meter import DrainMeter
from giveway._service.metering.period_meter import PeriodMeter
from giveway._service.start_estimates import estimator, forecast_fleet
from giveway._slurm.commands import SlurmError
from giveway._slurm.reservations import reservation_from
from giveway._store.ledger import series
from giveway._store.ledger.rows import Batch
from giveway._store.ledger.writing import write
from giveway._web.over_time import timeline
from giveway._web.over_time.frame import Present
from giveway._web.over_time.lanes import Lanes
from giveway._web.over_time.views import ViewsOverTime
from tests.drivers.slurm.site import FakeSlurm, in_a_loop, serving
from tests.store.ledger.test_ledger import DONE, HOUR, T0, address, ledger, run  # noqa: F401
from tests.web.test_over_time import DAY, cluster, file_ledger, held  # noqa: F401
from tests.web.viewer import Viewer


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


def test_periods_that_have_ended_stay_across_an_outage_and_a_restart(cluster, ledger):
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
