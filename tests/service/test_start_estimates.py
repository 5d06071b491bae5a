"""A forecast says when a waiting job will start, and who will give way."""

import asyncio

import pytest

from giveway._engine import Engine
from giveway._model.events import CancelRequested, NodeChanged, Submitted
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Node
from giveway._service.start_estimates import estimate_starts, start_estimate_report
from giveway._service.start_estimates.estimator import JOBS_FORECAST, LARGEST_FLEET_FORECAST
from tests.engine.harness import Cluster


@pytest.fixture
def cluster():
    """Auditing every step would be slow with so many jobs."""
    return Cluster(auditor=lambda engine: engine)


def look(cluster, *jobs, newcomer=None):
    ids = {job.id for job in jobs}
    news = [Submitted(newcomer.job)] if newcomer else []
    return asyncio.run(estimate_starts(cluster.engine, cluster.now, ids, news))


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
    assert [made.estimate_of(job.id).start_at for job in queue] == [job.starts[0] for job in queue]


def test_with_no_time_limit_it_cannot_tell(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.run("a")
    waiting = cluster.submit("a")

    made = look(cluster, waiting)

    assert (made.places[waiting.id], made.estimate_of(waiting.id).start_at) == (1, None)


def test_a_dry_run_names_who_would_give_way_and_changes_nothing(cluster):
    cluster.add_nodes(1, gpus=4)
    cluster.run("b", 2, tier="experiment", checkpoint="never")
    cheap = cluster.run("b", 2, tier="experiment")
    urgent = cluster.make("a", 2, tier="critical")

    outlook = look(cluster, urgent, newcomer=urgent).estimate_of(urgent.id)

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


HOUR = 3600
LONG = 4 * JOBS_FORECAST


def crowd(cluster, count, team="a", **traits):
    """Submit many jobs of an hour at once. They get no grace, so that the sums are round."""
    jobs = [cluster.make(team, **{"time_limit": HOUR, "grace": 0, **traits}) for _ in range(count)]
    cluster.send(*(Submitted(each.job) for each in jobs))
    return jobs


def hours_until(cluster, job, **how):
    estimate = look(cluster, job, **how).estimate_of(job.id)
    return estimate.start_at and (estimate.start_at - cluster.now) / HOUR


def test_every_job_of_a_long_queue_has_a_place_and_a_start(cluster):
    cluster.add_nodes(1, gpus=4)
    queue = crowd(cluster, 4 + LONG)[4:]

    made = look(cluster, *queue)

    assert [made.places[job.id] for job in queue] == list(range(1, LONG + 1))
    assert [made.estimate_of(job.id).start_at - cluster.now for job in queue] == [
        HOUR * (1 + ahead // 4) for ahead in range(LONG)
    ]
    assert start_estimate_report(made, queue[-1].id)["rough"]


def test_a_forecast_that_runs_out_of_effort_is_finished_roughly(cluster):
    cluster.add_nodes(1, gpus=1)
    _, first, *_, last = crowd(cluster, JOBS_FORECAST)

    made = look(cluster, first, last)

    assert not made.estimate_of(first.id).is_rough
    assert made.estimate_of(last.id).is_rough
    assert made.estimate_of(last.id).start_at == cluster.now + HOUR * (JOBS_FORECAST - 1)


def test_the_second_engine_is_not_given_a_long_queue(cluster, monkeypatch):
    cluster.add_nodes(1, gpus=1)
    jobs = crowd(cluster, 10 * JOBS_FORECAST)
    batches = []
    handle = Engine.handle
    monkeypatch.setattr(
        Engine,
        "handle",
        lambda engine, now, batch: batches.append(batch) or handle(engine, now, batch),
    )

    look(cluster, jobs[-1])
    assert not batches

    look(cluster, *jobs[1:])
    assert 0 < sum(map(len, batches)) < 2 * JOBS_FORECAST


@pytest.mark.parametrize(
    ("teams", "traits", "gpus_it_gets"),
    [
        ({}, {}, 4),
        ({"b": {"weight": 3}}, {}, 6),
        ({"b": {"limit": 2}}, {}, 2),
        ({"b": {"guarantee": 2}}, {"tier": "experiment"}, 2),
        ({"p": {"guarantee": 2}, "b": {"parent": "p"}}, {"tier": "experiment"}, 2),
        ({}, {"tier": "critical"}, 8),
    ],
)
def test_a_rough_start_follows_tiers_quotas_and_shares(cluster, teams, traits, gpus_it_gets):
    cluster.add_nodes(1, gpus=8).policy(teams=teams)
    crowd(cluster, 4 * LONG, "a")
    last = crowd(cluster, LONG, "b", **traits)[-1]

    assert hours_until(cluster, last) == pytest.approx(LONG / gpus_it_gets, abs=2)


def test_a_rough_start_counts_only_the_gpus_that_the_job_can_use(cluster):
    cluster.add_nodes(1, gpus=2, model="H100").add_nodes(1, gpus=8, model="L4")
    cluster.set_cards("n1", range(4))
    on_h100 = crowd(cluster, LONG, models=["H100"])[-1]
    on_l4 = crowd(cluster, LONG, models=["L4"])[-1]

    assert hours_until(cluster, on_h100) == LONG / 2 - 1
    assert hours_until(cluster, on_l4) == LONG / 4 - 1


def test_a_lower_tier_with_no_time_limit_does_not_hide_a_rough_start(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.submit(tier="experiment")

    assert hours_until(cluster, crowd(cluster, LONG)[-1]) == LONG - 1


def test_a_long_queue_behind_a_job_with_no_time_limit_has_places_but_no_starts(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.submit()
    last = crowd(cluster, LONG)[-1]

    made = look(cluster, last)

    assert (made.places[last.id], made.estimate_of(last.id).start_at) == (LONG, None)


def test_a_dry_run_behind_a_long_queue_is_exact_only_if_it_gets_a_place_at_once(cluster):
    cluster.add_nodes(1, gpus=3).team("a", limit=2)
    crowd(cluster, LONG)
    fits, behind = cluster.make("b"), cluster.make("a")

    at_once = look(cluster, fits, newcomer=fits).estimate_of(fits.id)

    assert (at_once.start_at, at_once.is_rough) == (cluster.now, False)
    assert hours_until(cluster, behind, newcomer=behind) == LONG / 2


def test_a_large_fleet_gets_only_rough_starts(cluster):
    cluster.add_nodes(1, gpus=1)
    cluster.send(*(NodeChanged(Node(f"cpu{n}", ())) for n in range(LARGEST_FLEET_FORECAST)))
    _, waiting = crowd(cluster, 2)

    estimate = look(cluster, waiting).estimate_of(waiting.id)

    assert (estimate.start_at, estimate.is_rough) == (cluster.now + HOUR, True)


def test_jobs_that_cannot_fit_beside_one_with_no_time_limit_have_no_rough_start(cluster):
    cluster.add_nodes(1, gpus=8)
    cluster.submit()

    assert hours_until(cluster, crowd(cluster, LONG, gpus=8)[-1]) is None


def test_the_engine_goes_on_while_a_long_queue_is_read(cluster):
    cluster.add_nodes(1, gpus=1)
    jobs = crowd(cluster, 2000)

    async def ask_while_things_change():
        asking = asyncio.create_task(estimate_starts(cluster.engine, cluster.now, [jobs[-1].id]))
        await asyncio.sleep(0)
        cluster.send(*(CancelRequested(job.id, "owner") for job in jobs[1000:-1]))
        cluster.team("a", weight=2)
        return await asking

    assert asyncio.run(ask_while_things_change()).places[jobs[-1].id] == 1000


# Gates and sweeps.

ONE_HOUR = {"time_limit": HOUR, "grace": 0, "duration": HOUR}


def dry_run(cluster, **traits):
    job, submitted = cluster.submission(**traits)
    made = asyncio.run(estimate_starts(cluster.engine, cluster.now, [job.id], [submitted]))
    return start_estimate_report(made, job.id)


def test_the_starts_of_a_pipeline_are_what_then_happens(cluster):
    cluster.add_nodes(1, gpus=4)
    prepare = cluster.submit(**ONE_HOUR)
    sweep = cluster.submit(array=40, at_once=4, after=[prepare], **ONE_HOUR)
    evaluate = cluster.submit(after=[sweep], **ONE_HOUR)
    after_a_task = cluster.submit(gpus=0, after=[f"{sweep.id}.30"], **ONE_HOUR)
    at_night = cluster.submit(begin="20h", **ONE_HOUR)
    ids = [sweep.id, f"{sweep.id}.30", evaluate.id, after_a_task.id, at_night.id]

    made = [asyncio.run(estimate_starts(cluster.engine, cluster.now, [each])) for each in ids]
    starts = [each.estimate_of(job_id).start_at for each, job_id in zip(made, ids, strict=True)]
    assert [(at - cluster.now) / HOUR for at in starts] == [1, 8, 11, 9, 20]

    cluster.settle()
    jobs = [sweep.tasks[0], sweep.tasks[29], evaluate, after_a_task, at_night]
    assert [job.starts[0] for job in jobs] == starts


def test_a_sweep_has_the_place_and_the_start_of_its_next_task(cluster):
    cluster.add_nodes(1, gpus=1)
    crowd(cluster, 3)
    sweep = cluster.submit(array=100_000, **ONE_HOUR)

    report = start_estimate_report(look(cluster, sweep), sweep.id)

    assert (report["place"], report["start_at"]) == (3, cluster.now + 3 * HOUR)


def test_a_sweep_behind_a_long_queue_has_a_rough_start(cluster):
    cluster.add_nodes(1, gpus=1)
    crowd(cluster, LONG)
    sweep = cluster.submit(array=100_000, **ONE_HOUR)

    report = start_estimate_report(look(cluster, sweep), sweep.id)

    assert (report["start_at"], report["rough"]) == (cluster.now + LONG * HOUR, True)


def test_a_held_job_has_no_start_and_nor_have_those_after_it(cluster):
    cluster.add_nodes(1, gpus=1)
    held = cluster.submit(begin="1h", **ONE_HOUR)
    after = cluster.submit(after=[held])

    cluster.hold(held)

    assert (hours_until(cluster, held), hours_until(cluster, after)) == (None, None)


def test_a_job_too_far_behind_a_gate_gets_no_start_rather_than_an_early_one(cluster):
    cluster.add_nodes(1, gpus=1)
    after_a_queue = cluster.submit(after=[crowd(cluster, LONG)[-1]])
    after_a_sweep = cluster.submit(after=[cluster.submit("b", array=100_000, **ONE_HOUR)])

    assert hours_until(cluster, after_a_queue) is None
    assert hours_until(cluster, after_a_sweep) is None


def test_a_job_at_the_start_of_a_long_chain_has_a_start(cluster):
    chain = [cluster.add_nodes(1, gpus=1).submit(**ONE_HOUR)]
    for _ in range(LONG):
        chain.append(cluster.submit(after=[chain[-1]], **ONE_HOUR))

    assert (hours_until(cluster, chain[50]), hours_until(cluster, chain[-1])) == (50, None)


def test_a_dry_run_follows_its_gate(cluster):
    first = cluster.add_nodes(1, gpus=2).submit(**ONE_HOUR)

    assert dry_run(cluster, array=40)["start_at"] == cluster.now
    assert dry_run(cluster, array=40, after=[first])["start_at"] == cluster.now + HOUR
    assert dry_run(cluster, begin="3h")["start_at"] == cluster.now + 3 * HOUR


def test_a_dry_run_of_a_sweep_names_who_would_give_way(cluster):
    victim = cluster.add_nodes(1, gpus=1).run("b")

    report = dry_run(cluster, array=40, tier="critical")

    assert [each["id"] for each in report["giving_way"]] == [victim.id]


def test_a_job_at_its_users_limit_has_a_start(cluster):
    cluster.add_nodes(1, gpus=8).policy(user_defaults={"job_limit": 2})

    assert hours_until(cluster, crowd(cluster, 5)[-1]) == 2
