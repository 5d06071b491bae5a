"""Giving way from the Transformers Trainer, through its own checkpoints in `output_dir`."""

import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from giveway.checkpoint import _manifest as manifest
from giveway.checkpoint import _notice as notice
from giveway.checkpoint._errors import CheckpointError
from giveway.checkpoint._folders import Folder, set_aside
from giveway.checkpoint._gloo import current_ranks
from giveway.checkpoint._ranks import FailedTogether, Ranks
from giveway.checkpoint._stepping import Stepper, check_counts, refuse_to_start_over

__all__ = ["GiveWay"]

_NAMED = re.compile(r"checkpoint-([0-9]+)")


class GiveWay(TrainerCallback):  # type: ignore[misc]
    """Resume with `trainer.train(resume_from_checkpoint=callback.latest(args.output_dir))`."""

    def __init__(self, *, look_every: int = 1) -> None:
        check_counts(look_every=look_every)
        self._look_every = look_every
        self._stopping = False
        self._save_began, self._saved_step = 0.0, -1
        self._limit: int | None = None

    def latest(self, output_dir: Folder) -> str | None:
        """The path of the newest whole checkpoint. Every rank must call it."""
        ranks = current_ranks()
        found = ranks.first(lambda: _newest_first(output_dir))
        # Those from before the callback was added have no list of their files.
        lenient = not any(sealed for _, sealed in found)
        for folder, _ in found:
            if (damage := _damage(folder, ranks, lenient=lenient)) is None:
                return str(folder)
            if not ranks.rank:
                set_aside(
                    folder, folder.with_name(f"damaged-{time.time():.0f}-{folder.name}"), damage
                )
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
        self._stepper = Stepper(ranks, self._look_every)
        found = ranks.first(lambda: _newest_first(args.output_dir))
        if not state.global_step and any(sealed for _, sealed in found):
            argument = "resume_from_checkpoint=callback.latest(args.output_dir) to train()"
            refuse_to_start_over(args.output_dir, argument)
        # The Trainer would remove old checkpoints before every rank had written the new one.
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.save_total_limit, self._limit = self._limit, None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A run that resumed after an epoch's last step would skip what is due at its end.
        self._look(state, control, unless=float(state.epoch).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # To save a step again would overwrite a whole checkpoint, which may be the only one.
        is_saved = state.global_step == self._saved_step
        self._look(state, control, unless=is_saved)
        # What the script does after training cannot give way, and must not cost it the training.
        is_over = control.should_training_stop and self._stepper.scheduled
        control.should_save = (control.should_save or is_over) and not is_saved

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_began = time.monotonic()

    def _look(self, state: Any, control: Any, *, unless: bool) -> None:
        waits = unless or control.should_training_stop
        self._stopping = not waits and self._stepper.has_notice(state.global_step)
        control.should_save |= self._stopping
        self._save_began = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks, step = self._stepper.ranks, state.global_step
        folder = Path(args.output_dir, f"checkpoint-{step}")
        try:
            manifest.seal(str(folder), ranks)
        except FailedTogether as error:
            raise CheckpointError(f"step {step} was not saved to {folder}: {error}.") from error
        if not ranks.rank and self._limit and self._limit > 0:
            _keep_only(self._limit, folder, state.best_model_checkpoint)
        notice.report_save(ranks, time.monotonic() - self._save_began)
        self._saved_step = step
        if self._stopping and not control.should_training_stop:
            # By exiting: if train() returned, the script would go on as if the run had finished.
            self._stopping = False
            self._stepper.give_way(step)


def _newest_first(output_dir: Folder) -> list[tuple[Path, bool]]:
    """Each with whether it has been sealed."""
    named = ((_NAMED.fullmatch(path.name), path) for path in Path(output_dir).glob("checkpoint-*"))
    in_order = sorted(((int(match[1]), path) for match, path in named if match), reverse=True)
    return [(path, (path / manifest.NAME).exists()) for _, path in in_order]


def _keep_only(limit: int, newest: Path, best: str | None) -> None:
    """As in the Trainer, the newest and the best stay whatever the limit."""
    kept = {newest.name, Path(best or newest).name}
    others = [path for path, _ in _newest_first(newest.parent) if path.name not in kept]
    for path in others[max(0, limit - len(kept)) :]:
        shutil.rmtree(path, ignore_errors=True)


def _damage(folder: Path, ranks: Ranks, *, lenient: bool) -> str | None:
    if not lenient:
        return manifest.damage(str(folder), ranks)
    return None if ranks.first(lambda: _has_its_last_file(folder)) else "its save was cut short"


def _has_its_last_file(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
