"""A run that is cut and resumed in one process, with each kind of optimizer and loader."""

import importlib.util
import itertools
import random

import pytest

from giveway.checkpoint import CheckpointError
from tests.support import lacking

if not importlib.util.find_spec("torchdata"):
    lacking("torch and torchdata. See 'make frameworks'")

import numpy
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from giveway.checkpoint.pytorch import Training


class Noisy(Dataset):
    def __init__(self, noise=0.1):
        self._noise = noise

    def __len__(self):
        return 12

    def __getitem__(self, index):
        drawn = torch.rand(2) + random.random() + numpy.random.rand()
        return torch.tensor([index / 12, 1.0]) + self._noise * drawn


class Stream(IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, torch.randperm(12).tolist())


class StartsAgainAtEachIter:
    """As DeepSpeed's own loader does."""

    def __iter__(self):
        self._batches = iter(DataLoader(Noisy(), 3))
        return self

    def __next__(self):
        return next(self._batches)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.drop = nn.Dropout(0.3)

    def forward(self, inputs):
        return self.frozen(self.tied(self.drop(self.first(inputs))))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 3, True, generator=torch.Generator()),
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=1),
    "lasting workers": lambda: DataLoader(
        Noisy(0), 3, True, num_workers=1, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 3),
    "stateful": lambda: StatefulDataLoader(Noisy(), 3, shuffle=True),
    "its own iterator": StartsAgainAtEachIter,
    "list": lambda: list(torch.arange(24.0).reshape(4, 3, 2) / 24),
}


def train(folder, make_loader, make_optimizer, cut_after=None):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    model, gain, notes = Net(), nn.Parameter(torch.ones(2)), {"epochs": []}
    optimizer, loader = make_optimizer([*model.parameters(), gain]), make_loader()
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = {"model": model, "gain": gain, "optimizer": optimizer, "schedule": schedule}
    training = Training(state | {"notes": notes, "scaler": None}, folder=folder)

    def closure():
        optimizer.zero_grad()
        (loss := (gain * model(batch) - random.random()).square().mean()).backward()
        return loss

    for epoch in range(training.epoch, 3):
        for batch in training.batches(loader):  # noqa: B007
            optimizer.step(closure)
            training.end_step()
            if training.step == cut_after:
                return training.save()
        schedule.step()
        notes["epochs"].append(epoch)
    return [each.tolist() for each in (*model.parameters(), gain)], training.step, notes


def is_exact(folder, *makers):
    for cut in (2, 4, 5, 10):
        train(folder / "cut", *makers, cut_after=cut)
    return train(folder / "cut", *makers) == train(folder / "whole", *makers)


@pytest.mark.parametrize("loader", LOADERS)
def test_each_kind_of_loader_resumes_exactly(tmp_path, loader):
    assert is_exact(tmp_path, LOADERS[loader], optim.Adam)


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.NAdam, optim.Adafactor, optim.LBFGS])
def test_each_kind_of_optimizer_resumes_exactly(tmp_path, optimizer):
    assert is_exact(tmp_path, LOADERS["shuffled"], lambda params: optimizer(params, lr=0.05))


def test_no_run_resumes_into_an_empty_epoch_and_batches_keep_their_numbers(tmp_path):
    first = Training({"model": Net()}, folder=tmp_path, save_every=3)
    for _ in itertools.chain(first.batches("abc"), itertools.islice(first.batches("abc"), 2)):
        first.end_step()

    second = Training({"model": Net()}, folder=tmp_path)

    assert (second.step, second.epoch) == (4, 1)
    assert [(second.batch, batch) for batch in second.batches("abc")] == [(1, "b"), (2, "c")]


def test_an_epoch_that_is_left_early_is_over(tmp_path):
    training = Training({"model": Net()}, folder=tmp_path)

    first = list(itertools.islice(training.batches(range(9)), 2))

    assert (first, training.epoch, next(training.batches(range(9)))) == ([0, 1], 1, 0)


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"net": nn.Linear(2, 2)}, "it holds model, and this run has net"),
        ({"model": nn.Linear(2, 3)}, "Size mismatch"),
        ({"model": nn.Linear(2, 2, bias=False)}, "they differ in bias"),
    ],
)
def test_the_checkpoint_of_another_model_is_refused_and_kept(tmp_path, state, said):
    Training({"model": nn.Linear(2, 2)}, folder=tmp_path).save()

    with pytest.raises(CheckpointError, match=f"cannot resume from .*{said}"):
        Training(state, folder=tmp_path)

    assert (tmp_path / "save-000001-step-0").exists()


@pytest.mark.parametrize(
    ("state", "options", "said"),
    [
        ({"best": 0.5}, {}, "Keep plain values in a dict"),
        (Net(), {}, "name what is to be saved"),
        ({}, {"save_every": 0}, "save_every is 0"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_the_first_step(tmp_path, state, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        Training(state, folder=tmp_path, **options)


def test_a_rank_that_has_no_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    with pytest.raises(CheckpointError, match="init_process_group"):
        Training({"model": Net()}, folder=tmp_path)
