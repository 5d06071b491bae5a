"""An elastic job grows into idle GPUs, and gives them back first."""

import pytest

from giveway._model import events, reasons
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import DeviceState
from tests.engine.devices import memory


def test_it_starts_on_all_that_is_free_up_to_its_maximum(cluster):
    cluster.add_nodes(1, gpus=8)

    job = cluster.submit("a", 2, max_devices=6)

    assert len(job.devices) == 6


def test_exactly_one_worker_goes(cluster):
    cluster.add_nodes(1, gpus=11).guarantee(a=1, b=10)
    job = cluster.run("a", 1, max_devices=11)

    owner = cluster.submit("b", 1)
    cluster.settle()

    assert owner.running
    assert len(job.devices) == 10
    assert [notice.reason for notice in job.notices] == [reasons.Resized(owner.id)]
    assert cluster.evictions == []


def test_it_preempts_only_for_its_minimum(cluster):
    cluster.add_nodes(1, gpus=4)
    cluster.run("a", 2, tier="critical")
    low = cluster.run("a", 2, tier="experiment")

    job = cluster.submit("a", 2, max_devices=4)
    cluster.settle()

    assert cluster.evictions == [low]
    assert len(job.devices) == 2


def test_it_gives_way_whole_with_its_workers(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 2, max_devices=4, tier="experiment")

    urgent = cluster.submit("a", 3, tier="critical")
    cluster.settle()

    assert urgent.running
    assert cluster.evictions == [job]


def test_there_is_no_loop_of_growing_and_evicting(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=2)
    job = cluster.run("a", 2, max_devices=4, tier="experiment")

    blocked = cluster.submit("b", 4)
    cluster.settle()

    assert blocked.waiting
    assert (len(job.devices), job.notices) == (4, [])


def test_its_workers_give_way_to_any_job_at_once(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.submit("a", 1, max_devices=4, tier="critical")

    low = cluster.submit("b", 2, tier="experiment")
    cluster.advance("30s")

    assert low.running
    assert (len(job.devices), job.quota_class) == (2, "protected")


def test_it_shrinks_before_anything_is_stopped(cluster):
    cluster.add_nodes(1, gpus=8)
    low = cluster.run("b", 4, tier="experiment")
    job = cluster.run("a", 2, max_devices=8)

    cluster.submit("c", 2, tier="critical")
    cluster.settle()
    assert (low.running, len(job.devices)) == (True, 2)


def test_a_shrink_and_a_preemption_make_room_together(cluster):
    cluster.add_nodes(1, gpus=8)
    low = cluster.run("b", 4, tier="experiment")
    job = cluster.run("a", 2, max_devices=8)

    urgent = cluster.submit("c", 6, tier="critical")
    cluster.settle()

    assert (urgent.running, low.preempted_for, len(job.devices)) == (True, urgent, 2)


def test_its_minimum_keeps_its_place_through_a_resize(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 2, max_devices=4)

    rivals = [cluster.submit("a", 2) for _ in range(2)]
    cluster.settle()

    assert [rival.running for rival in rivals] == [True, False]
    assert job.running


def test_it_grows_once_gpus_have_stayed_idle(cluster):
    cluster.add_nodes(1, gpus=4)
    other = cluster.run("b", 2)
    job = cluster.run("a", 1, max_devices=4)

    cluster.finish(other)

    cluster.advance("299s")
    assert job.notices == []
    cluster.advance("31s")
    assert len(job.devices) == 4
    assert job.notices[0].reason == reasons.Resized()


def test_a_large_job_does_not_restart_for_one_gpu_until_that_pays(cluster):
    cluster.add_nodes(1, gpus=16)
    other = cluster.run("b", 1)
    job = cluster.run("a", 1, max_devices=16)

    cluster.finish(other)

    cluster.advance(15 * 60 - 1)
    assert job.notices == []
    cluster.advance(31)
    assert len(job.devices) == 16


def test_it_does_not_flap_under_a_stream_of_short_jobs(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 2, max_devices=4)

    for _ in range(24):
        cluster.submit("b", 2, duration="5m")
        cluster.advance("20m")

    assert len(job.notices) <= 7, "it would be 48 if it grew into every gap"
    cluster.settle()
    assert len(job.devices) == 4


def test_it_grows_no_further_than_its_teams_limit_and_shrinks_for_its_team(cluster):
    cluster.add_nodes(1, gpus=8).team("a", limit=4)
    job = cluster.run("a", 1, max_devices=8)
    assert len(job.devices) == 4

    mate = cluster.submit("a", 2)
    cluster.settle()

    assert (mate.running, len(job.devices)) == (True, 2)


def test_only_its_minimum_counts_against_the_guarantee(cluster):
    cluster.add_nodes(1, gpus=8).guarantee(a=4)
    job = cluster.run("a", 2, max_devices=6)

    assert job.quota_class == cluster.run("a", 2).quota_class == "guaranteed"


def test_a_new_engine_takes_it_up_at_the_size_that_it_has(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 1, max_devices=4)
    cluster.send(events.Adopted(job.job, job.placement, job.starts[0]))

    other = cluster.submit("b", 3)
    cluster.settle()

    assert (other.running, len(job.devices)) == (True, 1)


def test_replicas_take_only_idle_gpus_and_go_singly(cluster):
    cluster.add_nodes(3, gpus=1)
    core = cluster.run("a", 1, tier="critical")
    spares = [cluster.submit("a", 1, tier="critical", replica_of=core.id) for _ in range(3)]
    assert [spare.quota_class for spare in spares] == ["spare", "spare", None]

    low = cluster.submit("b", 1, tier="experiment", duration="1m")
    cluster.advance("2m")

    [gone] = cluster.evictions
    assert (gone.cause, low.outcome) == (PreemptionReason.ELASTIC, "finished")
    assert gone.reason == reasons.JustShrunk(low.job.submitted_at + 300)
    cluster.advance("3m")
    assert sum(spare.running for spare in spares) == 2


def test_it_does_not_start_again_on_a_card_that_has_been_drained(cluster):
    cluster.add_nodes(1, gpus=4)
    job = cluster.run("a", 1, max_devices=4)
    cluster.set_cards("n0", {0}, DeviceState.DRAINED)

    cluster.submit("b", 1)
    cluster.settle()

    assert len(job.devices) == 2
    assert 0 not in job.devices


@pytest.mark.parametrize(("drained", "runs"), [({0}, True), ({0, 1}, False)])
def test_a_shrink_never_costs_a_job_on_drained_cards_its_minimum(cluster, drained, runs):
    cluster.add_nodes(1, gpus=5)
    job = cluster.run("a", 3, max_devices=5, tier="critical")
    cluster.set_cards("n0", drained, DeviceState.DRAINED)

    other = cluster.submit("b", 1)
    cluster.settle()

    assert (job.running, other.running, bool(job.notices)) == (True, runs, runs)


def test_shares_are_of_different_cards(cluster):
    cluster.add_nodes(1, gpus=3, gpu_memory=80)

    assert cluster.submit("a", 1, max_devices=4, device_request=memory(10)).devices == [0, 1, 2]


def test_all_its_cards_are_chosen_together(cluster):
    cluster.add_nodes(1, gpus=3, links=((0, 0, 9), (0, 0, 0), (9, 0, 0)))

    assert cluster.submit("a", 1, max_devices=2).devices == [0, 2]


def test_its_time_limit_runs_on_through_a_resize(cluster):
    cluster.add_nodes(1, gpus=2)
    job = cluster.run("a", 1, max_devices=2, time_limit="1h", since="30m")

    cluster.submit("b", 1, duration="1m")
    cluster.settle()

    assert (len(job.starts), job.outcome) == (3, "timed-out")
    assert job.ended_at == job.starts[0] + 3600 + 30


def test_it_does_not_give_up_a_card_that_an_outsider_is_on_too(cluster):
    cluster.add_nodes(1, gpus=3)
    other = cluster.run("b", 2)
    job = cluster.run("a", 1, max_devices=2)
    cluster.external("x", "n0", job.devices)

    cluster.finish(other)
    cluster.settle()

    assert job.notices == []


def test_wanting_to_grow_is_not_shown_as_waiting(cluster):
    cluster.add_nodes(1, gpus=4)
    cluster.run("b", 2)
    cluster.run("a", 1, max_devices=4)

    engine = cluster.engine
    assert engine.queue_order(everyone=True) == engine.waiting() == []
    assert (engine.unmet_requests(), engine.short_of_nodes()) == ({}, set())
    assert len(engine.jobs()) == 2


def test_only_one_of_two_jobs_restarts_for_one_idle_card(cluster):
    cluster.add_nodes(1, gpus=3)
    gap, other = cluster.run("b", 1), cluster.run("b", 1)
    first = cluster.run("a", 1, max_devices=2)
    cluster.finish(gap)
    second = cluster.run("c", 1, max_devices=2)

    cluster.finish(other)
    cluster.settle()

    assert len(first.devices + second.devices) == 3
    assert len(first.notices + second.notices) == 1


def test_short_jobs_on_one_card_do_not_keep_it_from_another_that_is_idle(cluster):
    cluster.add_nodes(1, gpus=3)
    other = cluster.run("b", 2)
    job = cluster.run("a", 1, max_devices=2)
    cluster.finish(other)

    for _ in range(4):
        cluster.submit("b", 1, duration="1m")
        cluster.advance("90s")

    assert len(job.devices) == 2


def test_news_of_another_node_does_not_put_off_growth(cluster):
    cluster.add_nodes(1, gpus=4).add_nodes(1, gpus=0)
    other = cluster.run("b", 3)
    job = cluster.run("a", 1, max_devices=4)
    cluster.finish(other)

    for _ in range(10):
        cluster.advance("4m").set_node(cluster.nodes["n1"])

    assert len(job.devices) == 4
