"""This module makes a Lightning run preemptible, through the trainer's own checkpoints."""

import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from giveway.checkpoint import _notice as notice
from giveway.checkpoint._coordinator import (
    SaveCoordinator,
    check_counts,
    refuse_to_start_over,
    report_resuming,
)
from giveway.checkpoint._data_position import LASTING_WORKERS, DataPosition
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import warn_of_inexact_resume
from giveway.checkpoint._folders import Checkpoints, Folder, SharedCheckpoints
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._random_state import set_random_state
from giveway.checkpoint._trainers import ending
from giveway.checkpoint._trainers.lightning_state import (
    CallbackState,
    EpochMetrics,
    ModelChanges,
    ValidationLoaders,
    callbacks_of,
    repeat_epoch_start,
)
from giveway.checkpoint._trainers.method_hooks import MethodHooks
from giveway.checkpoint._trainers.succession import Finished, succession_of
from giveway.checkpoint._training_loop import load_rank_state, save_rank_state
from giveway.checkpoint._trainings import base_folder, begin_training, last_training

__all__ = ["GiveWay"]

_FILE = "trainer.ckpt"
_FINDERS_FILES = (".lr_find_", ".scale_batch_size_")
"""How the files begin that the finders save before a search, and load after it."""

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
        self._named_folder = base_folder(folder) if folder else None
        self._folder = base_folder(folder)
        self._has_begun = False
        self._finished: Finished | None = None
        self._offered: list[str | None] = []
        """What `latest()` has returned."""
        self._keep = keep
        self._save_every = save_every
        self._look_every = look_every
        self._hooks = MethodHooks()
        self._is_writing = False

    def latest(self) -> str | None:
        """Return the path of the newest whole checkpoint, for `ckpt_path`, or None."""
        # Code that does not fit, such as a script for testing, wants the last training's weights.
        if not self._has_begun and "fit" in sys._getframe(1).f_code.co_names:
            self._begin_training()
            succession_of(find_client()).unclaimed = self._folder
        folder = self._folder if self._has_begun or self._named_folder else last_training()
        last = Checkpoints(folder).latest()
        self._offered.append(str(last.folder / _FILE) if last else None)
        return self._offered[-1]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        timers = [timer._duration for timer in callbacks_of(trainer, "Timer")]
        self._limits = [trainer.max_steps, trainer.max_epochs, *timers]
        if stage == "fit":
            self._choose_folder(trainer)
        self._callback_state = CallbackState(trainer)
        self._finders_set_aside: list[Any] = []
        self._has_fit_started = False
        self._has_trained = False
        self._resumed_from: Path | None = None
        self._is_own_checkpoint = False
        self._position_to_resume: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        """What `_write` added to the checkpoint that was loaded. Release 0.1 added nothing."""

    def _begin_training(self) -> None:
        self._folder = begin_training(self._named_folder)
        self._has_begun = True

    def _choose_folder(self, trainer: Any) -> None:
        """Settle to which of the job's trainings this fit belongs."""
        succession = succession_of(find_client())
        is_another = self._finished and not self._finished.is_continued_by(self._limits)
        if not self._has_begun and succession.unclaimed and not self._named_folder:
            self._folder = succession.unclaimed  # The script called latest() on another GiveWay.
            self._has_begun = True
        elif not self._has_begun or is_another:
            self._begin_training()
            self._hooks.add(trainer._checkpoint_connector, "resume_start", self._load_own_latest)
        succession.unclaimed = None
        self._finished = None

    def _load_own_latest(self, load: Callable[..., None], path: Any = None, **options: Any) -> None:
        """Correct a path that `latest()` gave before it was known which training this is."""
        self._hooks.remove_all()  # The finders load files too, and must get those.
        load(self.latest() if (path and str(path)) in self._offered else path, **options)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        path = Path(trainer.ckpt_path or ".")
        if trainer.state.fn != "fit" or path.name.startswith(_FINDERS_FILES):
            return
        self._resumed_from = path
        saved_ranks = len(list(path.parent.glob("rank-*.pt")))
        if path.name != _FILE or not saved_ranks:
            return
        self._resumed_from = path.parent
        self._is_own_checkpoint = True
        is_same_size = saved_ranks == trainer.world_size
        rank = trainer.global_rank % saved_ranks
        position = load_rank_state(path.parent, rank, on_saved_device=is_same_size)
        self._saved = position.pop("trainer", {})
        if trainer.global_rank < saved_ranks:
            self._position_to_resume = position
        if not self._saved:
            return
        self._callback_state.restore(self._saved["callbacks"])
        if self._saved["should_stop"] and ending.stop_holds(self._saved["origin"], self._limits):
            trainer.should_stop = True
        if not self._has_fit_started:
            # A finder would search again, and then load its own file in place of this checkpoint.
            finders = callbacks_of(trainer, "BatchSizeFinder", "LearningRateFinder")
            trainer.callbacks = [each for each in trainer.callbacks if each not in finders]
            self._finders_set_aside = finders

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._has_fit_started = True
        # This goes last, so that the others have set the trainer up before it is restored.
        others = [each for each in trainer.callbacks if each is not self]
        trainer.callbacks = [*self._finders_set_aside, *others, self]
        # This comes before Lightning sets its own handler, which would stop the run unsaved.
        notice.watcher.watch(current_ranks())

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        ranks = current_ranks()
        self._has_trained = True
        self._step = trainer.global_step
        self._first_step = trainer.global_step
        self._checkpoints = SharedCheckpoints(ranks, self._folder, self._keep)
        self._coordinator = SaveCoordinator(ranks, self._look_every, self._save_every)
        self._position = DataPosition(ranks.size)
        self._model_changes = ModelChanges(pl_module)
        self._metrics = EpochMetrics(trainer)
        if self._resumed_from:
            report_resuming(ranks, self._step, self._resumed_from)
        elif not self._step and ranks.run_on_first(self.latest):
            refuse_to_start_over(self._folder, "ckpt_path=callback.latest() to fit()")
        for cause in _causes_of_inexact_resume(trainer):
            warn_of_inexact_resume(ranks.rank, cause)
        self._restore(trainer)

        # No callback comes after all of a batch's work, such as a validation, and before the next.
        epoch_loop = trainer.fit_loop.epoch_loop
        self._hooks.add(epoch_loop, "on_run_start", partial(self._begin_epoch, trainer))
        self._hooks.add(epoch_loop, "advance", partial(self._begin_batch, trainer))
        self._hooks.add(epoch_loop._results, "update_metrics", self._metrics.update_logged)
        notice.watcher.install_sigterm_handler()

    def _restore(self, trainer: Any) -> None:
        """Restore what Lightning does not, but for the position in the data."""
        loop = trainer.fit_loop
        position = self._position_to_resume
        is_epoch_over = loop.epoch_loop.batch_progress.is_last_batch
        is_in_epoch = loop.restarted_mid_epoch and not is_epoch_over
        self._is_resuming_epoch = self._is_own_checkpoint and is_in_epoch
        if self._is_resuming_epoch:
            repeat_epoch_start(trainer)
            if _can_start_again(trainer.train_dataloader):
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
        if self._saved:
            self._model_changes.restore(self._saved["model"])
            self._callback_state.tie_pruned_layers(self._saved["callbacks"])
            trainer.callback_metrics.update(self._saved["callback_metrics"])
            if position and position["ranks"] == trainer.world_size:
                self._metrics.restore(self._saved["metrics"])
            ValidationLoaders(trainer).restore(self._saved["validation"])
        self._restore_random_state()

    def _restore_random_state(self) -> None:
        if self._position_to_resume:
            process_state, _ = self._position_to_resume["draws"]
            set_random_state(process_state)

    def _begin_epoch(self, trainer: Any, begin: Callable[[Any], None], fetcher: Any) -> None:
        """Note where the epoch's order comes from, or go back to the saved batch in that order."""
        if self not in trainer.callbacks:  # A finder has taken the loop over.
            return begin(fetcher)
        saved = self._position_to_resume
        if not self._is_resuming_epoch:
            self._metrics.begin_epoch()
        if _can_start_again(trainer.train_dataloader):
            self._position.epoch = trainer.current_epoch
            is_in_epoch = self._is_resuming_epoch and saved and saved["epoch_began"]
            if is_in_epoch and saved["ranks"] == trainer.world_size:
                self._position.restore(saved, is_own=True)
            # A run's first order was drawn too early to be noted. Lightning draws the others next.
            to_restart = fetcher if trainer.global_step == self._first_step else ()
            self._position.begin(trainer.train_dataloader, lambda: iter(to_restart))
            fetcher.fetched = 0  # Lightning adds those of the last run itself.
        return begin(fetcher)

    def _begin_batch(self, trainer: Any, advance: Callable[[Any], None], fetcher: Any) -> None:
        """Save if that is due, and on notice give way. Then let Lightning run the next batch."""
        loop = trainer.fit_loop
        if self._is_resuming_epoch:
            self._is_resuming_epoch = False
            self._restore_random_state()
            # All that was due before the save has been done. While Lightning thinks that it is
            # restarting, it steps ReduceLROnPlateau too often in a batch and never in an epoch.
            loop._restarting = False
            loop.epoch_loop.restarting = False
        # The step stays the same while gradients accumulate.
        elif trainer.global_step != self._step and self in trainer.callbacks:
            self._step = trainer.global_step
            write = partial(self._write, trainer)
            if loop._skip_backward and self._coordinator.scheduled:
                # Weight averaging ends with an epoch that has no step, and so could not give way.
                stop = self._coordinator.has_notice(self._step, at_once=True)
                self._coordinator.save(self._step, self._checkpoints, write, stop=stop)
            else:
                self._coordinator.end_step(self._step, self._checkpoints, write)
        advance(fetcher)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._hooks.remove_all()
        # What the script does next cannot give way, and must not cost it the training.
        if self._coordinator.scheduled and trainer.global_step != self._first_step:
            write = partial(self._write, trainer)
            self._coordinator.save(trainer.global_step, self._checkpoints, write, stop=False)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._has_trained or self._resumed_from:
            self._finished = Finished(self._folder, self._limits)
        if self._has_trained or not self._resumed_from:
            return
        origin = self._saved.get("origin")
        step = trainer.global_step
        ending.report_nothing_to_train(self._resumed_from, step, origin, trainer.global_rank)
        if self._saved:
            ModelChanges(pl_module).restore(self._saved["model"])
            ValidationLoaders(trainer).restore(self._saved["validation"])
            trainer.callback_metrics.update(self._saved["callback_metrics"])
        self._restore_random_state()

    def _write(self, trainer: Any, folder: Path) -> None:
        self._is_writing = True
        try:
            trainer.save_checkpoint(folder / _FILE)
        finally:
            self._is_writing = False
        self._position.taken = trainer.fit_loop.batch_idx + 1
        state = self._position.state()
        state["trainer"] = {
            "origin": ending.this_origin(self._limits),
            "should_stop": trainer.should_stop,
            "callbacks": self._callback_state.state(),
            "model": self._model_changes.state(),
            "metrics": self._metrics.state(),
            # The public property would compute the epoch's metrics, and reduce them over ranks.
            "callback_metrics": trainer._logger_connector._callback_metrics,
            "validation": ValidationLoaders(trainer).state(),
        }
        ranks = self._coordinator.ranks
        ranks.run_on_all(lambda: save_rank_state(state, folder, ranks.rank))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._is_writing:
            self._model_changes.leave_out_masks(checkpoint["state_dict"])

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._hooks.remove_all()
        # Lightning's answer to a SIGTERM is to exit with 0, as if it had finished.
        if (
            isinstance(exception, SystemExit)
            and trainer.received_sigterm
            and find_client().scheduled
        ):
            exception.code = exception.code or notice.GAVE_WAY


def _can_start_again(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _causes_of_inexact_resume(trainer: Any) -> Iterator[str]:
    loaders = trainer.fit_loop._combined_loader.flattened
    keeps_its_place = all(hasattr(loader, "load_state_dict") for loader in loaders)
    if not (keeps_its_place or _can_start_again(trainer.train_dataloader)):
        yield (
            "Lightning reads an IterableDataset, or several loaders, again from the start. "
            "Use loaders that have a state_dict(), such as torchdata's StatefulDataLoader"
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        yield "Lightning does not count the batches that a step takes from dataloader_iter"
    if any(getattr(loader, "persistent_workers", False) for loader in loaders):
        yield LASTING_WORKERS
    if trainer.reload_dataloaders_every_n_epochs > 1:
        yield "Lightning reloads the data on resuming, whatever reload_dataloaders_every_n_epochs"
    for owner in (trainer.lightning_module, *trainer.callbacks):
        module = getattr(owner.on_train_epoch_start, "__module__", None) or ""
        if not module.startswith(("lightning.", "pytorch_lightning.")):
            yield (
                f"Lightning skips {type(owner).__name__}.on_train_epoch_start in the epoch that "
                "it resumes. Keep what that sets in the checkpoint"
            )
