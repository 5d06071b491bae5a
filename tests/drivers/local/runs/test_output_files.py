"""`--output` and `--checkpoint-dir` name the user's own files, and scripts may change."""

import os
import pwd
import stat

import pytest

from giveway._protocol.client import ask
from tests.drivers.local.harness import SHORT_GRACE, Job, until
from tests.support import eventually

USER = "nobody"


def test_file_has_the_plain_bytes_of_every_attempt(machine):
    machine.serve(gpus=1, policy=SHORT_GRACE)
    path = machine.work / "logs/new/1.log"
    script = r'printf "out $GIVEWAY_ATTEMPT \377\0\n"; [ $GIVEWAY_ATTEMPT = 2 ] || sleep 1000'
    job = machine.submit(script, "--tier experiment --output logs/new/{id}.log")
    eventually(lambda: path.exists() and path.read_bytes(), "the file to follow the job")

    machine.giveway("run", "--tier", "critical", "true")

    assert job.exit_code() == 0
    assert path.read_bytes() == b"out 1 \xff\0\nout 2 \xff\0\n"
    assert "out 1" in job.output()
    assert "out 2" in job.output()


def test_standard_error_joins_the_file_unless_it_has_its_own(machine):
    machine.serve()
    script = "echo out; echo err >&2"
    request = {"token": "t", "folder": str(machine.work), "environment": {}, "output": "out"}

    machine.giveway("run", "--output", "both", "sh", "-c", script)
    ask(machine.home, "submit", command=["sh", "-c", script], error_output="e/err", **request)

    assert Job(machine, "2").exit_code() == 0
    assert sorted((machine.work / "both").read_text().split()) == ["err", "out"]
    assert (machine.work / "out").read_text() == "out\n"
    assert (machine.work / "e/err").read_text() == "err\n"


def test_files_and_folders_are_the_users_own(machine, as_root):
    machine.serve()
    options = "--output a/b/log --checkpoint-dir c/d"

    job = machine.submit('touch "$GIVEWAY_CHECKPOINT_DIR/x"', options, user=USER, umask=0o027)

    assert job.exit_code() == 0
    made = {str(path.relative_to(machine.work)): path.stat() for path in machine.work.rglob("*")}
    assert {name: stat.S_IMODE(found.st_mode) for name, found in made.items()} == {
        **dict.fromkeys(["a", "a/b", "c", "c/d"], 0o750),
        **dict.fromkeys(["a/b/log", "c/d/x"], 0o640),
    }
    assert {found.st_uid for found in made.values()} == {pwd.getpwnam(USER).pw_uid}


def test_root_lends_the_user_no_rights(machine, as_root):
    machine.serve()
    roots = machine.folder / "roots"
    roots.mkdir(0o755)
    (roots / "file").write_text("kept")
    (roots / "file").chmod(0o664)
    (machine.work / "link").symlink_to(roots / "file")
    options = [f"--output={roots}/{name}" for name in ("file", "new", "folder/new")]

    for option in (*options, "--output=link", f"--checkpoint-dir={roots}/saves"):
        done = machine.attempt("run", option, "touch", "ran", user=USER)

        assert done.returncode == 126
        assert f"{option.partition('=')[2]}: Permission denied" in done.stderr
    assert os.listdir(roots) == ["file"]
    assert (roots / "file").read_text() == "kept"
    assert not (machine.work / "ran").exists()


def test_file_that_cannot_be_opened_fails_the_job(machine):
    machine.serve()
    os.mkfifo(machine.work / "pipe")
    (machine.work / "file").touch()

    for path, cause in {"pipe": "nothing reads from it", "file/log": "Not a directory"}.items():
        done = machine.attempt("run", "--output", path, "touch", "ran")

        assert done.returncode == 126
        assert f"cannot write the job's output to {machine.work / path}: {cause}." in done.stderr
    assert not (machine.work / "ran").exists()


def test_full_disk_costs_only_the_file(machine):
    (machine.work / "full").symlink_to("/dev/full")

    done = machine.serve().giveway("run", "--output", "full", "seq", "100000")

    assert done.stdout.split()[-1] == "100000"
    assert done.stderr.count("full lacks some of the job's output: No space left on device") == 1


@pytest.fixture
def pipe(machine):
    """The reading end of a named pipe, which has yet to be read."""
    os.mkfifo(machine.work / "pipe")
    with open(os.open(machine.work / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        os.set_blocking(reader.fileno(), True)
        yield reader


def test_file_that_falls_far_behind_loses_nothing(machine, pipe):
    job = machine.serve().submit("head -c 30M /dev/zero", "--output pipe")
    log = machine.home.run_folder(job.id, 1) / "output"
    eventually(lambda: log.exists() and log.stat().st_size > 16 << 20, "a full buffer")

    assert len(pipe.read()) == 30 << 20
    assert job.exit_code() == 0


@pytest.mark.long
def test_file_that_takes_nothing_does_not_keep_the_job_from_ending(machine, pipe):
    job = machine.serve().submit("head -c 20M /dev/zero", "--output pipe")

    assert job.exit_code() == 0
    assert "pipe lacks some of the job's output: it stopped taking any" in job.output()[-200:]


def test_writer_is_no_part_of_the_job(machine):
    machine.serve()
    script = f"trap 'echo last words; exit' TERM; echo holding; {until('never')}"
    job = machine.submit(script, "--output log").prints("holding")
    machine.kill_server()
    machine.start_again()

    machine.giveway("cancel", job.id)

    job.reaches("cancelled")
    assert "last words" in (machine.work / "log").read_text()
    assert "lacks" not in job.output()


def test_changed_script_is_warned_of_as_the_job_starts(machine):
    machine.serve(gpus=1)
    machine.hold()
    for name in ("same.sh", "edited.sh"):
        (machine.work / name).write_text("echo old")
    same, edited = (
        Job(machine, machine.giveway("run", "-d", "sh", name).stdout.strip())
        for name in ("same.sh", "edited.sh")
    )

    (machine.work / "same.sh").write_text("echo old")
    (machine.work / "edited.sh").write_text("echo new")
    machine.release()

    assert (same.exit_code(), edited.exit_code()) == (0, 0)
    assert same.output() == "old\n"
    assert edited.standard_output() == "new\n"
    assert f"{machine.work}/edited.sh has changed since the job was submitted" in edited.output()
