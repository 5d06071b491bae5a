"""These tests remove or replace files of the state folder under jobs and servers."""

import contextlib
import os
import shutil
import sqlite3

import psutil
import pytest

from giveway._protocol.client import is_locked
from tests.drivers.local.harness import Job, is_alive, until
from tests.support import assert_refused, eventually


def counted(machine, name="go", ending="exit 0"):
    """Return a job that runs until it is released, and notes each time that it is launched."""
    return machine.submit(f"echo $$ >> ran-{name}; echo up; {until(name)}; {ending}")


def launches(machine, name="go"):
    return len((machine.work / f"ran-{name}").read_text().split())


def store_files(folder):
    return list(folder.glob("giveway.db*"))


def stop(machine):
    machine.giveway("stop")
    machine.server.wait()


def test_a_job_that_removes_its_own_folder_runs_once_and_keeps_its_exit_code(machine):
    job = counted(machine.serve(), ending='rm -rf "$GIVEWAY_HOME/jobs"; echo after; exit 3')

    job.prints("up")
    machine.release()

    eventually(lambda: job["ended_at"] or launches(machine) > 1)
    assert (launches(machine), job["exit_code"]) == (1, 3)
    logs = machine.giveway("logs", job.id)
    assert logs.stdout.endswith("after\n")
    assert "was removed" in logs.stderr


def test_no_file_of_a_run_is_needed_to_adopt_it(machine):
    machine.serve(gpus=8)
    names = ["control", "started", "output", "reports", "."]
    jobs = [counted(machine, f"go{number}").prints("up") for number in range(len(names))]
    machine.kill_server()
    for job, name in zip(jobs, names, strict=True):
        path = machine.home.run_folder(job.id, 1) / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    machine.start_again()

    machine.giveway("cancel", jobs[0].id)
    jobs[0].reaches("cancelled")
    for number, job in enumerate(jobs):
        machine.release(f"go{number}")
        eventually(lambda job=job: job["ended_at"])
        assert launches(machine, f"go{number}") == 1
    assert [job["exit_code"] for job in jobs] == [None, 0, 0, 0, 0]


def test_a_run_of_which_no_trace_is_left_fails_and_is_not_repeated(machine):
    job = counted(machine.serve()).prints("up")
    supervisor = psutil.Process(machine.pid_in("ran-go")).ppid()
    machine.kill_server()
    machine.release()
    eventually(lambda: not is_alive(supervisor))
    shutil.rmtree(machine.home.jobs)

    machine.start_again()

    assert (job.exit_code(), launches(machine)) == (125, 1)
    assert "files were removed" in job["reason"]["text"]


def test_logs_fails_if_the_output_has_been_removed(machine):
    job = machine.serve().submit("echo result").reaches("done")

    shutil.rmtree(machine.home.run_folder(job.id, 1))

    assert_refused(machine.attempt("logs", job.id), "has been removed", exit_code=os.EX_NOINPUT)


def test_a_live_server_puts_its_files_back(machine):
    machine.serve(gpus=1).submit("true").reaches("done")
    running = counted(machine).prints("up")
    waiting = machine.submit("exit 7")
    machine.giveway("report")
    home = machine.home

    home.socket.unlink()
    assert machine.status()["server"]["pid"] == machine.server.pid
    others = [home.ledger, home.options, home.accepted_policy]
    for path in [*store_files(home.path), home.lock, *others]:
        path.unlink()
    eventually(lambda: is_locked(home) and all(map(os.path.exists, [home.database, *others])))
    machine.kill_server()
    machine.start_again()

    machine.release()
    assert (running.exit_code(), waiting.exit_code(), launches(machine)) == (0, 7, 1)


def test_no_server_starts_by_itself_with_its_options_damaged(machine):
    machine.home.path.mkdir()
    machine.home.options.write_text('{"policy": "/etc/pol')

    assert_refused(machine.attempt("run", "--gpus", "0", "true"), "options.json is damaged")


@pytest.mark.slow
def test_run_says_that_the_store_is_damaged_past_its_first_page(machine):
    machine.serve().submit("true").reaches("done")
    stop(machine)
    with contextlib.closing(sqlite3.connect(machine.home.database)) as database:
        [(size,)] = database.execute("PRAGMA page_size")
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'facts'")
    with machine.home.database.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))

    assert_refused(machine.attempt("run", "true"), "giveway.db cannot be opened", "malformed")


def test_logs_does_not_overstate_what_a_removed_output_held(machine):
    job = machine.serve().submit(f"echo a; {until('go')}; echo b").prints("a")
    (machine.home.run_folder(job.id, 1) / "output").unlink()
    machine.release()

    done = machine.giveway("logs", job.reaches("done").id)

    assert done.stdout == "b\n"
    assert "up to 7 bytes of output is left out" in done.stderr


def test_a_removed_log_is_begun_again(machine):
    machine.giveway("run", "true", environment={"GIVEWAY_VIRTUAL_GPUS": "1"})
    machine.home.log.unlink()

    machine.giveway("run", "true")

    assert "job 2" in machine.home.log.read_text()


def test_stop_finds_a_server_that_has_neither_socket_nor_lock(machine):
    machine.serve()
    machine.home.lock.unlink()
    machine.home.socket.unlink()

    assert "has stopped" in machine.giveway("stop").stdout
    assert machine.server.wait() == 0


@pytest.mark.parametrize("lost", ["the store", "the whole folder"])
def test_a_new_store_finds_the_jobs_that_still_run(machine, lost):
    first = counted(machine.serve(gpus=1), ending="exit 4").prints("up")
    if lost == "the store":
        stop(machine)
        for path in store_files(machine.home.path):
            path.unlink()
    else:
        machine.home.path.rename(machine.folder / "trash")
        shutil.rmtree(machine.folder / "trash")
        assert eventually(machine.server.poll) == os.EX_IOERR
        assert "has been removed" in machine.log()

    second = machine.start_again().submit("true")

    assert (second.id, second["state"], first["state"]) == ("2", "waiting", "running")
    assert "job 1 was found running" in machine.status()["problems"][0]
    machine.release()
    assert (first.exit_code(), second.exit_code(), launches(machine)) == (4, 0, 1)


def test_a_drain_outlasts_the_store(machine):
    machine.serve(gpus=2).giveway("drain", "1")
    machine.kill_server()
    for path in machine.home.path.glob("giveway.db*"):
        path.unlink()

    machine.start_again()

    assert [gpu["state"] == "drained" for gpu in machine.status()["gpus"]] == [False, True]


def test_an_older_copy_of_the_store_repeats_nothing(machine):
    machine.serve(gpus=1)
    cancelled = counted(machine, "a").prints("up")
    done = counted(machine, "b")
    withdrawn = counted(machine, "c")
    running = counted(machine, "d")
    stop(machine)
    backup = shutil.copy(machine.home.database, machine.folder / "backup")
    machine.start_again().release("b")
    machine.giveway("cancel", withdrawn.id, cancelled.id)
    running.prints("up")

    os.replace(backup, machine.home.database)
    assert eventually(machine.server.poll) == os.EX_IOERR
    machine.start_again()

    states = [job["state"] for job in (cancelled, done, withdrawn, running)]
    assert states == ["cancelled", "done", "cancelled", "running"]
    machine.release("d")
    assert running.exit_code() == 0
    assert [launches(machine, name) for name in "abd"] == [1, 1, 1]
    assert not (machine.work / "ran-c").exists()
    assert Job(machine, done.id)["runs"][0]["exit_code"] == 0
