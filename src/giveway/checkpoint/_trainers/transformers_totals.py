"""This module carries a Transformers Trainer's running totals from one attempt to the next."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from giveway.checkpoint._ranks import Ranks

_FILE = "giveway-totals.json"


class Totals:
    """These are the sums behind the losses and speeds that a Trainer reports, and does not save."""

    def __init__(self, trainer: Any, unlogged_loss: Any, ranks: Ranks) -> None:
        self.unlogged_loss = unlogged_loss
        """The Trainer's own tensor, in which it adds up this rank's losses until it logs them."""
        self._trainer = trainer
        self._ranks = ranks
        self._began = time.monotonic()
        self._earlier_seconds = 0.0
        self._first_step = trainer.state.global_step

    def save(self, folder: Path) -> None:
        """Add the totals to a checkpoint. Every rank must call this."""
        totals = {
            "first_step": self._first_step,
            "last_logged_step": self._trainer._globalstep_last_logged,
            "logged_loss": self._trainer._total_loss_scalar,
            "unlogged_losses": self._ranks.run_on_all(self.unlogged_loss.item),
            "seconds": self._earlier_seconds + time.monotonic() - self._began,
        }
        self._ranks.run_on_first(lambda: (folder / _FILE).write_text(json.dumps(totals)))

    def restore(self, folder: Path) -> None:
        """Go on from a checkpoint's totals, if it has them. Every rank must call this."""
        ranks = self._ranks
        if not ranks.run_on_first((folder / _FILE).exists):
            return
        totals = json.loads(ranks.run_on_first((folder / _FILE).read_text))
        self._earlier_seconds = totals["seconds"]
        self._first_step = totals["first_step"]
        self._trainer._initial_global_step = totals["first_step"]
        self._trainer._globalstep_last_logged = totals["last_logged_step"]
        self._trainer._total_loss_scalar = totals["logged_loss"]
        losses = totals["unlogged_losses"]
        is_same_size = len(losses) == ranks.size
        self.unlogged_loss.fill_(losses[ranks.rank] if is_same_size else statistics.fmean(losses))

    def log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kw: Any) -> None:
        """Stand in for `Trainer.log`, whose summary divides all steps by this attempt's time."""
        if self._earlier_seconds and "train_loss" in logs and "train_runtime" in logs:
            seconds = logs["train_runtime"] + self._earlier_seconds
            for name in logs:
                if name.endswith("_per_second"):
                    logs[name] = round(logs[name] * logs["train_runtime"] / seconds, 3)
            logs["train_runtime"] = round(seconds, 4)
        log(logs, *args, **kw)
