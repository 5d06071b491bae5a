import json
import os
import signal
import subprocess
import sys

import pytest

from giveway._protocol.client import ask
from giveway._protocol.home import shared_server_installed
from tests.drivers.local.harness import SHORT_GRACE, Job, is_alive, until
from tests.support import assert_refused, eventually

starts_its_own_server = pytest.mark.skipif(
    shared_server_installed(), reason="this machine has a shared server"
)


def test_run_keeps_folder_environment_streams_and_exit_code(machine):
    machine.serve()
    script = 'pwd; echo "$COLOUR"; umask; echo trouble >&2; exit 7'

    done = machine.attempt(
        "run", "--", "sh", "-c", script, environment={"COLOUR": "blue"}, umask=0o027
    )

    assert done.stdout.splitlines() == [str(machine.work), "blue", "0027"]
    assert "trouble\n" in done.stderr
    assert done.returncode == 7
    assert Job(machine, "1")["state"] == "failed"


def test_why_names_the_signal_that_killed_a_job(machine):
    job = machine.serve().submit("kill -KILL $$").reaches("failed")

    said = machine.giveway("why", job.id).stdout

    assert "was killed by SIGKILL, perhaps for lack of memory." in said
    assert (job["reason"]["kind"], job["exit_code"]) == ("exited", 137)
    assert "killed by SIGKILL" in job["decisions"][-1]["reason"]["text"]

    by_itself = machine.submit("exit 137").reaches("failed")

    assert by_itself["decisions"][-1]["reason"]["text"] == "it exited with code 137"
    assert "SIGKILL" not in machine.giveway("why", by_itself.id).stdout
    assert machine.attempt("wait", by_itself.id).stderr == ""


def test_bytes_that_are_not_utf8_survive_the_queue_and_a_restart(machine):
    machine.serve(gpus=1).hold()
    odd = os.fsdecode(b"caf\xe9")
    job = machine.submit(f'echo "$ODD" {odd}', environment={"ODD": odd})

    machine.giveway("status")
    machine.kill_server()
    machine.start_again().release()

    assert job.reaches("done").output() == f"{odd} {odd}\n"


def test_each_job_gets_cards_of_its_own(machine):
    machine.serve(gpus=4)
    show = 'echo "cards=$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"; ' + until("go")
    outer = {"environment": {"CUDA_VISIBLE_DEVICES": "7"}}

    jobs = [machine.submit(show, f"--gpus {n}", **outer).prints("cards") for n in (3, 1, 0)]

    assert [job.output().split()[0] for job in jobs] == ["cards=0,1,2", "cards=3", "cards="]
    assert "PCI_BUS_ID" in jobs[0].output()


def test_waiting_job_says_why_and_starts_when_there_is_room(machine):
    machine.serve(gpus=2).hold("--gpus 2")
    second = machine.submit("echo at last")

    assert "needs 1 GPU, and all are busy" in machine.giveway("why", second.id).stdout
    assert "has not run" in machine.giveway("logs", second.id).stderr
    machine.release()

    assert second.exit_code() == 0
    assert [made["action"] for made in second["decisions"]] == ["wait", "start", "close"]


def test_cpus_and_memory_are_set_aside(machine):
    machine.serve().hold(f"--cpus {len(os.sched_getaffinity(0))}")

    assert machine.submit("true", "--cpus 0.5")["reason"]["kind"] == "short-of-cpu-or-memory"


def test_virtual_gpus_are_labelled_wherever_they_show(machine):
    machine.serve()
    job = machine.hold()

    for words in (["status"], ["why", job.id], ["drain", "3"]):
        assert "virtual GPU" in machine.giveway(*words).stdout
    assert "virtual GPU" in machine.giveway("run", "true").stderr
    assert "virtual GPUs" in machine.log()
    assert all(gpu["virtual"] for gpu in machine.status()["gpus"])


def test_logs_follow_to_the_end(machine):
    machine.serve()
    job = machine.submit(f"echo one; {until('go')}; echo two >&2")
    follower = machine.start("logs", "-f", job.id)

    assert follower.stdout.readline() == "one\n"
    machine.release()

    assert follower.communicate()[0] == "two\n"
    assert follower.returncode == 0


def test_large_output_arrives_whole(machine):
    machine.serve()

    done = machine.giveway("run", "seq", "500000")

    assert done.stdout.split() == [str(n) for n in range(1, 500001)]


def test_cancel_ends_the_whole_tree_even_what_left_the_group(machine):
    machine.serve()
    stubborn = 'trap "" TERM; echo $$ > worker; while :; do sleep 1; done'
    job = machine.submit(f"(setsid sh -c '{stubborn}' &); sleep 1000")
    worker = machine.pid_in("worker")

    machine.giveway("cancel", job.id)

    assert job.exit_code() == 130
    assert not is_alive(worker)


def test_what_a_finished_job_leaves_behind_is_ended(machine):
    machine.serve()

    job = machine.submit("setsid sleep 1000 & echo $! > worker")

    assert job.exit_code() == 0
    assert not is_alive(machine.pid_in("worker"))


def test_cancelled_waiting_job_never_runs(machine):
    first = machine.serve(gpus=1).hold()
    second = machine.submit("touch ran")

    machine.giveway("cancel", second.id)
    machine.release()
    first.reaches("done")

    assert (second["state"], second["attempts"]) == ("cancelled", 0)
    assert "had already ended" in machine.giveway("cancel", first.id).stdout


def test_interrupting_run_cancels_the_job(machine):
    machine.serve()
    client = machine.start("run", "--", "sh", "-c", "echo up; sleep 1000")
    assert client.stdout.readline() == "up\n"

    client.send_signal(signal.SIGTERM)

    assert client.wait() == 130
    assert Job(machine, "1")["state"] == "cancelled"


def test_time_limit_ends_a_job_for_good(machine):
    machine.serve(policy=SHORT_GRACE)

    job = machine.submit("sleep 1000", "--time-limit 1s")

    assert job.exit_code() == 124
    assert (job["state"], job["attempts"]) == ("timed-out", 1)


def test_tier_sets_default_and_longest_time_limits(machine):
    machine.serve(policy="tiers: {experiment: {default_time_limit: 1h, max_time_limit: 2h}}")
    job = machine.hold("--tier experiment")
    assert job["time_limit"] == 3600

    assert_refused(machine.attempt("update", job.id, "--time-limit", "3h"), "2h or less")
    machine.giveway("update", job.id, "--time-limit", "90m")

    assert job["time_limit"] == 5400


def test_raising_a_waiting_job_lets_it_in(machine):
    first = machine.serve(gpus=1, policy=SHORT_GRACE).hold()
    second = machine.submit("true", "--tier experiment")
    assert second["state"] == "waiting"

    machine.giveway("update", second.id, "--tier", "critical")

    assert second.exit_code() == 0
    assert first.reaches("running", attempt=2)["preemptions"] == 1


def test_drained_card_takes_no_new_job_even_after_a_restart(machine):
    first = machine.serve(gpus=1).hold()
    assert "runs on until it ends" in machine.giveway("drain", "0").stdout
    second = machine.submit("true")
    machine.release()
    first.reaches("done")
    machine.kill_server()
    machine.start_again()
    assert second["reason"]["kind"] == "cards-closed"

    machine.giveway("drain", "--undo", "0")

    assert second.exit_code() == 0


def test_drain_takes_cards_as_status_prints_them(machine):
    machine.serve().giveway("drain", "0-1,3")

    assert [gpu["state"] == "open" for gpu in machine.status()["gpus"]] == [0, 0, 1, 0]


def test_run_warns_of_input_and_grace_that_the_job_will_not_get(machine):
    machine.serve()

    with machine.policy.open() as file:
        warnings = machine.giveway("run", "--grace", "5h", "cat", stdin=file).stderr

    assert "no standard input" in warnings
    assert "a grace of 10m at most" in warnings
    assert "warning" not in machine.giveway("run", "cat").stderr


@starts_its_own_server
def test_runs_that_race_start_one_server(machine):
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "2"

    clients = [machine.start("run", "echo", str(n)) for n in range(3)]
    results = [client.communicate() for client in clients]

    assert [out for out, _ in results] == ["0\n", "1\n", "2\n"]
    assert sum("started a server for 2 virtual GPUs" in err for _, err in results) == 1
    assert len(machine.status()["jobs"]) == 3


@starts_its_own_server
def test_serve_takes_over_from_a_server_that_run_started(machine):
    machine.environment["GIVEWAY_VIRTUAL_GPUS"] = "1"
    job = machine.hold()
    automatic = ask(machine.home, "hello")["pid"]

    machine.serve(gpus=2)

    eventually(lambda: not is_alive(automatic))
    assert (job["state"], job["attempts"]) == ("running", 1)
    assert_refused(machine.attempt("serve", "--virtual-gpus", "1"), "already running")


def test_client_imports_no_library():
    code = (
        "import sys, json; before = set(sys.modules); import giveway._cli.commands.jobs.run;"
        "print(json.dumps(sorted({m.split('.')[0] for m in set(sys.modules) - before})))"
    )

    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))

    assert set(loaded) - sys.stdlib_module_names == {"giveway"}
    assert "asyncio" not in loaded
