"""Giving way from a DeepSpeed loop, through the engine's own checkpoints."""

from pathlib import Path
from typing import Any

from giveway.checkpoint._folders import Folder
from giveway.checkpoint._loops import Loop

__all__ = ["Training"]

_TAG = "engine"


class Training(Loop):
    """Making one puts `engine` back as the newest checkpoint has it."""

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
        super().__init__(folder, keep, save_every, look_every)
        self.step = engine.global_steps

    def end_step(self) -> None:
        """Call this after each `engine.step()`, on every rank. On notice it saves and exits."""
        if self.step != self._engine.global_steps:  # Or gradients are still accumulating.
            self.step = self._engine.global_steps
            self._end_step()

    def _save_state(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), _TAG)

    def _load_state(self, folder: Path, own: Any) -> None:
        if self._engine.load_checkpoint(str(folder), _TAG)[0] is None:
            raise ValueError("DeepSpeed found no checkpoint of its own there")
