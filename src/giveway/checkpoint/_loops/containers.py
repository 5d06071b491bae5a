"""This module saves and restores dicts, lists, arrays and generators, however they are nested.

A script may hold on to any part of them, so a part is restored in place. The exception is a part
that training has replaced, since the first one may be in use elsewhere, as a model's weights are.
"""

import random
import sys
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_Path = tuple[Any, ...]
Saved = tuple[str, Any]
"""How a part was saved, as a "value", a "state", "items" or a "sequence", and then its content."""


class Container:
    """A Container remembers the parts that a value had when training began."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._first_parts = dict(_walk(value, (), ()))
        self._first_keys = {
            path: list(mapping)
            for path, part in self._first_parts.items()
            if (mapping := _as_mapping(part)) is not None
        }

    def parts(self) -> dict[_Path, Any]:
        return self._first_parts

    def state(self) -> Saved:
        return self._save(self._value, ())

    def restore(self, saved: Saved) -> None:
        self._restore(saved, ())

    def _save(self, part: Any, path: _Path) -> Saved:
        if path not in self._first_parts or self._first_parts[path] is not part:
            return "value", part
        if accessors := _accessors(part):
            get_state, _ = accessors
            return "state", get_state()
        if not isinstance(part, (MutableSequence, tuple)) and _as_mapping(part) is None:
            return "value", part
        saved = {key: self._save(item, (*path, key)) for key, item in _items(part)}
        if isinstance(part, (MutableSequence, tuple)):
            return "sequence", list(saved.values())
        first_keys = self._first_keys[path]
        return "items", (saved, [key for key in first_keys if key not in saved])

    def _restore(self, saved: Saved, path: _Path) -> Any:
        kind, content = saved
        if kind == "value":
            return content
        part = self._first_parts.get(path)
        if kind == "state" and (accessors := _accessors(part)):
            _, set_state = accessors
            set_state(content)
        elif kind == "sequence" and isinstance(part, (MutableSequence, tuple)):
            items = [self._restore(item, (*path, index)) for index, item in enumerate(content)]
            if isinstance(part, MutableSequence):
                part.clear()
                part.extend(items)
        elif kind == "items" and (mapping := _as_mapping(part)) is not None:
            saved_items, removed_keys = content
            for key in (*removed_keys, *saved_items):
                mapping.pop(key, None)
            for key, item in saved_items.items():
                mapping[key] = self._restore(item, (*path, key))
        else:
            raise ValueError(f"this run has nothing like what was saved at {list(path)}")
        return part


def is_container(value: object) -> bool:
    return isinstance(value, (MutableMapping, MutableSequence, tuple)) or bool(_accessors(value))


def _walk(part: Any, path: _Path, parents: tuple[int, ...]) -> Iterator[tuple[_Path, Any]]:
    if id(part) in parents:
        return
    yield path, part
    if not _accessors(part):
        for key, item in _items(part):
            yield from _walk(item, (*path, key), (*parents, id(part)))


def _items(part: Any) -> list[tuple[Any, Any]]:
    if isinstance(part, (MutableSequence, tuple)):
        return list(enumerate(part))
    return list((_as_mapping(part) or {}).items())


def _as_mapping(part: Any) -> MutableMapping[Any, Any] | None:
    """Return a dict itself, or the attributes of an object that has no other state."""
    if isinstance(part, MutableMapping):
        return part
    if callable(part) or isinstance(part, ModuleType) or not hasattr(part, "__dict__"):
        return None
    is_pickled_plainly = all(
        getattr(type(part), method) is getattr(object, method)
        for method in ("__reduce__", "__reduce_ex__", "__getstate__", "__new__")
    )
    return vars(part) if is_pickled_plainly or isinstance(part, SimpleNamespace) else None


def _accessors(part: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the functions that get and set the state of a part that is saved as a whole."""
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return part.state_dict, part.load_state_dict
    if isinstance(part, torch.Tensor):
        return lambda: (part.detach(), part.requires_grad), partial(_set_tensor, part)
    if isinstance(part, torch.Generator):
        return part.get_state, part.set_state
    if isinstance(part, random.Random):
        return part.getstate, part.setstate
    if isinstance(part, MutableSet):
        return lambda: list(part), partial(_set_members, part)
    if numpy := sys.modules.get("numpy"):
        if isinstance(part, numpy.ndarray):
            return lambda: part, partial(_set_array, part)
        if isinstance(part, numpy.random.RandomState):
            return lambda: part.get_state(legacy=False), part.set_state
        if isinstance(part, (numpy.random.Generator, numpy.random.BitGenerator)):
            bits = getattr(part, "bit_generator", part)
            return lambda: bits.state, partial(setattr, bits, "state")
    return None


def _set_tensor(tensor: torch.Tensor, state: tuple[torch.Tensor, bool]) -> None:
    saved, requires_grad = state
    if tensor.shape == saved.shape and tensor.dtype == saved.dtype:
        tensor.detach().copy_(saved)
    else:
        tensor.data = saved.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)


def _set_array(array: Any, saved: Any) -> None:
    if array.shape != saved.shape:
        raise ValueError(f"an array had the shape {saved.shape}, and has {array.shape}")
    if array.flags.writeable:
        array[...] = saved


def _set_members(members: MutableSet[Any], saved: list[Any]) -> None:
    members.clear()
    for member in saved:
        members.add(member)
