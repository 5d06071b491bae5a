"""`run` tells the whole story of its job, however seldom it gets to look."""

import re

import pytest

from tests.drivers.local.harness import Job, giveway_after, until

# This is a client on a busy machine, at its worst: once it has submitted its job, it is not
# scheduled again until the job has ended.
STALLED_CLIENT = giveway_after("""
import time
from giveway._protocol import client

def ask(home, operation, ask=client.ask, **arguments):
    while operation == "watch" and ask(home, "why", job=arguments["job"])["ended_at"] is None:
        time.sleep(0.02)
    return ask(home, operation, **arguments)

client.ask = ask
""")


def start_stalled(machine, script, *options):
    """Start `run`, with its remarks and the job's output in one stream."""
    words = ["run", *options, "--", "sh", "-c", f"exec >&2; {script}"]
    return machine.start(*words, program=STALLED_CLIENT)


def test_a_job_that_ends_before_the_first_look_is_said_to_have_run(machine):
    machine.serve()

    done = machine.giveway("run", "true", program=STALLED_CLIENT)

    assert done.stderr == "giveway: job 1 is running on virtual GPU 0\n"


def test_a_job_that_waits_and_then_runs_unseen_is_said_to_have_run(machine):
    machine.serve(gpus=1)
    machine.hold()
    client = start_stalled(machine, "echo hello")

    assert client.stderr.readline().startswith("giveway: job 2 is waiting: ")
    machine.release()

    assert client.stderr.read() == "giveway: job 2 is running on virtual GPU 0\nhello\n"
    assert client.wait() == 0


def test_an_unseen_preemption_is_told_in_its_place_among_the_output(machine):
    machine.serve(gpus=1)
    script = f"echo attempt $GIVEWAY_ATTEMPT; {until('go')}"
    client = start_stalled(machine, script, "--tier=experiment", "--checkpoint=on-notice")
    first_remark = client.stderr.readline()
    job = Job(machine, "1").prints("attempt 1")

    machine.submit("true", "--tier=critical")
    job.prints("attempt 2")
    machine.release()

    assert re.fullmatch(
        r"giveway: job 1 is running on virtual GPU 0\n"
        r"attempt 1\n"
        r"giveway: job 1 is stopping: .*job 2.*\n"
        r"(giveway: job 1 is waiting: .*\n)*"
        r"giveway: job 1 is running again \(attempt 2\) on virtual GPU 0\n"
        r"attempt 2\n",
        first_remark + client.stderr.read(),
    )


@pytest.mark.parametrize(
    ("name", "exit_code", "clause"),
    [
        ("KILL", 137, "was killed by SIGKILL, perhaps for lack of memory"),
        ("SEGV", 139, "was killed by SIGSEGV"),
    ],
)
def test_a_job_that_a_signal_killed_says_so(machine, name, exit_code, clause):
    machine.serve()

    ran = machine.attempt("run", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    waited = machine.attempt("wait", "1")

    for done in (ran, waited):
        assert done.returncode == exit_code
        assert done.stderr.endswith(f"giveway: job 1 failed. It {clause}.\n")
    assert f"Job 1 has ended (failed). It {clause}.\n" in machine.giveway("why", "1").stdout
    assert f"it {clause}" in machine.giveway("status").stdout


def test_a_job_that_exits_by_itself_draws_no_remark(machine):
    machine.serve()

    done = machine.attempt("run", "sh", "-c", "echo no such file >&2; exit 3")

    assert done.returncode == 3
    assert done.stderr.endswith("\nno such file\n")
    assert "It exited with code 3." in machine.giveway("why", "1").stdout
