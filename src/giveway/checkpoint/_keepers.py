"""Taking each kind of PyTorch object apart for saving, and putting it together again.

`shared` goes through torch.distributed.checkpoint, which can cut it anew for another number of
ranks. `own` is small, and each rank keeps it whole.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as canonical
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

Shared = dict[str, Any]


class Keeper(Protocol):
    def take(self) -> tuple[Shared, Any]: ...

    def room_for(self, own: Any) -> Shared:
        """What the shared part is to be read into."""

    def put(self, shared: Shared, own: Any) -> None: ...


def keeper_of(name: str, thing: object, others: Mapping[str, object]) -> Keeper:
    modules = {key: each for key, each in others.items() if isinstance(each, nn.Module)}
    if isinstance(thing, nn.Module):
        return _Model(thing)
    if isinstance(thing, torch.Tensor):
        return _Tensor(thing)
    if type(thing).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError(f"'{name}' is a ZeroRedundancyOptimizer. Shard with fully_shard instead.")
    if isinstance(thing, Optimizer):
        first = thing.param_groups[0]["params"][:1]
        for module in filter(FullyShardedDataParallel.fsdp_modules, modules.values()):
            if any(param is own for param in module.parameters() for own in first):
                return _FlatOptimizer(thing, module)
        return _Optimizer(thing, modules)
    if isinstance(thing, torch.Generator):
        return _Whole(thing.get_state, thing.set_state)
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return _Whole(thing.state_dict, thing.load_state_dict)
    if isinstance(thing, MutableMapping):
        return _Whole(lambda: dict(thing), thing.update)
    raise TypeError(
        f"'{name}' is {type(thing).__name__!r}, which has no state_dict() and load_state_dict(). "
        "Keep plain values in a dict, and pass that."
    )


class _Whole:
    def __init__(self, get: Any, set_: Any) -> None:
        self._get, self._set = get, set_

    def take(self) -> tuple[Shared, Any]:
        return {}, self._get()

    def room_for(self, own: Any) -> Shared:
        return {}

    def put(self, shared: Shared, own: Any) -> None:
        self._set(own)


class _Tensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def take(self) -> tuple[Shared, Any]:
        return self.room_for(None), None

    def room_for(self, own: Any) -> Shared:
        return {"value": self._tensor.detach()}

    def put(self, shared: Shared, own: Any) -> None:
        """It has been read in place."""


class _Model:
    """Its keys are the same with or without DDP, FSDP and torch.compile."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def take(self) -> tuple[Shared, Any]:
        state = canonical.get_model_state_dict(self._model)
        tensors = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
        extra = {key: each for key, each in state.items() if key not in tensors}
        return tensors, (list(tensors), extra)

    def room_for(self, own: Any) -> Shared:
        tensors, _ = self.take()
        if odd := sorted(tensors.keys() ^ set(own[0])):
            raise ValueError(f"the model is not the one that was saved: they differ in {odd[0]}")
        return tensors

    def put(self, shared: Shared, own: Any) -> None:
        canonical.set_model_state_dict(self._model, shared | own[1])


class _Optimizer:
    """PyTorch's own way learns the shape of the state by taking a step, which some cannot."""

    def __init__(self, optimizer: Optimizer, modules: Mapping[str, nn.Module]) -> None:
        self._optimizer, self._modules = optimizer, modules

    def _params(self) -> list[tuple[str, torch.Tensor]]:
        """By name where they have one, since the ranks of a pipeline number theirs alike."""
        names = {
            id(param): f"{key}.{name}"
            for key, module in self._modules.items()
            for name, param in module.named_parameters()
        }
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        return [(names.get(id(param), str(n)), param) for n, param in enumerate(params)]

    def take(self) -> tuple[Shared, Any]:
        whole, params = self._optimizer.state_dict(), self._params()
        shared, rest, layout = {}, {}, {}
        for number, state in whole["state"].items():
            rest[number] = dict(state)
            for field, value in state.items():
                if isinstance(value, torch.Tensor) and value.dim() and not value.is_sparse:
                    key = f"{params[number][0]}.{field}"
                    shared[key], rest[number][field] = value, None
                    cuts = [getattr(p, "dim", None) for p in getattr(value, "placements", ())]
                    layout[key] = (number, field, value.shape, value.dtype, cuts)
        return shared, (whole | {"state": rest}, layout)

    def room_for(self, own: Any) -> Shared:
        params, room = self._params(), {}
        if len(params) != sum(len(group["params"]) for group in own[0]["param_groups"]):
            raise ValueError("the optimizer has other parameters than the one that was saved")
        for key, (number, _, shape, dtype, cuts) in own[1].items():
            param = params[number][1]
            if shape == param.shape:
                room[key] = torch.empty_like(param, dtype=dtype)
                continue
            room[key] = torch.empty(shape, dtype=dtype, device=param.device)
            if isinstance(param, DTensor):
                cuts = cuts or [None] * param.device_mesh.ndim
                placements = [Replicate() if cut is None else Shard(cut) for cut in cuts]
                room[key] = distribute_tensor(room[key], param.device_mesh, placements)
        return room

    def put(self, shared: Shared, own: Any) -> None:
        whole, layout = own
        for key, (number, field, *_) in layout.items():
            whole["state"][number][field] = shared[key]
        self._optimizer.load_state_dict(whole)


class _FlatOptimizer:
    """Under the older FSDP, whose parameters are pieces of flat buffers."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._optimizer, self._model = optimizer, model

    def take(self) -> tuple[Shared, Any]:
        return self.room_for(None), None

    def room_for(self, own: Any) -> Shared:
        return dict(canonical.get_optimizer_state_dict(self._model, self._optimizer))

    def put(self, shared: Shared, own: Any) -> None:
        canonical.set_optimizer_state_dict(self._model, self._optimizer, shared)
