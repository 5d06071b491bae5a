"""This module trains a small model in the test's own process. It imports PyTorch."""

import random

import numpy
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from giveway.checkpoint.pytorch import Training


class Noisy(Dataset):
    """A Noisy dataset draws from each of the three random generators."""

    def __init__(self, noise=0.1):
        self._noise = noise

    def __len__(self):
        return 12

    def __getitem__(self, index):
        drawn = torch.rand(2) + random.random() + numpy.random.rand()
        return torch.tensor([index / 12, 1.0]) + self._noise * drawn


class Stream(IterableDataset):
    """A Stream is a dataset that has no length."""

    def __iter__(self):
        return map(Noisy().__getitem__, torch.randperm(12).tolist())


class StartsAgainAtEachIter:
    """This loader is its own iterator, as DeepSpeed's is."""

    def __iter__(self):
        self._batches = iter(DataLoader(Noisy(), 3))
        return self

    def __next__(self):
        return next(self._batches)


class Net(nn.Module):
    """A Net has weights that are tied, unused and frozen, and a dropout."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.tied = nn.Linear(2, 2)
        self.unused = nn.Linear(2, 2)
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
    model = Net()
    gain = nn.Parameter(torch.ones(2))
    notes = {"epochs": []}
    optimizer = make_optimizer([*model.parameters(), gain])
    loader = make_loader()
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = {"model": model, "gain": gain, "optimizer": optimizer, "schedule": schedule}
    training = Training(state | {"notes": notes, "scaler": None}, folder=folder)

    def closure():
        optimizer.zero_grad()
        loss = (gain * model(batch) - random.random()).square().mean()
        loss.backward()
        return loss

    for epoch in range(training.epoch, 3):
        for batch in training.batches(loader):  # noqa: B007
            optimizer.step(closure)
            training.end_step()
            if training.step == cut_after:
                return training.save()
        schedule.step()
        notes["epochs"].append(epoch)
    return [weights.tolist() for weights in (*model.parameters(), gain)], training.step, notes


def is_exact(folder, *makers):
    """Say whether a run that is cut four times ends as one that is never cut."""
    for cut in (2, 4, 5, 10):
        train(folder / "cut", *makers, cut_after=cut)
    return train(folder / "cut", *makers) == train(folder / "whole", *makers)
