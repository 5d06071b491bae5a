"""Ranks are the processes that save one checkpoint together."""

from collections.abc import Callable
from typing import TypeVar, cast

from giveway.checkpoint._errors import CheckpointError, describe_cause

T = TypeVar("T")


class CollectiveError(CheckpointError):
    """Every rank has raised this, so they are still in step and may go on."""


class Ranks:
    """These are the collective operations, which every rank must call in the same order.

    This base class is for a single process.
    """

    rank = 0
    size = 1
    is_reporter = True
    """Whether this rank reports to the scheduler. One does in each pod, or on each machine."""

    def any(self, flag: bool) -> bool:
        """Return whether the flag is true on any rank."""
        return flag

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in order of rank."""
        return [value]

    def barrier(self) -> None:
        self.any(flag=False)

    def run_on_all(self, function: Callable[[], T]) -> list[T]:
        """Return what `function` gave on each rank. If it fails on one, all raise."""
        result: T | None = None
        failure: Exception | None = None
        try:
            result = function()
        except Exception as error:
            failure = error
        outcomes = self.gather((result, None if failure is None else describe_cause(failure)))
        for rank, (_, cause) in enumerate(outcomes):
            if cause:
                raise CollectiveError(f"{cause}, on rank {rank}" if rank else cause) from failure
        return [cast(T, result) for result, _ in outcomes]

    def run_on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone, and return its result on every rank."""
        results = self.run_on_all(lambda: function() if self.rank == 0 else None)
        return cast(T, results[0])


SINGLE_PROCESS = Ranks()
