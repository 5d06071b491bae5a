"""This module makes a DeepSpeed training loop preemptible, through the engine's own checkpoints."""

import sys
from pathlib import Path
from typing import Any

from giveway.checkpoint._folders import Folder
from giveway.checkpoint._training_loop import TrainingLoop

__all__ = ["Training"]

_TAG = "engine"


class Training(TrainingLoop):
    """A Training resumes a loop from its newest checkpoint, and saves and exits on notice.

        training = Training(engine)
        for epoch in range(training.epoch, epochs):
            for batch in training.batches(loader):
                engine.backward(engine(batch))
                engine.step()
                training.end_step()

    Creating it loads the checkpoint into `engine`. Create it on every rank. The attribute `step`
    counts the optimizer steps of all runs so far.

    Args:
        engine: The first value that `deepspeed.initialize()` returns.
        folder: Where checkpoints are kept, with the same default as in `Checkpoints`. Every rank
            must see the same folder.
        keep: How many checkpoints to keep.
        save_every: Also save after every so many optimizer steps.
        look_every: Check for notice after every so many optimizer steps.
    """

    def __init__(
        self,
        engine: Any,
        *,
        folder: Folder | None = None,
        keep: int = 3,
        save_every: int | None = None,
        look_every: int = 1,
    ) -> None:
        if not hasattr(engine, "save_checkpoint"):
            raise TypeError("pass the engine, which deepspeed.initialize() returns first.")
        if engine.checkpoint_engine.is_decoupled():
            raise ValueError("a decoupled checkpoint is not whole when the job stops. Turn it off.")
        self._engine = engine
        super().__init__({"engine": engine.module}, folder, keep, save_every, look_every)
        self.step = engine.global_steps

    def end_step(self) -> None:
        """Count a step, after which the loop saves if that is due, and exits on notice.

        Call this after each `engine.step()`, on every rank.
        """
        if self.step != self._engine.global_steps:  # Otherwise gradients are still accumulating.
            self.step = self._engine.global_steps
            self._end_step(sys._getframe(1))

    def _save_state(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), _TAG)

    def _load_state(self, folder: Path, local: Any) -> None:
        loaded_path, _ = self._engine.load_checkpoint(str(folder), _TAG)
        if loaded_path is None:
            raise ValueError("DeepSpeed found no checkpoint of its own there")
