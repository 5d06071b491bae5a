"""These tests preempt loops of many shapes, and check the warnings of those that are inexact."""

import pytest

from tests.checkpoint.exact.test_tables import load

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("one_by_one", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_loop_ends_as_one_left_alone(give_notice, monkeypatch, capsys, one_by_one):
    monkeypatch.setenv("GIVEWAY_JOB_ID", "1")
    trainings = load("loop_table").TRAININGS

    assert load("trial").differences(trainings, give_notice, one_by_one=one_by_one) == ""
    assert "outside training.batches()" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        ("second_loader_of_its_own", "a DataLoader is read outside training.batches()"),
        ("without_batches", "the code after end_step() is skipped"),
    ],
)
def test_a_loop_that_cannot_be_exact_is_named_at_its_first_step(give_notice, capsys, loop, said):
    load("trial").Job(give_notice).finish(getattr(load("loop_table"), loop))

    assert capsys.readouterr().err.count(said) == 1
