"""What the helpers for a loop of one's own have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from giveway.checkpoint._errors import CheckpointError, cause_of, warn
from giveway.checkpoint._folders import Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._position import Position
from giveway.checkpoint._stepping import Stepper, check_counts

T = TypeVar("T")


class Loop(ABC):
    """`step` counts the optimizer steps of all runs so far."""

    def __init__(
        self, folder: Folder | None, keep: int, save_every: int | None, look_every: int
    ) -> None:
        check_counts(keep=keep, save_every=save_every, look_every=look_every)
        self._ranks = ranks = current_ranks()
        self._checkpoints = SharedCheckpoints(ranks, folder, keep)
        self._position = Position(ranks.size)
        self.step = 0
        if last := self._checkpoints.latest():
            self._resume(last.folder)
            self.step = last.step
            if not ranks.rank:
                warn(f"resuming after step {last.step}, from {last.folder}.")
        # Until here, a notice may as well end the run at once.
        self._stepper = Stepper(ranks, look_every, save_every)

    @property
    def epoch(self) -> int:
        """The one that is under way, or is next, from 0."""
        return self._position.epoch

    @property
    def batch(self) -> int:
        """The place in its epoch of the batch in hand, from 0. `enumerate` would start again."""
        return self._position.taken - 1

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """One epoch of `loader`, or what the last run left of it."""
        return self._position.batches(loader)

    def save(self) -> None:
        """Save now, and go on. Every rank must call it."""
        with self._checkpoints.save(self.step) as folder:
            self._write(folder)

    def _end_step(self) -> None:
        # A run that resumed after an epoch's last batch would begin with an empty epoch.
        position = self._position
        self._stepper.end_step(
            self.step, self._checkpoints, self._write, lambda: position.is_at_an_epochs_end
        )

    def _write(self, folder: Path) -> None:
        own = {"state": self._save_state(folder), "position": self._position.state()}
        self._ranks.each(lambda: save_own(own, folder, self._ranks.rank))

    def _resume(self, folder: Path) -> None:
        rank, size = self._ranks.rank, len(list(folder.glob("rank-*.pt")))
        try:
            if not size:
                raise CheckpointError("another kind of program saved it")
            own = load_own(folder, rank % size, on_its_card=size == self._ranks.size)
            self._load_state(folder, own["state"])
        except Exception as error:
            raise CheckpointError(
                f"cannot resume from {folder}: {cause_of(error)}. "
                "To start again, move it away or name another folder."
            ) from error
        self._position.restore(own["position"], is_own=rank < size)

    @abstractmethod
    def _save_state(self, folder: Path) -> Any:
        """Write what the ranks share, and return what is this one's own."""

    @abstractmethod
    def _load_state(self, folder: Path, own: Any) -> None: ...


def save_own(state: object, folder: Path, rank: int) -> None:
    # Given a path, PyTorch would not say why a write failed.
    with (folder / f"rank-{rank}.pt").open("wb") as file:
        torch.save(state, file)


def load_own(folder: Path, rank: int, *, on_its_card: bool = False) -> Any:
    where = None if on_its_card and torch.cuda.is_available() else "cpu"
    return torch.load(folder / f"rank-{rank}.pt", where, weights_only=False)
