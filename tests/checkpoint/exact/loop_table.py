"""This table has trainings that differ in the shape of their loop, and in what they keep."""

import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from giveway.checkpoint.pytorch import Training
from tests.checkpoint.in_process import Noisy


class Run:
    """A Run is a small model with its optimizer, its loader and its Training."""

    def __init__(self, job, **state):
        self.job = job
        self.model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.loader = DataLoader(Noisy(), 4, shuffle=True)
        self.training = Training({"model": self.model, "optimizer": self.optimizer, **state})

    def learn(self, batch):
        self.optimizer.zero_grad()
        loss = (self.model(batch) - batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.job.note(loss)

    def finish(self):
        self.training.save()
        return self.model.state_dict(), self.training.step


def after_each_step(job, act, epochs=2):
    """Call `act` after each `end_step()`, and leave the epoch if it says so."""
    run = Run(job)
    for _ in range(run.training.epoch, epochs):
        run.model.train()
        for batch in run.training.batches(run.loader):
            run.learn(batch)
            run.training.end_step()
            if act(run):
                break
    return run.finish()


def freeze(run):
    if run.training.batch == 0:
        run.model[0].requires_grad_(True)
        run.model[1].eval()


def folds_with_a_step_limit(job):
    results = []
    for limit in (2, 4, 1):
        run = Run(job)
        for _ in range(run.training.epoch, 5):
            for batch in run.training.batches(run.loader):
                run.learn(batch)
                run.training.end_step()
                if run.training.step >= limit:
                    break
            if run.training.step >= limit:
                break
        results.append(run.finish())
    Training({})  # The job goes on to something else.
    return results


def nested_state(job):
    mean, array, recent = torch.zeros(2), numpy.zeros(2), deque(maxlen=2)
    generators = numpy.random.default_rng(0), numpy.random.RandomState(0), random.Random(0)
    meter, head = SimpleNamespace(total=0.0), nn.BatchNorm1d(2)
    notes = {"mean": mean, "best": mean, "new": 1, "more": [{"array": array}, recent, meter, head]}
    run = Run(job, notes=notes, numpy=generators[0], others=generators[1:])
    for _ in range(run.training.epoch, 2):
        for batch in run.training.batches(run.loader):
            notes["best"] = mean.clone()
            mean.lerp_(batch.mean(0), 0.5)
            array += sum(generator.random() for generator in generators)
            recent.append(array.sum())
            meter.total += sum(recent)
            job.note(notes.pop("new", None), head(batch), head.running_mean, meter.total)
            run.learn(batch - mean)
            run.training.end_step()
    return run.finish(), notes["best"], mean


def two_loaders(job):
    run = Run(job)
    second = DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator())
    for _ in range(run.training.epoch, 2):
        for batch, other in run.training.batches(run.loader, second):
            run.learn(batch + other)
            run.training.end_step()
    return run.finish()


def fetching_with_next(job):
    run = Run(job)
    batches = run.training.batches(run.loader)
    while run.training.step < 3:
        noise = torch.rand(2)
        run.learn(next(batches) + noise)
        run.training.end_step()
    return run.finish()


def second_loader_of_its_own(job):
    run = Run(job)
    for batch, other in zip(run.training.batches(run.loader), run.loader, strict=True):
        run.learn(batch + other)
        run.training.end_step()


def without_batches(job):
    run = Run(job)
    while True:
        run.training.end_step()
        if run.training.step == 2:
            break


TRAININGS = {
    "an evaluation": partial(after_each_step, act=lambda run: run.job.note(torch.rand(1))),
    "a cap on batches": partial(after_each_step, act=lambda run: run.training.batch == 1),
    "one batch in each epoch": partial(after_each_step, act=lambda _: True, epochs=5),
    "freezing": partial(after_each_step, act=freeze),
    "folds with a step limit": folds_with_a_step_limit,
    "nested state": nested_state,
    "two loaders": two_loaders,
}
