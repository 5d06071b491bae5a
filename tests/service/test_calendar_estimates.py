"""Estimates follow reservations, maintenance and promotions, and judge deadlines by them."""

import asyncio
from types import SimpleNamespace

import pytest

from giveway._engine import Engine
from giveway._model.decisions import FlagDeadline
from giveway._model.events import DeadlineForecast
from giveway._policy.schema import CalendarEntry
from giveway._service.start_estimates import (
    deadline_verdicts,
    deadline_watch,
    estimate_starts,
    start_estimate_report,
    verdicts,
)
from giveway._service.start_estimates.deadline_watch import DeadlineWatch
from giveway._store.ledger.rows import Wait
from tests.engine.harness import Cluster
from tests.service.test_start_estimates import HOUR, LONG, crowd, dry_run, hours_until, look

DAY = 24 * HOUR
CANNOT_SAVE = {"checkpoint": "never", "grace": 0}
TEN_MINUTE_WAITS = [Wait("a", "standard", 1000, 600)] * 30


@pytest.fixture
def cluster():
    return Cluster(auditor=lambda engine: engine)


def outlook(cluster, job, waits=TEN_MINUTE_WAITS):
    async def past_waits():
        return waits

    made = asyncio.run(estimate_starts(cluster.engine, cluster.now, [job.id], (), past_waits))
    return start_estimate_report(made, job.id)


def monitoring_of(cluster, waits=()):
    async def recent_waits():
        return await waits() if callable(waits) else waits

    return SimpleNamespace(
        engine=cluster.engine,
        bookings=[],
        send_events=lambda batch: cluster.send(*batch),
        clock=SimpleNamespace(now=lambda: cluster.now),
        ledger_writer=SimpleNamespace(recent_waits=recent_waits),
    )


def verdict(cluster, job, waits=()):
    found = asyncio.run(deadline_verdicts(monitoring_of(cluster, waits), [job.id]))[job.id]
    return f"{found['verdict']}: {found['text']}"


# Forecasts.


@pytest.mark.parametrize("date_ahead", [0, "5d"])
def test_a_job_that_waits_for_maintenance_starts_at_its_end(cluster, date_ahead):
    cluster.add_nodes(1, gpus=1).set_date(date_ahead)
    cluster.drain(
        **{
            "drain 1": CalendarEntry(
                start=cluster.now + cluster.date_ahead + HOUR, duration=2 * HOUR
            )
        }
    )
    job = cluster.submit(time_limit="2h", **CANNOT_SAVE)

    report = outlook(cluster, job)

    assert (report["start_at"], report.get("rough")) == (cluster.now + 3 * HOUR, None)
    assert "like_jobs" not in report


def test_starts_around_a_reservation_are_what_then_happens(cluster):
    start = cluster.add_nodes(1, gpus=2).reserve(team="class", gpus=2, lend=False)
    cluster.run("a", 2, time_limit="3h", duration="3h", exits=False)
    student = cluster.submit("class", 2, tier="experiment", time_limit="1h", **CANNOT_SAVE)
    later = cluster.submit("a", 2, tier="experiment", time_limit="1h")

    made = look(cluster, student, later)

    assert start - 60 <= made.estimate_of(student.id).start_at <= start
    # The job that was cleared comes back first, and has its whole time limit and grace again.
    assert made.estimate_of(later.id).start_at == start + 2 * HOUR + 3 * HOUR + 120


def test_a_promotion_brings_the_start_forward(cluster):
    cluster.add_nodes(1, gpus=1).run("b", time_limit="10h")
    job = cluster.submit(tier="experiment", time_limit="1h", due_in="4h", escalate_to="critical")

    assert hours_until(cluster, job) == pytest.approx(3, abs=0.05)
    assert "once it is promoted" in verdict(cluster, job)


@pytest.mark.parametrize("waiting", [1, 90])
def test_what_recurs_neither_uses_up_the_effort_nor_invents_a_start(cluster, monkeypatch, waiting):
    cluster.add_nodes(2, gpus=2)
    for hours in (1, 5, 9):
        cluster.reserve(f"r{hours}", team="class", nodes=["n1"], after=f"{hours}h", repeat="daily")
    month = cluster.run("a", 2, tier="critical", time_limit="30d", grace=0)
    cluster.run("b", 2)
    never = crowd(cluster, waiting, gpus=4, time_limit=None, checkpoint="never")[0]
    after_a_month = cluster.submit("a", 2, time_limit="1d", tier="critical", may_preempt=False)
    calls = []
    handle = Engine.handle
    monkeypatch.setattr(Engine, "handle", lambda *words: calls.append(1) or handle(*words))

    made = look(cluster, never, after_a_month)

    assert made.estimate_of(never.id).start_at is None
    assert made.estimate_of(after_a_month.id).start_at == month.starts[0] + 30 * DAY
    assert made.estimate_of(after_a_month.id).is_rough
    assert len(calls) < 400


def test_a_job_that_fits_between_no_two_periods_has_no_start(cluster):
    cluster.add_nodes(1, gpus=1).reserve(repeat="daily")

    assert hours_until(cluster, cluster.submit(time_limit="23h", **CANNOT_SAVE)) is None
    assert hours_until(cluster, cluster.submit(time_limit="21h", **CANNOT_SAVE)) == 3


def test_a_job_from_far_back_that_a_reservation_takes_past_the_first_is_reckoned_with(cluster):
    cluster.add_nodes(1, gpus=1).reserve(team="class", gpus=1, after="30m", duration="5h")
    cluster.run("a", time_limit="20m", **CANNOT_SAVE)
    first = crowd(cluster, LONG, time_limit=2 * HOUR, checkpoint="never")[0]
    cluster.submit("class", tier="experiment", time_limit="8h", preemptible=False)

    assert hours_until(cluster, first) > 8


# Rough estimates.


def test_a_rough_start_is_put_off_by_maintenance_and_never_falls_in_it(cluster):
    cluster.add_nodes(1, gpus=1).reserve(after="150h", duration="100h")
    queue = crowd(cluster, LONG, checkpoint="never")

    made = look(cluster, *queue[1:])

    hours = [(made.estimate_of(job.id).start_at - cluster.now) / HOUR for job in queue[1:]]
    assert not [each for each in hours if 149 < each < 250]
    assert hours[-1] == pytest.approx(LONG + 100, abs=2)


def test_a_rough_start_keeps_off_a_reservation_only_a_job_that_could_not_leave(cluster):
    cluster.add_nodes(1, gpus=1).reserve(team="class", gpus=1, after="300h", duration="200h")
    crowd(cluster, LONG)
    saves, cannot = (crowd(cluster, 1, checkpoint=how)[0] for how in ("on-notice", "never"))

    assert (hours_until(cluster, saves), hours_until(cluster, cannot)) == (LONG, 500)


def test_jobs_that_the_calendar_keeps_out_do_not_hide_one_that_fits_before_it(cluster):
    cluster.add_nodes(1, gpus=1).reserve(after="1000h")
    crowd(cluster, LONG, time_limit=2000 * HOUR, checkpoint="never")
    short = crowd(cluster, LONG, checkpoint="never")

    assert [hours_until(cluster, job) for job in (short[1], short[-1])] == [1, LONG - 1]


def test_no_rough_start_is_promised_during_a_drain_with_no_end(cluster):
    cluster.add_nodes(1, gpus=1).drain(**{"drain 1": CalendarEntry(start=cluster.now)})

    assert hours_until(cluster, crowd(cluster, LONG)[-1]) is None


def test_far_back_a_reservation_a_promotion_and_a_near_deadline_still_count(cluster):
    cluster.add_nodes(1, gpus=1).reserve(team="class", gpus=1, after="50h")
    crowd(cluster, LONG)
    low = {"tier": "experiment", "time_limit": HOUR, "grace": 0}
    student = cluster.submit("class", **low)
    promoted = cluster.submit("b", due_in="21h", escalate_to="critical", **low)
    urgent = cluster.submit(due_in="5h", time_limit=HOUR, grace=0)

    assert hours_until(cluster, student) == 50
    assert hours_until(cluster, promoted) == pytest.approx(20, abs=0.1)
    assert look(cluster, urgent).places[urgent.id] == 1


# Like jobs.


def test_like_jobs_speak_only_where_time_limits_do_not(cluster):
    running = cluster.add_nodes(1, gpus=1).run()
    job = cluster.submit()
    assert outlook(cluster, job)["like_jobs"]["within"] == 600
    cluster.advance("4m")
    assert outlook(cluster, job)["like_jobs"]["within"] == 360

    cluster.finish(running)
    cluster.finish(job)
    cluster.run(time_limit="1h")

    assert "like_jobs" not in outlook(cluster, cluster.submit())


def test_like_jobs_speak_beside_a_start_that_only_the_calendar_gives(cluster):
    cluster.add_nodes(1, gpus=1).run(tier="experiment")
    cluster.policy(preemption={"enabled": False}).reserve(after="6d")

    report = outlook(cluster, cluster.submit(time_limit="1h"))

    assert report["start_at"] > cluster.now + 5 * DAY
    assert report["like_jobs"]["within"] == 600


@pytest.mark.parametrize("after", ["5m", "65m"])
def test_like_jobs_promise_no_start_on_gpus_that_will_be_closed(cluster, after):
    cluster.add_nodes(1, gpus=1).run(tier="critical")
    cluster.reserve(after=after)

    assert "like_jobs" not in outlook(cluster, cluster.submit(time_limit="1h", **CANNOT_SAVE))


def test_like_jobs_say_nothing_of_a_job_that_is_not_in_line(cluster):
    running = cluster.add_nodes(1, gpus=1).run()

    assert "like_jobs" not in outlook(cluster, cluster.submit(after=[running]))
    assert "like_jobs" not in outlook(cluster, cluster.submit("a", 2))


# Deadlines.


@pytest.mark.parametrize(
    ("ahead", "due_in", "waits", "said"),
    [
        ("2h", "4h", (), "safe: Its deadline looks safe: it should end in time, unless"),
        ("2h", "150m", (), "in-danger: Its deadline is in danger: it ends too late"),
        ("2h", "30m", (), "in-danger: Its deadline is in danger: it has too little time"),
        (None, "4h", (), "unknown: Giveway cannot tell"),
        (None, "4h", TEN_MINUTE_WAITS, "safe: Its deadline looks safe: most like jobs"),
        (None, "65m", TEN_MINUTE_WAITS, "in-danger: Its deadline is in danger: like jobs"),
    ],
)
def test_the_verdict_on_a_waiting_job(cluster, ahead, due_in, waits, said):
    cluster.add_nodes(1, gpus=1).run(time_limit=ahead)

    assert verdict(cluster, cluster.submit(time_limit="1h", due_in=due_in), waits).startswith(said)


@pytest.mark.parametrize(("due_in", "said"), [("3h", "in-danger"), ("9h", "safe")])
def test_a_job_that_runs_is_judged_with_the_time_that_a_reservation_takes(cluster, due_in, said):
    cluster.add_nodes(1, gpus=1).reserve(team="class", gpus=1, duration="4h")
    cluster.submit("class", time_limit="4h", begin="1h")

    found = verdict(cluster, cluster.run(time_limit="2h", due_in=due_in))

    assert found.startswith(said)


def test_a_job_that_ends_within_its_grace_of_the_deadline_is_safe_and_then_missed(cluster):
    job = cluster.add_nodes(1, gpus=1).submit(time_limit="1h", due_in=3 * HOUR + 10, begin="2h")
    late = cluster.submit(time_limit="1h", due_in="1h", begin="2h")
    assert verdict(cluster, job).startswith("safe")

    cluster.advance("61m")

    assert verdict(cluster, late).startswith("missed")


@pytest.mark.parametrize(
    ("tasks", "due_in", "said"),
    [(4, "5h", "safe"), (6, "5h", "in-danger"), (5000, "300d", "unknown")],
)
def test_a_sweep_is_judged_by_its_last_task(cluster, tasks, due_in, said):
    sweep = cluster.add_nodes(1, gpus=1).submit(array=tasks, time_limit="1h", due_in=due_in)

    assert verdict(cluster, sweep).startswith(said)


@pytest.mark.parametrize(
    ("hours", "said"), [(LONG / 2, "in-danger"), (2 * LONG, "unknown"), (4 * LONG, "safe")]
)
def test_a_rough_start_needs_a_wide_margin(cluster, hours, said):
    crowd(cluster.add_nodes(1, gpus=1), LONG)
    due = {"time_limit": HOUR, "due_in": hours * HOUR, "tier": "experiment"}

    assert verdict(cluster, cluster.submit(**due)).startswith(said)
    assert dry_run(cluster, **due)["deadline"]["verdict"] == said


def test_no_forecast_is_made_for_a_job_with_no_deadline_or_one_that_runs(cluster, monkeypatch):
    running = cluster.add_nodes(1, gpus=1).run(time_limit="1h", due_in="2h")
    waiting = cluster.submit()
    monkeypatch.setattr(verdicts, "estimate_starts", pytest.fail)

    found = asyncio.run(deadline_verdicts(monitoring_of(cluster), [running.id, waiting.id, "gone"]))

    assert {job_id: each["verdict"] for job_id, each in found.items()} == {running.id: "safe"}


def test_an_estimate_that_hangs_holds_up_no_answer(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=1).run()
    monkeypatch.setattr(verdicts, "ANSWER_WITHIN", 0.1)
    job = cluster.submit(time_limit="1h", due_in="4h")

    assert "took too long" in verdict(cluster, job, lambda: asyncio.Event().wait())


@pytest.mark.parametrize(
    ("traits", "said"),
    [
        (
            {"requeue_at_limit": True},
            "cannot tell whether its deadline is safe: it is queued again",
        ),
        ({"requeue_at_limit": True, "array": 2}, "it is queued again at its time limit"),
        ({"begin": "6h"}, "in danger: its --begin is after the deadline"),
        ({"begin": "270m"}, "in danger: its --begin is after its latest start"),
        ({"array": 6}, "in danger: its last task ends too late"),
    ],
)
def test_a_job_that_is_alone_blames_no_other(cluster, traits, said):
    cluster.add_nodes(1, gpus=1).reserve(after="30d")

    assert said in verdict(cluster, cluster.submit(time_limit="1h", due_in="5h", **traits))


def test_a_far_begin_is_judged_by_the_wait_after_it(cluster):
    cluster.add_nodes(1, gpus=2).reserve(team="class", gpus=1, repeat="weekly")

    job = cluster.submit(time_limit="6h", begin="15d", due_in="16d")

    assert verdict(cluster, job).startswith("safe")


@pytest.mark.parametrize(
    ("entry", "traits", "never"),
    [
        ({}, {"time_limit": "10d"}, True),
        ({}, {}, True),
        ({}, {"time_limit": "6d"}, False),
        ({}, {"checkpoint": "on-notice"}, False),
        ({"lead_time": "1d"}, {"time_limit": "10d"}, False),
        ({"repeat": None}, {"time_limit": "10d"}, False),
    ],
)
def test_only_a_job_that_never_fits_is_told_so(cluster, entry, traits, never):
    cluster.add_nodes(1, gpus=8).reserve("upgrade", after="1m", duration="10m")
    cluster.reserve(**{"team": "class", "gpus": 4, "repeat": "weekly"} | entry)
    due = {"due_in": "90d"} if "time_limit" in traits else {}

    job = cluster.submit("a", 8, **CANNOT_SAVE | traits | due)

    assert ("will never fit" in job.view.reason.describe(cluster.now)) == never
    if due:
        assert (
            "never fits between the periods of reservation class" in verdict(cluster, job)
        ) == never


@pytest.mark.parametrize("array", [None, 3])
@pytest.mark.parametrize(("lasts", "said"), [(HOUR, "unknown"), (None, "in-danger")])
def test_the_calendar_is_blamed_only_while_it_is_in_the_way(cluster, array, lasts, said):
    cluster.add_nodes(1, gpus=1).run(tier="critical")
    cluster.drain(**{"drain 1": CalendarEntry(start=cluster.now, duration=lasts)})

    found = verdict(cluster, cluster.submit(time_limit="1h", due_in="9d", array=array))

    assert found.startswith(said)
    assert ("set aside for maintenance (drain 1) until too late" in found) == (lasts is None)


def decisions_of(cluster, monkeypatch):
    made = []
    handle = cluster.engine.handle
    monkeypatch.setattr(
        cluster.engine, "handle", lambda *words: (new := handle(*words), made.extend(new))[0]
    )
    return made


def test_danger_from_the_calendar_names_the_period(cluster, monkeypatch):
    job = cluster.add_nodes(1, gpus=1).run(time_limit="6h", due_in="7h", **CANNOT_SAVE)
    made = decisions_of(cluster, monkeypatch)

    cluster.reserve(after="2h", duration="4h", reason="new driver")

    [flag] = (each for each in made if isinstance(each, FlagDeadline))
    for text in (flag.reason.describe(cluster.now), verdict(cluster, job)):
        assert "in danger: maintenance (new driver) takes the GPUs that it needs" in text


def test_a_forecast_flags_once_decides_nothing_else_and_can_be_taken_back(cluster, monkeypatch):
    ahead = cluster.add_nodes(1, gpus=1).run(time_limit="9h")
    job = cluster.submit(tier="experiment", time_limit="1h", due_in="5h")
    watch = DeadlineWatch(monitoring_of(cluster))
    made = decisions_of(cluster, monkeypatch)
    states = []

    for time_limit in ("9h", "1h", "9h"):
        cluster.update(ahead, time_limit=time_limit)
        cluster.advance("31s")
        asyncio.run(watch.look())
        states.append(job.view.deadline.state)

    assert states == ["at-risk", "on-track", "at-risk"]
    assert [type(each) for each in made] == [FlagDeadline]
    assert "it ends too late" in made[0].reason.describe(cluster.now)


def test_a_forecast_for_another_deadline_is_void(cluster):
    job = cluster.add_nodes(1, gpus=1).run(time_limit="1h", due_in="5h")

    cluster.send(DeadlineForecast(job.id, job.view.job.deadline - 1, "it is late"))

    assert job.view.deadline.state == "on-track"


def test_the_watch_judges_nothing_without_a_deadline_or_a_change(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=1).run()
    watch = DeadlineWatch(monitoring_of(cluster))
    calls = []
    monkeypatch.setattr(
        deadline_watch,
        "deadline_verdicts",
        lambda *words: calls.append(1) or deadline_verdicts(*words),
    )
    asyncio.run(watch.look())
    assert calls == []

    cluster.submit(time_limit="1h", due_in="5h")
    asyncio.run(watch.look())
    asyncio.run(watch.look())

    assert calls == [1]
