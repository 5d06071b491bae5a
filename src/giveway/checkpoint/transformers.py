"""This module makes a Transformers Trainer preemptible, through its own checkpoints."""

import contextlib
import json
import re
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
from giveway.checkpoint._coordinator import (
    SaveCoordinator,
    check_counts,
    refuse_to_start_over,
    report_resuming,
)
from giveway.checkpoint._errors import CheckpointError, warn_of_inexact_resume
from giveway.checkpoint._folders import Folder, set_aside
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._random_state import random_state_digest
from giveway.checkpoint._ranks import CollectiveError, Ranks
from giveway.checkpoint._trainers import ending
from giveway.checkpoint._trainers.method_hooks import MethodHooks

__all__ = ["GiveWay"]

_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")
_ENDED = "giveway-ended"
"""This folder is added to the checkpoint at which training ended. It has the Trainer's last state,
since an evaluation may have followed the save."""
_ORIGIN = "origin.json"
_STATE = "trainer_state.json"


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

    def latest(self, output_dir: Folder) -> str | None:
        """Return the path of the newest whole checkpoint, or None. Every rank must call it.

        A damaged checkpoint is renamed and skipped, with a warning.
        """
        ranks = current_ranks()
        folders = ranks.run_on_first(lambda: _newest_first(output_dir))
        # Checkpoints from before the callback was added have no manifest.
        lenient = not ranks.run_on_first(lambda: _has_any_manifest(folders))
        for folder in folders:
            damage = _find_damage(folder, ranks, lenient=lenient)
            if damage is None:
                return str(folder)
            if ranks.rank == 0:
                new_name = folder.with_name(f"damaged-{time.time():.0f}-{folder.name}")
                set_aside(folder, new_name, damage)
        return None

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
        can_resume = ranks.run_on_first(lambda: _has_any_manifest(_newest_first(args.output_dir)))
        if can_resume and not state.global_step:
            argument = "resume_from_checkpoint=callback.latest(args.output_dir) to train()"
            refuse_to_start_over(args.output_dir, argument)
        self._undo_changes(args)  # The Trainer begins again when it lowers the batch size.
        self._save_began = time.monotonic()
        self._saved_step = -1
        self._is_epoch_over = False
        self._waits_to_save = False
        """Whether notice came at a step after which the run could not have resumed."""
        self._is_save_postponed = False
        """Whether a save waits for the epoch's end, as it must if every step ends an epoch."""
        self._checks_randomness = True
        self._randomness_after_step: bytes | None = None

        trainer, checkpoint = _running_trainer()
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
            last_state = json.loads((checkpoint / _ENDED / _STATE).read_bytes())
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

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = False
        self._randomness_after_step = None

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._checks_randomness and self._randomness_after_step:
            self._checks_randomness = False
            if self._randomness_after_step != random_state_digest():
                cause = "the Trainer cannot repeat the random numbers that loading the data draws"
                warn_of_inexact_resume(args.process_index, cause)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_began = time.monotonic()

    def _end_step(self, trainer: Any, method: Callable[..., None], *args: Any, **kw: Any) -> None:
        """Let the Trainer log, evaluate and save after a step or an epoch. Then heed any notice."""
        step = trainer.state.global_step
        log_evaluate_and_save = partial(method, *args, **kw)
        # A run that resumed after an epoch's last step would skip what is due at the epoch's end.
        is_bad_place = not self._is_epoch_over and float(trainer.state.epoch).is_integer()
        # To save a step again would overwrite a whole checkpoint, which may be the only one.
        was_saved = step == self._saved_step
        is_due = trainer.control.should_save or self._is_save_postponed
        self._is_save_postponed = is_due and is_bad_place and self._waits_to_save
        trainer.control.should_save = is_due and not (was_saved or self._is_save_postponed)
        self._save_began = time.monotonic()
        log_evaluate_and_save()

        can_stop = not (is_bad_place or trainer.control.should_training_stop)
        has_notice = can_stop and self._coordinator.has_notice(step, at_once=self._waits_to_save)
        if can_stop:
            self._waits_to_save = has_notice and was_saved
        if has_notice and not was_saved:
            self._save(trainer, log_evaluate_and_save)
            if not trainer.control.should_training_stop:
                # It has to exit. If train() returned, the script would go on as if it had finished.
                self._coordinator.give_way(step)
        is_over = trainer.control.should_training_stop and self._is_epoch_over
        if is_over and self._coordinator.scheduled:
            # What the script does after training cannot give way, and must not cost it the work.
            self._save(trainer, log_evaluate_and_save)
            _write_ending(trainer, self._coordinator.ranks)
        if self._checks_randomness:
            self._randomness_after_step = random_state_digest()

    def _save(self, trainer: Any, log_evaluate_and_save: Callable[[], None]) -> None:
        """Have the Trainer save this step, unless it has done so."""
        state = trainer.state
        if state.global_step == self._saved_step:
            return
        if trainer.args.load_best_model_at_end and state.best_global_step == state.global_step:
            # A run left alone keeps no copy of this model, and so does not end with it.
            state.best_global_step = None
        trainer.control.should_evaluate = False
        trainer.control.should_save = True
        self._save_began = time.monotonic()
        log_evaluate_and_save()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks = self._coordinator.ranks
        step = state.global_step
        folder = Path(args.output_dir, f"checkpoint-{step}")
        try:
            if ranks.rank == 0:
                shutil.rmtree(folder / _ENDED, ignore_errors=True)  # An earlier run ended here.
            manifest.write(str(folder), ranks)
        except CollectiveError as error:
            raise CheckpointError(f"step {step} was not saved to {folder}: {error}.") from error
        limit = self._suspended_args["save_total_limit"]
        if ranks.rank == 0 and limit and limit > 0:
            _keep_only(limit, folder, state.best_model_checkpoint)
        notice.report_save(ranks, time.monotonic() - self._save_began)
        self._saved_step = step


def _running_trainer() -> tuple[Any, str | None]:
    """Return the Trainer that has called, and the checkpoint from which it resumes.

    A callback is told neither, so they are read from the frame of the training loop.
    """
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        if isinstance(names.get("self"), Trainer) and "resume_from_checkpoint" in names:
            return names["self"], names["resume_from_checkpoint"]
    raise CheckpointError("this trainer has a loop of its own, which cannot resume.")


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


def _write_ending(trainer: Any, ranks: Ranks) -> None:
    state = trainer.state
    folder = Path(trainer.args.output_dir, f"checkpoint-{state.global_step}", _ENDED)
    origin = json.dumps(ending.this_origin([state.max_steps]))
    # A full disk must not fail a training that is over. The checkpoint itself is whole.
    with contextlib.suppress(CollectiveError):
        ranks.run_on_all(lambda: trainer._save_rng_state(str(folder)))
        ranks.run_on_first(lambda: state.save_to_json(str(folder / _STATE)))
        ranks.run_on_first(lambda: (folder / _ORIGIN).write_text(origin))


def _read_ending(checkpoint: Path) -> ending.Origin | None:
    try:
        origin: ending.Origin = json.loads((checkpoint / _ENDED / _ORIGIN).read_bytes())
    except (FileNotFoundError, ValueError):  # The run may have been killed as it wrote this.
        return None
    return origin


def _was_before_last_step(checkpoint: Path) -> bool:
    saved = json.loads((checkpoint / _STATE).read_bytes())
    return bool(saved["global_step"] < saved["max_steps"])


def _newest_first(output_dir: Folder) -> list[Path]:
    by_step = []
    for path in Path(output_dir).glob("checkpoint-*"):
        if match := _CHECKPOINT_NAME.fullmatch(path.name):
            by_step.append((int(match[1]), path))
    return [path for _, path in sorted(by_step, reverse=True)]


def _has_any_manifest(folders: list[Path]) -> bool:
    return any((folder / manifest.NAME).exists() for folder in folders)


def _keep_only(limit: int, newest: Path, best: str | None) -> None:
    """Remove old checkpoints. As in the Trainer, the newest and the best always stay."""
    kept = {newest.name, Path(best or newest).name}
    others = [path for path in _newest_first(newest.parent) if path.name not in kept]
    for path in others[max(0, limit - len(kept)) :]:
        shutil.rmtree(path, ignore_errors=True)


def _find_damage(folder: Path, ranks: Ranks, *, lenient: bool) -> str | None:
    if not lenient:
        return manifest.find_damage(str(folder), ranks)
    return (
        None if ranks.run_on_first(lambda: _has_its_last_file(folder)) else "its save was cut short"
    )


def _has_its_last_file(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _STATE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
