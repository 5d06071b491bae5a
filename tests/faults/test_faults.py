"""These tests cause each fault under a mixed load. `GIVEWAY_TEST_SEED` gives another load."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from giveway._protocol import client, sockets
from tests.drivers.local.harness import is_alive, until
from tests.faults.load import BEHAVIOURS, GPUS, POLICY, Load
from tests.support import ROOT, assert_refused, eventually, lacking

SEED = os.environ.get("GIVEWAY_TEST_SEED", "1")
YEAR = 365 * 86400
PAGE = os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def load(machine):
    return Load(machine, SEED)


def problems(load):
    return " ".join(load.ask("status")["problems"])


@pytest.mark.long
@pytest.mark.parametrize("kills", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_many_kills_of_the_server(machine, load, kills):
    deaths = machine.folder / "deaths"
    deaths.touch()
    machine.environment["PYTHONPATH"] = str(ROOT)
    machine.server_program = [
        sys.executable,
        "-m",
        "tests.faults.dying_server",
        SEED,
        str(kills),
        deaths,
    ]
    machine.serve(GPUS, POLICY)
    victims = [
        load.submit(behaviour, seconds=1000, gpus=1, tier="experiment")
        for behaviour in ("plain", "saves")
    ]

    def preemptions():
        return sum(job["preemptions"] for job in load.ask("status", all=True)["jobs"])

    while len(deaths.read_text().split()) < kills or preemptions() < 3:
        load.step(sparing=victims)
    for victim in victims:
        load.cancel(victim)

    load.check(server_died=True)
    assert len(set(deaths.read_text().split())) > 0.9 * kills
    assert not load.refusals


@pytest.fixture
def small_disk(machine):
    path = machine.home.path
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", path]
    if subprocess.run(mount, capture_output=True).returncode:
        lacking("the right to mount a disk")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "ballast").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("dies_meanwhile", [False, True])
def test_a_full_disk(machine, small_disk, load, dies_meanwhile):
    machine.serve(GPUS, POLICY)
    load.submit(seconds=1, gpus=1)
    load.add(12)

    fill(small_disk)
    eventually(lambda: fill(small_disk) or load.submit() is None)
    time.sleep(1.5)  # For jobs to end, and the ledger to be tried.
    if dies_meanwhile:
        machine.kill_server()
    (small_disk / "ballast").unlink()
    if dies_meanwhile:
        machine.start_again()
    load.add(5)

    load.check(dies_meanwhile)
    [refusal] = load.refusals
    assert "was not accepted" in refusal
    assert "disk is full" in refusal
    eventually(lambda: not problems(load))


def test_on_a_full_disk_changes_fail_aloud_and_cancel_still_ends_the_job(machine, small_disk):
    machine.serve(gpus=1)
    machine.giveway("report")
    running = machine.submit(
        f"echo $$ > pid; {until('go')}; head -c 99999 /dev/zero; echo $$ > said; exec sleep 1000"
    )
    waiting = machine.submit("true")
    pid = machine.pid_in("pid")
    fill(small_disk)
    assert "is full" in " ".join(machine.status()["problems"])
    machine.release()
    machine.pid_in("said")

    for words in (
        ["update", waiting.id, "--tier", "experiment"],
        ["snooze", running.id],
        ["drain", "0"],
        ["cancel", waiting.id],
        ["cancel", waiting.id],
        ["cancel", running.id],
    ):
        fill(small_disk)
        assert_refused(machine.attempt(*words), "a restart", "disk is full", exit_code=os.EX_IOERR)

    eventually(lambda: not is_alive(pid))
    assert "lacks the latest usage" in machine.giveway("report").stderr
    os.truncate(small_disk / "ballast", 0)
    assert "bytes of output were lost here: No space" in running.reaches("cancelled").output()
    assert waiting["state"] == "cancelled"
    fill(small_disk)
    machine.attempt("drain", "--undo", "0")
    assert_refused(machine.attempt("stop"), "changes are lost", exit_code=os.EX_IOERR)


def test_a_follower_is_told_why_its_job_is_not_launched(machine):
    machine.serve().home.jobs.touch()

    client = machine.start("run", "echo", "once")

    assert any("job 1 cannot be launched" in line for line in client.stderr)
    machine.home.jobs.unlink()
    assert (client.stdout.read(), client.wait()) == ("once\n", 0)


def test_status_warns_of_a_job_that_does_not_stop(machine):
    machine.server_patch = (
        "from giveway._drivers.local import executor; executor.STUCK_AFTER = 0\n"
        "executor.SupervisedRun._resume_supervisor = lambda run: None"
    )
    job = machine.serve().submit("echo $PPID > pid; exec sleep 1000")
    supervisor = machine.pid_in("pid")
    os.kill(supervisor, signal.SIGSTOP)

    machine.giveway("cancel", job.id)

    [problem] = machine.status()["problems"]
    assert f"should have stopped, but its supervisor (process {supervisor})" in problem


def test_a_suspended_supervisor_is_warned_of_and_still_obeys(machine):
    job = machine.serve().submit("echo $PPID > pid; exec sleep 1000")
    supervisor = machine.pid_in("pid")
    os.kill(supervisor, signal.SIGSTOP)
    [problem] = eventually(lambda: machine.status()["problems"])
    assert f"kill -CONT {supervisor}" in problem

    machine.giveway("cancel", job.id)

    job.reaches("cancelled")
    assert not any(gpu["jobs"] for gpu in machine.status()["gpus"])


def test_a_suspended_server_fails_a_command_and_does_not_obey_it_later(machine):
    machine.serve().server.send_signal(signal.SIGSTOP)

    done = machine.attempt("run", "-d", "true")

    assert_refused(done, f"kill -CONT {machine.server.pid}", exit_code=69)
    machine.server.send_signal(signal.SIGCONT)
    assert machine.submit("true").id == "1"


def test_a_server_that_never_answers_is_given_up(machine, monkeypatch):
    monkeypatch.setattr(client, "_CHECK_SUSPENDED_EVERY", 0.01)
    machine.home.path.mkdir()

    deaf = sockets.listen(str(machine.home.socket), 0o600)
    with deaf, pytest.raises(client.NoAnswer, match=f"process {os.getpid()}"):
        client.ask(machine.home, "status", 0.05)


@pytest.mark.slow
def test_a_ledger_elsewhere_gets_no_start_that_a_full_disk_kept_off_the_record(
    machine, small_disk, load
):
    machine.home.ledger.symlink_to(machine.folder / "ledger")
    machine.serve(GPUS, POLICY)
    machine.hold(f"--gpus {GPUS}").prints("holding")
    second = machine.submit("true")
    fill(small_disk)
    ballast = small_disk / "ballast"
    os.truncate(ballast, ballast.stat().st_size - PAGE)  # Room for the exit code alone.

    machine.release()
    eventually(lambda: "database cannot be written" in problems(load))
    load.ask("statement", since=0, until=1e11, by=["team"])
    machine.kill_server()
    ballast.unlink()
    machine.start_again()

    assert second.exit_code() == 0
    assert load.ask("statement", since=0, until=1e11, by=["team"])["total"]["runs"] == 2


def test_a_run_whose_end_cannot_be_written_lasts_until_it_is(machine, load):
    machine.serve(GPUS, POLICY)
    job = load.submit("plain", seconds=1000, gpus=1)
    eventually(load.starts)
    folder = machine.home.path / "jobs" / job / "attempt-1"
    (folder / "ended.partial").mkdir()
    load.cancel(job)
    time.sleep(1)
    counted_at = time.time()
    load.ask("statement", since=0, until=1e11, by=["team"])

    machine.kill_server()
    (folder / "ended.partial").rmdir()
    eventually((folder / "ended").exists)
    machine.start_again()

    load.check()
    assert load.ask("why", job=job)["runs"][0]["ended_at"] > counted_at


@pytest.mark.slow
@pytest.mark.parametrize("leap", [YEAR, -YEAR])
def test_a_date_that_leaps(machine, load, leap):
    """The server's date is a stand-in, since setting the machine's would upset everything else."""
    offset = machine.folder / "offset"
    offset.touch()
    machine.server_patch = (
        "import os, time; real = time.time\n"
        f"time.time = lambda: real() + {leap} * os.path.getsize({str(offset)!r})"
    )
    machine.serve(GPUS, POLICY)
    limited = load.submit(seconds=10_000, gpus=1, tier="critical", time_limit=3600)
    load.add(8)

    offset.write_text("1")
    load.add(8)
    machine.kill_server()
    machine.start_again()
    load.add(4)

    assert f"the date was set 365d {'forward' if leap > 0 else 'back'}" in problems(load)
    assert load.ask("why", job=limited)["state"] == "running"
    load.cancel(limited)
    load.check(server_died=True)
    machine.kill_server()
    machine.start_again()
    assert not problems(load)


@pytest.mark.slow
def test_jobs_that_ignore_signals_and_fork_away(machine, load):
    machine.serve(GPUS, POLICY)
    stubborn = [
        load.submit(behaviour, seconds=1000, gpus=1, tier="experiment")
        for behaviour in list(BEHAVIOURS)[1:]
    ]
    eventually(lambda: len(load.starts()) == GPUS)

    preemptor = load.submit("plain", gpus=GPUS, tier="critical")
    eventually(lambda: load.ask("why", job=preemptor)["ended_at"])
    eventually(lambda: len(load.starts()) == 2 * GPUS + 1)
    for job_id in stubborn:
        load.cancel(job_id)
    load.add(8)

    assert [job["preemptions"] for job in load.check()[:GPUS]] == [1] * GPUS


def cards(*states):
    return [f"{bus} {state} 0" for bus, state in enumerate(states, 1)]


@pytest.mark.parametrize("left", [["ok", "ok", "ok", "lost"], ["ok"] * 3], ids=["lost", "unlisted"])
def test_a_card_that_disappears_and_returns(machine, set_cards, load, left):
    set_cards(*cards(*["ok"] * GPUS))
    machine.serve(None, POLICY)
    on_it = load.submit("plain", seconds=1000, gpus=GPUS, tier="critical")
    load.add(8)
    eventually(load.starts)

    set_cards(*cards(*left))
    eventually(lambda: load.ask("status")["gpus"][3]["state"] == "failed")
    load.cancel(on_it)
    eventually(lambda: not load.live())
    assert not [used for _, _, used in load.starts()[1:] if "3" in used]
    set_cards(*cards(*["ok"] * GPUS))
    eventually(lambda: load.ask("status")["gpus"][3]["state"] == "open")
    load.submit(gpus=GPUS)

    load.check()
    assert load.starts()[-1][2] == "0,1,2,3"


def test_a_call_to_nvml_that_hangs(machine, set_cards, load):
    set_cards(*cards(*["ok"] * GPUS))
    machine.server_patch = "from giveway._sources.nvml import reader; reader.ANSWER_WITHIN = 1"
    machine.serve(None, POLICY)

    set_cards(*cards("ok", "hang", "ok", "ok"))
    load.add(8)
    eventually(lambda: "NVML did not answer" in problems(load))
    load.add(8)

    load.check()
