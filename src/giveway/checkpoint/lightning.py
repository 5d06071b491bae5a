"""Giving way from Lightning, through the trainer's own checkpoints."""

import importlib
import importlib.util
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from giveway.checkpoint import _notice as notice
from giveway.checkpoint._folders import Checkpoints, Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._links import find_link
from giveway.checkpoint._loops import load_own, save_own
from giveway.checkpoint._position import Position
from giveway.checkpoint._random_state import RandomState, set_random_state
from giveway.checkpoint._stepping import Stepper, check_counts, refuse_to_start_over

__all__ = ["GiveWay"]

_FILE = "trainer.ckpt"

if TYPE_CHECKING:
    _Callback = object
else:
    # Lightning comes under two names, and a trainer takes only callbacks of its own.
    _NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    _installed = [name for top, name in _NAMES.items() if importlib.util.find_spec(top)]
    _bases = (importlib.import_module(name).Callback for name in _installed or ["lightning"])
    _Callback = type("_Callback", tuple(_bases), {})


class GiveWay(_Callback):
    """Resume with `trainer.fit(..., ckpt_path=callback.latest())`."""

    def __init__(
        self,
        *,
        folder: Folder | None = None,
        keep: int = 3,
        save_every: int | None = None,
        look_every: int = 1,
    ) -> None:
        check_counts(keep=keep, save_every=save_every, look_every=look_every)
        self._folder, self._keep = Checkpoints(folder).folder, keep
        self._save_every, self._look_every = save_every, look_every
        self._step = 0
        self._random_state: RandomState | None = None

    def latest(self) -> str | None:
        """The path of the newest whole checkpoint."""
        last = Checkpoints(self._folder).latest()
        return str(last.folder / _FILE) if last else None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Last, so that the others have seen the step before their state is saved.
        trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
        # Before Lightning sets its own handler, which would stop the run without saving.
        notice.lookout.watch(current_ranks())

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ranks, self._step = current_ranks(), trainer.global_step
        self._checkpoints = SharedCheckpoints(ranks, self._folder, self._keep)
        self._stepper = Stepper(ranks, self._look_every, self._save_every)
        self._position, self._first_step = Position(ranks.size), self._step
        if not trainer.ckpt_path and not self._step and ranks.first(self.latest):
            refuse_to_start_over(self._folder, "ckpt_path=callback.latest() to fit()")
        resumed = Path(trainer.ckpt_path or ".").parent
        if resumed.parent == self._folder and (resumed / f"rank-{ranks.rank}.pt").exists():
            self._go_back(trainer, load_own(resumed, ranks.rank))
        notice.lookout.take_sigterm()

    def _go_back(self, trainer: Any, saved: dict[str, Any]) -> None:
        """Lightning would read the epoch from its start, or in the order of the first epoch."""
        self._random_state = saved["draws"][0]
        in_mid_epoch = saved["epoch_began"] and saved["batches"] < trainer.num_training_batches
        if in_mid_epoch and saved["ranks"] == trainer.world_size and (fetcher := _fetcher(trainer)):
            self._position.restore(saved, is_own=True)
            self._position.begin(trainer.train_dataloader, lambda: iter(fetcher))
            fetcher.fetched = 0  # Lightning adds those of the last run itself.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if fetcher := _fetcher(trainer):
            # Its first epoch's order was drawn too early to be noted. It draws the others next.
            again = trainer.global_step == self._first_step
            self._position.epoch = trainer.current_epoch
            self._position.begin(trainer.train_dataloader, lambda: iter(fetcher if again else ()))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if self._random_state:
            set_random_state(self._random_state)
            self._random_state = None

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self._position.taken = index + 1
        if trainer.global_step != self._step:  # Or gradients are still accumulating.
            self._step = trainer.global_step
            write, is_awkward = (
                partial(self._write, trainer),
                partial(_has_work_after, trainer, index),
            )
            self._stepper.end_step(self._step, self._checkpoints, write, is_awkward)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """What the script does next cannot give way, and must not cost it the training."""
        if self._stepper.scheduled and trainer.global_step != self._first_step:
            write = partial(self._write, trainer)
            self._stepper.save(trainer.global_step, self._checkpoints, write, stop=False)

    def _write(self, trainer: Any, folder: Path) -> None:
        trainer.save_checkpoint(folder / _FILE)
        ranks = self._stepper.ranks
        ranks.each(lambda: save_own(self._position.state(), folder, ranks.rank))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning's answer to a SIGTERM is to exit with 0, as if it had finished.
        if isinstance(exception, SystemExit) and trainer.received_sigterm and find_link().scheduled:
            exception.code = exception.code or notice.GAVE_WAY


def _fetcher(trainer: Any) -> Any:
    """What reads the loader, if that is one which can safely be started again."""
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    return getattr(trainer.fit_loop, "_data_fetcher", None)


def _has_work_after(trainer: Any, index: int) -> bool:
    """A run that resumed here would skip the validation, or the end of the epoch, that is due."""
    if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
        return True
    every = trainer.val_check_batch
    across_epochs = trainer.check_val_every_n_epoch is None
    done = 1 + (trainer.fit_loop.total_batch_idx if across_epochs else index)
    return bool(trainer.enable_validation and every and done % every == 0)
