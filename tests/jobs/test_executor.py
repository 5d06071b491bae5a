"""The Executor keeps the promises of concurrent.futures."""

import concurrent.futures
import os
import threading
import time
from concurrent.futures import FIRST_COMPLETED, CancelledError, as_completed, wait
from types import SimpleNamespace

import psutil
import pytest

from giveway import jobs
from giveway._backends import local
from giveway._protocol.client import NoAnswer
from giveway.jobs import _call_jobs, _call_queue
from tests.jobs.functions import hold
from tests.jobs.support import await_start, call_folders, states
from tests.support import eventually


def test_map_keeps_the_order_and_can_put_several_calls_in_a_job(here):
    here.serve()

    with jobs.Executor() as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert list(pool.map(pow, [2, 3], [5, 2, 0])) == [32, 9]
        assert list(pool.map(abs, range(0, -5, -1), chunksize=3)) == [0, 1, 2, 3, 4]
        assert pool.submit(dict, fn=1).result() == {"fn": 1}

    assert [job["name"] for job in here.status()["jobs"]] == ["pow", "pow", "abs", "abs", "dict"]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)
    assert len(call_folders(here)) == 5


def test_at_once_holds_calls_back_and_futures_complete_as_their_jobs_do(here):
    here.serve()

    with jobs.Executor(at_once=2) as pool:
        a, b, c = (pool.submit(hold, name, name) for name in "abc")
        eventually(lambda: a.running() and b.running())
        assert (states(here), c.job, c.running()) == (["running"] * 2, None, False)
        with pytest.raises(TimeoutError):
            a.result(timeout=0.01)

        here.release("b")
        assert wait([a, b, c], return_when=FIRST_COMPLETED).done == {b}
        here.release("c")
        completed = as_completed([a, c])
        assert next(completed) is c
        here.release("a")

    assert [future.result() for future in (*completed, b, c)] == ["a", "b", "c"]


def test_a_held_call_is_as_it_was_when_submitted(here, monkeypatch):
    here.serve()
    values = [1]
    monkeypatch.setenv("STAGE", "then")

    with jobs.Executor(at_once=1) as pool:
        pool.submit(hold)
        held = pool.submit(lambda: (values, os.environ["STAGE"], os.getcwd()))
        values.append(2)
        monkeypatch.setenv("STAGE", "later")
        monkeypatch.chdir("/")
        here.release()

    assert held.result() == ([1], "then", str(here.work))


def test_only_a_call_that_has_not_started_can_be_cancelled(here):
    here.serve(gpus=1)

    with jobs.Executor(at_once=2) as pool:
        running, queued, held = (pool.submit(hold) for _ in range(3))

        assert [future.cancel() for future in (running, held, queued)] == [False, True, True]
        assert wait([queued, held], timeout=0).done == {queued, held}
        assert states(here) == ["running", "cancelled"]
        running.job.cancel()

    with pytest.raises(CancelledError):
        queued.result()
    with pytest.raises(jobs.JobFailed, match="cancelled by"):
        running.result()
    assert (held.cancel(), running.cancel(), len(call_folders(here))) == (True, False, 2)


def test_a_job_cancelled_from_outside_fails_its_future(here):
    here.serve()

    with jobs.Executor(begin="+1h") as pool:
        future = pool.submit(print)
        here.giveway("cancel", future.job.id)

    with pytest.raises(jobs.JobFailed, match="job 1 has no result: cancelled by"):
        future.result()


def test_calls_have_the_deadline_and_are_still_made_once_it_has_passed(here, monkeypatch, caplog):
    here.serve()

    with jobs.Executor(time_limit="1m", deadline="+1h", escalate="critical") as pool:
        early = pool.submit(abs, -1)
        later = SimpleNamespace(time=lambda: time.time() + 7200)
        monkeypatch.setattr(_call_jobs, "time", later)
        late = pool.submit(abs, -2)

    assert (early.result(), late.result()) == (1, 2)
    first, second = (job["deadline"] for job in here.status()["jobs"])
    assert (first["state"], second) == ("met", None)
    assert "the deadline has passed" in caplog.text


def test_shutdown_can_cancel_what_has_not_started_and_need_not_wait(here):
    here.serve(gpus=1)
    pool = jobs.Executor(at_once=2)
    futures = [pool.submit(hold, value=number) for number in range(3)]

    pool.shutdown(wait=False, cancel_futures=True)

    assert [future.cancelled() for future in futures] == [False, True, True]
    assert not futures[0].done()
    here.release()
    pool.shutdown()
    assert (futures[0].result(timeout=0), states(here)) == (0, ["done", "cancelled"])


def test_a_callback_can_submit_the_next_call(here):
    here.serve()
    later = []

    with jobs.Executor(at_once=1) as pool:
        first = pool.submit(hold, value=-2)
        first.add_done_callback(lambda done: later.append(pool.submit(abs, done.result())))
        here.release()
        assert eventually(lambda: later)[0].result() == 2


def test_a_held_call_that_is_refused_fails_alone(here):
    here.serve()

    with pytest.MonkeyPatch.context() as patch, jobs.Executor(at_once=1) as pool:
        first = pool.submit(hold, value="first")
        refused = pool.submit(print)
        patch.setenv("GIVEWAY_HOOK", "no-such-hook")
        here.release()
        with pytest.raises(jobs.JobError, match="not an executable file"):
            refused.result()
        patch.delenv("GIVEWAY_HOOK")
        assert (first.result(), pool.submit(abs, -1).result()) == ("first", 1)


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_futures_share_one_thread_and_are_asked_about_together(here, monkeypatch, count):
    here.serve()
    monkeypatch.setattr(_call_queue, "_JOBS_IN_A_REQUEST", count // 2)
    process = psutil.Process()
    threads, descriptors = threading.active_count(), process.num_fds()
    with jobs.Executor(begin="+1h") as pool:
        futures = [pool.submit(abs, number) for number in range(count)]
        assert threading.active_count() <= threads + 1
        assert process.num_fds() <= descriptors + 2
        requests = []
        ask = local.ask

        def note_request(home, operation, **arguments):
            requests.append((operation, len(arguments.get("jobs", ()))))
            return ask(home, operation, **arguments)

        monkeypatch.setattr(local, "ask", note_request)
        eventually(lambda: requests.count(("status", count // 2)) >= 2)
        here.giveway("cancel", f"1-{count}")

    assert all("cancelled by" in str(future.exception()) for future in futures)
    assert {operation for operation, _ in requests} == {"status"}


def test_calls_outlast_a_killed_server(here, monkeypatch, caplog):
    here.serve(gpus=1)
    monkeypatch.setattr(local, "_RESTART_CRASHED_SERVER_AFTER", float("inf"))

    with jobs.Executor(at_once=3) as pool:
        futures = [pool.submit(hold, value=number) for number in range(4)]
        await_start(here, 1)
        here.kill_server()
        eventually(lambda: "the server has gone" in caplog.text)
        futures[3].cancel()
        assert futures[2].cancel()
        monkeypatch.setattr(local, "_RESTART_CRASHED_SERVER_AFTER", 0)
        eventually(lambda: "started a server" in caplog.text)
        eventually(lambda: futures[2].job.state == "cancelled")
        last = pool.submit(abs, -4)
        here.release()

    assert [future.result() for future in (*futures[:2], last)] == [0, 1, 4]
    assert [job["attempts"] for job in here.status()["jobs"]] == [1, 1, 0, 1]


@pytest.mark.parametrize("error", [NoAnswer("no answer"), KeyboardInterrupt()], ids=repr)
def test_a_submission_whose_answer_is_lost_leaves_no_stray_job(here, monkeypatch, error):
    here.serve()
    submit = local.LocalBackend.submit

    def lose_the_answer(backend, spec):
        submit(backend, spec)
        raise error

    with jobs.Executor() as pool:
        monkeypatch.setattr(local.LocalBackend, "submit", lose_the_answer)
        if isinstance(error, NoAnswer):
            assert pool.submit(abs, -1).result() == 1
        else:
            with pytest.raises(KeyboardInterrupt):
                pool.submit(hold).result()

    assert states(here) == ["done" if isinstance(error, NoAnswer) else "cancelled"]
