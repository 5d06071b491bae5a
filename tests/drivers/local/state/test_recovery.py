import os
import signal
import time

import psutil
import pytest

from giveway._protocol.client import ask
from giveway._protocol.run_files import RunFiles, read_json, write_json
from tests.drivers.local.harness import giveway_after, is_alive, until
from tests.support import eventually


def files_of(job, attempt=1):
    return RunFiles(str(job.machine.home.run_folder(job.id, attempt)))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_jobs_outlive_the_server_and_are_adopted(machine, how):
    machine.serve(gpus=1)
    running = machine.submit(f"echo $$ > pid; echo before; {until('go')}; echo after; exit 5")
    waiting = machine.submit("echo $COLOUR", environment={"COLOUR": "blue"})
    pid = machine.pid_in("pid")

    machine.server.send_signal(how)
    machine.server.wait()
    machine.start_again()

    assert is_alive(pid)
    assert (running["state"], running["cards"], waiting["state"]) == ("running", [0], "waiting")
    machine.release()
    assert running.exit_code() == 5
    assert (running["attempts"], running.output()) == (1, "before\nafter\n")
    assert waiting.reaches("done").output() == "blue\n"


def test_exit_code_survives_when_the_job_ends_with_no_server(machine):
    job = machine.serve().submit(f"echo up; {until('go')}; exit 42").prints("up")
    machine.kill_server()

    machine.release()
    eventually(lambda: os.path.exists(files_of(job).ended))
    machine.start_again()

    assert job.exit_code() == 42
    assert job["attempts"] == 1


def test_stop_leaves_jobs_running_and_a_follower_carries_on(machine):
    machine.serve()
    client = machine.start("run", "--", "sh", "-c", f"echo one; {until('go')}; echo two; exit 3")
    assert client.stdout.readline() == "one\n"

    assert "1 running job" in machine.giveway("stop").stdout
    assert machine.server.wait() == 0
    machine.release()
    assert client.stdout.readline() == "two\n"
    machine.start_again()

    assert client.wait() == 3


def test_preemption_under_way_goes_on_after_a_crash(machine):
    victim = machine.serve(gpus=1).submit(
        f"""[ $GIVEWAY_ATTEMPT = 1 ] || exit 0
        trap 'echo noticed' TERM; echo ready; {until("saved")}""",
        "--checkpoint on-notice",
    )
    victim.prints("ready")
    claimant = machine.submit("true", "--tier critical")
    victim.prints("noticed")
    deadline = victim["stop_at"]

    machine.kill_server()
    machine.start_again()

    assert (victim["stop_at"], claimant["state"]) == (deadline, "waiting")
    machine.release("saved")
    assert victim.reaches("done")["attempts"] == 2
    assert claimant["state"] == "done"
    assert victim.output().count("noticed") == 1


def test_job_whose_supervisor_is_killed_is_ended_and_queued_again(machine):
    job = machine.serve().submit("[ $GIVEWAY_ATTEMPT = 2 ] || { echo $$ > pid; exec sleep 1000; }")
    pid = machine.pid_in("pid")

    psutil.Process(pid).parent().kill()

    assert job.reaches("done")["attempts"] == 2
    assert not is_alive(pid)


@pytest.mark.parametrize("rebooted", [True, False])
def test_run_that_vanished_is_repeated_only_if_it_cannot_have_finished(machine, rebooted):
    job = machine.serve().submit("[ $GIVEWAY_ATTEMPT = 2 ] || { echo $$ > pid; exec sleep 1000; }")
    process = psutil.Process(machine.pid_in("pid"))
    machine.kill_server()
    process.parent().kill()
    process.kill()
    eventually(lambda: not is_alive(process.pid))
    went_down_at = time.time()
    if rebooted:
        started = files_of(job).started
        write_json(started, read_json(started) | {"boot": "an earlier one"})

    machine.start_again()

    assert (job.exit_code(), job["attempts"]) == ((0, 2) if rebooted else (125, 1))
    assert (job["runs"][0]["ended_at"] < went_down_at) == rebooted


AS_THE_FIRST_RELEASE = """
import json, subprocess
from giveway._drivers.local.runs import fork_server, spawn

keys = "command folder umask environment identity notice_signal interactive most_output".split()
real = spawn.memory_file
spawn.memory_file = lambda sent: real(json.dumps({k: json.loads(sent)[k] for k in keys}).encode())
fork_server.ForkServer.fork = lambda _, folder, launch, log, control, port: subprocess.Popen(
    [*fork_server.command_for("main"), folder, str(control)], stdin=launch, pass_fds=[control]
).pid
"""


def test_a_released_server_still_launches_jobs_once_its_files_are_upgraded(machine):
    """The supervisor is today's, and is started as version 0.1.0 does, with only its keys."""
    machine.server_program = giveway_after(AS_THE_FIRST_RELEASE)

    assert machine.serve().submit("echo ran").reaches("done").output() == "ran\n"


@pytest.mark.parametrize("mishap", ["kill", "suspend"])
def test_jobs_run_once_whatever_befalls_the_fork_server(machine, mishap):
    machine.server_patch = (
        "from giveway._drivers.local.runs import fork_server; fork_server._ANSWER_WITHIN = 1"
    )
    first = machine.serve().submit(f"echo $PPID > supervisor; {until('go')}")
    supervisor = psutil.Process(machine.pid_in("supervisor"))
    assert supervisor.cmdline()[-2] == str(machine.home.run_folder(first.id, 1))

    getattr(supervisor.parent(), mishap)()
    second = machine.submit("echo ran")
    machine.release()

    assert (first.exit_code(), second.exit_code(), second.output()) == (0, 0, "ran\n")


def test_the_fork_server_ends_with_its_server(machine):
    machine.serve().submit(f"echo $PPID > supervisor; {until('go')}")
    supervisor = psutil.Process(machine.pid_in("supervisor"))
    fork_server = supervisor.ppid()

    machine.kill_server()

    eventually(lambda: not is_alive(fork_server))
    assert is_alive(supervisor.pid)


def test_repeated_submission_makes_one_job(machine):
    machine.serve()
    request = {"token": "once", "command": ["true"], "folder": "/", "environment": {}}

    first = ask(machine.home, "submit", **request)["job"]["id"]
    machine.kill_server()
    machine.start_again()

    assert ask(machine.home, "submit", **request)["job"]["id"] == first
    assert len(machine.status()["jobs"]) == 1
