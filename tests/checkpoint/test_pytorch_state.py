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


@pytest.mark.parametrize("loader", ["own generator", "lasting workers", "stateful"])
@pytest.mark.parametrize("seeds_each_epoch", [False, True])
def test_a_save_between_epochs_keeps_the_next_order(toy, tmp_path, loader, seeds_each_epoch):
    def orders(folder, epochs):
        toy.torch.manual_seed(0)
        toy.random.seed(0)
        toy.numpy.random.seed(0)
        batches = toy.LOADERS[loader]()
        training = toy.Training({"model": toy.Net()}, folder=tmp_path / folder)
        for epoch in range(training.epoch, epochs):
            if seeds_each_epoch and batches.generator:
                batches.generator.manual_seed(epoch)
            yield [batch.tolist() for batch in training.batches(batches)]
            training.save()

    assert [*orders("cut", 1), *orders("cut", 2), *orders("cut", 3)] == list(orders("whole", 3))


def test_wrappers_leave_the_keys_as_pytorch_has_them(toy, tmp_path):
    from torch import distributed
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    def wrapped():
        inner = toy.nn.ModuleDict({"module": toy.nn.Linear(2, 2)})
        return toy.nn.ModuleDict({"part": toy.nn.parallel.DistributedDataParallel(inner)})

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        saved = wrapped()
        toy.Training({"model": saved}, folder=tmp_path).save()
        expected = get_model_state_dict(saved)
        plain = toy.nn.ModuleDict({"part": wrapped()["part"].module})
        for model in (wrapped(), plain):
            toy.Training({"model": model}, folder=tmp_path)
            toy.torch.testing.assert_close(get_model_state_dict(model), expected, rtol=0, atol=0)
    finally:
        distributed.destroy_process_group()


def test_what_would_not_resume_exactly_is_named_at_the_start(toy, tmp_path, capsys):
    training = toy.Training({"model": toy.Net()}, folder=tmp_path)
    training.batches(toy.LOADERS["lasting workers"]())

    [of_workers] = capsys.readouterr().err.splitlines()
    assert "persistent workers" in of_workers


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
