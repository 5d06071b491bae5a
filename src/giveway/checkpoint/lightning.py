"""This module makes a Lightning run preemptible, through the trainer's own checkpoints."""

import importlib
import importlib.util
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from giveway.checkpoint import _notice as notice
from giveway.checkpoint._coordinator import SaveCoordinator, check_counts, refuse_to_start_over
from giveway.checkpoint._data_position import DataPosition
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._folders import Checkpoints, Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._random_state import RandomState, set_random_state
from giveway.checkpoint._training_loop import load_rank_state, save_rank_state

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
    """This callback saves and exits on notice, and resumes at the same batch.

        callback = GiveWay()
        trainer = Trainer(callbacks=[callback])
        trainer.fit(model, loader, ckpt_path=callback.latest())

    Args:
        folder: Where checkpoints are kept, with the same default as in `Checkpoints`. Every rank
            must see the same folder.
        keep: How many checkpoints to keep.
        save_every: Also save after every so many optimizer steps.
        look_every: Check for notice after every so many optimizer steps.
    """

    def __init__(
        self,
        *,
        folder: Folder | None = None,
        keep: int = 3,
        save_every: int | None = None,
        look_every: int = 1,
    ) -> None:
        check_counts(keep=keep, save_every=save_every, look_every=look_every)
        self._folder = Checkpoints(folder).folder
        self._keep = keep
        self._save_every = save_every
        self._look_every = look_every
        self._step = 0
        self._random_state: RandomState | None = None

    def latest(self) -> str | None:
        """Return the path of the newest whole checkpoint, for `ckpt_path`, or None."""
        last = Checkpoints(self._folder).latest()
        return str(last.folder / _FILE) if last else None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # This goes last, so that the others have seen the step before their state is saved.
        others = [callback for callback in trainer.callbacks if callback is not self]
        trainer.callbacks = [*others, self]
        # This comes before Lightning sets its own handler, which would stop the run unsaved.
        notice.watcher.watch(current_ranks())

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ranks = current_ranks()
        self._step = trainer.global_step
        self._first_step = trainer.global_step
        self._checkpoints = SharedCheckpoints(ranks, self._folder, self._keep)
        self._coordinator = SaveCoordinator(ranks, self._look_every, self._save_every)
        self._position = DataPosition(ranks.size)
        if not trainer.ckpt_path and not self._step and ranks.run_on_first(self.latest):
            refuse_to_start_over(self._folder, "ckpt_path=callback.latest() to fit()")
        resumed = Path(trainer.ckpt_path or ".").parent
        if resumed.parent == self._folder and (resumed / f"rank-{ranks.rank}.pt").exists():
            self._restore_position(trainer, load_rank_state(resumed, ranks.rank))
        notice.watcher.install_sigterm_handler()

    def _restore_position(self, trainer: Any, saved: dict[str, Any]) -> None:
        """Go back to the saved batch. Lightning would restart the epoch, or use epoch 0's order."""
        self._random_state, _ = saved["draws"]
        in_mid_epoch = saved["epoch_began"] and saved["batches"] < trainer.num_training_batches
        fetcher = _fetcher(trainer)
        if fetcher and in_mid_epoch and saved["ranks"] == trainer.world_size:
            self._position.restore(saved, is_own=True)
            self._position.begin(trainer.train_dataloader, lambda: iter(fetcher))
            fetcher.fetched = 0  # Lightning adds those of the last run itself.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if fetcher := _fetcher(trainer):
            # Its first epoch's order was drawn too early to be noted. It draws the others next.
            is_first_epoch = trainer.global_step == self._first_step
            to_restart = fetcher if is_first_epoch else ()
            self._position.epoch = trainer.current_epoch
            self._position.begin(trainer.train_dataloader, lambda: iter(to_restart))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        if self._random_state:
            set_random_state(self._random_state)
            self._random_state = None

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self._position.taken = index + 1
        if trainer.global_step != self._step:  # Otherwise gradients are still accumulating.
            self._step = trainer.global_step
            write = partial(self._write, trainer)
            should_defer = partial(_is_bad_place_to_resume, trainer, index)
            self._coordinator.end_step(self._step, self._checkpoints, write, should_defer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        # What the script does next cannot give way, and must not cost it the training.
        if self._coordinator.scheduled and trainer.global_step != self._first_step:
            write = partial(self._write, trainer)
            self._coordinator.save(trainer.global_step, self._checkpoints, write, stop=False)

    def _write(self, trainer: Any, folder: Path) -> None:
        trainer.save_checkpoint(folder / _FILE)
        ranks = self._coordinator.ranks
        ranks.run_on_all(lambda: save_rank_state(self._position.state(), folder, ranks.rank))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning's answer to a SIGTERM is to exit with 0, as if it had finished.
        if (
            isinstance(exception, SystemExit)
            and trainer.received_sigterm
            and find_client().scheduled
        ):
            exception.code = exception.code or notice.GAVE_WAY


def _fetcher(trainer: Any) -> Any:
    """Return Lightning's reader of the loader, if the loader can safely be started again."""
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    return getattr(trainer.fit_loop, "_data_fetcher", None)


def _is_bad_place_to_resume(trainer: Any, index: int) -> bool:
    """Return whether a run that resumed here would skip a validation or the end of an epoch."""
    if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
        return True
    every = trainer.val_check_batch
    across_epochs = trainer.check_val_every_n_epoch is None
    done = 1 + (trainer.fit_loop.total_batch_idx if across_epochs else index)
    return bool(trainer.enable_validation and every and done % every == 0)
