"""What is kept, and for how long."""

import contextlib
import sqlite3

from tests.drivers.local.harness import QUICK, SHORT_GRACE
from tests.support import assert_refused, eventually

DAY = 86400


def test_a_run_keeps_the_end_of_its_output_and_says_what_is_left_out(machine):
    job = machine.serve(policy=f"{QUICK}retention: {{output: 1M}}").submit("seq 1000000")

    done = machine.giveway("logs", job.reaches("done").id)

    kept = sum(file.stat().st_size for file in machine.home.run_folder(job.id, 1).glob("*output*"))
    assert 2**19 - 2**17 < kept <= 2**20
    numbers = list(map(int, done.stdout.split()[1:]))
    assert numbers == list(range(numbers[0], 1_000_001))
    assert "about 6 MiB of output is left out" in done.stderr


def test_an_attempt_stopped_in_mid_line_is_not_joined_to_the_next(machine):
    script = "[ $GIVEWAY_ATTEMPT = 2 ] && echo second || { printf first; exec sleep 1000; }"
    job = machine.serve(gpus=1, policy=SHORT_GRACE).submit(script).prints("first")

    machine.submit("true", "--tier critical")

    assert job.reaches("done").output() == "first\nsecond\n"


def test_old_jobs_go_but_not_their_checkpoints_and_no_id_is_given_again(machine):
    machine.serve(policy=f"{QUICK}retention: {{jobs: 2d}}")
    scripts = ["echo weights > $GIVEWAY_CHECKPOINT_DIR/last", *["echo printed"] * 5]
    jobs = [machine.submit(script).reaches("done") for script in scripts]
    machine.giveway("stop")
    machine.server.wait()
    with contextlib.closing(sqlite3.connect(machine.home.database)) as database, database:
        for job, days in zip(jobs, (900, 800, 700, 50, 0, 1000), strict=True):
            database.execute(
                f"UPDATE jobs SET ended_at = ended_at - {days * DAY} WHERE id = {job.id}"
            )

    machine.start_again()

    eventually(lambda: [job["id"] for job in machine.status()["jobs"]] == ["3", "4", "5", "6"])
    assert [path.name for path in machine.home.job_folder("1").rglob("*")] == ["checkpoint", "last"]
    assert not machine.home.job_folder("2").exists()
    assert jobs[2].output() == "printed\n"
    assert_refused(machine.attempt("logs", "2"), "ended too long ago", "retention.jobs")
    assert machine.submit("true").id == "7"


def test_the_log_of_a_server_in_the_background_is_bounded(machine):
    log = machine.home.log
    log.parent.mkdir(mode=0o700)
    log.write_bytes(b"\n" * (10 << 20))

    machine.giveway("run", "true", environment={"GIVEWAY_VIRTUAL_GPUS": "1"})

    assert "job 1: start" in log.read_text()
    assert log.stat().st_size < 10_000
    assert log.with_suffix(".log.1").stat().st_size == 10 << 20


def test_a_user_with_too_many_jobs_is_refused_until_one_ends(machine):
    machine.server_patch = (
        "from giveway._drivers.local.api import refusals; refusals._MAX_JOBS_PER_USER = 2"
    )
    first = machine.serve(gpus=1).hold()
    machine.hold()

    assert_refused(machine.attempt("run", "true"), "more than 2 jobs of", exit_code=75)
    machine.giveway("cancel", first.id)
    first.reaches("cancelled")
    assert machine.submit("true").id == "3"


def test_an_environment_is_stored_once_and_goes_with_its_sweeps_logs(machine):
    secret = b"hunter2-hunter2"
    machine.serve(policy=f"{QUICK}retention: {{jobs: 1d}}")
    machine.submit("echo a", "--array 1-3", environment={"TOKEN": secret.decode()}).reaches("done")
    for _ in range(2):
        machine.submit("true").reaches("done")
    machine.giveway("stop")

    def copies():
        files = [path for path in machine.home.path.rglob("*") if path.is_file()]
        return {path: count for path in files if (count := path.read_bytes().count(secret))}

    assert copies() == {machine.home.database: 1}
    assert machine.home.database.stat().st_mode & 0o077 == 0
    with contextlib.closing(sqlite3.connect(machine.home.database)) as database, database:
        database.execute(f"UPDATE jobs SET ended_at = ended_at - (3 - serial) * {9 * DAY}")
    machine.start_again()
    eventually(lambda: [job["id"] for job in machine.status()["jobs"]] == ["2", "3"])
    machine.giveway("stop")
    assert copies() == {}
    assert sorted(path.name for path in machine.home.jobs.iterdir()) == ["2", "3"]
