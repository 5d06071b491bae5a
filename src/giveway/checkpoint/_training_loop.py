"""This module has what the PyTorch and DeepSpeed helpers share."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from giveway.checkpoint import _trainings as trainings
from giveway.checkpoint._coordinator import SaveCoordinator, check_counts, report_resuming
from giveway.checkpoint._data_position import LASTING_WORKERS, DataPosition, ZippedLoaders
from giveway.checkpoint._errors import CheckpointError, describe_cause, warn, warn_of_inexact_resume
from giveway.checkpoint._folders import Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._loops.caller import loop_around
from giveway.checkpoint._loops.model_flags import ModelFlags, SavedFlags
from giveway.checkpoint._loops.other_loaders import open_iterators

T = TypeVar("T")

# A loop may not come back for another batch in time. Past these limits, a save does not wait.
_MAX_WAITING_STEPS = 100
_MAX_WAITING_EPOCHS = 2

_OTHER_LOADER = (
    "a DataLoader is read outside training.batches(), so its position is not saved. "
    "To read two side by side, use training.batches(first, second)"
)
_CODE_AFTER_STEP = (
    "outside training.batches(), the code after end_step() is skipped in the step that gives way. "
    "Call end_step() last"
)
_LONG_BATCH = (
    f"one batch has more than {_MAX_WAITING_STEPS} steps, and a run that resumes skips its rest"
)


class TrainingLoop(ABC):
    """This resumes a script's own training loop, and saves it. Subclasses handle the model."""

    def __init__(
        self,
        models: Mapping[Any, nn.Module],
        folder: Folder | None,
        keep: int,
        save_every: int | None,
        look_every: int,
    ) -> None:
        check_counts(keep=keep, save_every=save_every, look_every=look_every)
        ranks = current_ranks()
        self._ranks = ranks
        self._checkpoints = SharedCheckpoints(ranks, trainings.begin_training(folder, ranks), keep)
        self._position = DataPosition(ranks.size)
        self._flags = {key: ModelFlags(_unwrapped(model)) for key, model in models.items()}
        self._saved_flags: dict[Any, SavedFlags] = {}
        self._was_epoch_left = False
        """Whether the last epoch was left before its end, and no other has begun."""
        self._has_ended = False
        self._reading_thread: int | None = None
        """The thread that is iterating over `batches()`."""
        self._waiting_steps = 0
        """How many steps have ended since the last chance to save."""
        self._waiting_epochs = 0
        self._fetches_with_next: bool | None = None
        """Whether the loop calls `next()`, and ends with `end_step()`. None until a step ends."""
        self._own_iterators: set[int] = set()
        self._warnings: set[str] = set()
        self.step = 0
        """The number of optimizer steps in all runs so far."""
        if last := self._checkpoints.latest():
            self._resume(last.folder)
            self.step = last.step
            report_resuming(ranks, last.step, last.folder)
            if self._was_epoch_left:
                self._resume_after_break()
        self._first_step = self.step
        # This comes last, since until here a notice may as well end the run at once.
        self._coordinator = SaveCoordinator(ranks, look_every, save_every)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or is next, counted from 0.

        If an earlier attempt of this job left the loop for good, it is past any number of epochs.
        """
        return sys.maxsize if self._has_ended else self._position.epoch

    @property
    def batch(self) -> int:
        """The index of the current batch in its epoch. Unlike `enumerate`, it survives a resume."""
        return self._position.taken - 1

    @overload
    def batches(self, loader: Iterable[T]) -> Iterator[T]: ...

    @overload
    def batches(self, loader: Iterable[Any], other: Iterable[Any]) -> Iterator[Any]: ...

    def batches(self, loader: Iterable[Any], other: Iterable[Any] | None = None) -> Iterator[Any]:
        """Iterate over one epoch of `loader`. After a resume, skip the batches that were done.

        With `other`, yield a pair of one batch from each, as `zip` does.
        """
        if other is not None:
            loader = ZippedLoaders(loader, other)
        if getattr(loader, "persistent_workers", False):
            self._warn_once(LASTING_WORKERS)
        return self._epoch_of(loader)

    def _epoch_of(self, loader: Iterable[T]) -> Iterator[T]:
        if self._waiting_steps:
            self._waiting_epochs += 1
            if self._waiting_epochs > _MAX_WAITING_EPOCHS:
                self._was_epoch_left = False
                self._save_if_due(may_defer=False)
        self._has_ended = False
        self._was_epoch_left = False
        trainings.note_save_after_break(self._checkpoints.folder, None)
        if self._position.resumes_in_epoch:
            # The code at the start of this epoch has run again, and may have called train().
            self._restore_flags()
        # The search takes a moment, so only a job's first run makes it. Its log has the warning.
        is_first = self._coordinator.scheduled and not self.step
        earlier_iterators = open_iterators() if is_first else None
        batches = self._position.batches(loader)
        self._reading_thread = threading.get_ident()
        try:
            for batch in batches:
                if earlier_iterators is not None:
                    self._own_iterators = open_iterators() - earlier_iterators
                    earlier_iterators = None
                yield batch
                self._save_if_due()
        except GeneratorExit:
            self._was_epoch_left = True
            raise
        finally:
            self._reading_thread = None
            batches.close()

    def save(self) -> None:
        """Save a checkpoint now, and carry on. Every rank must call it."""
        if self.step and self.step == self._first_step and self._ranks.rank == 0:
            warn(f"nothing has been trained since this run resumed after step {self.step}.")
        with self._checkpoints.save(self.step) as folder:
            self._write(folder)
        if self._was_epoch_left and self._ranks.rank == 0:
            trainings.note_save_after_break(self._checkpoints.folder, self.step)

    def _end_step(self, caller: FrameType) -> None:
        """Leave the save until the loop asks for a batch, so that the step's other code has run."""
        if self._fetches_with_next is None:
            self._inspect_loop(caller)
        self._waiting_steps += 1
        if self._reading_thread != threading.get_ident() or self._fetches_with_next:
            self._save_if_due()
        elif self._waiting_steps > _MAX_WAITING_STEPS:
            self._warn_once(_LONG_BATCH)
            self._save_if_due()

    def _inspect_loop(self, caller: FrameType) -> None:
        """Say, at the first step, what this loop does that a resumed run would not repeat."""
        loop = loop_around(caller)
        self._fetches_with_next = bool(loop and loop.calls_next and loop.ends_with_call)
        if not self._coordinator.scheduled:
            return
        if loop and not loop.ends_with_call and self._reading_thread != threading.get_ident():
            self._warn_once(_CODE_AFTER_STEP)
        if not self._first_step and open_iterators() - self._own_iterators:
            self._warn_once(_OTHER_LOADER)

    def _warn_once(self, cause: str) -> None:
        if cause not in self._warnings:
            self._warnings.add(cause)
            warn_of_inexact_resume(self._ranks.rank, cause)

    def _save_if_due(self, *, may_defer: bool = True) -> None:
        steps = self._waiting_steps
        if not steps:
            return
        self._waiting_steps = 0
        self._waiting_epochs = 0
        # A run that resumed after an epoch's last batch would begin with an empty epoch.
        self._coordinator.end_step(
            self.step,
            self._checkpoints,
            self._write,
            lambda: may_defer and self._position.is_at_end_of_epoch,
            steps,
        )

    def _write(self, folder: Path) -> None:
        local = {
            "state": self._save_state(folder),
            "position": self._position.state(),
            "flags": {key: flags.state() for key, flags in self._flags.items()},
            "was_epoch_left": self._was_epoch_left,
        }
        self._ranks.run_on_all(lambda: save_rank_state(local, folder, self._ranks.rank))

    def _restore_flags(self) -> None:
        for key, flags in self._flags.items():
            flags.restore(self._saved_flags.get(key, {}))

    def _resume_after_break(self) -> None:
        """Find out whether the `break` before the save ended one epoch, or the whole training."""
        folder = self._checkpoints.folder
        ranks = self._ranks
        self._has_ended = ranks.run_on_first(
            lambda: trainings.has_ended_by_break(folder, self.step)
        )
        if not self._has_ended:
            self._warn_once(
                "it was saved after a break, and goes on with the next epoch. If the break ended "
                "the training, check for that before the loop too"
            )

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
        self._was_epoch_left = local.get("was_epoch_left", False)
        self._saved_flags = local.get("flags", {})
        self._restore_flags()

    @abstractmethod
    def _save_state(self, folder: Path) -> Any:
        """Write the state that the ranks share, and return this rank's local state."""

    @abstractmethod
    def _load_state(self, folder: Path, local: Any) -> None: ...


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model without DDP and torch.compile, which another attempt may not use."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def save_rank_state(state: object, folder: Path, rank: int) -> None:
    # Given a path, PyTorch would not say why a write failed.
    with (folder / f"rank-{rank}.pt").open("wb") as file:
        torch.save(state, file)


def load_rank_state(folder: Path, rank: int, *, on_saved_device: bool = False) -> Any:
    map_location = None if on_saved_device and torch.cuda.is_available() else "cpu"
    return torch.load(folder / f"rank-{rank}.pt", map_location, weights_only=False)
