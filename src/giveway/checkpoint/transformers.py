"""This module makes a Transformers Trainer preemptible, through its own checkpoints."""

import contextlib
import json
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint import _notice as notice
from giveway.checkpoint._client import Save
from giveway.checkpoint._coordinator import (
    SaveCoordinator,
    check_counts,
    refuse_to_start_over,
    report_resuming,
)
from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, warn, warn_of_inexact_resume
from giveway.checkpoint._folders import Folder
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._random_state import random_state_digest
from giveway.checkpoint._ranks import CollectiveError, Ranks
from giveway.checkpoint._trainers import ending
from giveway.checkpoint._trainers import transformers_folders as folders
from giveway.checkpoint._trainers.method_hooks import MethodHooks
from giveway.checkpoint._trainers.succession import Finished, succession_of
from giveway.checkpoint._trainers.transformers_totals import Totals
from giveway.checkpoint._trainings import base_folder, begin_training

__all__ = ["GiveWay"]

_ENDED = "giveway-ended"
"""This folder is added to the checkpoint at which training ended. It has the Trainer's last state,
since an evaluation may have followed the save."""
_ORIGIN = "origin.json"


class GiveWay(TrainerCallback):  # type: ignore[misc]
    """This callback makes the Trainer save to its `output_dir` on notice, and then exit.

        callback = GiveWay()
        trainer = Trainer(model, args, callbacks=[callback], train_dataset=dataset)
        trainer.train(resume_from_checkpoint=callback.latest(args.output_dir))

    Args:
        look_every: Check for notice after every so many optimizer steps.
    """

    def __init__(self, *, look_every: int = 1) -> None:
        check_counts(look_every=look_every)
        self._look_every = look_every
        self._hooks = MethodHooks()
        self._suspended_args: dict[str, Any] = {}
        self._args: Any = None
        self._folder: Path | None = None
        """Where this Trainer saves, once that is settled."""

    def latest(self, output_dir: Folder) -> str | None:
        """Return the path of the newest whole checkpoint, or None. Every rank must call it.

        A damaged checkpoint is renamed and skipped, with a warning.
        """
        named = base_folder(output_dir)
        own = named
        if self._args is not None and named == base_folder(self._args.output_dir):
            own = self._own_folder(self._args)
        elif finished := _finished().get(named):
            own = finished.folder
        folder = folders.latest(output_dir if own == named else own, current_ranks())
        return str(folder) if folder else None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._args = args
        self._folder = None

    def _own_folder(self, args: Any) -> Path:
        """Return `output_dir`, or a folder in it if it holds another training of this job."""
        if self._folder and self._folder.is_relative_to(base_folder(args.output_dir)):
            return self._folder
        ranks = current_ranks()
        finished = _finished().get(base_folder(args.output_dir))
        if finished and finished.is_continued_by(_limits(args)):
            self._folder = finished.folder
            if ranks.rank == 0:
                warn(f"this Trainer has more to train than the last, and shares {self._folder}.")
        else:
            self._folder = begin_training(args.output_dir, ranks, apart=finished is not None)
        return self._folder

    def _use_own_folder(self, args: Any, checkpoint: str | None) -> None:
        named = base_folder(args.output_dir)
        own = self._own_folder(args)
        if own == named:
            return
        source = base_folder(checkpoint).parent if checkpoint else own
        if source != own and source.is_relative_to(named):
            raise CheckpointError(
                f"{checkpoint} belongs to an earlier training of this job. Create the Trainer with "
                "this callback before you call latest(), or give each its own output_dir."
            )
        self._suspend(args, "output_dir", str(own))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.save_only_model:
            raise ValueError("with save_only_model, a run could not resume. Turn it off.")
        if getattr(args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint makes a stopped run look finished. Turn it off."
            )
        if state.is_hyper_param_search:
            raise ValueError("a hyperparameter search cannot resume. Run each trial as a job.")
        ranks = current_ranks()
        self._coordinator = SaveCoordinator(ranks, self._look_every)
        self._undo_changes(args)  # The Trainer begins again when it lowers the batch size.
        trainer, checkpoint, unlogged_loss = _running_trainer()
        self._use_own_folder(args, checkpoint)
        can_resume = ranks.run_on_first(lambda: folders.has_any_manifest(args.output_dir))
        if can_resume and not state.global_step:
            argument = "resume_from_checkpoint=callback.latest(args.output_dir) to train()"
            refuse_to_start_over(args.output_dir, argument)
        self._save_began = time.monotonic()
        self._saved_step = -1
        self._is_epoch_over = False
        self._is_notice_waiting = False
        """Whether notice was seen at a step that could not be saved again."""
        self._is_save_postponed = False
        """Whether a scheduled save has been moved from an epoch's last step to the epoch's end."""
        self._is_saving_extra = False
        self._best_checkpoint = state.best_model_checkpoint
        """The best of the scheduled checkpoints."""
        self._loading_check = _LoadingCheck(ranks.rank)

        self._totals = Totals(trainer, unlogged_loss, ranks)
        self._hooks.add(trainer, "log", self._totals.log)
        # The Trainer would remove old checkpoints before every rank had written the new one.
        self._suspend(args, "save_total_limit", None)
        if checkpoint and self._resume(trainer, Path(checkpoint)):
            return
        for cause in _causes_of_inexact_resume(trainer):
            warn_of_inexact_resume(ranks.rank, cause)
        # No callback comes between an evaluation's verdict and the next step.
        self._hooks.add(trainer, "_maybe_log_save_evaluate", partial(self._end_step, trainer))

    def _resume(self, trainer: Any, checkpoint: Path) -> bool:
        """Restore what the Trainer does not, and return whether training had ended."""
        state = trainer.state
        ranks = self._coordinator.ranks
        _restore_callbacks(trainer)
        if checkpoint.resolve().parent == Path(trainer.args.output_dir).resolve():
            self._saved_step = state.global_step
        # To evaluate once more would use up the patience of early stopping.
        self._suspend(trainer.args, "eval_on_start", False)
        origin = ranks.run_on_first(lambda: _read_ending(checkpoint))
        control = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
        # Without that there is only the Trainer's own flag, which a run's last step also sets.
        was_stopped = origin or (
            control.get("should_training_stop")
            and ranks.run_on_first(lambda: _was_before_last_step(checkpoint))
        )
        is_stopped = was_stopped and ending.stop_holds(origin, [state.max_steps])
        self._totals.restore(checkpoint)
        if not is_stopped and state.global_step < state.max_steps:
            report_resuming(ranks, state.global_step, checkpoint)
            return False
        ending.report_nothing_to_train(checkpoint, state.global_step, origin, ranks.rank)
        # The Trainer looks at this flag only after it has taken a step.
        trainer.control.should_training_stop = True
        for event in ("on_epoch_begin", "on_epoch_end"):
            self._hooks.add(trainer.callback_handler, event, lambda *_: trainer.control)
        if hasattr(trainer, "_run_epoch"):
            self._hooks.add(trainer, "_run_epoch", lambda *_, **__: None)
        else:  # Transformers 4 has the epoch inside its loop.
            self._hooks.add(trainer, "get_batch_samples", lambda *_: ([], None))
            self._hooks.add(trainer, "_maybe_log_save_evaluate", lambda *_, **__: None)
        if origin:
            self._totals.restore(checkpoint / _ENDED)
            last_state = json.loads((checkpoint / _ENDED / folders.STATE).read_bytes())
            for name in ("log_history", "best_metric", "best_global_step"):
                setattr(state, name, last_state.get(name))
        trainer._load_rng_state(str(checkpoint / _ENDED if origin else checkpoint))
        return True

    def _suspend(self, args: Any, name: str, value: object) -> None:
        self._suspended_args[name] = getattr(args, name)
        setattr(args, name, value)

    def _undo_changes(self, args: Any) -> None:
        self._hooks.remove_all()
        while self._suspended_args:
            setattr(args, *self._suspended_args.popitem())

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._undo_changes(args)
        if self._coordinator.scheduled:
            finished = Finished(self._own_folder(args), _limits(args))
            _finished()[base_folder(args.output_dir)] = finished

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = False
        self._loading_check.begin_epoch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loading_check.begin_step()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_began = time.monotonic()

    def _end_step(
        self, trainer: Any, method: Callable[..., None], loss: Any, *args: Any, **kw: Any
    ) -> None:
        """Let the Trainer log, evaluate and save, as it does after each step and each epoch.

        Two rules decide where the job can then give way:

        1. The checkpoint holds all the work of its step. After an epoch's last step, that includes
           the epoch's end, which a resumed Trainer skips.
        2. No step is saved twice, since that would overwrite what may be the only whole checkpoint.
        """
        self._totals.unlogged_loss = loss  # Transformers 4 makes a new tensor at each step.
        log_evaluate_and_save = partial(method, loss, *args, **kw)
        self._save_began = time.monotonic()
        if trainer.state.global_step == self._saved_step:
            self._go_on_without_saving(trainer, log_evaluate_and_save)
        elif float(trainer.state.epoch).is_integer() and not self._is_epoch_over:
            self._go_on_to_end_of_epoch(trainer, log_evaluate_and_save)
        else:
            self._give_way_on_notice(trainer, log_evaluate_and_save)
        is_over = trainer.control.should_training_stop and self._is_epoch_over
        if is_over and self._coordinator.scheduled:
            # What the script does after training cannot give way, and must not cost it the work.
            self._save_extra(trainer, log_evaluate_and_save)
            _write_ending(trainer, self._totals, self._coordinator.ranks)
        self._loading_check.end_step()

    def _go_on_without_saving(
        self, trainer: Any, log_evaluate_and_save: Callable[[], None]
    ) -> None:
        """End an epoch whose last step is already saved. By both rules, notice has to wait."""
        if trainer.control.should_save and self._coordinator.ranks.rank == 0:
            # The schedule wants this checkpoint, whatever it was saved for.
            (_folder_of(trainer.args, trainer.state) / folders.EXTRA).unlink(missing_ok=True)
        trainer.control.should_save = False
        log_evaluate_and_save()
        self._is_notice_waiting = self._has_notice(trainer)

    def _go_on_to_end_of_epoch(
        self, trainer: Any, log_evaluate_and_save: Callable[[], None]
    ) -> None:
        """End an epoch's last step. By the first rule, notice has to wait."""
        control = trainer.control
        if self._is_notice_waiting and control.should_save and not control.should_training_stop:
            # If each epoch is one step and is saved here, the second rule would never let it stop.
            control.should_save = False
            self._is_save_postponed = True
        log_evaluate_and_save()

    def _give_way_on_notice(self, trainer: Any, log_evaluate_and_save: Callable[[], None]) -> None:
        """End a step or an epoch at which both rules allow the job to stop."""
        if self._is_save_postponed:
            trainer.control.should_save = True
            self._is_save_postponed = False
        log_evaluate_and_save()
        if self._has_notice(trainer):
            self._save_extra(trainer, log_evaluate_and_save)
            if not trainer.control.should_training_stop:
                # It has to exit. If train() returned, the script would go on as if it had finished.
                self._coordinator.give_way(trainer.state.global_step)

    def _has_notice(self, trainer: Any) -> bool:
        """Return whether there is notice to heed. A training that is about to end ignores it."""
        if trainer.control.should_training_stop:
            return False
        step = trainer.state.global_step
        return self._coordinator.has_notice(step, at_once=self._is_notice_waiting)

    def _save_extra(self, trainer: Any, log_evaluate_and_save: Callable[[], None]) -> None:
        """Have the Trainer save this step, unless it has done so."""
        if trainer.state.global_step == self._saved_step:
            return
        trainer.control.should_evaluate = False
        trainer.control.should_save = True
        self._save_began = time.monotonic()
        self._is_saving_extra = True
        log_evaluate_and_save()
        self._is_saving_extra = False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks = self._coordinator.ranks
        step = state.global_step
        folder = _folder_of(args, state)
        try:
            ranks.run_on_first(lambda: _clear_marks(folder))
            self._keep_best_scheduled(state, folder)
            self._totals.save(folder)
            manifest.write(str(folder), ranks)
            if self._is_saving_extra:
                ranks.run_on_first((folder / folders.EXTRA).touch)
        except CollectiveError as error:
            raise CheckpointError(f"step {step} was not saved to {folder}: {error}.") from error
        if ranks.rank == 0:
            self._remove_old_checkpoints(folder, is_last=control.should_training_stop)
        notice.report_save(ranks, time.monotonic() - self._save_began, Save(folder.parent, step))
        self._saved_step = step

    def _keep_best_scheduled(self, state: Any, folder: Path) -> None:
        """Undo the Trainer's choice of an extra checkpoint, which a run left alone never has."""
        ranks = self._coordinator.ranks
        best = state.best_model_checkpoint
        is_this_extra = self._is_saving_extra and best and Path(best).name == folder.name
        if ranks.run_on_first(lambda: is_this_extra or (best and folders.is_extra(best))):
            state.best_model_checkpoint = self._best_checkpoint
            ranks.run_on_first(lambda: state.save_to_json(str(folder / folders.STATE)))
        self._best_checkpoint = state.best_model_checkpoint

    def _remove_old_checkpoints(self, newest: Path, *, is_last: bool) -> None:
        limit = max(0, self._suspended_args["save_total_limit"] or 0)
        # Where room is not limited, one more stays in case the newest is damaged.
        keep_spare = self._is_saving_extra and not limit and not is_last
        folders.remove_old_extras(newest, keep_spare=keep_spare)
        if limit and not self._is_saving_extra:
            folders.remove_old_scheduled(newest, limit, self._best_checkpoint)


class _LoadingCheck:
    """This check warns if loading a batch draws random numbers. It looks between two steps."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._has_looked = False
        self._digest_after_step: bytes | None = None

    def begin_epoch(self) -> None:
        self._digest_after_step = None  # Shuffling draws numbers too, which the Trainer repeats.

    def begin_step(self) -> None:
        if self._digest_after_step and not self._has_looked:
            self._has_looked = True
            if self._digest_after_step != random_state_digest():
                cause = "the Trainer cannot repeat the random numbers that loading the data draws"
                warn_of_inexact_resume(self._rank, cause)

    def end_step(self) -> None:
        if not self._has_looked:
            self._digest_after_step = random_state_digest()


def _running_trainer() -> tuple[Any, str | None, Any]:
    """Return the Trainer that has called, the checkpoint that it resumes, and its sum of losses.

    A callback is told none of these, so they are read from the frame of the training loop.
    """
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        trainer = names.get("self")
        if isinstance(trainer, Trainer) and "resume_from_checkpoint" in names:
            # Transformers 4 has the sum in a local variable.
            loss = names.get("tr_loss", getattr(trainer, "_tr_loss", None))
            if loss is not None:
                return trainer, names["resume_from_checkpoint"], loss
    raise CheckpointError("this trainer has a loop of its own, which cannot resume.")


def _finished() -> dict[Path, Finished]:
    return succession_of(find_client()).finished


def _limits(args: Any) -> list[float]:
    return [args.max_steps, args.num_train_epochs]


def _folder_of(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _clear_marks(folder: Path) -> None:
    """Remove what an earlier run added to a folder in which the Trainer has now saved."""
    shutil.rmtree(folder / _ENDED, ignore_errors=True)
    (folder / folders.EXTRA).unlink(missing_ok=True)


def _restore_callbacks(trainer: Any) -> None:
    """Give callbacks, such as early stopping, their state. By default the Trainer only saves it."""
    for name, saved in trainer.state.stateful_callbacks.items():
        callbacks = [
            callback
            for callback in trainer.callback_handler.callbacks
            if isinstance(callback, ExportableState) and type(callback).__name__ == name
        ]
        # For several callbacks of one class, each save adds to a list.
        states = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(callbacks, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _causes_of_inexact_resume(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if args.ignore_data_skip:
        yield "with ignore_data_skip, the Trainer starts its epoch again"
    elif not has_length(trainer.callback_handler.train_dataloader):
        yield "the Trainer finds its place in a dataset that has no length only in the first pass"
    if args.dataloader_num_workers:
        yield "the Trainer cannot repeat any random numbers that the loader's workers draw"


def _write_ending(trainer: Any, totals: Totals, ranks: Ranks) -> None:
    state = trainer.state
    folder = _folder_of(trainer.args, state) / _ENDED
    origin = json.dumps(ending.this_origin([state.max_steps]))
    # A full disk must not fail a training that is over. The checkpoint itself is whole.
    with contextlib.suppress(CollectiveError):
        ranks.run_on_all(lambda: trainer._save_rng_state(str(folder)))
        ranks.run_on_first(lambda: state.save_to_json(str(folder / folders.STATE)))
        totals.save(folder)
        ranks.run_on_first(lambda: (folder / _ORIGIN).write_text(origin))


def _read_ending(checkpoint: Path) -> ending.Origin | None:
    try:
        origin: ending.Origin = json.loads((checkpoint / _ENDED / _ORIGIN).read_bytes())
    except (FileNotFoundError, ValueError):  # The run may have been killed as it wrote this.
        return None
    return origin


def _was_before_last_step(checkpoint: Path) -> bool:
    saved = json.loads((checkpoint / folders.STATE).read_bytes())
    return bool(saved["global_step"] < saved["max_steps"])
