"""This module makes a Transformers Trainer preemptible, through its own checkpoints."""

import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint import _notice as notice
from giveway.checkpoint._coordinator import SaveCoordinator, check_counts, refuse_to_start_over
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._folders import Folder, set_aside
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._ranks import CollectiveError, Ranks

__all__ = ["GiveWay"]

_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")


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
        self._stopping = False
        self._save_began = 0.0
        self._saved_step = -1
        self._save_total_limit: int | None = None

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
        # The Trainer would remove old checkpoints before every rank had written the new one.
        self._save_total_limit = args.save_total_limit or self._save_total_limit
        args.save_total_limit = None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.save_total_limit = self._save_total_limit
        self._save_total_limit = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A run that resumed after an epoch's last step would skip what is due at its end.
        self._check_for_notice(state, control, skip=float(state.epoch).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # To save a step again would overwrite a whole checkpoint, which may be the only one.
        is_saved = state.global_step == self._saved_step
        self._check_for_notice(state, control, skip=is_saved)
        # What the script does after training cannot give way, and must not cost it the training.
        is_over = control.should_training_stop and self._coordinator.scheduled
        control.should_save = (control.should_save or is_over) and not is_saved

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_began = time.monotonic()

    def _check_for_notice(self, state: Any, control: Any, *, skip: bool) -> None:
        is_skipped = skip or control.should_training_stop
        self._stopping = not is_skipped and self._coordinator.has_notice(state.global_step)
        control.should_save |= self._stopping
        self._save_began = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks = self._coordinator.ranks
        step = state.global_step
        folder = Path(args.output_dir, f"checkpoint-{step}")
        try:
            manifest.write(str(folder), ranks)
        except CollectiveError as error:
            raise CheckpointError(f"step {step} was not saved to {folder}: {error}.") from error
        if ranks.rank == 0 and self._save_total_limit and self._save_total_limit > 0:
            _keep_only(self._save_total_limit, folder, state.best_model_checkpoint)
        notice.report_save(ranks, time.monotonic() - self._save_began)
        self._saved_step = step
        if self._stopping and not control.should_training_stop:
            # It has to exit. If train() returned, the script would go on as if it had finished.
            self._stopping = False
            self._coordinator.give_way(step)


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
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
