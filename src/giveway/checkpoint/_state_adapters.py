"""A state adapter saves and loads one kind of PyTorch object.

It splits the object's state in two. The shared part goes through torch.distributed.checkpoint,
which can reshard it for another number of ranks. The local part is small, and each rank pickles
its own. Checkpoints hold local parts, so these stay plain tuples, which need no class of ours.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as canonical
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

SharedState = dict[str, Any]


class StateAdapter(Protocol):
    """This is what every adapter offers."""

    def get_state(self) -> tuple[SharedState, Any]:
        """Return the shared part and the local part."""

    def allocate(self, local: Any) -> SharedState:
        """Return the tensors into which the shared part is to be read."""

    def set_state(self, shared: SharedState, local: Any) -> None: ...


def adapter_for(name: str, value: object, all_values: Mapping[str, object]) -> StateAdapter:
    """Choose an adapter. An optimizer's needs `all_values`, to find its parameters' names."""
    if isinstance(value, nn.Module):
        return _ModelAdapter(value)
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
    if isinstance(value, MutableMapping):
        return _LocalAdapter(lambda: dict(value), value.update)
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

    def allocate(self, local: Any) -> SharedState:
        return {}

    def set_state(self, shared: SharedState, local: Any) -> None:
        self._setter(local)


class _TensorAdapter:
    """This is for a tensor that belongs to no model."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def get_state(self) -> tuple[SharedState, Any]:
        return self.allocate(None), None

    def allocate(self, local: Any) -> SharedState:
        return {"value": self._tensor.detach()}

    def set_state(self, shared: SharedState, local: Any) -> None:
        """Do nothing, since the tensor has been read in place."""


class _ModelAdapter:
    """This is for a model. Its keys are the same with or without DDP, FSDP and torch.compile."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def get_state(self) -> tuple[SharedState, Any]:
        state = canonical.get_model_state_dict(self._model)
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        extra_state = {key: value for key, value in state.items() if key not in tensors}
        return tensors, (list(tensors), extra_state)

    def allocate(self, local: Any) -> SharedState:
        saved_keys, _ = local
        tensors, _ = self.get_state()
        if mismatched := tensors.keys() ^ set(saved_keys):
            raise ValueError(
                f"the model is not the one that was saved: they differ in {min(mismatched)}"
            )
        return tensors

    def set_state(self, shared: SharedState, local: Any) -> None:
        _, extra_state = local
        canonical.set_model_state_dict(self._model, shared | extra_state)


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
            local_states[index] = dict(state)
            for field, value in state.items():
                if isinstance(value, torch.Tensor) and value.dim() and not value.is_sparse:
                    param_name, _ = params[index]
                    key = f"{param_name}.{field}"
                    shared[key] = value
                    local_states[index][field] = None
                    placements = getattr(value, "placements", ())
                    shard_dims = [getattr(placement, "dim", None) for placement in placements]
                    layout[key] = (index, field, value.shape, value.dtype, shard_dims)
        return shared, (state_dict | {"state": local_states}, layout)

    def allocate(self, local: Any) -> SharedState:
        state_dict, layout = local
        params = self._named_params()
        if len(params) != sum(len(group["params"]) for group in state_dict["param_groups"]):
            raise ValueError("the optimizer has other parameters than the one that was saved")
        tensors = {}
        for key, (index, _, shape, dtype, shard_dims) in layout.items():
            _, param = params[index]
            if shape == param.shape:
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
        self._optimizer.load_state_dict(state_dict)


class _FlatOptimizerAdapter:
    """This is for an optimizer under the older FSDP, whose parameters are parts of flat buffers."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._optimizer = optimizer
        self._model = model

    def get_state(self) -> tuple[SharedState, Any]:
        return self.allocate(None), None

    def allocate(self, local: Any) -> SharedState:
        return dict(canonical.get_optimizer_state_dict(self._model, self._optimizer))

    def set_state(self, shared: SharedState, local: Any) -> None:
        canonical.set_optimizer_state_dict(self._model, self._optimizer, shared)
