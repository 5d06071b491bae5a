"""These tests run several trainings in one job, each of which must find its own checkpoint."""

import sys

import pytest

from giveway.checkpoint import Checkpoints
from giveway.checkpoint import _trainings as trainings


@pytest.fixture
def start(give_notice, monkeypatch, tmp_path):
    """Return a function that makes this process look like a new one of some attempt."""
    monkeypatch.setenv("GIVEWAY_CHECKPOINT_DIR", str(tmp_path / "job"))

    def start(attempt, command="train.py"):
        give_notice.clear()
        monkeypatch.setenv("GIVEWAY_ATTEMPT", str(attempt))
        monkeypatch.setattr(sys, "argv", command.split())
        monkeypatch.delattr(sys, "last_value", raising=False)

    return start


def train(step, folder=None):
    """Save at `step`, and return the step from which the training resumed."""
    checkpoints = Checkpoints(folder)
    last = checkpoints.latest()
    with checkpoints.save(step) as draft:
        (draft / "state").touch()
    return last and last.step


def evaluate():
    return Checkpoints().latest().step


def test_the_trainings_of_one_process_resume_from_their_own(start):
    start(1)
    assert [train(1), train(2), evaluate()] == [None, None, 2]
    start(2)
    assert [train(1), train(2), train(3)] == [1, 2, None]


def test_each_command_resumes_from_its_own_even_if_another_is_skipped(start):
    found = []
    for attempt, step in [(1, 1), (1, 2), (2, 2), (2, 3), (3, 1)]:
        start(attempt, f"train.py --seed {step} --local_rank={attempt}")
        found.append(train(step))

    assert found == [None, None, 2, None, 1]


def test_a_command_that_changes_resumes_unless_the_training_had_ended(start, capsys):
    start(1, "train.py --name monday")
    train(1)
    start(2, "train.py --name tuesday")
    assert train(2) == 1
    assert "the command has changed" in capsys.readouterr().err

    trainings._end_trainings()
    start(3, "tune.py")
    assert train(3) is None


def test_the_same_command_twice_is_one_training_and_says_so(start, capsys):
    start(1)
    train(1)
    start(1)

    assert train(2) == 1
    assert "the same command has run before" in capsys.readouterr().err


def test_a_checkpoint_of_the_first_release_is_the_first_trainings(start, tmp_path):
    with Checkpoints(tmp_path / "job").save(7) as folder:
        (folder / "state").touch()
    start(2)

    assert [train(8), train(1)] == [7, None]


def test_a_variable_tells_two_trainings_of_one_command_apart(start, monkeypatch):
    found = []
    for attempt, seed in [(1, 1), (1, 2), (2, 2), (2, 1)]:
        monkeypatch.setenv("SEED", str(seed))
        start(attempt)
        found.append(train(seed))

    assert found == [None, None, 2, 1]


def test_one_object_for_two_trainings_is_warned_of(start, capsys):
    start(1)
    checkpoints = Checkpoints()
    for step in (1, 2):
        checkpoints.latest()
        with checkpoints.save(step) as folder:
            (folder / "state").touch()

    assert "give it a Checkpoints() of its own" in capsys.readouterr().err


def test_a_named_folder_is_shared_with_a_warning_unless_it_is_the_jobs(start, capsys, tmp_path):
    start(1)

    assert [train(step, tmp_path / "job") for step in (1, 2)] == [None, None]
    assert [train(step, tmp_path / "named") for step in (1, 2)] == [None, 1]
    assert "an earlier training of this job used" in capsys.readouterr().err
