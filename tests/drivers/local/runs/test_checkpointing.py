"""What a real server hears of a job's checkpoints, and makes of them."""

import pytest

from tests.checkpoint.runs import EXAMPLES, preempted_at, story
from tests.drivers.local.harness import SHORT_GRACE, until
from tests.support import eventually

ON_NOTICE = "--checkpoint on-notice"


def test_a_loop_that_is_preempted_three_times_repeats_no_step(machine):
    job = preempted_at(machine, [3, 4, 20], EXAMPLES / "train_loop.py", 30)

    assert story(job.standard_output()) == [f"step {step}" for step in range(1, 31)]
    assert job.output().endswith("total 465\n")


def preempt(machine):
    assert machine.submit("true", "--tier critical").exit_code() == 0


WATCH = 'touch "$GIVEWAY_WATCHING_FILE"'
FOREVER = "echo ready; while :; do sleep 0.05; done"
UNTIL_NOTICE = "echo ready; " + until('"$GIVEWAY_NOTICE_FILE"')


@pytest.mark.parametrize(
    ("script", "outcome", "said"),
    [
        ("echo ready; exec sleep 1000", "unhandled", "had no handler for the signal"),
        (f"trap '' TERM; {FOREVER}", "unsaved", "stopped with no save reported"),
        (f"{WATCH}; {FOREVER}", "unsaved", "stopped with no save reported"),
        (f"{WATCH}; {UNTIL_NOTICE}; exit 1", "unsaved", "stopped with no save reported"),
        (f"trap 'exit 0' TERM; {FOREVER}", "unreported", "assumes that it saved"),
    ],
    ids=["no handler", "deaf", "only watches", "fails in its save", "reports nothing"],
)
def test_what_a_job_did_with_its_notice_is_shown_and_outlasts_the_server(
    machine, script, outcome, said
):
    job = machine.serve(gpus=1, policy=SHORT_GRACE).submit(script, ON_NOTICE).prints("ready")

    preempt(machine)
    machine.kill_server()
    machine.start_again()

    assert job.reaches("running", attempt=2)["at_notice"] == outcome
    assert said in machine.giveway("why", job.id).stdout
    table = " ".join(machine.giveway("status").stdout.split())
    assert ("did not save" in table) == (outcome != "unreported")


def test_a_job_that_was_only_starting_up_is_believed_again_once_it_watches(machine):
    script = f"echo ready; {until('go')}; {WATCH}; exec sleep 1000"
    job = machine.serve(gpus=1).submit(script, ON_NOTICE).prints("ready")
    preempt(machine)
    assert job["at_notice"] == "unhandled"

    machine.release()

    eventually(lambda: job["at_notice"] is None)


@pytest.mark.parametrize("slow", [0, 1])
def test_the_job_that_reported_the_faster_save_gives_way_also_after_a_restart(machine, slow):
    machine.serve(gpus=2)
    report = 'echo \'{"seconds": %d}\' > "$GIVEWAY_SAVED_FILE"; exec sleep 1000'
    jobs = [machine.submit(report % (60 if n == slow else 5), ON_NOTICE) for n in (0, 1)]
    eventually(lambda: all(job["save_seconds"] for job in jobs))
    machine.kill_server()
    machine.start_again()

    preempt(machine)

    assert (jobs[slow]["preemptions"], jobs[1 - slow]["preemptions"]) == (0, 1)
    assert "and took 1m" in machine.giveway("why", jobs[slow].id).stdout


@pytest.mark.parametrize(
    "make", ["mkfifo", "mkdir", "ln -s /dev/zero", "echo '{\"seconds\": 1e999}' >", "echo [[ >"]
)
def test_a_report_that_cannot_be_read_counts_as_a_bare_one(machine, make):
    job = machine.serve(gpus=1).submit(f'{make} "$GIVEWAY_SAVED_FILE"; exec sleep 1000')

    eventually(lambda: job["saved_at"])

    assert job["save_seconds"] is None


SAVES = """
from giveway.checkpoint import *
NOTICE = os.environ['GIVEWAY_NOTICE_FILE']
def until(name):
    while not os.path.exists(name): time.sleep(0.02)
def save(step):
    with Checkpoints().save(step) as folder: (folder / "a").touch()
"""


def test_a_routine_save_ends_the_grace_of_a_job_that_does_not_watch(machine):
    code = f"{SAVES}print('ready'); until(NOTICE); save(1); until('no')"
    job = machine.serve(gpus=1).submit_python(code, "--checkpoint 30m").prints("ready")

    preempt(machine)

    assert job["preemptions"] == 1


def test_a_routine_save_does_not_stop_a_job_that_watches_and_it_may_yet_finish(machine):
    code = "has_notice(); print('ready'); until(NOTICE); save(1); until('go')"
    job = machine.serve(gpus=1).submit_python(SAVES + code, ON_NOTICE).prints("ready")
    machine.submit("true", "--tier critical")
    eventually(lambda: job["saved_at"])

    machine.release()

    assert (job.exit_code(), job["attempts"]) == (0, 1)
    assert "stop" not in [made["action"] for made in job["decisions"]]


def test_sigterm_is_notice_and_reaches_an_earlier_handler_but_still_ends_a_forked_worker(machine):
    code = """
import multiprocessing
assert not has_notice()
worker = multiprocessing.get_context("fork").Process(target=until, args=["never"])
worker.start(); time.sleep(0.2); worker.terminate(); worker.join()
os.kill(os.getpid(), signal.SIGTERM)
print(has_notice())
"""
    handler = "signal.signal(signal.SIGTERM, lambda *_: print('earlier'))\n"
    machine.serve(gpus=1)

    plain = machine.submit_python(SAVES + code)
    lines = [line for line in code.splitlines() if "worker" not in line]
    chained = machine.submit_python(SAVES + handler + "\n".join(lines))

    assert (plain.exit_code(), plain.output()) == (0, "True\n")
    assert (chained.exit_code(), chained.output()) == (0, "earlier\nTrue\n")
