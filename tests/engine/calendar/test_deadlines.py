"""A deadline puts a job first in its team, may promote it once, and stops nothing."""

import pytest

from giveway._model import events
from giveway._model.calendar import DeadlineState
from giveway._model.job import Outcome, QuotaClass
from giveway._policy.schema import CalendarEntry
from tests.engine.harness import Cluster

HOUR = 3600
AN_HOURS_JOB = {"time_limit": "1h", "duration": "59m"}


@pytest.mark.parametrize(("due_in", "goes_first"), [("3h", True), ("3d", False)])
def test_a_job_goes_first_in_its_team_as_its_latest_start_nears(cluster, due_in, goes_first):
    running = cluster.add_nodes(1, 1).run()
    older = cluster.submit(user="other")
    due = cluster.submit(due_in=due_in, **AN_HOURS_JOB)

    cluster.finish(running)

    assert (due.running, older.running) == (goes_first, not goes_first)


def test_the_earliest_latest_start_goes_first_and_a_higher_tier_before_any(cluster):
    cluster.add_nodes(1, 1).run(tier="critical", duration="11m")
    short = cluster.submit(tier="experiment", time_limit="1h", due_in="5h", duration="1m")
    long = cluster.submit(tier="experiment", time_limit="4h", due_in="6h", duration="1m")
    higher = cluster.submit(duration="1m")

    cluster.advance("1h")

    assert higher.starts < long.starts < short.starts


@pytest.mark.parametrize("guarantee", [0, 4])
def test_a_deadline_gains_nothing_against_another_team(guarantee):
    def starts_of_the_other_team(**lie):
        cluster = Cluster().add_nodes(1, 1).guarantee(a=guarantee, b=guarantee)
        cluster.run("c", tier="critical", duration="11m")
        jobs = [cluster.submit(team, time_limit="1h", duration="2m") for team in "abab"]
        cluster.submit("a", time_limit="1h", duration="2m", **lie)
        cluster.settle()
        return [job.starts[0] for job in jobs[1::2]]

    pairs = zip(starts_of_the_other_team(due_in="1h"), starts_of_the_other_team(), strict=True)

    assert all(with_the_lie <= without for with_the_lie, without in pairs)


def test_a_deadline_preempts_nobody_and_a_miss_stops_nothing(cluster):
    running = cluster.add_nodes(1, 1).run(duration="100m")
    submitted_at = cluster.now
    due = cluster.submit(due_in="2h", **AN_HOURS_JOB)

    cluster.settle()

    assert not running.notices
    assert due.outcome is Outcome.FINISHED
    assert due.flags == [
        ("deadline-at-risk", submitted_at + HOUR + 1),
        ("deadline-missed", submitted_at + 2 * HOUR + 1),
    ]


def test_small_teammates_let_gpus_gather_for_a_large_job_with_a_deadline(cluster):
    cluster.add_nodes(1, 4)
    for minutes in (10, 20, 30, 40):
        cluster.submit(duration=minutes * 60)
    due = cluster.submit(gpus=4, due_in="3h", **AN_HOURS_JOB)
    small = cluster.submit(duration="5h")
    brief = cluster.submit(time_limit="20m", duration="15m")

    cluster.advance("35m")
    assert brief.outcome
    assert small.reason.kind == "behind-deadline"
    cluster.advance("5m")

    assert due.running


@pytest.mark.parametrize("how", ["cancel", "hold", "other team", "deadline passes"])
def test_teammates_wait_no_longer_once_that_is_of_no_use(cluster, how):
    cluster.add_nodes(1, 4).run(gpus=2)
    due = cluster.submit(gpus=4, due_in="2h", **AN_HOURS_JOB)
    small = cluster.submit()
    assert small.waiting

    if how == "other team":
        cluster.submit("b", tier="critical")
    elif how == "deadline passes":
        cluster.advance("121m")
    else:
        getattr(cluster, how)(due)

    assert small.running


def test_a_job_is_promoted_once_when_it_must_be_and_meets_its_deadline(cluster):
    cluster.add_nodes(1, 1).run("b")
    due = cluster.submit(tier="experiment", due_in="5h", escalate_to="critical", **AN_HOURS_JOB)
    assert due.view.deadline.promote_at == cluster.now + 4 * HOUR - 150

    cluster.advance("270m")
    assert due.quota_class is QuotaClass.PROTECTED
    cluster.advance("1h")

    assert due.promotions == [due.job.deadline - HOUR - 150]
    assert due.ended_at <= due.job.deadline
    assert not due.flags


def test_a_job_that_gets_gpus_cheaply_is_never_promoted(cluster):
    cluster.add_nodes(1, 1)
    due = cluster.submit(tier="experiment", due_in="70m", escalate_to="critical", **AN_HOURS_JOB)

    cluster.settle()

    assert not due.promotions


@pytest.mark.parametrize(
    ("checkpoint", "saved"), [("on-notice", 2970), ("20m", 2400), ("never", 0)]
)
def test_saved_progress_puts_off_the_promotion(cluster, checkpoint, saved):
    cluster.add_nodes(1, 1)
    due = cluster.run(
        tier="experiment", time_limit="2h", due_in="9h", escalate_to="critical",
        checkpoint=checkpoint, since="50m",
    )  # fmt: skip
    other = cluster.submit("b", tier="critical")
    cluster.advance("5m")

    assert other.running
    overhead = 60 if checkpoint == "20m" else 0
    assert due.view.deadline.latest_start == due.job.deadline - 2 * HOUR + saved - overhead


def test_a_running_job_that_could_not_start_again_in_time_is_promoted(cluster):
    cluster.add_nodes(1, 1)
    due = cluster.run(
        tier="experiment", time_limit="4h", due_in="5h", escalate_to="critical", checkpoint="never"
    )
    assert not due.promotions

    cluster.advance("1h")

    assert due.quota_class is QuotaClass.PROTECTED


def test_promotions_keep_within_the_cap_and_the_next_follows_when_it_has_room(cluster):
    cluster.add_nodes(1, 2).team("a", protected=1).run("b", 2)
    traits = {"tier": "experiment", "time_limit": "1h", "due_in": "2h", "escalate_to": "critical"}
    first, second = (cluster.submit(**traits) for _ in "12")
    cluster.advance(HOUR - 150)
    assert (len(first.promotions), len(second.promotions)) == (1, 0)
    assert "no room under its cap" in second.view.deadline.promotion_refused

    cluster.advance("10m")
    cluster.finish(first)
    cluster.advance(30)

    assert second.quota_class is QuotaClass.PROTECTED


@pytest.mark.parametrize(
    ("rules", "refusal"),
    [
        ({"teams": ["b"]}, "team a may not use tier critical"),
        ({"max_time_limit": "30m"}, "tier critical allows a time limit of only 30m"),
    ],
)
def test_no_promotion_to_a_tier_that_the_job_could_not_have_asked_for(cluster, rules, refusal):
    cluster.add_nodes(1, 1).team("b").policy(tiers={"critical": rules}).run("b")
    due = cluster.submit(tier="experiment", due_in="1h", escalate_to="critical", **AN_HOURS_JOB)
    assert due.view.deadline.promotion_refused == refusal

    cluster.policy(tiers={})

    assert due.promotions


def test_a_sweep_is_flagged_once_and_promotion_makes_no_more_tasks(cluster):
    cluster.add_nodes(1, 1).run("b", tier="critical")
    sweep = cluster.submit(
        tier="experiment", array=1000, due_in="2h", escalate_to="standard", **AN_HOURS_JOB
    )

    cluster.advance("3h")

    assert [kind for kind, _ in sweep.flags] == ["deadline-at-risk", "deadline-missed"]
    assert [(len(task.promotions), task.flags) for task in sweep.tasks] == [(1, [])] * 2


def test_a_job_that_waits_for_another_is_flagged_but_not_promoted(cluster):
    first = cluster.add_nodes(1, 1).run()
    due = cluster.submit(after=[first], due_in="2h", escalate_to="critical", **AN_HOURS_JOB)

    cluster.advance("90m")

    assert (len(due.flags), due.promotions) == (1, [])
    cluster.finish(first)
    assert due.promotions


def test_a_restart_repeats_neither_a_flag_nor_a_promotion(cluster):
    cluster.add_nodes(1, 1).run("b", tier="critical")
    due = cluster.submit(tier="experiment", due_in="61m", escalate_to="standard", **AN_HOURS_JOB)
    cluster.advance("10m")

    cluster.restart()

    assert (len(due.flags), len(due.promotions)) == (1, 1)


def test_a_deadline_is_a_date(cluster):
    cluster.add_nodes(1, 1).run()
    due = cluster.submit(due_in="5h", **AN_HOURS_JOB)

    cluster.set_date("270m")

    assert due.view.deadline.state is DeadlineState.AT_RISK
    assert due.view.deadline.at == cluster.now + 1800


def test_a_deadline_can_be_changed_or_dropped(cluster):
    running = cluster.add_nodes(1, 1).run()
    older = cluster.submit()
    due = cluster.submit(due_in="3d", **AN_HOURS_JOB)

    cluster.send(events.DeadlineChanged(due.id, cluster.now + 1800, None))
    assert cluster.engine.queue_order() == [due.id, older.id]
    cluster.send(events.DeadlineChanged(due.id, None, None))
    cluster.finish(running)

    assert older.running
    assert due.view.deadline is None


@pytest.mark.parametrize("checkpoint", ["on-notice", "never"])
def test_the_latest_start_allows_for_maintenance_that_leaves_the_job_no_gpus(cluster, checkpoint):
    cluster.add_nodes(1, 1).run("b", tier="experiment")
    cluster.reserve("upgrade", nodes=["n0"], after="10h", duration="4h")
    due = cluster.submit(
        tier="experiment", time_limit="3h", duration="179m", due_in="15h", escalate_to="standard",
        checkpoint=checkpoint,
    )  # fmt: skip

    hours_before = 2 if checkpoint == "on-notice" else 3
    overhead = 60 if checkpoint == "on-notice" else 0
    assert (
        due.view.deadline.latest_start == cluster.now + (10 - hours_before) * HOUR - 750 - overhead
    )
    cluster.advance("15h")
    assert due.ended_at <= due.job.deadline


def test_a_long_job_is_urgent_from_one_time_limit_before_its_latest_start(cluster):
    cluster.add_nodes(1, 1).run()
    older = cluster.submit()
    due = cluster.submit(time_limit="1d", due_in="49h")

    assert cluster.engine.queue_order() == [older.id, due.id]
    assert cluster.advance("1h").engine.queue_order() == [due.id, older.id]


@pytest.mark.parametrize("obstacle", ["scattered", "another model"])
def test_teammates_do_not_wait_for_a_job_that_would_still_not_fit(cluster, obstacle):
    cluster.add_nodes(1, 4, model="H100").external("b", "n0", [0])
    cluster.add_nodes(1, 4, model="L4" if obstacle == "another model" else "H100")
    if obstacle == "scattered":
        cluster.external("b", "n1", [0])
    cluster.submit(gpus=4, models=["H100"], due_in="6h", **AN_HOURS_JOB)

    assert cluster.submit(models=["H100"]).running


@pytest.mark.parametrize("traits", [{"models": ["L4"]}, {"completes_gang": True}])
def test_a_teammate_on_another_model_or_the_rest_of_a_gang_does_not_wait(cluster, traits):
    cluster.add_nodes(1, 4, model="H100").add_nodes(1, 1, model="L4").run(models=["H100"])
    cluster.submit(gpus=4, models=["H100"], due_in="6h", **AN_HOURS_JOB)

    assert cluster.submit(**traits).running
    assert cluster.submit(models=["H100"]).waiting


def test_an_older_teammate_does_not_preempt_ahead_of_it(cluster):
    cluster.add_nodes(1, 1).run("b", tier="experiment", checkpoint="never", since="3h")
    older = cluster.submit(duration="10h")
    due = cluster.advance("30m").submit(due_in="5h", **AN_HOURS_JOB)

    cluster.advance("5h")

    assert due.starts < older.starts
    assert not due.flags


def test_promotion_to_an_unprotected_tier_allows_for_min_runtime_and_the_longest_grace(cluster):
    cluster.add_nodes(1, 1).run("b")

    due = cluster.submit(tier="experiment", due_in="5h", escalate_to="standard", **AN_HOURS_JOB)

    assert due.view.deadline.promote_at == cluster.now + 4 * HOUR - 300 - 630


def test_no_promotion_once_the_deadline_has_passed(cluster):
    first = cluster.add_nodes(1, 1).run()
    due = cluster.submit(after=[first], due_in="2h", escalate_to="critical", **AN_HOURS_JOB)

    cluster.advance("3h").finish(first)

    assert (due.running, due.promotions) == (True, [])


def test_a_restart_promotes_no_job_past_the_cap(cluster):
    cluster.add_nodes(1, 2).team("a", protected=1).run("b", 2, tier="critical")
    traits = {"tier": "experiment", "time_limit": "1h", "due_in": "2h", "escalate_to": "critical"}
    jobs = [cluster.submit(**traits) for _ in "12"]

    cluster.advance("1h").restart()

    assert [len(job.promotions) for job in jobs] == [1, 0]


@pytest.mark.parametrize(("busy_for", "after", "due_in"), [("8h", "10h", "15h"), (0, "2h", "7h")])
def test_protection_does_not_cost_a_saver_its_deadline_around_maintenance(
    cluster, busy_for, after, due_in
):
    cluster.add_nodes(1, 1).submit("b", duration=busy_for or 1)
    cluster.reserve("upgrade", nodes=["n0"], after=after, duration="4h")
    due = cluster.submit(
        tier="experiment", time_limit="170m", duration="169m", due_in=due_in, escalate_to="critical"
    )

    cluster.advance("20h")

    assert due.ended_at <= due.job.deadline


def test_the_latest_start_allows_for_two_entries_that_together_take_every_node(cluster):
    cluster.add_nodes(2, 1).run("b", tasks=2)
    for node in ("n0", "n1"):
        cluster.reserve(node, nodes=[node], after="10h", duration="4h")

    due = cluster.submit(checkpoint="never", time_limit="3h", due_in="15h")

    assert due.view.deadline.latest_start == cluster.now + 7 * HOUR - 750


def test_later_periods_of_a_reservation_put_a_deadline_in_danger(cluster):
    until = cluster.now + 72 * HOUR
    cluster.add_nodes(1, 1).reserve(
        team="class", gpus=1, after=0, duration="8h", repeat="daily", until=until
    )

    due = cluster.submit(time_limit="40h", duration="1h", due_in="50h")

    assert due.view.deadline.state is DeadlineState.AT_RISK


def test_a_drain_with_no_end_promotes_nobody_early(cluster):
    cluster.add_nodes(1, 1).run("b")
    due = cluster.submit(tier="experiment", due_in="30d", escalate_to="standard", **AN_HOURS_JOB)

    cluster.drain(fan=CalendarEntry(start=cluster.now))

    assert not due.promotions


@pytest.mark.parametrize(("return_delay", "is_promoted"), [(0, False), ("10m", True)])
def test_a_running_job_that_would_be_slow_to_come_back_is_promoted(
    cluster, return_delay, is_promoted
):
    cluster.add_nodes(1, 1)

    due = cluster.submit(
        tier="experiment",
        due_in="70m",
        escalate_to="critical",
        return_delay=return_delay,
        **AN_HOURS_JOB,
    )

    assert bool(due.promotions) == is_promoted


def test_a_promotion_that_the_cap_rules_out_is_refused_ahead_of_time(cluster):
    cluster.add_nodes(1, 1).team("a", protected=0).run("b")

    due = cluster.submit(tier="experiment", due_in="3d", escalate_to="critical", **AN_HOURS_JOB)

    assert due.view.deadline.promotion_refused == "team a may protect only 0 GPUs"
