"""A forecast says when a waiting job will start, and who will give way."""

from giveway._engine import make_forecast
from giveway._model.reasons import PreemptionReason


def look(cluster, *jobs, newcomer=None):
    taken = cluster.engine.snapshot(cluster.now)
    return make_forecast(taken, [job.id for job in jobs], newcomer and newcomer.job)


def test_estimates_are_what_then_happens(cluster):
    cluster.add_nodes(2, gpus=4)
    limited = {"checkpoint": "never", "time_limit": "2h"}
    cluster.run("a", 4, **limited)
    cluster.run("a", 3, **limited, tier="experiment")
    sizes = [(4, "experiment"), (2, "experiment"), (4, "standard"), (3, "standard")]
    queue = [cluster.submit("a", gpus, tier=tier, **limited) for gpus, tier in sizes]

    made = look(cluster, *queue)
    cluster.settle()

    assert [made.places[job.id] for job in queue] == [3, 4, 1, 2]
    assert [made.estimates[job.id].start_at for job in queue] == [job.starts[0] for job in queue]


def test_with_no_time_limit_it_cannot_tell(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.run("a")
    waiting = cluster.submit("a")

    made = look(cluster, waiting)

    assert (made.places[waiting.id], made.estimates[waiting.id].start_at) == (1, None)


def test_a_dry_run_names_who_would_give_way_and_changes_nothing(cluster):
    cluster.add_nodes(1, gpus=4)
    cluster.run("b", 2, tier="experiment", checkpoint="never")
    cheap = cluster.run("b", 2, tier="experiment")
    urgent = cluster.make("a", 2, tier="critical")

    outlook = look(cluster, urgent, newcomer=urgent).estimates[urgent.id]

    assert {job: why.cause for job, why in outlook.victims.items()} == {
        cheap.id: PreemptionReason.PROTECTED
    }
    assert outlook.start_at == cluster.now + 120
    assert cluster.settle().evictions == []
    assert urgent.view is None


def test_a_job_that_can_never_run_has_no_place_in_line(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.run("a")
    hopeless, waiting = cluster.submit("a", 2), cluster.submit("a")

    assert look(cluster, hopeless, waiting).places == {waiting.id: 1}
