"""A sweep is one job whose tasks become jobs as their turns come."""

import sys
import tracemalloc

import pytest

from giveway._engine import Engine
from giveway._model import decisions, events, reasons
from giveway._model.gates import Gate, Sweep
from giveway._protocol.task_numbers import TaskNumbers
from tests.engine.harness import Cluster

HOUR = 3600


def running(sweep):
    return [int(task.id.rpartition(".")[2]) for task in sweep.tasks if task.running]


def change(cluster, story, uncreated, **more):
    story.sweep = story.sweep._replace(uncreated=TaskNumbers.parse(uncreated), **more)
    return events.SweepChanged(story.id, story.sweep)


@pytest.fixture
def unaudited():
    """Auditing every step would be slow with so many jobs."""
    return Cluster(auditor=lambda engine: engine)


# Running tasks.


def test_a_sweep_fills_the_free_gpus_at_once_and_runs_each_task_once(cluster):
    sweep = cluster.add_nodes(1, gpus=4).submit(array=10, duration="1h")
    assert (running(sweep), len(sweep.tasks)) == ([1, 2, 3, 4], 6)

    cluster.settle()

    assert [len(task.starts) for task in sweep.tasks] == [1] * 10
    assert sweep.end_reason == reasons.TasksEnded(all_succeeded=True)
    assert sweep.ended_at == sweep.job.submitted_at + 3 * HOUR


def test_at_once_bounds_a_sweep_and_leaves_the_rest_to_others(cluster):
    sweep = cluster.add_nodes(1, gpus=4).submit(array=10, at_once=3)
    assert cluster.submit("b").running

    cluster.finish(sweep.tasks[1])

    assert running(sweep) == [1, 3, 4]


def test_raising_at_once_starts_more_tasks(cluster):
    sweep = cluster.add_nodes(1, gpus=4).submit(array=10, at_once=1)

    cluster.send(change(cluster, sweep, "2-10", at_once=3))

    assert running(sweep) == [1, 2, 3]


def test_a_task_between_runs_keeps_its_turn(unaudited):
    sweep = unaudited.add_nodes(1, gpus=4).submit(array=10, at_once=2)
    unaudited.send(change(unaudited, sweep, "3-10", between_runs=1))

    unaudited.finish(sweep.tasks[0])
    assert running(sweep) == [2]

    unaudited.send(change(unaudited, sweep, "3-10", between_runs=0))
    assert running(sweep) == [2, 3]


def test_a_preempted_task_goes_on_before_a_new_one_starts(cluster):
    sweep = cluster.add_nodes(1, gpus=2).submit(array=10)

    cluster.advance("10m").submit("b", 2, tier="critical", duration="10m")
    cluster.settle()

    assert [len(task.starts) for task in sweep.tasks] == [2, 2, 0, 0]


def test_a_task_that_backs_off_leaves_its_turn_to_the_next(cluster):
    sweep = cluster.add_nodes(1, gpus=4).submit(array=3, at_once=1, retries=1)
    first = sweep.tasks[0]

    cluster.finish(first, exit_code=1)
    cluster.advance("1m")
    assert (running(sweep), first.reason) == ([2], reasons.AwaitingTasks(sweep.id, 1))

    cluster.finish(sweep.tasks[1])
    assert running(sweep) == [1]


def test_a_sweep_that_is_moved_to_a_higher_tier_gets_tasks_in_that_tier(cluster):
    cluster.add_nodes(1, gpus=1).run("b")
    sweep = cluster.submit(array=10, tier="experiment")

    cluster.update(sweep, tier="critical")
    cluster.settle()

    assert running(sweep) == [3]


def test_the_tasks_of_an_elastic_sweep_count_once_each(cluster):
    cluster.add_nodes(1, gpus=4)
    sweep = cluster.submit(array=3, at_once=2, max_devices=2, duration="1h")
    assert [len(task.devices) for task in sweep.tasks] == [2, 2]

    cluster.settle()
    assert sweep.outcome == "finished"


# Dependencies.


def test_a_sweep_runs_between_two_jobs(cluster):
    prepare = cluster.add_nodes(1, gpus=4).submit(duration="1h")
    sweep = cluster.submit(array=4, at_once=2, duration="1h", after=[prepare])
    evaluate = cluster.submit(after=[sweep])
    assert (sweep.tasks, sweep.reason) == ([], reasons.AwaitingJobs((prepare.id,), ()))

    cluster.settle()

    assert evaluate.starts == [prepare.starts[0] + 3 * HOUR]


def test_one_failed_task_fails_the_sweep_once_the_rest_have_run(cluster):
    sweep = cluster.add_nodes(1, gpus=1).submit(array=3, duration="1h")
    strict, lenient = cluster.submit(after=[sweep]), cluster.submit(after_any=[sweep])

    cluster.finish(sweep.tasks[0], exit_code=1)
    assert strict.gated
    cluster.settle()

    assert strict.end_reason == reasons.DependencyFailed(sweep.id)
    assert lenient.starts == [sweep.tasks[2].ended_at]


def test_a_sweep_succeeds_if_its_failed_task_is_repeated_in_time(cluster):
    sweep = cluster.add_nodes(1, gpus=2).submit(array=2)
    last = cluster.submit(after=[sweep])
    failed, other = sweep.tasks
    cluster.finish(failed, exit_code=1)

    cluster.send(change(cluster, sweep, ""), events.Submitted(failed.job, gate=Gate()))
    cluster.finish(other)
    cluster.finish(failed)

    assert last.running


def test_a_change_to_a_sweep_does_not_hide_a_failure_in_the_same_batch(cluster):
    sweep = cluster.add_nodes(1, gpus=1).submit(array=1)
    last = cluster.submit(after=[sweep])

    cluster.send(events.RunEnded(sweep.tasks[0].id, exit_code=1), change(cluster, sweep, ""))

    assert last.outcome == "cancelled"


def test_a_job_can_run_after_a_task_that_is_not_made_yet(cluster):
    sweep = cluster.add_nodes(1, gpus=2).submit(array=9, at_once=1, duration="1h")
    job = cluster.submit(after=[f"{sweep.id}.5"])

    cluster.settle()

    assert job.starts == [sweep.tasks[4].ended_at]


@pytest.mark.parametrize("how", ["the task", "the sweep", "its dependency"])
def test_a_task_that_will_never_be_made_counts_as_failed(cluster, how):
    prepare = cluster.add_nodes(1, gpus=2).submit()
    sweep = cluster.submit(array=9, after=[prepare])
    task_id = f"{sweep.id}.5"
    strict, lenient = cluster.submit(after=[task_id]), cluster.submit(after_any=[task_id])

    if how == "the task":
        cluster.send(change(cluster, sweep, "1-4", has_failures=True))
    else:
        cluster.cancel(sweep if how == "the sweep" else prepare)
    cluster.settle()

    assert strict.end_reason == reasons.DependencyFailed(task_id)
    assert lenient.running


def test_a_task_that_the_driver_makes_a_job_of_has_not_failed():
    cluster = Cluster(lambda engine: engine).add_nodes(1, gpus=1)
    sweep = cluster.submit(array=9)
    task = cluster.task_of(sweep, 5)
    job = cluster.submit(after=[task])

    held = events.Submitted(task.job, gate=Gate(held_by="owner"))
    cluster.send(change(cluster, sweep, "4,6-9"), held)

    assert (task.reason, job.gated) == (reasons.OnHold("owner"), True)


# Holding and cancelling.


def test_a_held_sweep_starts_no_task_and_stops_none(cluster):
    sweep = cluster.add_nodes(1, gpus=2).submit(array=9)

    cluster.hold(sweep, by="ana")
    cluster.finish(sweep.tasks[0])
    assert (running(sweep), sweep.tasks[2].reason) == ([2], reasons.OnHold("ana"))
    assert cluster.engine.queue_order() == []

    cluster.release(sweep)
    assert running(sweep) == [2, 3]


def test_a_preempted_task_of_a_held_sweep_waits_for_the_release(cluster):
    sweep = cluster.add_nodes(1, gpus=1).submit(array=1)
    cluster.hold(sweep)

    cluster.submit("b", tier="critical", duration="10m")
    cluster.settle()
    assert running(sweep) == []

    cluster.release(sweep)
    assert running(sweep) == [1]


def test_a_held_task_is_passed_and_its_sweep_waits_for_it(cluster):
    sweep = cluster.add_nodes(1, gpus=1).submit(array=5, duration="1h")
    held = sweep.tasks[1]

    cluster.hold(held)
    cluster.settle()
    assert [task for task in [sweep, *sweep.tasks] if not task.outcome] == [sweep, held]

    cluster.release(held)
    cluster.settle()
    assert sweep.outcome == "finished"


def test_a_cancelled_sweep_ends_when_its_running_tasks_have_stopped(cluster):
    sweep = cluster.add_nodes(1, gpus=2).submit(array=100)
    clean_up = cluster.submit(gpus=0, after_any=[sweep])

    cluster.cancel(sweep)
    stopped = [each.job_id for each in cluster.decisions if isinstance(each, decisions.Stop)]
    assert (stopped, clean_up.gated) == ([task.id for task in sweep.tasks[:2]], True)
    cluster.settle()

    assert [task.outcome for task in sweep.tasks] == ["cancelled"] * 4
    assert clean_up.running


# Fairness.


def gpu_hours(jobs):
    return sum(job.seconds_run for job in jobs) / HOUR


def test_a_large_sweep_gets_no_more_than_another_teams_small_one(unaudited):
    cluster = unaudited.add_nodes(1, gpus=8)
    large = cluster.submit("a", array=100_000, duration="1h")
    small = cluster.submit("b", array=200, duration="1h")

    cluster.advance("2d")

    assert gpu_hours(small.tasks) == pytest.approx(gpu_hours(large.tasks), rel=0.05)


@pytest.mark.parametrize("user", ["ana", "ben"])
def test_a_teammates_job_does_not_wait_for_a_whole_sweep(cluster, user):
    cluster.add_nodes(1, gpus=1).submit(user="ana", array=20, duration="1h")
    job = cluster.advance("90m").submit(user=user, duration="1h")

    cluster.settle()

    # Another user goes next. The sweep's own goes after the two tasks that were in line.
    assert job.starts[0] - job.job.submitted_at == (0.5 if user == "ben" else 2.5) * HOUR


@pytest.mark.slow
@pytest.mark.parametrize("team", ["a", "b"])
@pytest.mark.parametrize("victims", ["any", "saving-or-lower-tier"])
def test_a_large_job_waits_only_for_the_running_tasks_of_a_sweep(cluster, team, victims):
    cluster.policy(preemption={"victims": victims}).add_nodes(1, gpus=4)
    for seconds in (10, 30, 50):
        cluster.submit("a", duration=seconds)
    cluster.submit("a", user="ana", array=1000, duration=70, checkpoint="never")
    large = cluster.advance(100).submit(team, 4, user="ben", duration=60, checkpoint="never")

    cluster.advance(300)

    assert large.starts[0] - large.job.submitted_at <= 2 * 70


def test_large_jobs_and_a_sweep_of_another_team_share_evenly(unaudited):
    cluster = unaudited.add_nodes(1, gpus=4)
    cluster.submit("a", duration="5m")
    sweep = cluster.submit("a", array=100_000, duration="20m", checkpoint="never")
    large = [cluster.submit("b", 4, duration="1h", checkpoint="never") for _ in range(60)]

    cluster.advance("2d")

    assert 4 * gpu_hours(large) == pytest.approx(gpu_hours(sweep.tasks), rel=0.1)


@pytest.mark.parametrize("user", ["ana", "ben"])
def test_two_sweeps_of_one_team_take_turns(unaudited, user):
    cluster = unaudited.add_nodes(1, gpus=4)
    large = cluster.submit(user="ana", array=100_000, duration="1h")
    small = cluster.submit(user=user, array=200, duration="1h")

    cluster.advance("2d")

    assert gpu_hours(small.tasks) == pytest.approx(gpu_hours(large.tasks), rel=0.1)


def test_many_sweeps_give_a_user_no_more_than_a_teammates_one(unaudited):
    cluster = unaudited.add_nodes(1, gpus=4)
    many = [cluster.submit(user="ana", array=1000, duration="1h") for _ in range(10)]
    one = cluster.submit(user="ben", array=1000, duration="1h")

    cluster.advance("2d")

    of_many = gpu_hours(task for sweep in many for task in sweep.tasks)
    assert gpu_hours(one.tasks) == pytest.approx(of_many, rel=0.1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_sweep_of_short_tasks_gets_its_guarantee_when_separate_jobs_would(restarts):
    def notices(submit):
        cluster = Cluster(lambda engine: engine).add_nodes(1, gpus=8).guarantee(a=8)
        borrowers = [cluster.run("b", checkpoint="never", since=0) for _ in range(7)]
        submit(cluster.advance("3h"))
        if restarts:
            cluster.advance("45m").restart()
        cluster.advance("2h")
        return [job.notices[0].deadline for job in borrowers]

    assert notices(lambda cluster: cluster.submit(array=300, duration="5m")) == notices(
        lambda cluster: [cluster.submit(duration="5m") for _ in range(300)]
    )


# Size.


def engine_with_a_sweep(tasks, gpus):
    cluster = Cluster(lambda engine: engine).add_nodes(gpus // 4, gpus=4)
    sweep = Sweep(TaskNumbers.parse(f"1-{tasks}"))
    return cluster.engine, events.Submitted(cluster.make().job, sweep=sweep)


def run_tasks(engine: Engine, made, count):
    """End so many tasks, each of which is the last that started."""
    for _ in range(count):
        last = next(each for each in reversed(made) if isinstance(each, decisions.Start))
        made = engine.handle(2e6, [events.RunEnded(last.job_id)])
    return made


@pytest.mark.slow
def test_a_hundred_thousand_tasks_take_memory_only_while_they_are_jobs():
    engine, submitted = engine_with_a_sweep(100_000, gpus=4)
    tracemalloc.start()
    try:
        run_tasks(engine, engine.handle(2e6, [submitted]), 1000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert kept < 200_000
    assert len(engine._state.jobs) == 1 + 4 + 2


def lines_run_for_each_task(tasks, gpus):
    engine, submitted = engine_with_a_sweep(tasks, gpus)
    made = run_tasks(engine, engine.handle(2e6, [submitted]), 5)
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        run_tasks(engine, made, 20)
    finally:
        sys.settrace(tracer)
    return lines / 20


def test_a_task_costs_the_same_however_many_wait_or_run():
    assert lines_run_for_each_task(100_000, gpus=1000) < 1.1 * lines_run_for_each_task(100, gpus=8)


# Restarts.


def pipeline(restart_at):
    cluster = Cluster().add_nodes(1, gpus=3)
    prepare = cluster.submit(duration="1h", retries=1, exit_codes=[1])
    sweep = cluster.submit(array=7, at_once=2, duration="50m", after=[prepare])
    cluster.submit(duration="1h", after=[sweep])
    cluster.submit("b", 2, duration="20m", tier="critical", begin="3h")
    cluster.submit("c", duration="2h", time_limit="50m", requeue_at_limit=True, begin=7)
    cluster.hold(cluster.submit("c", after_any=[prepare]))
    if restart_at:
        cluster.advance(restart_at).restart()
    cluster.settle()
    return {job.id: (job.starts, job.outcome) for job in cluster.jobs.values()}


@pytest.mark.parametrize("seconds", [1, 3010, 3605, 7300, 3 * HOUR + 10, 3 * HOUR + 600, 5 * HOUR])
def test_a_new_engine_carries_on_alike(seconds):
    assert pipeline(restart_at=seconds) == pipeline(restart_at=None)
