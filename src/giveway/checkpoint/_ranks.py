"""The processes that save one checkpoint together. Every rank must make the same calls."""

from collections.abc import Callable
from typing import TypeVar

from giveway.checkpoint._errors import CheckpointError, cause_of

T = TypeVar("T")


class FailedTogether(CheckpointError):
    """Every rank has raised this, so they are still in step and may go on."""


class Ranks:
    """One process alone. `reports` is true of one rank in each pod, or on each machine."""

    rank, size, reports = 0, 1, True

    def any(self, flag: bool) -> bool:
        return flag

    def gather(self, value: T) -> list[T]:
        return [value]

    def each(self, work: Callable[[], T]) -> list[T]:
        """What `work` gave on every rank. If it fails on one, it fails on all."""
        try:
            result, failure = [work()], None
        except Exception as error:
            result, failure = [], error
        outcomes = self.gather((result, failure and cause_of(failure)))
        for rank, (_, cause) in enumerate(outcomes):
            if cause:
                raise FailedTogether(f"{cause}, on rank {rank}" if rank else cause) from failure
        return [found[0] for found, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """What `work` gave on rank 0, which alone does it."""
        return self.each(lambda: [] if self.rank else [work()])[0][0]


ALONE = Ranks()
