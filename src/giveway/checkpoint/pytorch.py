"""Giving way from a PyTorch loop, in one process or under torchrun."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from giveway.checkpoint._errors import cause_of, os_error_beneath
from giveway.checkpoint._folders import Folder
from giveway.checkpoint._keepers import keeper_of
from giveway.checkpoint._loops import Loop
from giveway.checkpoint._ranks import FailedTogether

__all__ = ["Training"]


class _Writer(FileSystemWriter):  # type: ignore[misc]
    def write_data(self, plan: Any, planner: Any) -> Any:
        """An error loses its causes on the way to the other ranks, so the first is sent."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise os_error_beneath(error) or error from None


class Training(Loop):
    """Making one puts `state` back as the newest checkpoint has it, so make it last.

    `state` has, by name, the models, optimizers and all else that has a `state_dict()`.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        *,
        folder: Folder | None = None,
        keep: int = 3,
        save_every: int | None = None,
        look_every: int = 1,
    ) -> None:
        if not isinstance(state, Mapping):
            raise TypeError('name what is to be saved: Training({"model": model, ...})')
        present = {name: thing for name, thing in state.items() if thing is not None}
        self._keepers = {name: keeper_of(name, thing, present) for name, thing in present.items()}
        super().__init__(folder, keep, save_every, look_every)

    def end_step(self) -> None:
        """Call this last in each optimizer step, on every rank. On notice it saves and exits."""
        self.step += 1
        self._end_step()

    def _save_state(self, folder: Path) -> Any:
        taken = {name: keeper.take() for name, keeper in self._keepers.items()}
        # DDP lets buffers drift between steps, and rank 0's are those that count.
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        with self._sharing() as how:
            shared = {name: shared for name, (shared, _) in taken.items() if shared}
            save(shared, storage_writer=_Writer(folder), planner=planner, **how)
        return {name: own for name, (_, own) in taken.items()}

    def _load_state(self, folder: Path, own: Any) -> None:
        if own is None or own.keys() != self._keepers.keys():
            held = ", ".join(own or ["a DeepSpeed engine"])
            raise ValueError(f"it holds {held}, and this run has {', '.join(self._keepers)}")
        room = {name: keeper.room_for(own[name]) for name, keeper in self._keepers.items()}
        # Or a rank with no piece of some tensor would take the checkpoint for an older format.
        planner = DefaultLoadPlanner(flatten_sharded_tensors=False)
        with self._sharing() as how:
            load(
                {name: each for name, each in room.items() if each},
                checkpoint_id=folder,
                planner=planner,
                **how,
            )
        for name, keeper in self._keepers.items():
            keeper.put(room[name], own[name])

    @contextlib.contextmanager
    def _sharing(self) -> Iterator[dict[str, Any]]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                group = getattr(self._ranks, "group", None)
                yield {"process_group": group, "no_dist": group is None}
        except CheckpointException as failures:
            # Every rank gets this. It is no Exception, and has a traceback for each that failed.
            error, _ = next(iter(failures.failures.values()))
            raise FailedTogether(cause_of(error)) from error
