"""These tests cut and resume a run in one process, with each kind of optimizer and loader."""

import importlib
import itertools
from functools import partial

import pytest

from giveway.checkpoint import CheckpointError
from tests.checkpoint.runs import need

pytestmark = pytest.mark.frameworks

LOADERS = [
    "shuffled",
    "own generator",
    "workers",
    "lasting workers",
    "stream",
    "stateful",
    "its own iterator",
    "list",
]


@pytest.fixture
def toy():
    """Import PyTorch late, since every worker collects this file and one runs it."""
    need("torch", "torchdata")
    return importlib.import_module("tests.checkpoint.in_process")


@pytest.mark.parametrize("loader", LOADERS)
def test_each_kind_of_loader_resumes_exactly(toy, tmp_path, loader):
    assert list(toy.LOADERS) == LOADERS
    assert toy.is_exact(tmp_path, toy.LOADERS[loader], toy.optim.Adam)


@pytest.mark.parametrize("optimizer", ["SGD", "NAdam", "Adafactor", "LBFGS"])
def test_each_kind_of_optimizer_resumes_exactly(toy, tmp_path, optimizer):
    make_optimizer = partial(getattr(toy.optim, optimizer), lr=0.05)

    assert toy.is_exact(tmp_path, toy.LOADERS["shuffled"], make_optimizer)


def test_no_run_resumes_into_an_empty_epoch_and_batches_keep_their_numbers(toy, tmp_path):
    first = toy.Training({"model": toy.Net()}, folder=tmp_path, save_every=3)
    for _ in itertools.chain(first.batches("abc"), itertools.islice(first.batches("abc"), 2)):
        first.end_step()

    second = toy.Training({"model": toy.Net()}, folder=tmp_path)

    assert (second.step, second.epoch) == (4, 1)
    assert [(second.batch, batch) for batch in second.batches("abc")] == [(1, "b"), (2, "c")]


def test_an_epoch_that_is_left_early_is_over(toy, tmp_path):
    training = toy.Training({"model": toy.Net()}, folder=tmp_path)

    first = list(itertools.islice(training.batches(range(9)), 2))

    assert (first, training.epoch, next(training.batches(range(9)))) == ([0, 1], 1, 0)


@pytest.mark.parametrize(
    ("name", "layer", "said"),
    [
        ("net", {"out_features": 2}, "it holds model, and this run has net"),
        ("model", {"out_features": 3}, "Size mismatch"),
        ("model", {"out_features": 2, "bias": False}, "they differ in bias"),
    ],
)
def test_the_checkpoint_of_another_model_is_refused_and_kept(toy, tmp_path, name, layer, said):
    toy.Training({"model": toy.nn.Linear(2, 2)}, folder=tmp_path).save()

    with pytest.raises(CheckpointError, match=f"cannot resume from .*{said}"):
        toy.Training({name: toy.nn.Linear(2, **layer)}, folder=tmp_path)

    assert (tmp_path / "save-000001-step-0").exists()


@pytest.mark.parametrize(
    ("state", "options", "said"),
    [
        ({"best": 0.5}, {}, "Keep plain values in a dict"),
        ("a bare model", {}, "name what is to be saved"),
        ({}, {"save_every": 0}, "save_every is 0"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_the_first_step(
    toy, tmp_path, state, options, said
):
    if state == "a bare model":
        state = toy.Net()

    with pytest.raises((TypeError, ValueError), match=said):
        toy.Training(state, folder=tmp_path, **options)


def test_a_rank_that_has_no_process_group_is_refused(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    with pytest.raises(CheckpointError, match="init_process_group"):
        toy.Training({"model": toy.Net()}, folder=tmp_path)
