"""Maintenance empties its nodes or cards by its start, and counts no failure."""

import pytest
from msgspec.structs import replace

from giveway._model.decisions import CancelEviction
from giveway._model.events import DisruptionBudgetChanged
from giveway._model.job import Outcome
from giveway._model.resources import Device, Slice
from giveway._policy.schema import CalendarEntry
from tests.engine.devices import mig_slices, profile
from tests.engine.harness import SAVE_TIME

HOUR = 3600


def test_jobs_leave_by_the_start_and_come_back_elsewhere_or_afterwards(cluster):
    cluster.add_nodes(2, 4)
    first, second = cluster.run("a", 4, retries=1), cluster.run("a", 4, checkpoint="never")
    start = cluster.reserve("upgrade", nodes=["n0", "n1"], reason="new driver")
    cluster.advance("50m").add_nodes(1, 4)

    cluster.advance(start - cluster.now)

    assert first.nodes == ["n2"]
    assert not second.placement
    assert second.notices[0].reason.describe(cluster.now) == (
        "giving way to maintenance (new driver), which ends in 2h"
    )
    cluster.advance("3h")
    assert second.starts[1] == start + 2 * HOUR
    assert (first.view.progress.retries, first.view.progress.preemptions) == (0, 0)


def test_a_node_is_emptied_of_jobs_without_gpus_too_but_cards_are_not(cluster):
    cluster.add_nodes(1, 4)
    job = cluster.run("a", 0)
    other_card = cluster.run("a", 1)

    cluster.reserve("cards", cards=[2, 3], after=0, duration="1h")
    assert (job.running, other_card.running) == (True, True)
    cluster.reserve("node", nodes=["n0"], after=0)

    assert job.notices
    assert other_card.notices


def test_a_card_stands_for_its_mig_slices(cluster):
    cards = [Device("H100", slice=Slice(0))] * 2
    large, small = mig_slices("7g.80gb", "1g.10gb")
    cluster.add_nodes(1, [*cards, replace(large, part_of=0), replace(small, part_of=1)])
    on_first = cluster.run("a", device_request=profile("7g.80gb"))
    on_second = cluster.run("a", device_request=profile("1g.10gb"))

    cluster.reserve("fan", cards=[1], after=0)

    assert (bool(on_first.notices), bool(on_second.notices)) == (False, True)


def test_a_gang_leaves_whole_if_one_of_its_nodes_is_wanted(cluster):
    cluster.add_nodes(3, 4)
    gang = cluster.run("a", 4, tasks=2)
    wanted = gang.nodes[0]

    cluster.reserve("upgrade", nodes=[wanted])
    cluster.advance("1h")

    assert len(gang.nodes) == 2
    assert wanted not in gang.nodes


def test_a_job_that_will_reach_its_time_limit_first_is_left_alone(cluster):
    cluster.add_nodes(1, 4).reserve("upgrade", nodes=["n0"])
    job = cluster.submit("a", 4, checkpoint="never", time_limit="58m", duration="58m")

    cluster.advance("1h")

    assert job.outcome is Outcome.FINISHED


def test_maintenance_stops_jobs_even_with_preemption_off(cluster):
    cluster.add_nodes(1, 4).policy(preemption={"enabled": False})
    job = cluster.run("a", 4)

    cluster.reserve("upgrade", nodes=["n0"])
    cluster.advance("1h")

    assert job.waiting


def test_a_drain_from_now_gives_the_full_grace_and_lasts_until_it_is_undone(cluster):
    cluster.add_nodes(1, 4)
    job = cluster.run("a", 4, checkpoint="never")

    cluster.drain(fan=CalendarEntry(start=cluster.now))
    assert job.notices[0].deadline == cluster.now + 120
    cluster.advance("9d")
    assert "has no set end" in job.reason.describe(cluster.now)
    cluster.drain()

    assert job.running


@pytest.mark.parametrize(("checkpoint", "grace"), [("never", 19), ("on-notice", 120)])
def test_at_short_notice_only_a_job_that_saves_may_stay_late(cluster, checkpoint, grace):
    cluster.add_nodes(1, 4)
    job = cluster.run("a", 4, checkpoint=checkpoint)

    cluster.drain(fan=CalendarEntry(start=cluster.now + 20, duration=HOUR))

    assert job.notices[0].deadline == cluster.now + grace


def test_a_notice_is_withdrawn_if_the_maintenance_is_called_off(cluster):
    cluster.add_nodes(1, 4)
    job = cluster.run("a", 4, checkpoint="never")
    cluster.drain(fan=CalendarEntry(start=cluster.now))

    cluster.drain()

    assert isinstance(cluster.decisions[-1], CancelEviction)
    assert job.running


def test_maintenance_takes_a_teams_nodes_and_a_count_goes_round_it(cluster):
    cluster.add_nodes(2, 4).reserve(team="class", gpus=4)
    assert list(cluster.booking().devices) == ["n0"]

    cluster.drain(fan=CalendarEntry(start=cluster.now + 2 * HOUR, duration=HOUR, nodes=("n0",)))

    assert list(cluster.booking().devices) == ["n1"]


def test_a_restart_in_the_last_minutes_still_empties_the_node(cluster):
    cluster.add_nodes(1, 4)
    job = cluster.run("a", 4)
    start = cluster.now + HOUR
    cluster.drain(fan=CalendarEntry(start=start, duration=HOUR))
    cluster.now = start - 60

    cluster.restart()
    cluster.advance(SAVE_TIME)

    assert not job.placement


@pytest.mark.parametrize("jump", [-1800, 1800])
def test_the_calendar_follows_the_date_and_time_limits_do_not(cluster, jump):
    start = cluster.add_nodes(2, 4).reserve("upgrade", nodes=["n0"], after="2h")
    saver = cluster.submit("a", 4)
    limited = cluster.submit("a", 4, checkpoint="never", time_limit="5h")

    cluster.set_date(jump)
    cluster.advance("6h")

    assert saver.notices[0].deadline == start - jump - 30
    assert limited.ended_at == limited.starts[0] + 5 * HOUR + 120


def test_only_those_outside_jobs_that_have_gpus_are_in_the_way(cluster):
    cluster.add_nodes(1, 4).external("system", "n0", [])
    with_gpus = cluster.external("other", "n0", [0])

    cluster.reserve("upgrade", nodes=["n0"])

    assert cluster.booking("upgrade").in_the_way == (with_gpus.id,)


def test_an_elastic_job_keeps_its_minimum_if_only_its_extra_cards_are_wanted(cluster):
    job = cluster.add_nodes(1, 4).run("a", 2, max_devices=4)
    start = cluster.reserve("fan", cards=[2, 3])
    cluster.advance(start - 140 - cluster.now)

    cluster.submit("b", 2, checkpoint="never")
    cluster.advance(SAVE_TIME)

    assert (job.running, job.devices) == (True, [0, 1])


def test_a_job_whose_victim_was_slow_to_go_does_not_start_too_late(cluster):
    cluster.add_nodes(1, 4).run(
        "a", 4, tier="experiment", checkpoint="never", grace="2m", exits=False
    )
    [victim] = cluster.jobs.values()
    cluster.reserve("upgrade", nodes=["n0"])
    job = cluster.submit("b", 4, tier="critical", time_limit="56m")

    cluster.advance(125).finish(victim)

    assert (job.starts, job.reason.kind) == ([], "reserved")


def test_a_notice_is_not_withdrawn_if_the_job_would_need_another_at_once(cluster):
    victim = cluster.add_nodes(1, 4).run("a", 4, checkpoint="never")
    cluster.reserve("upgrade", nodes=["n0"], after=240)
    urgent = cluster.submit("b", 4, tier="critical", time_limit=60, grace=0)

    cluster.advance(100).cancel(urgent)

    assert (len(victim.notices), victim.running) == (1, False)


def test_jobs_under_one_disruption_budget_leave_in_turn_and_in_time(cluster):
    cluster.add_nodes(1, 3).send(DisruptionBudgetChanged("b", 1))
    replicas = [cluster.submit("a", disruption_budgets=(("b", 1),)) for _ in "123"]
    start = cluster.reserve("upgrade", nodes=["n0"])

    while cluster.now < start:
        cluster.advance(10)
        assert sum(each.interrupted and bool(each.placement) for each in replicas) <= 1
        cluster.send(DisruptionBudgetChanged("b", 1))

    assert not any(each.placement for each in replicas)
    assert sorted(start - each.notices[0].deadline for each in replicas) == [30, 210, 390]
