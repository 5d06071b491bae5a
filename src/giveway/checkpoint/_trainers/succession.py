"""This module tells a trainer that goes on from the last one from a trainer that starts anew.

One that has more to train goes on, as a second stage does. One that has no more would train nothing
from the last one's checkpoint, so it is another seed or fold, and needs a folder of its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from giveway.checkpoint._client import SchedulerClient


class Finished(NamedTuple):
    """This is a training that this process has finished."""

    folder: Path
    limits: Sequence[float | None]
    """The settings that say how long to train, such as the numbers of steps and of epochs."""

    def is_continued_by(self, limits: Sequence[float | None]) -> bool:
        return any((new or 0) > (old or 0) for new, old in zip(limits, self.limits, strict=False))


@dataclass
class Succession:
    """This is what the callbacks of one process know of each other's trainings."""

    finished: dict[Path, Finished] = field(default_factory=dict)
    """For each `output_dir`, the last training that a Transformers Trainer has finished there."""
    unclaimed: Path | None = None
    """The folder of a training that Lightning's `latest()` has begun, and no fit has yet used."""


@functools.cache
def succession_of(client: SchedulerClient) -> Succession:
    return Succession()
