"""A job waits outside the queue for other jobs, for a time, for a release or for a retry."""

import pytest

from giveway._model import decisions, events, reasons
from giveway._model.gates import Gate
from tests.engine.harness import Cluster

HOUR = 3600


# Dependencies.


def test_a_job_starts_when_all_that_it_runs_after_have_succeeded(cluster):
    cluster.add_nodes(1, gpus=4)
    first, second = cluster.run(), cluster.run()
    last = cluster.submit(after=[first, second])
    assert last.reason == reasons.AwaitingJobs((first.id, second.id), ())

    cluster.finish(second)
    assert last.reason.describe(0) == f"it waits for job {first.id} to succeed"
    assert last.gate == Gate(after=(first.id,))

    cluster.finish(first)
    assert last.running


ENDS = {
    "fails": lambda cluster, job: cluster.finish(job, exit_code=3),
    "is lost": lambda cluster, job: cluster.finish(job, exit_code=None),
    "is cancelled": lambda cluster, job: cluster.cancel(job),
    "times out": lambda cluster, job: cluster.advance("2h"),
}


@pytest.mark.parametrize("how", ENDS)
def test_a_bad_end_cancels_a_job_that_runs_after_and_starts_one_that_runs_after_any(cluster, how):
    cluster.add_nodes(1, gpus=4)
    first = cluster.run(time_limit="1h")
    strict, lenient = cluster.submit(after=[first]), cluster.submit(after_any=[first])
    clean_up = cluster.submit(after_any=[strict])

    ENDS[how](cluster, first)
    cluster.settle()

    assert (strict.outcome, strict.starts) == ("cancelled", [])
    assert strict.end_reason == reasons.DependencyFailed(first.id)
    assert lenient.running
    assert clean_up.running


def test_a_preemption_is_no_end(cluster):
    cluster.add_nodes(1, gpus=2)
    first = cluster.run(gpus=2, duration="1h")
    last = cluster.submit(after_any=[first])

    cluster.submit("b", 2, tier="critical", duration="1h")
    cluster.settle()

    assert cluster.evictions == [first]
    assert last.starts == [first.ended_at]


@pytest.mark.parametrize(("exit_code", "runs"), [(0, True), (1, False)])
def test_a_job_learns_of_an_end_in_the_batch_that_submits_it(cluster, exit_code, runs):
    cluster.add_nodes(1, gpus=1)
    first = cluster.run()
    last, submitted = cluster.submission(after=[first])

    cluster.send(events.RunEnded(first.id, exit_code=exit_code), submitted)

    assert (last.running, last.gated) == (runs, False)


@pytest.mark.parametrize("succeeded", [True, False])
def test_a_driver_reports_an_end_that_the_engine_did_not_see(cluster, succeeded):
    cluster.add_nodes(1, gpus=1)
    job, submitted = cluster.submission(after=["gone"])

    cluster.send(events.DependencyEnded("gone", succeeded), submitted)

    assert (job.running, job.gated) == (succeeded, False)


def test_a_failure_ends_a_chain_of_ten_thousand():
    cluster = Cluster(lambda engine: engine).add_nodes(1, gpus=1)
    chain = [cluster.run()]
    for _ in range(10_000):
        chain.append(cluster.submit(after=[chain[-1]]))

    cluster.finish(chain[0], exit_code=1)

    assert [job.end_reason.job for job in chain[1:]] == [job.id for job in chain[:-1]]
    assert not any(vars(cluster.engine._state.gated).values())


# What a gated job does not have.


def test_a_gated_job_preempts_nobody_and_is_in_no_line(cluster):
    cluster.add_nodes(1, gpus=4).guarantee(a=4)
    cluster.submit("a", 4, tier="critical", begin="2d")

    borrowers = [cluster.submit("b", duration="1h") for _ in range(4)]
    cluster.advance("1d")

    assert [job.outcome for job in borrowers] == ["finished"] * 4
    assert cluster.evictions == []
    assert (cluster.engine.queue_order(everyone=True), cluster.engine.jobs()) == ([], [])


@pytest.mark.slow
def test_a_gated_job_takes_no_part_of_its_parents_weight(cluster):
    cluster.add_nodes(1, gpus=12).team("dept").team("x", parent="dept").team("y", parent="dept")
    cluster.submit("y", begin="2d")
    jobs = {team: [cluster.make(team) for _ in range(12)] for team in "xz"}

    cluster.send(*(events.Submitted(job.job) for team in jobs for job in jobs[team]))

    assert [sum(job.running for job in jobs[team]) for team in "xz"] == [6, 6]


def test_a_job_goes_behind_those_that_came_while_it_was_gated(cluster):
    cluster.add_nodes(1, gpus=1)
    first = cluster.run()
    gated = cluster.submit(after=[first])
    later = cluster.advance("1h").submit()

    cluster.advance("1h").finish(first)

    assert later.running
    assert gated.view.waiting_since == cluster.now


def test_the_time_at_a_gate_does_not_pay_for_a_victims_loss(cluster):
    cluster.add_nodes(1, gpus=1).guarantee(a=1)
    cluster.run("b", checkpoint="never")
    job = cluster.submit("a", begin="1d")

    cluster.advance("1d")

    assert isinstance(job.reason, reasons.NotYetWorthIt)
    assert job.reason.until >= cluster.now + HOUR


# A time to begin.


def test_a_job_begins_at_its_time(cluster):
    job = cluster.add_nodes(1, gpus=1).submit(begin="2h")
    assert job.reason.describe(cluster.now) == "it is to begin in 2h"

    cluster.settle()

    assert job.starts == [job.job.submitted_at + 2 * HOUR]


@pytest.mark.parametrize(("duration", "hours"), [("1h", 2), ("3h", 3)])
def test_a_job_waits_for_both_its_time_and_its_dependency(cluster, duration, hours):
    first = cluster.add_nodes(1, gpus=2).submit(duration=duration)
    job = cluster.submit(after=[first], begin="2h")

    cluster.settle()

    assert job.starts == [job.job.submitted_at + hours * HOUR]


def test_a_cancelled_job_leaves_no_timer(cluster):
    job = cluster.add_nodes(1, gpus=1).submit(begin="2h")

    cluster.cancel(job)

    assert (job.outcome, cluster.engine.next_wake()) == ("cancelled", None)


# Holding.


def test_a_held_job_is_passed_and_starts_when_it_is_released(cluster):
    cluster.add_nodes(1, gpus=1)
    running, held, behind = cluster.run(), cluster.submit(), cluster.submit(duration="1h")

    cluster.hold(held, by="ana")
    cluster.finish(running)
    cluster.settle()
    assert (held.reason, behind.outcome) == (reasons.OnHold("ana"), "finished")

    cluster.release(held)
    assert held.running


def test_releasing_a_job_that_is_not_held_keeps_its_place(cluster):
    cluster.add_nodes(1, gpus=1).run()
    first, second = cluster.submit(), cluster.submit()

    cluster.advance("1m").release(first)

    assert cluster.engine.queue_order() == [first.id, second.id]


def test_a_release_leaves_the_rest_of_a_gate_shut(cluster):
    cluster.add_nodes(1, gpus=4)
    first, second = cluster.run(), cluster.run()
    job = cluster.submit(after=[first, second])

    cluster.hold(job)
    cluster.finish(first)
    cluster.release(job)
    assert job.reason == reasons.AwaitingJobs((second.id,), ())

    cluster.finish(second)
    assert job.running


def test_holding_a_preemptor_spares_its_victim(cluster):
    cluster.add_nodes(1, gpus=1)
    victim = cluster.run("b", checkpoint="never")
    urgent = cluster.submit(tier="critical")
    assert victim.preempted_for is urgent

    cluster.hold(urgent)

    assert victim.running


def test_holding_an_overdue_job_frees_what_was_reserved_for_it(cluster):
    cluster.add_nodes(1, gpus=4).policy(preemption={"enabled": False, "max_overtake": 0})
    cluster.run(gpus=2)
    large, small = cluster.submit(gpus=4), cluster.submit()
    assert small.reason == reasons.ReservedForAnother(large.id)

    cluster.hold(large)

    assert small.running


@pytest.mark.parametrize("released", [False, True])
def test_a_running_job_meets_its_hold_when_it_is_next_queued(cluster, released):
    job = cluster.add_nodes(1, gpus=1).run()
    cluster.hold(job)
    cluster.advance("1h")
    assert job.running
    if released:
        cluster.release(job)

    cluster.submit("b", tier="critical", duration="10m")
    cluster.settle()

    assert (job.running, job.gated) == (released, not released)


def test_a_held_job_that_is_moved_gives_up_its_new_place(cluster):
    job = cluster.add_nodes(1, gpus=4).run(max_devices=4)
    cluster.hold(job)

    cluster.submit("b")
    cluster.settle()

    assert job.gated
    assert cluster.submit("b", 3).running


# Retries.


def test_each_retry_waits_twice_as_long_as_the_last(cluster):
    job = cluster.add_nodes(1, gpus=1).submit(duration=60, retries=3, exit_codes=[1] * 9)
    last = cluster.submit(after=[job])

    cluster.advance(65)
    assert job.reason.describe(cluster.now) == "it failed, and retry 1 of 3 is due in 5s"
    cluster.settle()

    assert [at - job.starts[0] for at in job.starts] == [0, 70, 150, 250]
    assert (last.outcome, last.ended_at) == ("cancelled", job.ended_at)


def test_a_retry_that_succeeds_opens_the_gates_behind_it(cluster):
    job = cluster.add_nodes(1, gpus=1).submit(duration=60, retries=3, exit_codes=[1])
    last = cluster.submit(after=[job])

    cluster.settle()

    assert (len(job.starts), last.running) == (2, True)


def test_preemptions_and_retries_are_counted_apart(cluster):
    job = cluster.add_nodes(1, gpus=1).run(retries=1)
    for _ in range(3):
        cluster.submit("b", tier="critical", duration="10m")
        cluster.settle()

    cluster.finish(job, exit_code=1)
    cluster.settle()

    assert job.running
    assert (job.view.progress.preemptions, job.view.progress.retries) == (3, 1)


def test_a_job_that_backs_off_leaves_its_gpus_to_others(cluster):
    job = cluster.add_nodes(1, gpus=1).run(retries=1)
    other = cluster.submit()

    cluster.finish(job, exit_code=1)

    assert other.running


@pytest.mark.parametrize("how", ["is lost", "is cancelled", "times out"])
def test_only_a_failure_is_retried(cluster, how):
    job = cluster.add_nodes(1, gpus=1).run(retries=3, time_limit="1h")

    ENDS[how](cluster, job)
    cluster.settle()

    assert job.outcome
    assert len(job.starts) == 1


def test_a_job_that_fails_as_it_is_cancelled_is_not_retried(cluster):
    job = cluster.add_nodes(1, gpus=1).run(retries=3)

    cluster.cancel(job)
    cluster.finish(job, exit_code=1)

    assert job.outcome


def test_a_held_job_stays_held_after_its_back_off(cluster):
    job = cluster.add_nodes(1, gpus=1).run(retries=1)
    cluster.hold(job)

    cluster.finish(job, exit_code=1)
    cluster.settle()

    assert job.reason == reasons.OnHold("owner")


# Queueing again.


def test_a_job_that_goes_on_at_its_time_limit_lets_others_have_a_turn(cluster):
    cluster.add_nodes(1, gpus=1)
    job = cluster.submit(duration="150m", time_limit="1h", requeue_at_limit=True)
    other, last = cluster.submit(duration="10m"), cluster.submit(after=[job])

    cluster.settle()

    assert (job.outcome, len(job.starts)) == ("finished", 3)
    assert job.starts[0] < other.starts[0] < job.starts[1]
    assert last.running


def test_a_job_that_gets_nowhere_times_out_in_the_end():
    cluster = Cluster(lambda engine: engine).add_nodes(1, gpus=1)
    job = cluster.submit(time_limit="1h", requeue_at_limit=True)

    cluster.settle()

    assert (job.outcome, len(job.starts)) == ("timed-out", 101)


def test_a_resize_that_ends_past_the_time_limit_gives_a_whole_new_limit(cluster):
    cluster.add_nodes(1, gpus=2)
    job = cluster.run(max_devices=2, time_limit=610, requeue_at_limit=True)

    cluster.submit("b", tier="critical")
    cluster.advance("5m")

    assert (job.running, len(job.starts), job.view.progress.time_outs) == (True, 2, 1)
    cluster.cancel(job)


def test_a_users_requeue_gives_notice_and_puts_the_job_last(cluster):
    job = cluster.add_nodes(1, gpus=1).run(checkpoint="never", grace="5m", retries=1)
    other = cluster.submit(duration="1h")

    cluster.requeue(job)
    assert job.notices == [
        decisions.GiveNotice(job.id, reasons.Requeued("owner"), cluster.now + 300)
    ]
    cluster.advance(299)
    assert other.waiting
    cluster.advance(1)
    assert other.running

    cluster.settle()
    assert job.running
    assert (job.view.progress.preemptions, job.view.progress.retries) == (0, 0)


def test_a_gated_job_follows_a_new_policy(cluster):
    job = cluster.add_nodes(1, gpus=4).submit(gpus=2, begin="1h")

    cluster.team("a", guarantee=2)
    cluster.settle()

    assert job.quota_class == "guaranteed"
