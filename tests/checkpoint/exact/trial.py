"""This module preempts a training in the test's own process, and compares it with one left alone.

A training is a function of a `Job`. It calls `job.note` wherever a notice could find it, and
returns what it ends with.
"""

import contextlib
import gc
import itertools
import os
import random
import tempfile
import traceback
from pathlib import Path

import numpy
import torch

GAVE_WAY = 75


class Job:
    """A Job starts a training again each time that it gives way, as a server would."""

    def __init__(self, give_notice, notice_at=()):
        self.story = []
        self.preemptions = 0
        self._give_notice = give_notice
        self._notice_at = notice_at
        self._attempts = itertools.count(1)

    def note(self, *facts):
        if len(self.story) in self._notice_at:
            self._give_notice()
        self.story.append(plain(facts))

    def finish(self, training):
        while True:
            self._give_notice.clear()
            os.environ["GIVEWAY_ATTEMPT"] = str(next(self._attempts))
            for seed in (torch.manual_seed, random.seed, numpy.random.seed):
                seed(0)
            try:
                return plain([training(self), torch.rand(1)])
            except SystemExit as stopped:
                if stopped.code != GAVE_WAY:
                    raise
                self.preemptions += 1
            finally:
                del os.environ["GIVEWAY_ATTEMPT"]


def plain(value):
    """Turn tensors into lists, which compare exactly."""
    if torch.nn.parameter.is_lazy(value):
        return "lazy"
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        return f"{value.dtype} {dense.tolist()}"
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value


@contextlib.contextmanager
def _new_folder():
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder, contextlib.chdir(folder):
        yield


def _first_difference(training, give_notice, *, one_by_one):
    alone = Job(give_notice)
    with _new_folder():
        expected = alone.finish(training)
    moments = range(len(alone.story))
    runs = [[moment] for moment in moments] if one_by_one else [moments]
    for notice_at in runs:
        job = Job(give_notice, notice_at)
        with _new_folder():
            ended = job.finish(training)
            # The job is preempted once more, in what its script does after training.
            ended_again = job.finish(training)
        for moment, (told, wanted) in enumerate(itertools.zip_longest(job.story, alone.story)):
            if told != wanted:
                return f"with notice at {notice_at}, moment {moment} is {told}, not {wanted}"
        if ended != expected:
            return f"with notice at {notice_at}, it ends with {ended}, not {expected}"
        if ended_again != expected:
            return f"started again after its end, it has {ended_again}, not {expected}"
        if 0 in notice_at and not job.preemptions:
            return "it never gave way"
    return None


def differences(trainings, give_notice, *, one_by_one=False):
    """Return what goes wrong with each of a table's trainings.

    Notice comes at every moment of one run, or with `one_by_one` at one moment of each run.
    """
    gc.freeze()  # The Trainer collects garbage at each start, and would walk all that is imported.
    torch.set_num_threads(1)  # On tensors this small, more threads only spin.
    found = {}
    for name, training in trainings.items():
        try:
            found[name] = _first_difference(training, give_notice, one_by_one=one_by_one)
        except Exception:
            found[name] = traceback.format_exc(-4)
    return "\n".join(f"{name}: {problem}" for name, problem in found.items() if problem)
