"""This module tracks how far one rank is through its data, so that a resumed run goes on there."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch

from giveway.checkpoint._random_state import RandomState, random_state, set_random_state

T = TypeVar("T")

_RandomStates = tuple[RandomState, list[torch.Tensor]]
"""The process's random state, and that of each of a loader's generators. It is pickled as it is."""

LASTING_WORKERS = "the random numbers that persistent workers draw cannot be saved"

_EXHAUSTED: Any = object()


class ZippedLoaders:
    """These are loaders that are read side by side, until the shortest ends."""

    def __init__(self, *loaders: Any) -> None:
        self.loaders = loaders
        self.persistent_workers = any(getattr(each, "persistent_workers", 0) for each in loaders)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self.loaders, strict=False)

    def __len__(self) -> int:
        return min(map(len, self.loaders))


class DataPosition:
    """A DataPosition is an epoch and a batch, with the random states that reproduce their order."""

    def __init__(self, world_size: int) -> None:
        self.epoch = 0
        self.taken = 0
        """How many batches of this epoch have been taken, in all runs."""
        self._world_size = world_size
        self._loader: Any = None
        self._epoch_start_states: _RandomStates | None = None
        """The random states from which this epoch's order was drawn. None between epochs."""
        self._restored: dict[str, Any] | None = None
        """A saved position, until `begin` goes back to it."""
        self._first_generator_states: list[torch.Tensor] | None = None
        """The states in which the script handed over its loader's generators at the very start."""

    @property
    def is_at_end_of_epoch(self) -> bool:
        try:
            return self.taken >= len(self._loader)
        except TypeError:
            return False

    @property
    def resumes_in_epoch(self) -> bool:
        return bool(self._restored and self._restored["epoch_began"])

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint stores. The keys are part of its format."""
        if self._restored and self._restored["epoch_began"]:
            return self._restored
        if self._restored:
            _, generator_states = self._restored["draws"]
            return self._restored | {"draws": (random_state(), generator_states)}
        loader = self._loader
        is_in_epoch = self._epoch_start_states is not None
        return {
            "ranks": self._world_size,
            "epoch": self.epoch,
            "draws": _get_random_states(loader),
            "epoch_began": self._epoch_start_states,
            "batches": self.taken,
            "batch_size": _batch_size(loader),
            "loader": loader.state_dict() if is_in_epoch and _is_stateful(loader) else None,
            "first_generators": self._first_generator_states,
        }

    def restore(self, state: dict[str, Any], *, is_own: bool) -> None:
        """Load a saved position. A new rank is given another's, and keeps its own random state."""
        process_state, generator_states = state["draws"]
        if is_own:
            set_random_state(process_state)
        else:
            state = state | {"draws": (random_state(), generator_states)}
        self.epoch = state["epoch"]
        self._restored = state
        self._first_generator_states = state.get("first_generators")

    def batches(self, loader: Iterable[T]) -> Generator[T, None, None]:
        batches = self.begin(loader, lambda: iter(loader))
        try:
            # A for loop would call iter(), at which DeepSpeed's loader starts again.
            while (batch := next(batches, _EXHAUSTED)) is not _EXHAUSTED:
                self.taken += 1
                yield batch
        finally:
            self.epoch += 1
            self.taken = 0
            self._epoch_start_states = None

    def begin(self, loader: Any, start: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Begin this epoch, or go back to where the last run was in it."""
        saved = self._restored
        self._restored = None
        self._loader = loader
        for sampler in (loader, *_samplers(loader)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
        if saved and saved["epoch_began"]:
            return self._resume_epoch(loader, start, saved)
        if saved:
            self._resume_between_epochs(loader, start, saved)
        self._epoch_start_states = _get_random_states(loader)
        if self._first_generator_states is None:
            _, self._first_generator_states = self._epoch_start_states
        self.taken = 0
        return start()

    def _resume_between_epochs(
        self, loader: Any, start: Callable[[], object], saved: dict[str, Any]
    ) -> None:
        process_state, generator_states = _get_random_states(loader)
        # A generator that is not as it was at the very start has been seeded for this epoch.
        first_states = self._first_generator_states or []
        if all(map(torch.equal, generator_states, first_states)):
            _, generator_states = saved["draws"]
        self._start_lasting_workers(loader, start)
        _set_random_states(loader, (process_state, generator_states))

    def _start_lasting_workers(self, loader: object, start: Callable[[], object]) -> None:
        """Starting them draws a number, which a run left alone does in its first epoch only."""
        if self.epoch and getattr(loader, "persistent_workers", False):
            start()

    def _resume_epoch(
        self, loader: Any, start: Callable[[], Iterator[T]], saved: dict[str, Any]
    ) -> Iterator[T]:
        old_batch_size = saved["batch_size"]
        new_batch_size = _batch_size(loader)
        if not (old_batch_size and new_batch_size):
            old_batch_size = 1
            new_batch_size = 1
        # A DistributedSampler deals samples out in turn, so those taken are the first of its order.
        samples_taken = saved["batches"] * saved["ranks"] * old_batch_size
        self.taken = samples_taken // (self._world_size * new_batch_size)
        self._epoch_start_states = saved["epoch_began"]

        is_same_shape = saved["ranks"] == self._world_size and old_batch_size == new_batch_size
        if is_same_shape and saved["loader"] is not None and _is_stateful(loader):
            loader.load_state_dict(saved["loader"])
            batches = start()
        else:
            self._start_lasting_workers(loader, start)
            _set_random_states(loader, saved["epoch_began"])
            batches = start()
            for _ in range(self.taken):
                next(batches, None)
        _set_random_states(loader, saved["draws"])
        return batches


def _is_stateful(loader: object) -> bool:
    """Return whether a loader can save its position. It omits a sampler that Lightning wraps."""
    can_save = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return can_save and _wrapped_sampler(loader) is None


def _wrapped_sampler(loader: object) -> object:
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def _batch_size(loader: object) -> int | None:
    if isinstance(loader, ZippedLoaders):
        return _batch_size(loader.loaders[0])
    batch_sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader if batch_sampler is None else batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _samplers(loader: object) -> list[Any]:
    if isinstance(loader, ZippedLoaders):
        return [part for each in loader.loaders for part in (each, *_samplers(each))]
    batch_sampler = getattr(loader, "batch_sampler", None)
    candidates = (
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(loader, "dataset", None),
        getattr(loader, "data_sampler", None),
        _wrapped_sampler(loader),
    )
    return [sampler for sampler in candidates if sampler is not None]


def generators_of(loader: object) -> list[torch.Generator]:
    candidates = (getattr(owner, "generator", None) for owner in (loader, *_samplers(loader)))
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


def _get_random_states(loader: object) -> _RandomStates:
    return random_state(), [generator.get_state() for generator in generators_of(loader)]


def _set_random_states(loader: object, states: _RandomStates) -> None:
    process_state, generator_states = states
    set_random_state(process_state)
    for generator, state in zip(generators_of(loader), generator_states, strict=False):
        generator.set_state(state)
