"""Functions go to jobs from a script, from a module beside it and from a notebook."""

import re
import signal

import pytest

from tests.checkpoint.runs import need
from tests.jobs.support import await_start, states
from tests.manual.pages import SCOLDING, Reader, block
from tests.support import ROOT

_HOLD = f"import sys; sys.path.append({str(ROOT)!r})\nfrom tests.jobs.functions import hold\n"


def test_what_a_script_defines_and_imports(here, run_script):
    here.serve()
    (here.folder / "beside.py").write_text("def double(x): return 2 * x")
    # A file in the job's folder must not take the place of a module that Giveway needs.
    (here.work / "pickle.py").write_text("raise ImportError")

    printed = run_script("""
import dataclasses, beside
print("the script runs")
SCALE = 10
class Diverged(Exception): pass
@dataclasses.dataclass
class Score:
    value: int
    def scaled(self): return self.value * SCALE
def adder(n): return lambda x: Score(beside.double(x) + n + SCALE)
def diverge(): raise Diverged("nan")
with jobs.Executor() as pool:
    score = pool.submit(adder(1), 2)
    doubled = pool.submit(beside.double, 4)
    error = pool.submit(diverge)
print(score.result() == Score(15), doubled.result(), isinstance(error.exception(), Diverged))
SCALE = 2
print(Score(3).scaled())
print(error.exception().__cause__)
""")

    assert printed.startswith("the script runs\nTrue 8 True\n6\nin job 3\n")
    assert 'script.py", line 12, in diverge\n    def diverge(): raise Diverged("nan")' in printed


def test_a_script_waits_for_its_calls_and_another_finds_their_results(here, run_script):
    here.serve()
    run_script("""
class Score:
    def show(self): return "found"
pool = jobs.Executor(at_once=1)
pool.submit(print)
pool.submit(Score)
""")
    assert states(here) == ["done", "done"]
    here.giveway("stop")

    assert run_script("print(jobs.Job(2).result().show())") == "found\n"


@pytest.mark.parametrize(
    "code",
    [
        "with pool:\n    results = pool.map(hold, 'abc'); print(flush=True); list(results)",
        "with pool:\n    results = pool.map(hold, 'abc'); print(flush=True)",
        "results = pool.map(hold, 'abc'); print(flush=True); list(results)",
    ],
    ids=["in the block", "at its end", "with no block"],
)
def test_ctrl_c_cancels_every_job(here, start_script, code):
    here.serve(gpus=1)
    script = start_script(f"{_HOLD}pool = jobs.Executor(at_once=2)\n{code}")
    script.stdout.readline()
    await_start(here, 1)

    script.send_signal(signal.SIGINT)

    assert script.communicate()[1].count("Traceback") == 1
    assert script.returncode == -signal.SIGINT
    ended = [(job["state"], job["attempts"]) for job in here.status()["jobs"]]
    assert ended == [("cancelled", 1), ("cancelled", 0)]


@pytest.mark.long
def test_a_notebook(here):
    need("ipykernel")
    from jupyter_client import KernelManager

    here.serve()
    manager = KernelManager(transport="ipc", connection_file=str(here.folder / "kernel.json"))
    manager.start_kernel(env=here.environment | {"IPYTHONDIR": str(here.folder / "ipython")})
    kernel = manager.client()
    kernel.start_channels()
    kernel.wait_for_ready()

    def run_cell(code):
        reply = kernel.execute(code, user_expressions={"last": "last"}, reply=True)["content"]
        assert reply["status"] == "ok", reply
        return reply["user_expressions"]["last"]["data"]["text/plain"]

    try:
        run_cell(f"{_HOLD}from giveway import jobs\nlast = 3\ndef scale(x): return x * last")
        assert run_cell("pool = jobs.Executor(); last = list(pool.map(scale, [1, 2]))") == "[3, 6]"
        cause = run_cell("last = pool.submit(scale, None).exception().__cause__")
        assert "def scale(x): return x * last" in cause

        kernel.execute("future = pool.submit(hold, value=7); future.result()", stop_on_error=False)
        await_start(here, 4)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg()["content"]["ename"] == "KeyboardInterrupt"
        here.release()
        assert run_cell("last = future.result()") == "7"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_manuals_python(here, run_script):
    here.serve()
    Reader(here)  # This puts Python on the PATH.
    (here.work / "train.py").write_text("open('model', 'w').write('weights')")
    (here.work / "evaluate.py").write_text("print('evaluated', open('model').read())")

    def run_block(having):
        return run_script(block("researcher/python", having, "python"))

    assert run_block("evaluate.py") == "evaluated weights\n\n"
    rates = re.findall(r"rate (\S+) ran on GPU \d", run_block("pool.map"))
    assert rates == ["0.1", "0.01", "0.001"]
    job_id = run_block("partial")
    assert run_script(f"print(jobs.Job({job_id}).result())") == "1024\n"


@pytest.mark.slow
@pytest.mark.long
def test_the_optuna_recipe(here):
    need("optuna")
    here.serve()

    output = Reader(here).types(block("researcher/python", "tune_optuna"))

    assert not SCOLDING.search(output), output
    losses = dict(re.findall(r"trial \d+ was job (\d+): loss (\S+)", output))
    assert sorted(map(int, losses)) == list(range(1, 13))
    assert len(set(losses.values())) > 1
    assert f"best loss {min(losses.values(), key=float)} with" in output
    assert states(here) == ["done"] * 12
