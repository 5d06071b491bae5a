"""One rank's place in its data, with the random state that belongs to that place."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from giveway.checkpoint.random_state import RandomState, random_state, set_random_state

T = TypeVar("T")

_Draws = tuple[RandomState, list[torch.Tensor]]


class Position:
    def __init__(self, ranks: int) -> None:
        self.epoch = 0
        self._ranks = ranks
        self._loader: Any = None
        self._taken = 0
        self._epoch_began: _Draws | None = None
        self._restored: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        if self._restored:
            return self._restored
        loader = self._loader
        return {
            "ranks": self._ranks,
            "epoch": self.epoch,
            "draws": _draws(loader),
            "epoch_began": self._epoch_began,
            "batches": self._taken,
            "batch_size": _batch_size(loader),
            "loader": loader.state_dict() if _is_stateful(loader) else None,
        }

    def restore(self, state: dict[str, Any], *, is_own: bool) -> None:
        """A rank that is new has another's state. It keeps its own random numbers."""
        if is_own:
            set_random_state(state["draws"][0])
        else:
            state = state | {"draws": (random_state(), state["draws"][1])}
        self.epoch = state["epoch"]
        self._restored = state if state["epoch_began"] else None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        restored, self._restored = self._restored, None
        for sampler in (loader, *_samplers(loader)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
        self._loader = loader
        if restored:
            batches = self._go_back_to(restored, loader)
        else:
            self._epoch_began, self._taken = _draws(loader), 0
            batches = iter(loader)
        try:
            for batch in batches:
                self._taken += 1
                yield batch
        finally:
            self.epoch += 1
            self._loader, self._epoch_began, self._taken = None, None, 0

    def _go_back_to(self, saved: dict[str, Any], loader: Any) -> Iterator[Any]:
        # A DistributedSampler deals samples out in turn, so those taken are the first of its order.
        before, now = saved["batch_size"], _batch_size(loader)
        before, now = (before, now) if before and now else (1, 1)
        self._taken = saved["batches"] * saved["ranks"] * before // (self._ranks * now)
        self._epoch_began = saved["epoch_began"]
        alike = (saved["ranks"], before) == (self._ranks, now)
        if alike and saved["loader"] is not None and _is_stateful(loader):
            loader.load_state_dict(saved["loader"])
            batches: Iterator[Any] = iter(loader)
        else:
            if self.epoch and getattr(loader, "persistent_workers", False):
                iter(loader)  # Starting its workers draws a number, in the first epoch alone.
            _set_draws(loader, saved["epoch_began"])
            batches = iter(loader)
            for _ in itertools.islice(batches, self._taken):
                pass
        _set_draws(loader, saved["draws"])
        return batches


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _batch_size(loader: object) -> int | None:
    batcher = getattr(loader, "batch_sampler", None)
    size = getattr(loader if batcher is None else batcher, "batch_size", None)
    return size if isinstance(size, int) else None


def _samplers(loader: object) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None))
    return [each for each in (*found, getattr(loader, "dataset", None)) if each is not None]


def _generators(loader: object) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in (loader, *_samplers(loader)))
    return [each for each in found if isinstance(each, torch.Generator)]


def _draws(loader: object) -> _Draws:
    return random_state(), [generator.get_state() for generator in _generators(loader)]


def _set_draws(loader: object, draws: _Draws) -> None:
    set_random_state(draws[0])
    for generator, state in zip(_generators(loader), draws[1], strict=False):
        generator.set_state(state)
