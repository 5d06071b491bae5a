"""A state adapter saves and loads one kind of PyTorch object.

It splits the object's state in two. The shared part goes through torch.distributed.checkpoint,
which can reshard it for another number of ranks. The local part is small, and each rank pickles
its own. Checkpoints hold local parts, so these stay plain tuples, which need no class of ours.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint import state_dict as canonical
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from giveway.checkpoint._errors import warn
from giveway.checkpoint._loops.containers import Container, is_container

SharedState = dict[str, Any]
SavedTensors = Mapping[str, Any]
"""For each key of the shared part, PyTorch's record of the saved tensor's size and type."""

_PARAM_TYPES = "giveway_param_types"
"""The key that is added to an optimizer's saved state dict, for the types of its parameters."""


class StateAdapter(Protocol):
    """This is what every adapter offers."""

    def get_state(self) -> tuple[SharedState, Any]:
        """Return the shared part and the local part."""

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        """Return the tensors into which the shared part is to be read."""

    def set_state(self, shared: SharedState, local: Any) -> None: ...


def adapter_for(name: str, value: object, all_values: Mapping[str, object]) -> StateAdapter:
    """Choose an adapter. An optimizer's needs `all_values`, to find its parameters' names."""
    if isinstance(value, nn.Module):
        is_flat = FullyShardedDataParallel.fsdp_modules(value)
        return _FlatModelAdapter(value) if is_flat else _ModelAdapter(value)
    if isinstance(value, torch.Tensor):
        return _TensorAdapter(value)
    if type(value).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError(f"'{name}' is a ZeroRedundancyOptimizer. Shard with fully_shard instead.")
    if isinstance(value, Optimizer):
        return _optimizer_adapter(value, all_values)
    if isinstance(value, torch.Generator):
        return _LocalAdapter(value.get_state, value.set_state)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _LocalAdapter(value.state_dict, value.load_state_dict)
    if is_container(value):
        return ContainerAdapter(name, value)
    raise TypeError(
        f"'{name}' is {type(value).__name__!r}, which has no state_dict() and load_state_dict(). "
        "Keep plain values in a dict, and pass that."
    )


def _optimizer_adapter(optimizer: Optimizer, all_values: Mapping[str, object]) -> StateAdapter:
    modules = {name: value for name, value in all_values.items() if isinstance(value, nn.Module)}
    params = optimizer.param_groups[0]["params"]
    for module in filter(FullyShardedDataParallel.fsdp_modules, modules.values()):
        if params and any(param is params[0] for param in module.parameters()):
            return _FlatOptimizerAdapter(optimizer, module)
    return _OptimizerAdapter(optimizer, modules)


class _LocalAdapter:
    """This is for an object whose state is all local, such as a learning-rate scheduler."""

    def __init__(self, getter: Callable[[], Any], setter: Callable[[Any], object]) -> None:
        self._getter = getter
        self._setter = setter

    def get_state(self) -> tuple[SharedState, Any]:
        return {}, self._getter()

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        return {}

    def set_state(self, shared: SharedState, local: Any) -> None:
        self._setter(local)


class ContainerAdapter(_LocalAdapter):
    """This is for a dict, a list, an array or a generator of Python's or NumPy's."""

    def __init__(self, name: str, value: Any) -> None:
        self._name = name
        self._value = value
        self.container = Container(value)
        super().__init__(self.container.state, self._restore)

    def _restore(self, saved: Any) -> None:
        if not isinstance(saved, dict):
            self.container.restore(saved)
            return
        # Release 0.1 saved a plain dict, which does not say whether a part had been replaced.
        if any(path and is_container(part) for path, part in self.container.parts().items()):
            warn(f"this older checkpoint replaces what '{self._name}' holds, and fills nothing in.")
        self._value.update(saved)


class _TensorAdapter:
    """This is for a tensor that belongs to no model."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def get_state(self) -> tuple[SharedState, Any]:
        return self.allocate(None, {}), self._tensor.requires_grad

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        return {"value": self._tensor.detach()}

    def set_state(self, shared: SharedState, local: Any) -> None:
        """Freeze or unfreeze the tensor, which has been read in place."""
        if local is not None and self._tensor.is_leaf:
            self._tensor.requires_grad_(local)


class _ModelAdapter:
    """This is for a model. Its keys are the same with or without DDP, FSDP and torch.compile.

    The model's own `load_state_dict` judges what fits, since layers may grow or rename tensors.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def get_state(self) -> tuple[SharedState, Any]:
        state = self._state_dict()
        tensors = {key: value for key, value in state.items() if _is_dense(value)}
        extra_state = {key: value for key, value in state.items() if key not in tensors}
        return tensors, (list(tensors), extra_state)

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        saved_keys, _ = local
        state = self._state_dict()
        return {key: _tensor_to_read_into(state.get(key), saved[key]) for key in saved_keys}

    def set_state(self, shared: SharedState, local: Any) -> None:
        _, extra_state = local
        try:
            self._load_state_dict(shared | extra_state)
        except RuntimeError as error:
            problem = "the model is not the one that was saved"
            if mismatched := self._state_dict().keys() ^ {*shared, *extra_state}:
                raise ValueError(f"{problem}: they differ in {min(mismatched)}") from error
            cause = str(error).splitlines()[-1].strip()
            raise ValueError(f"{problem}. {cause[:1].upper()}{cause[1:]}") from error

    def _state_dict(self) -> dict[str, Any]:
        state = self._model.state_dict()
        return {plain_key: state[key] for plain_key, key in self._keys_by_plain_key(state).items()}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        present = self._model.state_dict()
        keys = self._keys_by_plain_key(present)
        to_load: Any = OrderedDict((keys.get(key, key), value) for key, value in state.items())
        # Without their versions, some layers would take the state for that of an old PyTorch.
        to_load._metadata = getattr(present, "_metadata", None)
        self._model.load_state_dict(to_load)

    def _keys_by_plain_key(self, state: Mapping[str, Any]) -> dict[str, str]:
        """Map each key as it would be without DDP and torch.compile to the key as it is."""
        wrapper_prefixes = [
            f"{path}.".lstrip(".")
            for path, module in self._model.named_modules(remove_duplicate=False)
            if isinstance(module, DistributedDataParallel)
        ]
        keys = {}
        for key in state:
            plain_key = key
            for prefix in reversed(wrapper_prefixes):
                if plain_key.startswith(f"{prefix}module."):
                    plain_key = prefix + plain_key.removeprefix(f"{prefix}module.")
            keys[plain_key.replace("_orig_mod.", "")] = key
        return keys


class _FlatModelAdapter(_ModelAdapter):
    """This is for a model under the older FSDP, whose parameters are parts of flat buffers."""

    def _state_dict(self) -> dict[str, Any]:
        return dict(canonical.get_model_state_dict(self._model))

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        canonical.set_model_state_dict(self._model, state)


def _is_dense(value: Any) -> bool:
    """Return whether this is a tensor of the kind that can go in the shared part."""
    if not isinstance(value, torch.Tensor) or is_lazy(value):
        return False
    if isinstance(value, ShardedTensor):  # It has few of a tensor's properties.
        return True
    return bool(value.layout == torch.strided and not value.is_quantized)


def _tensor_to_read_into(present: Any, saved: Any) -> torch.Tensor:
    """Return the model's own tensor if the saved one fits in it, since that takes no memory."""
    dtype = saved.properties.dtype
    if _is_dense(present):
        is_sharded = isinstance(present, (DTensor, ShardedTensor))
        if is_sharded or (present.shape == saved.size and present.dtype == dtype):
            return present
    return torch.empty(saved.size, dtype=dtype, device=getattr(present, "device", "cpu"))


class _OptimizerAdapter:
    """This is for an optimizer. Its local part records the layout of each shared tensor.

    PyTorch's own loader learns that layout by taking a step, which some optimizers cannot do.
    """

    def __init__(self, optimizer: Optimizer, modules: Mapping[str, nn.Module]) -> None:
        self._optimizer = optimizer
        self._modules = modules

    def _named_params(self) -> list[tuple[str, torch.Tensor]]:
        """Prefer a parameter's name to its number, since the ranks of a pipeline number alike."""
        names = {
            id(param): f"{module_name}.{param_name}"
            for module_name, module in self._modules.items()
            for param_name, param in module.named_parameters()
        }
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        return [(names.get(id(param), str(index)), param) for index, param in enumerate(params)]

    def get_state(self) -> tuple[SharedState, Any]:
        state_dict = self._optimizer.state_dict()
        params = self._named_params()
        shared = {}
        local_states = {}
        layout = {}
        for index, state in state_dict["state"].items():
            if not isinstance(index, int):  # This state is the optimizer's, and no parameter's.
                local_states[index] = state
                continue
            local_states[index] = dict(state)
            for field, value in state.items():
                if _is_dense(value) and value.dim():
                    param_name, _ = params[index]
                    key = f"{param_name}.{field}"
                    shared[key] = value
                    local_states[index][field] = None
                    placements = getattr(value, "placements", ())
                    shard_dims = [getattr(placement, "dim", None) for placement in placements]
                    layout[key] = (index, field, value.shape, value.dtype, shard_dims)
        local = {"state": local_states, _PARAM_TYPES: [param.dtype for _, param in params]}
        return shared, (state_dict | local, layout)

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        state_dict, layout = local
        params = self._named_params()
        if len(params) != sum(len(group["params"]) for group in state_dict["param_groups"]):
            raise ValueError("the optimizer has other parameters than the one that was saved")
        tensors = {}
        for key, (index, _, shape, dtype, shard_dims) in layout.items():
            _, param = params[index]
            if not is_lazy(param) and shape == param.shape:
                tensors[key] = torch.empty_like(param, dtype=dtype)
                continue
            tensors[key] = torch.empty(shape, dtype=dtype, device=param.device)
            if isinstance(param, DTensor):
                shard_dims = shard_dims or [None] * param.device_mesh.ndim
                placements = [Replicate() if dim is None else Shard(dim) for dim in shard_dims]
                tensors[key] = distribute_tensor(tensors[key], param.device_mesh, placements)
        return tensors

    def set_state(self, shared: SharedState, local: Any) -> None:
        state_dict, layout = local
        for key, (index, field, *_) in layout.items():
            state_dict["state"][index][field] = shared[key]
        saved_types = state_dict.pop(_PARAM_TYPES, [])
        self._optimizer.load_state_dict(state_dict)
        # That has cast all state to its parameter's type, so a float32 average of bfloat16
        # weights has been rounded.
        params = self._named_params()
        for index, saved_type in enumerate(saved_types):
            _, param = params[index]
            if param.dtype != saved_type:
                continue
            for field, value in state_dict["state"].get(index, {}).items():
                loaded = self._optimizer.state[param].get(field)
                if _is_dense(value) and _is_dense(loaded) and loaded.dtype != value.dtype:
                    self._optimizer.state[param][field] = value.to(loaded.device)


class _FlatOptimizerAdapter:
    """This is for an optimizer under the older FSDP, whose parameters are parts of flat buffers."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._optimizer = optimizer
        self._model = model

    def get_state(self) -> tuple[SharedState, Any]:
        return self.allocate(None, {}), None

    def allocate(self, local: Any, saved: SavedTensors) -> SharedState:
        return dict(canonical.get_optimizer_state_dict(self._model, self._optimizer))

    def set_state(self, shared: SharedState, local: Any) -> None:
        canonical.set_optimizer_state_dict(self._model, self._optimizer, shared)
