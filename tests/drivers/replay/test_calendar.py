"""These tests replay time limits, deadlines and reservations, with results worked out by hand.

By default a stopped job takes 30 s to save and 30 s to restart. The calendar gives notice 150 s
ahead, for a grace of 120 s and the time to stop.
"""

import json

import pytest

from giveway import whatif
from giveway._drivers.replay.simulation import Simulation
from giveway._engine import Engine
from tests.drivers.replay.test_simulation import run_log
from tests.support import assert_refused, giveway

HEADER = "job,submit,duration,gpus"
HOUR = 3600
DAY = 86400
BASELINES = ["priority", "pooled", "fifo"]


@pytest.fixture
def simulate(file):
    """Return a function that compares schedulers, by default on one node, n0, of 8 GPUs."""

    def run(jobs, policy="", nodes=1, **options):
        fleet = "node,gpus\n" + "".join(f"n{number},8\n" for number in range(nodes))
        report = whatif.simulate(
            file("\n".join(jobs.split()), "jobs.csv"),
            nodes=file(fleet, "nodes.csv"),
            policies=[file(policy, "policy.yaml")] if policy else [],
            **{"sizing": False} | options,
        )
        return report | {result["scheduler"]: result for result in report["results"]}

    return run


def runs_of(loaded, **options):
    played = Simulation(loaded, Engine(loaded.policy)).run(**options)
    return {sim.job.id: [(run.start, run.end, run.outcome) for run in sim.runs] for sim in played}


def reserving(entry):
    return f"teams: {{teaching: {{}}}}\nreservations: {{slot: {{{entry}}}}}"


# Time limits.


def test_every_scheduler_stops_a_job_at_its_limit(simulate):
    report = simulate(f"{HEADER},time_limit,deadline long,0,5000,8,1000,9000 next,0,100,8,100,")

    for name in ["giveway", *BASELINES]:
        result = report[name]
        assert (result["calendar"]["timed_out"], result["calendar"]["deadlines_missed"]) == (1, 1)
        # The first loses only its 30 s to stop, and the second starts at 1,030.
        assert (result["delay_s"]["mean"], result["delay_s"]["max"]) == (530, 1030)
        assert (result["finished"], result["preemptions"], result["redone_work_pct"]) == (2, 0, 0)
    assert any("longer than the time limit for 1 job" in note for note in report["notes"])


def test_the_run_log_has_only_the_released_outcomes(scenario):
    jobs = f"{HEADER},time_limit,checkpoint a,0,900,4,100, b,0,2000,4,,on-notice"
    loaded = scenario(jobs, policy=reserving("start: 1000, duration: 100"))

    rows = [row.split(",") for row in run_log(Simulation(loaded, Engine(loaded.policy)).run())]

    assert [(row[0], *row[4:]) for row in rows] == [
        ("a", "0", "130", "preempted"),
        ("b", "0", "880", "preempted"),
        ("b", "1100", "2280", "finished"),
    ]


@pytest.mark.parametrize(
    ("duration", "checkpoint", "last_run"),
    [
        (2000, "never", (1130, 3160, "finished")),  # Its restart alone is past the limit.
        (2001, "never", (1130, 3160, "timed-out")),
        (3000, "on-notice", (1130, 3160, "finished")),  # The first run did 1,000 s of it.
    ],
)
def test_each_run_gets_the_whole_limit(scenario, duration, checkpoint, last_run):
    loaded = scenario(
        f"{HEADER},time_limit,tier,checkpoint a,0,{duration},8,2000,standard,{checkpoint} "
        "b,1000,100,8,100,critical,"
    )

    assert runs_of(loaded) == {
        "a": [(0, 1030, "preempted"), last_run],
        "b": [(1030, 1130, "finished")],
    }


def test_limits_that_no_job_passes_add_nothing_to_the_report(simulate):
    report = simulate(
        f"{HEADER},time_limit a,0,900,8,900 b,0,7200,8,", "tiers: {standard: {max_time_limit: 1h}}"
    )

    assert report["giveway"]["delay_s"]["max"] == 900
    assert "calendar" not in json.dumps(report["results"])
    assert any("tiers' time limits are not applied" in note for note in report["notes"])


def test_work_that_the_limits_cut_off_is_no_gain(simulate):
    report = simulate(f"{HEADER},start,time_limit a,0,9000,8,0,60 b,0,1000,8,9000,")

    assert any(doubt["text"].startswith("89% of the work") for doubt in report["doubts"])


# Deadlines.

PROMOTED = (
    f"{HEADER},team,tier,checkpoint,time_limit,deadline,escalate "
    "long,0,20000,8,a,standard,on-notice,,, paper,100,900,8,b,experiment,,1000,5000,critical"
)


def test_only_a_policy_acts_on_a_deadline_and_all_are_scored_on_it(simulate):
    report = simulate(PROMOTED)

    def score(name):
        figures = report[name]["calendar"]
        return [figures[key] for key in ("deadlines_met", "deadlines_missed", "promotions")]

    assert score("giveway") == [1, 0, 1]
    assert [score(name) for name in BASELINES] == [[0, 1, 0]] * 3
    # It is promoted 150 s before its latest start, 4,000, and its victim takes 30 s to go.
    assert report["giveway"]["delay_s_by_team"]["b"]["max"] == 3880 - 100
    assert "Giveway would meet 1 of 1 deadline, against 0 today." in report["summary"]


@pytest.mark.parametrize(("until", "met", "missed"), [(4000, 0, 0), (4900, 1, 0)])
def test_a_deadline_past_the_end_of_a_cut_replay_is_not_missed(file, until, met, missed):
    jobs = file("\n".join(PROMOTED.split()))

    done = giveway("simulate", jobs, "--nodes", "1x8", "--until", str(until), "--json")

    figures = json.loads(done.stdout)["results"][0]["calendar"]
    assert (figures["deadlines_met"], figures["deadlines_missed"]) == (met, missed)


def test_what_really_happened_is_scored_too(simulate):
    report = simulate(
        f"{HEADER},start,time_limit,deadline a,0,100,1,0,100,100 b,0,100,1,1,100,100 c,0,1,1,0,,"
    )

    figures = report["actual"]["calendar"]
    assert (figures["deadlines"], figures["deadlines_met"], figures["promotions"]) == (2, 1, None)
    assert report["giveway"]["calendar"]["deadlines_met"] == 2


def test_a_tier_to_escalate_to_must_exist_and_be_of_use(simulate):
    jobs = f"{HEADER},time_limit,deadline,escalate_to a,0,9,1,9,99,"

    with pytest.raises(whatif.InputError, match=r"line 2, escalate: .* no tier 'critcal'"):
        simulate(jobs + "critcal")
    assert "1 job, such as a, cannot be promoted" in simulate(jobs + "Experiment")["notes"][0]


# Reservations and maintenance.

AROUND_MAINTENANCE = (
    f"{HEADER},checkpoint,time_limit saves,0,7200,4,on-notice, ends,0,1800,2,never,1800 "
    "stays,0,600,2,never,"
)


def test_maintenance_is_reported_beside_what_it_left_idle(simulate, scenario):
    policy = reserving("start: 3600, duration: 30m")

    report = simulate(AROUND_MAINTENANCE, policy)

    assert runs_of(scenario(AROUND_MAINTENANCE, policy=policy)) == {
        "saves": [(0, 3480, "cleared"), (5400, 5400 + 30 + 7200 - 3450, "finished")],
        "ends": [(0, 1800, "finished")],
        "stays": [(5400, 6000, "finished")],
    }
    figures = report["giveway"]["calendar"]["reservations"]
    # "stays" is kept from 2 free GPUs for the whole hour, and "saves" from 4 for the last 120 s.
    assert figures["idle_gpu_hours"] == pytest.approx(2 + 4 * 120 / HOUR, abs=1e-4)
    assert (figures["maintenance_gpu_hours"], figures["unused_gpu_hours"]) == (4, 0)
    assert (figures["stops"], report["giveway"]["preemptions"]) == (1, 0)
    assert [(p["start_s"], p["end_s"], p["clear_on_time"]) for p in figures["periods"]] == [
        (3600, 5400, True)
    ]
    assert report["priority"]["calendar"]["reservations"] == figures
    assert report["pooled"]["calendar"]["reservations"] is None
    assert any("no maintenance under pooled or fifo" in each for each in report["summary"])


def test_free_gpus_that_nobody_waits_for_are_not_idle_for_the_calendar(simulate):
    jobs = f"{HEADER},time_limit a,0,100,1,100 b,9000,100,1,"

    report = simulate(jobs, reserving("start: 3600, duration: 1h"))

    assert report["giveway"]["calendar"]["reservations"]["idle_gpu_hours"] == 0


@pytest.mark.parametrize(("lend", "idle"), [("true", 3 * 300 / HOUR), ("false", 3 + 3)])
def test_unused_gpus_are_counted_whether_or_not_they_are_lent(simulate, lend, idle):
    jobs = (
        f"{HEADER},team,checkpoint full,0,20000,4,a,never class,3600,3600,1,teaching,never "
        "borrower,3600,9000,3,a,on-notice"
    )
    policy = reserving(f"team: teaching, gpus: 4, start: 3600, duration: 2h, lend: {lend}")

    figures = simulate(jobs, policy)["giveway"]["calendar"]["reservations"]

    assert figures["unused_gpu_hours"] == 4 * 2 - 1
    assert figures["idle_gpu_hours"] == idle
    assert figures["maintenance_gpu_hours"] == 0


def test_a_job_that_waits_to_preempt_elsewhere_is_kept_from_booked_gpus_too(simulate):
    jobs = f"{HEADER},tier low,0,9000,8,experiment high,60,100,8,standard"
    policy = reserving("nodes: [n1], start: 3600, duration: 1h")

    result = simulate(jobs, policy, nodes=2)["giveway"]

    # Its victim would lose all its work, so it is still waiting when the maintenance begins.
    assert result["delay_s_by_tier"]["standard"]["max"] > 3600 - 60
    idle = result["calendar"]["reservations"]["idle_gpu_hours"]
    assert idle == pytest.approx(8 * (3600 - 60) / HOUR, abs=1e-4)


def test_a_protected_job_in_the_way_is_named(simulate):
    jobs = f"{HEADER},tier safe,0,90000,1,critical other,0,90000,1,standard"

    report = simulate(jobs, reserving("start: 86400, duration: 1h, lead_time: 1h"))

    [period] = report["giveway"]["calendar"]["reservations"]["periods"]
    assert (period["clear_on_time"], period["in_the_way"]) == (False, ["safe"])
    assert "In the way of slot at second 86,400: safe." in " ".join(report["summary"])


def test_a_period_that_outlasts_the_jobs_is_counted_whole(simulate):
    jobs = f"{HEADER},team class,0,1800,8,teaching"

    report = simulate(
        jobs, reserving("team: teaching, gpus: 8, start: 0, duration: 2h, repeat: daily")
    )

    figures = report["giveway"]["calendar"]["reservations"]
    assert (len(figures["periods"]), figures["unused_gpu_hours"]) == (1, 8 * 1.5)


@pytest.mark.parametrize("start", ["2030-03-04T11:00:00+01:00", "3600", "1898848800"])
def test_a_history_with_dates_takes_a_date_or_seconds(simulate, start):
    jobs = f"{HEADER},time_limit,deadline a,2030-03-04T09:00Z,2h,8,2h,2030-03-04T13:00Z"

    result = simulate(jobs, reserving(f"start: {start}, duration: 1h"))["giveway"]

    assert result["delay_s"]["max"] == 2 * HOUR
    assert result["calendar"]["deadlines_met"] == 1
    assert result["calendar"]["reservations"]["periods"][0]["start_s"] == HOUR


@pytest.mark.parametrize(
    ("submit", "entry", "problem"),
    [
        (0, "start: 2030-03-04T11:00:00Z", "are seconds, not dates, and reservations.slot starts"),
        (0, "start: 0, repeat: weekdays", "weekdays"),
        (0, "start: 0, team: teaching, gpus: 9", "asks for 9 GPUs, and the fleet has 8"),
        (9 * 10**10, "start: 0, repeat: daily", "would recur over 200,000 times"),
    ],
)
def test_a_reservation_that_does_not_suit_the_history_is_refused(file, submit, entry, problem):
    jobs = file(f"{HEADER}\na,0,60,1\nb,{submit},60,1")
    policy = file(reserving(f"{entry}, duration: 1h"), "policy.yaml")

    assert_refused(giveway("simulate", jobs, "--nodes", "1x8", "--policy", policy), problem)


def test_a_node_that_the_fleet_lacks_is_noted(simulate):
    report = simulate(f"{HEADER} a,0,100,1", reserving("nodes: [n7], start: 50, duration: 1h"))

    assert any("n7" in note for note in report["notes"])


@pytest.mark.parametrize("year", [2029, 2031])
def test_a_reservation_outside_the_history_is_noted(simulate, year):
    jobs = f"{HEADER},time_limit a,2030-03-04T09:00Z,2h,8,2h"

    report = simulate(jobs, reserving(f"start: {year}-01-01T00:00:00Z, duration: 1h"))

    [note] = [note for note in report["notes"] if "leaves out 1 reservation: slot" in note]
    assert "2030-03-04 09:00" in note
    assert report["giveway"]["calendar"]["reservations"]["periods"] == []


@pytest.mark.parametrize(
    "extra", ["", ", lead_time: 1h"], ids=["it never starts", "it is stopped each day"]
)
def test_a_replay_ends_though_a_job_never_fits_between_periods(simulate, extra):
    jobs = f"{HEADER},checkpoint never,0,{2 * DAY},4,never saves,0,{40 * DAY},4,on-notice"

    report = simulate(jobs, reserving(f"start: 43200, duration: 1h, repeat: daily{extra}"))

    result = report["giveway"]
    assert (result["finished"], result["never_started"]) == (1, 0 if extra else 1)
    # Each period costs the other its hour, 150 s of notice and 30 s to restart.
    assert result["delay_s"]["max"] == 42 * (HOUR + 180)
    assert len(result["calendar"]["reservations"]["periods"]) == 42
    assert result["calendar"]["reservations"]["idle_gpu_hours"] is None
    assert any("1 job never finished" in note for note in report["notes"])
    assert report["doubts"][0]["kind"] == "jobs-unfinished"


def test_a_job_that_waits_for_the_last_period_or_behind_a_long_run_is_not_given_up(scenario):
    jobs = f"{HEADER} a,0,{2 * DAY},8"
    daily = "start: 3600, duration: 1h, repeat: daily"

    [(start, _, _)] = runs_of(scenario(jobs, policy=reserving(f"{daily}, until: {90 * DAY}")))["a"]
    assert start == 89 * DAY + 2 * HOUR

    jobs = f"{HEADER},tier a,0,{90 * DAY},8,critical b,1,60,8,standard"
    policy = reserving(f"{daily}, nodes: [m]")
    assert runs_of(scenario(jobs, "node,gpus n,8 m,8", policy))["b"][0][0] == 90 * DAY


@pytest.mark.parametrize(
    ("entry", "spare"), [("nodes: [n2, n3]", 8), ("team: teaching, gpus: 16", 8)]
)
def test_a_smaller_fleet_still_has_what_is_reserved(simulate, entry, spare):
    jobs = f"{HEADER} a,0,9000,8"

    report = simulate(jobs, reserving(f"{entry}, start: 600, duration: 1h"), 4, sizing=True)

    assert report["smallest_fleet"]["giveway"]["spare_gpus"] == spare


def test_the_text_and_the_page_show_the_calendar(file, tmp_path):
    jobs = file("\n".join(AROUND_MAINTENANCE.split()))
    policy = file(reserving("start: 3600, duration: 30m"), "policy.yaml")
    page = tmp_path / "page.html"

    done = giveway("simulate", jobs, "--nodes", "1x8", "--policy", policy, "--html", page)

    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "GPU-hours idle for the calendar 2.13 2.13 ignored ignored" in rows
    assert "Periods clear on time 1 of 1 1 of 1 ignored ignored" in rows
    for text in (" ".join(rows), page.read_text()):
        assert "GPU-hours of maintenance" in text
        assert "no maintenance under pooled or fifo" in text
        assert "Deadlines met" not in text
