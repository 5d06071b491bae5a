"""One rank's place in its data, with the random state that belongs to that place."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from giveway.checkpoint._random_state import RandomState, random_state, set_random_state

T = TypeVar("T")

_Draws = tuple[RandomState, list[torch.Tensor]]


_OVER: Any = object()


class Position:
    """`taken` counts the batches of this epoch, in all runs."""

    def __init__(self, ranks: int) -> None:
        self.epoch = self.taken = 0
        self._ranks = ranks
        self._loader: Any = None
        self._epoch_began: _Draws | None = None
        self._restored: dict[str, Any] | None = None

    @property
    def is_at_an_epochs_end(self) -> bool:
        try:
            return self.taken >= len(self._loader)
        except TypeError:
            return False

    def state(self) -> dict[str, Any]:
        if self._restored:
            return self._restored
        loader = self._loader
        return {
            "ranks": self._ranks,
            "epoch": self.epoch,
            "draws": _draws(loader),
            "epoch_began": self._epoch_began,
            "batches": self.taken,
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
        batches = self.begin(loader, lambda: iter(loader))
        try:
            # By next() alone: DeepSpeed's loader starts again at each iter().
            while (batch := next(batches, _OVER)) is not _OVER:
                self.taken += 1
                yield batch
        finally:
            self.epoch += 1
            self._loader, self._epoch_began, self.taken = None, None, 0

    def begin(self, loader: Any, start: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Begin this epoch, or go back to where the last run was in it."""
        saved, self._restored, self._loader = self._restored, None, loader
        for sampler in (loader, *_samplers(loader)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
        if not saved:
            self._epoch_began, self.taken = _draws(loader), 0
            return start()
        # A DistributedSampler deals samples out in turn, so those taken are the first of its order.
        before, now = saved["batch_size"], _batch_size(loader)
        before, now = (before, now) if before and now else (1, 1)
        self.taken = saved["batches"] * saved["ranks"] * before // (self._ranks * now)
        self._epoch_began = saved["epoch_began"]
        alike = (saved["ranks"], before) == (self._ranks, now)
        if alike and saved["loader"] is not None and _is_stateful(loader):
            loader.load_state_dict(saved["loader"])
            batches = start()
        else:
            if self.epoch and getattr(loader, "persistent_workers", False):
                start()  # Starting its workers draws a number, in the first epoch alone.
            _set_draws(loader, saved["epoch_began"])
            batches = start()
            for _ in range(self.taken):
                next(batches, None)
        _set_draws(loader, saved["draws"])
        return batches


def _is_stateful(loader: object) -> bool:
    """Its state would leave out a sampler that Lightning has wrapped."""
    can_save = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return can_save and _wrapped_sampler(loader) is None


def _wrapped_sampler(loader: object) -> object:
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batcher is None else batcher, "sampler", None)
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def _batch_size(loader: object) -> int | None:
    batcher = getattr(loader, "batch_sampler", None)
    size = getattr(loader if batcher is None else batcher, "batch_size", None)
    return size if isinstance(size, int) else None


def _samplers(loader: object) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None))
    others = (getattr(loader, "dataset", None), getattr(loader, "data_sampler", None))
    return [each for each in (*found, *others, _wrapped_sampler(loader)) if each is not None]


def _generators(loader: object) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in (loader, *_samplers(loader)))
    return [each for each in found if isinstance(each, torch.Generator)]


def _draws(loader: object) -> _Draws:
    return random_state(), [generator.get_state() for generator in _generators(loader)]


def _set_draws(loader: object, draws: _Draws) -> None:
    set_random_state(draws[0])
    for generator, state in zip(_generators(loader), draws[1], strict=False):
        generator.set_state(state)
