"""A notice is withdrawn when its cause has gone."""

from giveway._model.resources import DeviceState


def test_notice_is_withdrawn_when_its_preemptor_is_cancelled(cluster):
    cluster.add_nodes(1, gpus=4)
    victim = cluster.run(gpus=4, checkpoint="never")
    mistake = cluster.submit(gpus=4, tier="critical")

    cluster.cancel(mistake)
    cluster.settle()

    assert victim.running
    assert len(victim.starts) == 1


def test_notice_stands_if_another_preemptor_counts_on_the_room(cluster):
    cluster.add_nodes(1, gpus=4)
    victim = cluster.run(gpus=4, checkpoint="never")
    first, second = (cluster.submit(gpus=2, tier="critical") for _ in range(2))

    cluster.cancel(first)
    cluster.settle()

    assert second.running
    assert victim.waiting


def test_job_that_is_already_saving_is_queued_again_instead(cluster):
    cluster.add_nodes(1, gpus=4)
    victim = cluster.run(gpus=4, checkpoint="on-notice")

    cluster.cancel(cluster.submit(gpus=4, tier="critical"))
    cluster.settle()

    assert len(victim.starts) == 2


def test_raising_a_time_limit_in_the_grace_saves_the_job(cluster):
    cluster.add_nodes(1, gpus=2)
    plain = cluster.submit(checkpoint="never", time_limit="1h")
    saving = cluster.submit(checkpoint="on-notice", time_limit="1h")
    cluster.advance("1h")

    for job in (plain, saving):
        cluster.update(job, time_limit="5h")
    cluster.advance("1h")

    assert plain.running
    assert saving.running
    assert (len(plain.starts), len(saving.starts)) == (1, 2)


def test_notice_is_withdrawn_when_its_preemptor_starts_elsewhere(cluster):
    cluster.add_nodes(2, gpus=4)
    victim = cluster.run(gpus=4, tier="experiment", checkpoint="never")
    other = cluster.run(gpus=4, tier="critical")
    urgent = cluster.submit(gpus=4, tier="critical")
    behind = cluster.submit(gpus=4, tier="experiment")

    cluster.finish(other)
    cluster.settle()

    assert urgent.running
    assert behind.waiting
    assert len(victim.starts) == 1


def test_only_one_victim_goes_when_the_nominated_cards_are_drained(cluster):
    cluster.add_nodes(2, gpus=1)
    low = [cluster.run(checkpoint="never") for _ in range(2)]
    urgent = cluster.submit(tier="critical")
    [first] = cluster.evictions

    cluster.set_cards(first.nodes[0], {0}, DeviceState.DRAINED)
    cluster.settle()

    assert urgent.running
    assert [job for job in low if job.running] == [first]


def test_notice_is_withdrawn_when_a_new_limit_holds_its_preemptor(cluster):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", checkpoint="never")
    cluster.submit("a", tier="critical")

    cluster.team("a", limit=0).settle()

    assert len(victim.starts) == 1
