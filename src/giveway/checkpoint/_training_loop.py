"""This module has what the PyTorch and DeepSpeed helpers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from giveway.checkpoint._coordinator import SaveCoordinator, check_counts, report_resuming
from giveway.checkpoint._data_position import LASTING_WORKERS, DataPosition
from giveway.checkpoint._errors import CheckpointError, describe_cause, warn, warn_of_inexact_resume
from giveway.checkpoint._folders import Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._trainings import begin_training

T = TypeVar("T")


class TrainingLoop(ABC):
    """This resumes a script's own training loop, and saves it. Subclasses handle the model."""

    def __init__(
        self, folder: Folder | None, keep: int, save_every: int | None, look_every: int
    ) -> None:
        check_counts(keep=keep, save_every=save_every, look_every=look_every)
        ranks = current_ranks()
        self._ranks = ranks
        self._checkpoints = SharedCheckpoints(ranks, begin_training(folder, ranks), keep)
        self._position = DataPosition(ranks.size)
        self.step = 0
        """The number of optimizer steps in all runs so far."""
        if last := self._checkpoints.latest():
            self._resume(last.folder)
            self.step = last.step
            report_resuming(ranks, last.step, last.folder)
        self._first_step = self.step
        self._has_seen_loader = False
        # This comes last, since until here a notice may as well end the run at once.
        self._coordinator = SaveCoordinator(ranks, look_every, save_every)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or is next, counted from 0."""
        return self._position.epoch

    @property
    def batch(self) -> int:
        """The index of the current batch in its epoch. Unlike `enumerate`, it survives a resume."""
        return self._position.taken - 1

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Iterate over one epoch of `loader`. After a resume, skip the batches that were done."""
        if not self._has_seen_loader and getattr(loader, "persistent_workers", False):
            warn_of_inexact_resume(self._ranks.rank, LASTING_WORKERS)
        self._has_seen_loader = True
        return self._position.batches(loader)

    def save(self) -> None:
        """Save a checkpoint now, and carry on. Every rank must call it."""
        if self.step and self.step == self._first_step and self._ranks.rank == 0:
            warn(f"nothing has been trained since this run resumed after step {self.step}.")
        with self._checkpoints.save(self.step) as folder:
            self._write(folder)

    def _end_step(self) -> None:
        # A run that resumed after an epoch's last batch would begin with an empty epoch.
        position = self._position
        self._coordinator.end_step(
            self.step, self._checkpoints, self._write, lambda: position.is_at_end_of_epoch
        )

    def _write(self, folder: Path) -> None:
        local = {"state": self._save_state(folder), "position": self._position.state()}
        self._ranks.run_on_all(lambda: save_rank_state(local, folder, self._ranks.rank))

    def _resume(self, folder: Path) -> None:
        rank = self._ranks.rank
        saved_ranks = len(list(folder.glob("rank-*.pt")))
        try:
            if not saved_ranks:
                raise CheckpointError("another kind of program saved it")
            is_same_size = saved_ranks == self._ranks.size
            local = load_rank_state(folder, rank % saved_ranks, on_saved_device=is_same_size)
            self._load_state(folder, local["state"])
        except Exception as error:
            raise CheckpointError(
                f"cannot resume from {folder}: {describe_cause(error)}. "
                "To start again, move it away or name another folder."
            ) from error
        self._position.restore(local["position"], is_own=rank < saved_ranks)

    @abstractmethod
    def _save_state(self, folder: Path) -> Any:
        """Write the state that the ranks share, and return this rank's local state."""

    @abstractmethod
    def _load_state(self, folder: Path, local: Any) -> None: ...


def save_rank_state(state: object, folder: Path, rank: int) -> None:
    # Given a path, PyTorch would not say why a write failed.
    with (folder / f"rank-{rank}.pt").open("wb") as file:
        torch.save(state, file)


def load_rank_state(folder: Path, rank: int, *, on_saved_device: bool = False) -> Any:
    map_location = None if on_saved_device and torch.cuda.is_available() else "cpu"
    return torch.load(folder / f"rank-{rank}.pt", map_location, weights_only=False)
