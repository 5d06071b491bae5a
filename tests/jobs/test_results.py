"""Whatever becomes of a call, its caller learns of it."""

import os
import signal
import sys
import threading
import traceback
from functools import partial

import pytest

from giveway import jobs
from giveway.checkpoint import give_way, has_notice
from tests.drivers.local.harness import SHORT_GRACE
from tests.jobs.functions import TwoPartError, Unloadable, attempt, hold, throw
from tests.jobs.support import await_start


def test_an_exception_comes_back_with_its_traceback(here):
    here.serve()
    job = jobs.submit(partial(throw, FileNotFoundError, 2, "no data", "set.csv"))

    with pytest.raises(FileNotFoundError) as raised:
        job.result()

    assert (raised.value.errno, raised.value.filename) == (2, "set.csv")
    printed = "".join(traceback.format_exception(raised.value))
    assert "in job 1\nTraceback" in printed
    assert "in throw\n    raise kind(*arguments)" in printed
    assert (job.wait(), job.state) == (1, "failed")
    assert "FileNotFoundError: [Errno 2] no data" in job.logs()


def test_every_other_ending_is_a_failure_that_says_what_happened(here):
    here.serve(gpus=2)
    endings = {
        "what it returned cannot be pickled (TypeError: cannot pickle": lambda: threading.Lock(),
        "cannot be loaded from": Unloadable,
        "its function could not be loaded (ValueError": partial(print, Unloadable()),
        "it raised ValueError: ('bad', <unlocked": lambda: throw(
            ValueError, "bad", threading.Lock()
        ),
        "raised TwoPartError: a because b, which cannot be unpickled": partial(
            throw, TwoPartError, "a", "b"
        ),
        "it called sys.exit(3)": partial(sys.exit, 3),
        "it called sys.exit(0)": partial(sys.exit, 0),
        "it was ended by KeyboardInterrupt": partial(throw, KeyboardInterrupt),
        "its process exited before the function returned": partial(os._exit, 0),
        "it exited with code 9": partial(os._exit, 9),
        "killed by SIGKILL, perhaps for lack of memory": partial(
            signal.raise_signal, signal.SIGKILL
        ),
    }

    with jobs.Executor() as pool:
        futures = {phrase: pool.submit(function) for phrase, function in endings.items()}

    for phrase, future in futures.items():
        error = future.exception()
        assert isinstance(error, jobs.JobFailed)
        assert phrase in str(error)
        assert f"job {future.job.id} " in str(error)
        assert "\n" not in str(error)
        if "raised" in phrase:
            assert "in throw" in str(error.__cause__)
    assert [futures[f"it called sys.exit({code})"].job.wait() for code in (3, 0)] == [3, 1]


def test_a_stop_is_reported_and_not_what_it_made_the_function_raise(here):
    here.serve()

    def raise_on_sigterm():
        signal.signal(signal.SIGTERM, lambda *_: throw(RuntimeError))
        hold()

    late = jobs.submit(raise_on_sigterm, time_limit=0.5, grace=0)
    cancelled = jobs.submit(raise_on_sigterm)
    never = jobs.submit(print, after=cancelled)
    await_start(here, cancelled.id)
    cancelled.cancel()

    with pytest.raises(jobs.JobFailed, match=r"job 1 has no result: .*time limit"):
        late.result()
    with pytest.raises(jobs.JobFailed, match="job 2 has no result: cancelled by"):
        cancelled.result()
    with pytest.raises(jobs.JobFailed, match="to run after job 2, which did not succeed"):
        never.result()


def test_a_preempted_call_is_made_again(here):
    here.serve(gpus=1, policy=SHORT_GRACE)

    with jobs.Executor(tier="experiment", grace=0) as pool:
        future = pool.submit(lambda: hold(value=attempt()))
        await_start(here, 1)
        urgent = here.hold("--tier critical").reaches("running")
        assert (future.job.state, future.done(), future.cancel()) == ("waiting", False, False)
        here.release()

    assert (future.result(), urgent.exit_code()) == (2, 0)


def test_a_call_saves_on_notice_and_resumes(here):
    here.serve(gpus=1)

    def train():
        saved = os.path.join(os.environ["GIVEWAY_CHECKPOINT_DIR"], "saved")
        if os.path.exists(saved):
            return "resumed"
        has_notice()
        hold(os.environ["GIVEWAY_NOTICE_FILE"])
        os.mkdir(saved)
        return give_way()

    job = jobs.submit(train, tier="experiment", checkpoint="on-notice")
    await_start(here, 1)
    here.submit("true", "--tier critical")

    assert job.result() == "resumed"


def test_each_attempt_has_its_own_outcome(here):
    here.serve()

    def flaky():
        if attempt() == 2:
            os._exit(1)
        return 1 / (attempt() - 1)

    job = jobs.submit(flaky)
    with pytest.raises(ZeroDivisionError):
        job.result()
    here.giveway("rerun", job.id)
    with pytest.raises(jobs.JobFailed, match="it exited with code 1"):
        job.result()
    here.giveway("rerun", job.id)
    assert job.result() == 0.5


def test_a_call_can_read_the_result_of_the_one_before(here):
    here.serve()
    first = jobs.submit(lambda: 20)

    assert jobs.submit(lambda: first.result() + 1, after=first).result() == 21
