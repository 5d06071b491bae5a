"""`giveway.jobs` runs commands and functions in a cluster, where their pods are real processes."""

import asyncio
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import pytest

from giveway import jobs
from giveway.jobs import _call_files
from tests.backends.submitting.researcher import serve
from tests.drivers.kubernetes.harness.runtime import Runtime
from tests.support import eventually, giveway


@pytest.fixture
def where(cluster, ann):
    """Return the options of a job whose image is this Python's environment."""
    serve(cluster)
    with Runtime(cluster, PATH=f"{Path(sys.executable).parent}:{os.defpath}"):
        yield {"kubeconfig": ann.kubeconfig, "image": "python:3"}


def test_commands_and_functions_run_in_pods(where, ann):
    noise = os.urandom(20_000)

    def train(rate):
        print("giveway-outcome:0123456789abcdef:", flush=True)
        print("no newline", end="")
        if rate < 0:
            raise ValueError(f"{rate} is negative")
        return rate * 2, noise, os.environ["GIVEWAY_JOB_ID"]

    async def in_a_notebook():
        return jobs.submit(["sh", "-c", 'echo "$A"; exit 3'], env={"A": "$(B) {id}"}, **where)

    command = asyncio.run(in_a_notebook())
    with jobs.Executor(**where) as pool:
        good, bad = pool.submit(train, 21), pool.submit(train, -1)
        with pytest.raises(jobs.JobError, match="a call may have 90 KiB"):
            pool.submit(len, os.urandom(100_000))

    assert (command.wait(), command.logs(), command.state) == (3, "$(B) {id}\n", "failed")
    assert good.result() == (42, noise, good.job.id)
    assert good.job.logs() == "giveway-outcome:0123456789abcdef:\nno newline"
    assert giveway("logs", good.job.id, "--kubeconfig", ann.kubeconfig).stdout == good.job.logs()
    with pytest.raises(ValueError, match="-1 is negative") as raised:
        bad.result()
    assert 'raise ValueError(f"{rate} is negative")' in str(raised.value.__cause__)
    assert jobs.Job(good.job.id, kubeconfig=ann.kubeconfig).result() == good.result()
    assert pickle.loads(pickle.dumps(command)).state == "failed"
    with pytest.raises(jobs.JobError, match="--output does not work on Kubernetes"):
        jobs.Executor(output="log", **where)


@pytest.mark.slow
def test_what_cannot_travel_is_explained(where, monkeypatch):
    too_large = jobs.submit(partial(os.urandom, 2 << 20), **where)
    monkeypatch.setattr(_call_files, "_PYTHON", "2.7")
    from_another_python = jobs.submit(os.getpid, **where)

    with pytest.raises(jobs.JobFailed, match="Write it to a volume"):
        too_large.result()
    with pytest.raises(jobs.JobFailed, match=r"sent from Python 2\.7, and the image has 3\."):
        from_another_python.result()
    with pytest.raises(jobs.JobError, match="a function runs in one pod"):
        jobs.submit(os.getpid, nodes=2, **where)


@pytest.mark.slow
def test_a_pipeline_keeps_its_order_and_its_limits(where, cluster):
    def step(text):
        return ["sh", "-c", f"echo {text} >> steps; sleep 0.3; echo end >> steps"]

    first = jobs.submit(["sh", "-c", "until test -e go; do sleep 0.1; done"], **where)
    sweep = jobs.submit(step("{task}"), array="1-3%1", after=first, **where)
    last = jobs.submit(step("last"), after=sweep, **where)
    endless = jobs.submit(["sleep", "1000"], time_limit=1, **where)
    never = jobs.submit(step("never"), after=endless, **where)
    assert (endless.wait(), never.wait()) == (124, 130)
    assert not (cluster.folder / "steps").exists()

    (cluster.folder / "go").touch()

    assert last.wait() == sweep.wait() == 0
    assert (cluster.folder / "steps").read_text() == "1\nend\n2\nend\n3\nend\nlast\nend\n"


@pytest.mark.slow
def test_an_executor_outlasts_the_api_server(where, cluster, ann, proxy, caplog):
    def wait_for_go():
        import time

        while not os.path.exists("go"):
            time.sleep(0.1)
        return "went"

    direct = f"https://127.0.0.1:{cluster.plane.port}"
    relayed = ann.kubeconfig.read_text().replace(direct, f"http://127.0.0.1:{proxy.server_port}")
    ann.kubeconfig.write_text(relayed)

    with jobs.Executor(**where) as pool:
        future = pool.submit(wait_for_go)
        eventually(future.running)
        proxy.fault = lambda method, path: "hang up"
        try:
            eventually(lambda: "calls are kept" in caplog.text or future.done())
        finally:
            proxy.fault = lambda method, path: None
            (cluster.folder / "go").touch()

    assert future.result() == "went"
