"""A team's reserved GPUs are free at the start, in use until then, and lent while it is away."""

import pytest

from giveway._model import events
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.reasons import Booked, Cleared, PreemptionReason
from giveway._policy.schema import CalendarEntry
from tests.engine.harness import SAVE_TIME, seconds

HOUR = 3600
NOTICE_BEFORE = 150
"""The default grace, and half a minute in which to stop a job."""


def test_a_borrower_keeps_the_gpus_busy_and_is_gone_at_the_start(cluster):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    borrower = cluster.run("research", 4, tier="standard")
    cluster.advance(start - NOTICE_BEFORE - 1 - cluster.now)
    assert borrower.running

    cluster.advance(NOTICE_BEFORE + 1)
    student = cluster.submit("class", 4, tier="experiment", checkpoint="never")

    assert student.starts == [start]
    assert isinstance(borrower.notices[0].reason, Cleared)
    assert borrower.view.progress.preemptions == 0
    assert borrower.reason == Booked(cluster.booking().period)


def test_a_job_that_waited_for_the_reservation_starts_by_then(cluster):
    cluster.add_nodes(1, 4).guarantee(research=4)
    start = cluster.reserve(team="class", gpus=4)
    borrower = cluster.run("research", 4)
    student = cluster.submit("class", 4, tier="experiment", duration="1h")

    cluster.advance("3h")

    assert student.starts == [start - NOTICE_BEFORE + SAVE_TIME]
    assert not student.notices
    assert borrower.starts[1] == student.ended_at


def test_a_long_grace_gets_an_earlier_notice(cluster):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    slow = cluster.run("research", 4, grace="10m")

    cluster.advance("1h")

    assert slow.notices[0].deadline == start - 30


@pytest.mark.parametrize(
    ("traits", "starts"),
    [
        ({"checkpoint": "never", "time_limit": "50m"}, True),
        ({"checkpoint": "never", "time_limit": "59m"}, False),
        ({"checkpoint": "never"}, False),
        ({"checkpoint": "10m"}, False),
        ({"checkpoint": "on-notice"}, True),
        ({"checkpoint": "on-notice", "requeue": False}, False),
        ({"checkpoint": "on-notice", "preemptible": False}, False),
        ({"checkpoint": "on-notice", "tier": "critical"}, False),
        ({"checkpoint": "never", "tier": "critical", "time_limit": "50m"}, True),
    ],
)
def test_only_a_job_that_can_be_gone_in_time_gets_the_gpus(cluster, traits, starts):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4)

    job = cluster.submit("research", 4, **traits)

    assert job.running == starts
    if not starts:
        assert isinstance(job.reason, Booked)
        cluster.advance("4h")
        assert job.starts[0] == start + 2 * HOUR


def test_a_job_that_waits_is_told_what_would_let_it_start(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4, reason="lab 3")

    job = cluster.submit("research", 1, checkpoint="never")

    assert job.reason.describe(cluster.now) == (
        "the GPUs that it needs are set aside for reservation class of team class (lab 3), which "
        "begins in 1h and ends in 3h; it could use them if it had a time limit under 58m or saved "
        "on notice"
    )


def test_jobs_that_differ_only_in_their_grace_do_not_wait_for_each_other(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    slow = cluster.submit("research", checkpoint="never", time_limit="55m", grace="10m")

    quick = cluster.submit("research", checkpoint="never", time_limit="55m")

    assert (slow.running, quick.running) == (False, True)


def test_a_job_that_cannot_save_is_placed_elsewhere_and_one_that_can_leaves_it_room(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="1d")

    saver = cluster.submit("research", 4)
    plain = cluster.submit("research", 4, checkpoint="never")

    assert saver.devices == list(cluster.booking().devices["n0"])
    assert plain.running


def test_a_job_keeps_off_gpus_that_it_would_soon_have_to_leave_if_others_are_free(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="20m")

    saver = cluster.submit("research", 4)
    cluster.advance("3h")

    assert not saver.notices


def test_a_saver_is_moved_to_reserved_gpus_for_a_job_that_may_not_have_them(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="1d")
    short = cluster.submit("research", 4, duration="5m")
    saver = cluster.run("research", 4)
    assert short.outcome

    plain = cluster.submit("research", 4, checkpoint="never")
    cluster.advance("20m")

    assert saver.cause is PreemptionReason.CONSOLIDATION
    assert (saver.running, plain.running) == (True, True)


def test_a_waiting_job_is_told_when_the_gpus_that_came_free_are_reserved(cluster):
    cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after="1d")
    short = cluster.submit("research", 4, duration="5m")
    cluster.submit("research", 4, checkpoint="never")
    waiting = cluster.submit("research", 4, checkpoint="never")
    assert waiting.reason.kind == "no-room"

    cluster.finish(short)

    assert waiting.reason.kind == "reserved"


def test_unused_gpus_are_lent_after_a_few_minutes_and_taken_back_at_once(cluster):
    cluster.add_nodes(1, 4).guarantee(research=4)
    start = cluster.reserve(team="class", gpus=4)
    borrower = cluster.run("research", 4)
    cluster.advance(start + 301 - cluster.now)
    assert borrower.starts[1] == start + 300
    assert cluster.booking().unused == {"": 4000}

    student = cluster.submit("class", 2, tier="experiment")
    cluster.advance(SAVE_TIME)

    assert student.running
    assert borrower.cause is PreemptionReason.RESERVATION
    assert cluster.booking().unused == {"": 2000}


@pytest.mark.parametrize(
    ("entry", "traits"),
    [
        ({"lend": False}, {}),
        ({}, {"checkpoint": "never", "time_limit": "5m"}),
        ({}, {"grace": "9m"}),
    ],
)
def test_unused_gpus_are_not_lent(cluster, entry, traits):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after=0, **entry)

    job = cluster.submit("research", 4, **traits)
    cluster.advance("3h")

    assert job.starts[0] == start + 2 * HOUR


def test_not_even_a_protected_job_takes_the_gpus_from_the_team(cluster):
    start = cluster.add_nodes(1, 8).reserve(team="class", gpus=4, after=0)
    student = cluster.run("class", 4, tier="experiment")
    cluster.run("research", 4, tier="critical")

    urgent = cluster.submit("research", 4, tier="critical")
    cluster.advance("3h")

    assert urgent.starts == [start + 2 * HOUR + SAVE_TIME]
    assert len(student.notices) == 1


def test_gpus_that_a_student_leaves_go_to_the_next_before_any_borrower(cluster):
    cluster.add_nodes(1, 1).guarantee(research=1).reserve(team="class", gpus=1, after=0)
    first, second = (cluster.submit("class", tier="experiment", duration="20m") for _ in "12")
    borrower = cluster.submit("research")

    cluster.advance("30m")

    assert second.starts == [first.ended_at]
    assert not borrower.starts


def test_a_reservation_serves_a_teams_children(cluster):
    cluster.add_nodes(1, 2).team("school").team("class", parent="school")
    cluster.reserve(team="school", gpus=2, after=0, lend=False)

    assert cluster.submit("class", 2).running


def test_a_protected_job_in_the_way_is_reported_and_runs_on(cluster):
    cluster.add_nodes(1, 4)
    protected = cluster.run("fraud", 2, tier="critical")
    plain = cluster.run("research", 2, checkpoint="never")

    cluster.reserve(team="class", gpus=4)

    assert cluster.booking().in_the_way == (protected.id,)
    assert cluster.booking().losing_work == (plain.id,)
    cluster.advance("90m")
    assert not protected.notices
    assert plain.waiting


def test_a_job_does_not_become_protected_on_gpus_that_it_has_to_leave(cluster):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    job = cluster.run("fraud", 4)

    cluster.update(job, "critical")
    cluster.advance(start - cluster.now)

    assert job.waiting


def test_a_team_gets_its_gpus_though_another_has_reserved_them_for_later(cluster):
    cluster.add_nodes(1, 4).reserve("tuesday", team="b", gpus=4, after="1d")
    cluster.reserve("monday", team="a", gpus=4, after=0)

    job = cluster.submit("a", 4, checkpoint="never")

    assert job.running
    assert cluster.booking("tuesday").losing_work == (job.id,)


def test_a_reservation_recurs(cluster):
    start = cluster.add_nodes(1, 4).reserve(
        team="class", gpus=4, repeat="daily", lend=False, until=cluster.now + 50 * HOUR
    )
    borrower = cluster.submit("research", 4)

    cluster.advance("52h")

    assert borrower.starts[1:] == [start + hours * HOUR for hours in (2, 26, 50)]


def test_a_lead_time_lets_any_job_start_until_then(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after="3d", lead_time="1d")
    early = cluster.run("research", checkpoint="never", since="49h")

    late = cluster.submit("research", checkpoint="never")

    assert late.waiting
    assert cluster.booking().losing_work == (early.id,)


def test_with_preemption_off_no_job_is_stopped_for_a_team(cluster):
    cluster.add_nodes(1, 4).policy(preemption={"enabled": False})
    before = cluster.run("research", 2)
    cluster.reserve(team="class", gpus=4)

    after = cluster.submit("research", 2)
    cluster.advance("2h")

    assert (before.running, after.running) == (True, False)
    assert cluster.booking().in_the_way == (before.id,)


def test_nobody_is_preempted_for_a_job_that_would_then_be_too_late(cluster):
    cluster.add_nodes(1, 4)
    victim = cluster.run("x", 4, tier="experiment")
    cluster.reserve(team="class", gpus=4)

    cluster.submit("y", 4, tier="critical", time_limit="57m")

    assert not victim.notices


def test_a_borrower_that_turns_out_not_to_save_has_to_go(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after=0)
    cluster.advance("10m")
    borrower = cluster.run("research", 4)

    cluster.report_saves(borrower, at_notice=NoticeOutcome.UNSAVED)

    assert isinstance(borrower.notices[0].reason, Cleared)


def test_an_elastic_job_does_not_grow_into_a_reservation(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=2, after=0)

    job = cluster.run("research", 1, max_devices=4, since="1h")

    assert len(job.devices) == 2


def test_a_job_that_is_slow_to_exit_gets_its_notice_that_much_earlier(cluster):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    pod = cluster.run("research", 4, grace=0, time_to_exit=300)

    cluster.advance("1h")

    assert pod.notices[0].deadline == start - 301


def test_a_disruption_budget_keeps_a_job_in_the_way_until_it_allows_the_stop(cluster):
    cluster.add_nodes(1, 4).send(events.DisruptionBudgetChanged("b", 0))
    pod = cluster.run("research", 2, disruption_budgets=(("b", 1),))
    cluster.reserve(team="class", gpus=4)
    later = cluster.submit("research", 2, disruption_budgets=(("b", 1),))

    cluster.advance("70m")
    assert (cluster.booking().in_the_way, later.starts) == ((pod.id,), [])
    cluster.send(events.DisruptionBudgetChanged("b", 1))

    assert isinstance(pod.notices[0].reason, Cleared)
    assert cluster.booking().leaving == (pod.id,)


def test_what_is_lent_is_counted_among_what_is_unused(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after=0)
    cluster.run("class", 1)

    cluster.submit("research", 2)

    assert (cluster.booking().unused, cluster.booking().lent) == ({"": 3000}, {"": 2000})


def test_a_longer_time_limit_is_known_beforehand_to_be_in_the_way(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4)
    job = cluster.submit("fraud", tier="critical", time_limit="30m")

    assert cluster.engine.periods_outlasted(job.id, 40 * 60) == []
    assert cluster.engine.periods_outlasted(job.id, HOUR) == [(cluster.booking().period, True)]


def test_a_card_that_a_team_has_reserved_twice_is_neither_missing_nor_unused_twice(cluster):
    cluster.add_nodes(1, 4).reserve("weekly", team="class", cards=[0], after=0)

    cluster.reserve("extension", team="class", cards=[0, 1], after=0)

    assert [(each.missing, each.unused) for each in cluster.engine.bookings()] == [
        (0, {"": 1000}),
        (0, {"": 1000}),
    ]


def test_a_job_of_the_team_gets_gpus_of_two_reservations_together(cluster):
    cluster.add_nodes(1, 8).guarantee(research=8)
    cluster.reserve("weekly", team="class", gpus=4, after=0)
    cluster.reserve("extension", team="class", gpus=4, after=0)
    cluster.advance("10m").run("research", 8)

    student = cluster.submit("class", 8)
    cluster.advance(SAVE_TIME)

    assert student.running


@pytest.mark.parametrize("how", ["preemption off", "protected", "a longer one of its own"])
def test_next_weeks_class_does_not_keep_out_todays(cluster, how):
    cluster.add_nodes(2, 4).run("x", 4, tier="critical")
    cluster.policy(preemption={"enabled": how != "preemption off"})
    if how == "a longer one of its own":
        cluster.add_nodes(1, 1).reserve("term", team="class", nodes=["n2"], after=0, duration="30d")
    cluster.reserve(team="class", gpus=4, after=0)
    cluster.reserve("next-week", team="b", gpus=4, after="7d")

    tier = "critical" if how == "protected" else "standard"

    assert cluster.submit("class", 4, checkpoint="never", tier=tier).running


@pytest.mark.parametrize(
    ("team", "after", "starts"), [(None, "3h", True), (None, "1h", False), ("b", "7m", False)]
)
def test_but_maintenance_within_the_period_does_and_so_does_an_imminent_class(
    cluster, team, after, starts
):
    cluster.add_nodes(1, 4).reserve(team="class", nodes=["n0"], after=0)
    cluster.drain(later=CalendarEntry(team=team, start=cluster.now + seconds(after), duration=HOUR))

    assert cluster.submit("class", 4, checkpoint="never").running == starts


@pytest.mark.parametrize(("cpus", "starts"), [(16, True), (17, False)])
def test_the_team_gets_the_cpus_that_go_with_its_gpus(cluster, cpus, starts):
    cluster.add_nodes(1, 8, cpus=32).reserve(team="class", gpus=4, after=0)
    cluster.run("research", 4, cpus=32, checkpoint="never")

    student = cluster.submit("class", 4, cpus=cpus)
    cluster.advance("2m")

    assert student.running == starts


def test_the_teams_job_is_not_preempted_for_its_cpus(cluster):
    cluster.add_nodes(1, 8, cpus=32).reserve(team="class", gpus=4, after=0)
    student = cluster.run("class", 4, cpus=8, tier="experiment")

    cluster.submit("research", 1, cpus=30, tier="critical")

    assert not student.notices


def test_another_teams_overdue_job_does_not_keep_the_team_waiting(cluster):
    cluster.add_nodes(1, 4).policy(preemption={"max_overtake": "10m"})
    cluster.run("research", 1, checkpoint="never", duration="9h")
    large = cluster.submit("research", 4, time_limit="1m")
    cluster.run("research", 1, duration="1m", since="20m")
    assert large.reason.kind == "overdue"

    cluster.reserve(team="class", gpus=2, after="20m")
    cluster.advance("19m")
    student = cluster.submit("class", 2, tier="experiment", checkpoint="never")
    cluster.advance("1m")

    assert student.running


def test_a_short_period_is_lent_after_a_tenth_of_it(cluster):
    start = cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after=0, duration="10m")
    borrower = cluster.submit("research", 4)

    cluster.advance("2m")

    assert borrower.starts == [start + 60]


def test_a_gpu_that_a_protected_job_keeps_is_neither_unused_nor_lent(cluster):
    cluster.add_nodes(1, 8).run("fraud", 5, tier="critical")
    cluster.reserve(team="class", gpus=4, after=0)

    cluster.run("class", 3)
    cluster.restart()

    assert (cluster.booking().unused, cluster.booking().lent) == ({}, {})
    assert len(cluster.booking().in_the_way) == 1


def test_a_waiting_job_learns_when_it_has_become_too_late_for_it(cluster):
    cluster.add_nodes(1, 4).reserve(team="class", gpus=4, after="2h")
    cluster.submit("fraud", 4, tier="critical", time_limit="100m")
    job = cluster.submit("research", 4, checkpoint="never", time_limit="1h")

    cluster.advance("58m")
    assert job.reason.kind == "no-room"
    cluster.advance(1)

    assert job.reason.kind == "reserved"
