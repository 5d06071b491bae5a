"""The shipped examples, preempted by a real server, beside the same runs left alone."""

import pytest

from tests.checkpoint.runs import EXAMPLES, HERE, need, outside_giveway, preempted_at, story

pytestmark = pytest.mark.long

EPOCHS = 3


def check(machine, script, holds, steps, ranks, *more):
    words = [script, EPOCHS, *more]
    undisturbed = story(outside_giveway(machine.folder / "alone", *words, ranks=ranks).stdout)

    output = preempted_at(machine, holds, *words, ranks=ranks).standard_output()

    taken = [int(line.split()[1]) for line in story(output) if line.startswith("step")]
    assert taken == list(range(1, steps + 1))
    assert output.count("finished with weights") == 1
    assert story(output) == undisturbed


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Each has a notice in the middle of an epoch, and one at its last step.
@pytest.mark.parametrize(
    ("ranks", "holds", "steps"),
    [(0, [5, 12, 25], 36), (2, [2, 6], 18), slow(2, [2, 6, 11], 18)],
)
def test_pytorch_is_preempted_again_and_again_and_ends_bit_identical(machine, ranks, holds, steps):
    need("torch")
    check(machine, EXAMPLES / "train_pytorch.py", holds, steps, ranks)


# Every notice costs a start of the framework. test_callbacks.py gives it at other steps.
@pytest.mark.parametrize(
    ("ranks", "holds", "steps"),
    [(0, [17], 36), slow(0, [5, 24], 36), slow(2, [8], 18)],
)
def test_transformers(machine, ranks, holds, steps):
    need("transformers")
    check(machine, EXAMPLES / "train_transformers.py", holds, steps, ranks)


@pytest.mark.parametrize(
    ("ranks", "holds", "steps"),
    [(0, [17], 36), slow(0, [5, 24], 36), slow(2, [8], 18)],
)
def test_lightning(machine, ranks, holds, steps):
    need("lightning")
    check(machine, EXAMPLES / "train_lightning.py", holds, steps, ranks, max(ranks, 1))


@pytest.mark.parametrize("holds", [[11], slow([2, 11])])
def test_deepspeed(machine, holds):
    need("deepspeed")
    check(machine, HERE / "deepspeed_on_gloo.py", holds, 18, ranks=2)
