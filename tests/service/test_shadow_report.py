"""Shadow mode's report has exact figures, and counts nothing twice."""

import asyncio
import contextlib
import json
import time

import pytest

from giveway._model.resources import ALL_MODELS
from giveway._policy.prices import Prices
from giveway._policy.schema import Retention, Team
from giveway._service.metering.usage_report import PRICES, usage_report
from giveway._service.shadow.report import shadow_report, stored_prices
from giveway._store.ledger import shadow, tables, writing
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import Batch, Ending, Run, UsageInterval, VerdictKind
from giveway._web.over_time.views import ViewsOverTime
from tests.service.shadow_ledgers import HOUR, NOON, Shadow, a_day, verdict
from tests.support import assert_refused, giveway

URGENT = verdict("sooner", "urgent")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


def report(address, since=None, until=None):
    since, until = (None if at is None else NOON + at * HOUR for at in (since, until))
    with contextlib.closing(Ledger(str(address))) as ledger:
        return shadow_report(ledger, since, until, time.time(), stored_prices(ledger))


def stop(cause, lost_hours):
    return verdict("gave_way", "sweep", cause=cause, lost=lost_hours * HOUR)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_figures_of_a_day(request, path, database):
    address = path if database == "sqlite" else request.getfixturevalue("postgres").new_database()

    found = report(a_day(address))

    assert found["totals"] == {
        "sooner": {"jobs": 1, "seconds": 2 * HOUR, "gpu_hours": 16, "cost": 64},
        "gave_way": {"jobs": 1, "seconds": 2 * HOUR, "gpu_hours": 16, "cost": 64, "stops": 1}
        | {"lost_seconds": 3 * HOUR, "lost_gpu_hours": 24, "lost_cost": 96},
        "kept_waiting": {"jobs": 1, "seconds": 4 * HOUR, "gpu_hours": 16, "cost": 64},
        "idle": {"jobs": 1, "seconds": 14 * HOUR, "gpu_hours": 28, "cost": 42},
        "woke": {"jobs": 1, "seconds": 0, "gpu_hours": 0, "cost": 0},
    }
    [cluster] = found["clusters"]
    assert (cluster["watched_seconds"], cluster["unwatched_seconds"]) == (22 * HOUR, 2 * HOUR)
    assert cluster["gaps"] == [{"since": NOON + 6 * HOUR, "until": NOON + 8 * HOUR}]
    assert [(team["team"], team["gave_way"]["lost_cost"]) for team in found["teams"]] == [
        ("lab", 96),
        ("serving", 0),
        ("vision", 0),
    ]


@pytest.mark.parametrize("cut", [0, 1, 2, 7, 9.25])
def test_two_spans_add_up_to_the_whole(path, cut):
    a_day(path)

    whole, first, second = (report(path, *span) for span in [(-1, 30), (-1, cut), (cut, 30)])

    for kind, total in whole["totals"].items():
        for name in total.keys() - {"jobs"}:
            assert first["totals"][kind][name] + second["totals"][kind][name] == total[name]
    assert whole["clusters"][0]["unwatched_seconds"] == 9 * HOUR


def test_a_restart_and_a_second_server_count_nothing_twice(path):
    Shadow(path).sees(1, URGENT, stop("urgent", 5)).writes().sees(
        1, URGENT, stop("urgent", 5)
    ).stops()
    # This one has another policy, and so gives the same GPUs to another job.
    Shadow(path, at=1).sees(1, verdict("sooner", "other"), stop("other", 6)).stops()
    Shadow(path, at=1.5).sees(1.5, URGENT, stop("urgent", 6.5)).stops()
    Shadow(path, at=4).sees(1, URGENT, stop("urgent", 9)).stops()

    found = report(path)

    assert [(line["job"], line["seconds"]) for line in found["sooner"]] == [("urgent", 4 * HOUR)]
    [sweep] = found["gave_way"]
    assert (sweep["stops"], sweep["lost_seconds"]) == (1, 5 * HOUR)
    assert found["clusters"][0]["watched_seconds"] == 4 * HOUR


def test_a_job_that_gives_way_again_loses_only_its_later_work(path):
    Shadow(path).sees(1, stop("a", 5)).sees(2).sees(1, stop("b", 8)).stops()

    assert report(path)["gave_way"][0]["lost_seconds"] == 7 * HOUR
    assert report(path, since=2)["gave_way"][0]["lost_seconds"] == 2 * HOUR


def test_time_asleep_or_cut_off_is_a_gap(path):
    server = Shadow(path).sees(1, URGENT).sleeps(8).sees(1, URGENT)
    server.is_cut_off(2).sees(1, URGENT).stops()

    found = report(path)

    assert found["totals"]["sooner"]["seconds"] == 3 * HOUR
    assert [gap["until"] - gap["since"] for gap in found["clusters"][0]["gaps"]] == [28800, 7200]


def test_a_race_with_the_real_scheduler_is_no_gain_and_no_loss(path):
    Shadow(path).sees(4 / HOUR, URGENT, stop("urgent", 5)).sees(1).stops()

    assert report(path)["summary"][:2] == [
        "No job would have started sooner.",
        "No job would have given way.",
    ]


def test_two_clusters_are_both_counted(path):
    for source in ("one", "two"):
        Shadow(path, source=source).sees(1, URGENT).stops()

    assert report(path)["totals"]["sooner"]["seconds"] == 2 * HOUR


def test_verdicts_outlast_an_outage_of_the_ledger(tmp_path):
    (tmp_path / "folder").touch()
    path = tmp_path / "folder/ledger.db"
    server = Shadow(path).sees(1, URGENT).sees(1).writes()
    assert "The verdicts are kept in memory" in server.recorder.problem

    (tmp_path / "folder").unlink()
    server.stops()

    assert server.recorder.problem is None
    assert report(path)["totals"]["sooner"]["seconds"] == HOUR


def test_the_next_server_learns_who_is_still_kept_waiting(path):
    first, second = (verdict("kept_waiting", name) for name in ("ended", "runs"))
    Shadow(path).sees(1, first, second).sees(1, second).stops()

    with contextlib.closing(Ledger(str(path))) as ledger:
        standing = shadow.last_standing(ledger, "one", VerdictKind.KEPT_WAITING)

    assert [span.job for span in standing] == ["runs"]


def test_a_real_schedulers_savings_stay_as_they_are(path):
    def write_run(at, ending, source):
        names = dict.fromkeys(("key", "job", "kin", "team", "user", "tier", "node"), str(at))
        times = {"submitted_at": at, "started_at": at, "waited": 0, "attempt": 1}
        run = Run(**names, **times, gpus={"H100": 1000}, checkpoint="never")
        interval = UsageInterval(run, at, at + HOUR, ending=ending)
        prices = {PRICES: [{"H100": 10}, "$"]} if source == "real" else {}
        writing.write(ledger, Batch(source, 0, [interval], key_values=prices))

    reclaimed = Ending("reclaimed", "", idle=HOUR)
    with contextlib.closing(Ledger(str(path))) as ledger:
        write_run(NOON - 240 * HOUR, reclaimed, "real")
        write_run(NOON - 120 * HOUR, reclaimed, "real")
        write_run(NOON, Ending("requeued", ""), "shadow")  # It saw that end first.
        write_run(NOON, reclaimed, "real")
        server = Shadow(path, prices={"H100": 1}, retention=Retention(ledger=1))
        writer = server.monitoring.ledger_writer
        asyncio.run(writer._prune())
        assert asyncio.run(writer.is_news("a budget"))
        server.sees(5, verdict("idle", "notebook")).stops()

        assert writing.mark_once(ledger, "a budget")
        assert usage_report(ledger, 0, time.time(), time.time(), ["team"])["total"]["saving"] == 30
        assert stored_prices(ledger).stated == Prices({"H100": 1}, "$").stated
    assert report(path)["totals"]["idle"]["cost"] == 40


def test_a_trials_guarantees_show_on_its_own_dashboard_alone(path):
    def teams_chart(server):
        return asyncio.run(ViewsOverTime(server.monitoring).teams("day"))["teams"][0]["guarantee"]

    real = Shadow(path, teams={"lab": Team(guarantee={ALL_MODELS: 4000})})
    real.monitoring.ledger_writer.is_shadow = False
    trial = Shadow(path, at=1, teams={"lab": Team(guarantee={ALL_MODELS: 9000})})
    for server, hours in ((real, 0), (trial, 0), (real, 3), (trial, 2)):
        asyncio.run(server.sleeps(hours).monitoring.ledger_writer.write(everything=True))

    assert set(teams_chart(real)) == {None, 4}
    assert set(teams_chart(trial)) == {None, 9}
    real.stops()
    trial.stops()


def test_old_verdicts_are_pruned_from_a_real_schedulers_ledger(path):
    with contextlib.closing(Ledger(str(path))) as ledger:
        writing.write(ledger, Batch("real", 0, [], key_values={PRICES: [{}, "$"]}))
        for day in range(3):
            Shadow(path, at=24 * day).sees(1, verdict("idle", f"day {day}")).stops()
        server = Shadow(path, at=72, retention=Retention(ledger=1))

        asyncio.run(server.monitoring.ledger_writer._prune())

        server.monitoring.ledger_writer.close()
        with ledger.reading() as connection:
            kept = connection.execute(tables.shadow_verdicts.select())
            assert {row.job for row in kept} == {"day 1", "day 2"}


def test_the_command(path, tmp_path):
    def run(*words):
        return giveway("report", "--database", path, *words)

    assert_refused(run("--shadow"), "there is no ledger", exit_code=69)
    a_day(path)

    text = run("--shadow", "--html", tmp_path / "page.html").stdout

    assert "Shadow mode on Cluster one, from 2025-06-16 12:00 to 2025-06-17 12:00 UTC." in text
    assert "1 job would have given way, losing 24.00 GPU-hours of work, worth $96.00." in text
    assert "28.00 idle GPU-hours, worth $42.00, would have been taken back from 1 job." in text
    assert "It was not watched for 2h: 2h from 2025-06-16 18:00." in text
    assert "Decisions do not feed back" in text
    assert run("--html", "-").stdout.strip() == (tmp_path / "page.html").read_text().strip()
    priced = run("--shadow", "--json", "--price=10", "--since=2025-06-16T21:00")
    assert json.loads(priced.stdout)["totals"]["idle"]["cost"] == 180
    assert "was not watching in this period" in run("--shadow", "--until=2025-01-01").stdout
    assert "add --shadow" in run("--since=2025-06-01").stderr
    assert_refused(run("--shadow", "--csv"), "takes no FILE, --by, --csv")
    assert_refused(run("--html", path), "would be overwritten")


def test_what_was_not_judged_is_not_called_zero(path):
    Shadow(path, measures=False, judges_order=False).sees(1).stops()

    found = report(path)

    assert found["summary"] == ["Idle GPUs are unknown, since nothing measured their use."]
    assert "preemption stay Slurm's" in found["limits"][0]
    assert "giveway simulate" in found["limits"][0]
