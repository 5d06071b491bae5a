"""This module makes a PyTorch training loop preemptible, in one process or under torchrun."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from giveway.checkpoint._errors import describe_cause, underlying_os_error
from giveway.checkpoint._folders import Folder
from giveway.checkpoint._ranks import CollectiveError
from giveway.checkpoint._state_adapters import ContainerAdapter, adapter_for
from giveway.checkpoint._training_loop import TrainingLoop

__all__ = ["Training"]


class _Writer(FileSystemWriter):  # type: ignore[misc]
    """This writer raises an error's root cause, as its chain is lost on the way to other ranks."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise underlying_os_error(error) or error from None


class Training(TrainingLoop):
    """A Training resumes a loop from its newest checkpoint, and saves and exits on notice.

        training = Training({"model": model, "optimizer": optimizer})
        for epoch in range(training.epoch, epochs):
            for batch in training.batches(loader):
                train_one_step(batch)
                training.end_step()

    Creating it loads the checkpoint into the objects of `state`, so create it after them, on every
    rank. The attribute `step` counts the optimizer steps of all runs so far.

    Args:
        state: The objects to save, by name: models, optimizers, tensors, arrays, generators,
            anything else with `state_dict()` and `load_state_dict()`, and dicts and lists of
            these and of plain values.
        folder: Where checkpoints are kept, with the same default as in `Checkpoints`. Every rank
            must see the same folder.
        keep: How many checkpoints to keep.
        save_every: Also save after every so many steps.
        look_every: Check for notice after every so many steps.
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
        present = {name: value for name, value in state.items() if value is not None}
        # Models are loaded first, since that gives lazy parameters their shapes.
        names = sorted(present, key=lambda name: not isinstance(present[name], nn.Module))
        self._adapters = {name: adapter_for(name, present[name], present) for name in names}
        parts: dict[object, object] = dict(present.items())
        for name, adapter in self._adapters.items():
            if isinstance(adapter, ContainerAdapter):
                parts |= {(name, *path): part for path, part in adapter.container.parts().items()}
        models = {key: part for key, part in parts.items() if isinstance(part, nn.Module)}
        super().__init__(models, folder, keep, save_every, look_every)

    def end_step(self) -> None:
        """Count a step. Call this after each optimizer step, on every rank.

        A save that is due, or that notice asks for, comes when the loop next asks `batches()` for
        a batch, so that the rest of the step is done. Outside `batches()` it comes at once.
        """
        self.step += 1
        self._end_step(sys._getframe(1))

    def _save_state(self, folder: Path) -> Any:
        shared_states = {}
        local_states = {}
        for name, adapter in self._adapters.items():
            shared, local_states[name] = adapter.get_state()
            if shared:
                shared_states[name] = shared
        # DDP lets buffers drift between steps, and rank 0's are those that count.
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        with self._distributed_options() as options:
            save(shared_states, storage_writer=_Writer(folder), planner=planner, **options)
        return local_states

    def _load_state(self, folder: Path, local: Any) -> None:
        if local is None or local.keys() != self._adapters.keys():
            names = ", ".join(local or ["a DeepSpeed engine"])
            raise ValueError(f"it holds {names}, and this run has {', '.join(self._adapters)}")
        saved = FileSystemReader(folder).read_metadata().state_dict_metadata
        shared = {
            name: adapter.allocate(local[name], _entries_of(name, saved))
            for name, adapter in self._adapters.items()
        }
        # Otherwise a rank with no piece of some tensor would take this for an older format.
        planner = DefaultLoadPlanner(flatten_sharded_tensors=False)
        with self._distributed_options() as options:
            to_read = {name: tensors for name, tensors in shared.items() if tensors}
            load(to_read, checkpoint_id=folder, planner=planner, **options)
        for name, adapter in self._adapters.items():
            adapter.set_state(shared[name], local[name])

    @contextlib.contextmanager
    def _distributed_options(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments for a collective save or load, and translate its errors."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                group = getattr(self._ranks, "group", None)
                yield {"process_group": group, "no_dist": group is None}
        except CheckpointException as failures:
            # Every rank gets this. It is no Exception, and has a traceback for each that failed.
            error, _ = next(iter(failures.failures.values()))
            raise CollectiveError(describe_cause(error)) from error


def _entries_of(name: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries for one object's tensors, whose keys begin with its name."""
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): entry for key, entry in entries.items() if key.startswith(prefix)
    }
