"""These tests save checkpoints as folders of files, with no framework."""

import json
import signal
import subprocess
import sys

import pytest

from giveway.checkpoint import CheckpointError, Checkpoints, has_notice
from giveway.checkpoint._manifest import NAME


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(tmp_path / "run", keep=2)


def save(checkpoints, step, text="state"):
    with checkpoints.save(step) as folder:
        (folder / "shard").mkdir()
        (folder / "shard/weights").write_text(text)


def names_in(checkpoints):
    return sorted({path.name for path in checkpoints.folder.iterdir()} - {".giveway-lock"})


def in_a_process(checkpoints, code):
    start = "import os, resource, sys, giveway.checkpoint as g; c = g.Checkpoints(sys.argv[1])\n"
    command = [sys.executable, "-c", start + code, checkpoints.folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_last_few_are_kept_and_other_files_are_left(checkpoints):
    assert checkpoints.latest() is None
    save(checkpoints, 9)
    (checkpoints.folder / "notes.txt").touch()

    for step in (10, 11):
        save(checkpoints, step)

    names = names_in(checkpoints)
    assert names == ["notes.txt", "save-000002-step-10", "save-000003-step-11"]


@pytest.mark.parametrize("step", [5, 3])
def test_the_newest_is_the_last_saved_whatever_its_step(checkpoints, step):
    save(checkpoints, 5, "first")
    save(checkpoints, step, "second")

    found = checkpoints.latest()

    assert (found.step, (found.folder / "shard/weights").read_text()) == (step, "second")


def test_a_kill_in_the_middle_of_a_save_leaves_the_one_before(checkpoints, capsys):
    save(checkpoints, 1)

    killed = in_a_process(
        checkpoints, "with c.save(2) as f: (f / 'a').touch(); os.kill(os.getpid(), 9)"
    )

    assert (killed.returncode, checkpoints.latest().step) == (-9, 1)
    assert "was cut short" in capsys.readouterr().err
    save(checkpoints, 2)
    assert len(names_in(checkpoints)) == 2
    assert not (checkpoints.latest().folder / "a").exists()


def test_a_write_that_the_disk_refuses_leaves_the_one_before_and_no_litter(checkpoints):
    save(checkpoints, 1)
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"

    failed = in_a_process(
        checkpoints, limit + "with c.save(2) as f: (f / 'a').write_bytes(bytes(5000))"
    )

    assert "step 2 was not saved" in failed.stderr
    assert "Earlier checkpoints are as they were" in failed.stderr
    assert names_in(checkpoints) == [checkpoints.latest().folder.name]


def test_a_second_process_is_refused_and_spoils_nothing(checkpoints):
    with checkpoints.save(1) as folder:
        (folder / "a").touch()
        other = in_a_process(checkpoints, "with c.save(2) as f: (f / 'b').touch()")

    assert "another process is saving there" in other.stderr
    assert (checkpoints.latest().folder / "a").exists()


def test_a_pod_has_to_name_its_folder(tmp_path):
    (tmp_path / "notice").touch()
    command = [sys.executable, "-c", "import giveway.checkpoint as g; g.Checkpoints()"]

    done = subprocess.run(
        command,
        env={"GIVEWAY_NOTICE_FILE": str(tmp_path / "notice")},
        capture_output=True,
        text=True,
    )

    assert "would go with the pod. Set GIVEWAY_CHECKPOINT_DIR" in done.stderr


def test_a_save_that_writes_nothing_is_refused(checkpoints):
    with pytest.raises(CheckpointError, match="nothing was written"), checkpoints.save(1):
        pass


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("shard/weights", "stale", "shard/weights is not as it was written"),
        ("shard/weights", "", "shard/weights is not as it was written"),
        ("shard/weights", None, "shard/weights is missing"),
        (NAME, "{", f"{NAME} is missing or unreadable"),
        (NAME, "[]", f"{NAME} is missing or unreadable"),
    ],
)
def test_a_damaged_one_is_set_aside_and_displaces_no_whole_one(
    checkpoints, capsys, name, content, said
):
    save(checkpoints, 1)
    save(checkpoints, 2)
    path = checkpoints.latest().folder / name
    path.unlink() if content is None else path.write_text(content)

    assert checkpoints.latest().step == 1

    assert said in capsys.readouterr().err
    save(checkpoints, 2)
    names = names_in(checkpoints)
    assert names == ["save-000001-step-1", "save-000002-step-2.damaged", "save-000003-step-2"]


def test_one_of_a_later_release_is_not_taken_for_damaged(checkpoints):
    save(checkpoints, 1)
    (checkpoints.latest().folder / NAME).write_text(json.dumps({"format": 2}))

    with pytest.raises(CheckpointError, match="needs a later release"):
        checkpoints.latest()


def test_outside_giveway_there_is_no_notice_and_no_library_is_imported(checkpoints):
    others = "{m.partition('.')[0] for m in sys.modules} - set(sys.stdlib_module_names)"
    bare = subprocess.check_output(
        [sys.executable, "-c", f"import sys; print(*{others})"], text=True
    )

    imported = in_a_process(checkpoints, f"print(*{others})").stdout

    assert set(imported.split()) - set(bare.split()) == {"giveway"}
    assert not has_notice()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
