"""This module saves and restores the state that Lightning leaves out of its checkpoints.

Lightning comes under two names, so its classes are recognised by name and are never imported.
"""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from giveway.checkpoint._data_position import generators_of
from giveway.checkpoint._loops.model_flags import ModelFlags

_UNSAVED_ATTRIBUTES = {
    "ModelCheckpoint": (
        "current_score",
        "_last_global_step_saved",
        "_last_checkpoint_saved",
        "_defer_save_until_validation",
    ),
    "BatchSizeFinder": ("optimal_batch_size",),
    "LearningRateFinder": ("optimal_lr",),
    "SpikeDetection": ("running_mean",),
}


def callbacks_of(trainer: Any, *kinds: str) -> list[Any]:
    """Return the trainer's callbacks of the classes with these names, and of their subclasses."""
    return [
        callback
        for callback in trainer.callbacks
        if any(base.__name__ in kinds for base in type(callback).__mro__)
    ]


class CallbackState:
    """This is what Lightning's own callbacks forget. Create it before they are set up."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By default the folder is named after the logger's version, which is new at each start.
        self._with_default_folder = [
            callback
            for callback in callbacks_of(trainer, "ModelCheckpoint")
            if callback.dirpath is None
        ]

    def state(self) -> dict[str, Any]:
        attributes = {
            callback.state_key: {
                name: getattr(callback, name) for name in names if hasattr(callback, name)
            }
            for kind, names in _UNSAVED_ATTRIBUTES.items()
            for callback in callbacks_of(self._trainer, kind)
        }
        for callback in self._with_default_folder:
            attributes[callback.state_key]["dirpath"] = callback.dirpath
        return {
            "attributes": attributes,
            "found": self._found_settings(),
            "first_weights": [layer.state_dict() for layer in self._layers_before_pruning()],
            "is_tied_to_copies": self._is_tied_to_copies(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Call this before Lightning gives the callbacks the rest of their state."""
        for callback in self._trainer.callbacks:
            for name, value in saved["attributes"].get(callback.state_key, {}).items():
                if name != "dirpath" or callback in self._with_default_folder:
                    setattr(callback, name, value)
        for callback in callbacks_of(self._trainer, "SpikeDetection"):
            callback.running = callback.running_mean  # Its load_state_dict has this name wrong.
        for name, value in saved["found"].items():
            self._parsing().lightning_setattr(self._trainer.lightning_module, name, value)
        layers = self._layers_before_pruning()
        for layer, weights in zip(layers, saved["first_weights"], strict=False):
            layer.load_state_dict(weights)

    def tie_pruned_layers(self, saved: dict[str, Any]) -> None:
        """Tie the layers to their copies, if they were tied. Call this once they are pruned again.

        ModelPruning keeps a copy of each layer on the CPU, and resets the layer to it after each
        pruning. It does so with `weight.data = copy.data.to(device)`, which for a model on the CPU
        copies nothing: the two then share memory, and later resets change nothing. A checkpoint
        loads them apart, so the next reset would undo training that a run left alone keeps.
        """
        if saved["is_tied_to_copies"]:
            for callback in callbacks_of(self._trainer, "ModelPruning"):
                if callback._original_layers:
                    # Both hold the same values, so this reset only ties them.
                    callback.apply_lottery_ticket_hypothesis()

    def _is_tied_to_copies(self) -> bool:
        """Return whether any weight shares its memory with ModelPruning's copy of it."""
        copies = {
            parameter.data_ptr()
            for layer in self._layers_before_pruning()
            for parameter in layer.parameters()
        }
        parameters = self._trainer.lightning_module.parameters()
        return bool(copies) and any(parameter.data_ptr() in copies for parameter in parameters)

    def _found_settings(self) -> dict[str, Any]:
        """Return the batch size and the learning rate that the finders have set."""
        trainer = self._trainer
        names = [finder._batch_arg_name for finder in callbacks_of(trainer, "BatchSizeFinder")]
        for finder in callbacks_of(trainer, "LearningRateFinder"):
            names += [finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]
        parsing = self._parsing()
        return {
            name: parsing.lightning_getattr(trainer.lightning_module, name)
            for name in names
            if parsing.lightning_hasattr(trainer.lightning_module, name)
        }

    def _parsing(self) -> Any:
        package, _, _ = type(self._trainer.fit_loop).__module__.partition(".loops")
        return importlib.import_module(f"{package}.utilities.parsing")

    def _layers_before_pruning(self) -> list[nn.Module]:
        """Return the copies to which the lottery ticket hypothesis resets the pruned layers."""
        return [
            layer["data"]
            for callback in callbacks_of(self._trainer, "ModelPruning")
            for layer in (callback._original_layers or {}).values()
        ]


def repeat_epoch_start(trainer: Any) -> None:
    """Let callbacks set the trainer up for this epoch, which Lightning skips in mid-epoch."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rates = [copy.copy(group.get("lr")) for group in groups]
    kinds = ("GradientAccumulationScheduler", "StochasticWeightAveraging")
    for callback in callbacks_of(trainer, *kinds):
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
    # Weight averaging has built its scheduler again, and a new scheduler changes the rates.
    for group, rate in zip(groups, rates, strict=True):
        if rate is not None:
            group["lr"] = rate


class ValidationLoaders:
    """This is the state of the validation loaders, which decides what a validation samples."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop.epoch_loop.val_loop

    def state(self) -> dict[str, Any]:
        return {
            "generators": [generator.get_state() for generator in self._generators()],
            "has_workers": any(each._iterator is not None for each in self._with_lasting_workers()),
            "loaded_in_epoch": self._loop._last_val_dl_reload_epoch,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Call this before the process's random state is restored."""
        if saved["generators"]:
            # Lightning would wait for the next validation, and then count the loaders as new.
            self._loop.setup_data()
            self._loop._last_val_dl_reload_epoch = saved["loaded_in_epoch"]
        if saved["has_workers"]:
            # Starting them draws a random number, which the last run did only once.
            for loader in self._with_lasting_workers():
                iter(loader)
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(state)

    def _loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return combined.flattened if combined is not None else []

    def _generators(self) -> list[torch.Generator]:
        return [generator for loader in self._loaders() for generator in generators_of(loader)]

    def _with_lasting_workers(self) -> list[Any]:
        return [each for each in self._loaders() if getattr(each, "persistent_workers", False)]


class ModelChanges:
    """These are the layers that training has frozen, unfrozen or pruned since it started."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._flags = ModelFlags(model)
        self._first_masks = set(self._masks())

    def state(self) -> dict[str, Any]:
        return {
            "flags": self._flags.state(),
            "masks": {key: mask.bool() for key, mask in self._new_masks().items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for key, mask in saved["masks"].items():
            path, _, name = key.rpartition(".")
            module = self._model.get_submodule(path)
            prune.custom_from_mask(module, name, mask.to(getattr(module, name).device))
        self._flags.restore(saved["flags"])

    def leave_out_masks(self, state_dict: dict[str, Any]) -> None:
        """Make a state dict fit the model that the script builds, which is not yet pruned."""
        for key in self._new_masks():
            if f"{key}_mask" in state_dict:
                del state_dict[f"{key}_mask"]
                state_dict[key] = state_dict.pop(f"{key}_orig")

    def _masks(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{hook._tensor_name}".lstrip("."): getattr(module, f"{hook._tensor_name}_mask")
            for path, module in self._model.named_modules()
            for hook in module._forward_pre_hooks.values()
            if isinstance(hook, prune.BasePruningMethod)
        }

    def _new_masks(self) -> dict[str, torch.Tensor]:
        return {key: mask for key, mask in self._masks().items() if key not in self._first_masks}


class EpochMetrics:
    """These are the sums behind an epoch's metrics, on which callbacks and schedulers act."""

    def __init__(self, trainer: Any) -> None:
        self._model = trainer.lightning_module
        self._logged = trainer.fit_loop.epoch_loop._results
        self._waiting: dict[str, dict[str, Any]] = {}
        """Restored sums of `self.log`, each until its name is next logged."""

    def state(self) -> dict[str, Any]:
        logged = {
            key: _sums(metric)
            for key, metric in self._logged.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        return {
            "logged": self._waiting | logged,
            "modules": {path: _sums(metric) for path, metric in self._torchmetrics().items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._waiting = dict(saved["logged"])
        for path, metric in self._torchmetrics().items():
            _set_sums(metric, saved["modules"].get(path, {}))

    def update_logged(self, update: Callable[..., None], key: str, *value_and_size: Any) -> None:
        """Stand in for the method that adds a logged value to its sums."""
        _set_sums(self._logged[key], self._waiting.pop(key, {}))
        update(key, *value_and_size)

    def begin_epoch(self) -> None:
        self._waiting = {}

    def _torchmetrics(self) -> dict[str, Any]:
        modules = self._model.named_modules()
        return {path: module for path, module in modules if "_update_count" in vars(module)}


def _sums(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _set_sums(metric: Any, sums: dict[str, Any]) -> None:
    for name, value in sums.items():
        # The metrics of a collection share their tensors, but at first each adds to its own.
        is_tensor = isinstance(value, torch.Tensor)
        setattr(metric, name, value.clone() if is_tensor else copy.copy(value))
